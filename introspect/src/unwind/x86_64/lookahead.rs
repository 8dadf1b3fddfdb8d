//! Finds the return address of x86-64 code that no table describes, by reading on to its return.
//!
//! On the way, only what moves the stack pointer or restores the frame pointer is followed. Every
//! path to a return leaves the stack as deep, so any will do.

use arrayvec::ArrayVec;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::memory::{VirtAddr, VirtualMemory};

/// The most instructions that one search reads.
const MAX_READ: usize = 1024;
const MAX_BRANCHES: usize = 32;
/// Code is read in pieces of this many bytes.
const WINDOW: usize = 128;
const PAGE_SIZE: u64 = 4096;
const CALL_LENGTH: u64 = 5;

/// The stack as some code will leave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exit {
    /// The stack pointer, which at a return is the address of the return address.
    pub sp: u64,
    /// Where the frame pointer will have been restored from, if it is not the present one.
    pub saved_bp: Option<u64>,
}

/// Builds the decoder's tables, which it would otherwise allocate during a walk.
pub(crate) fn prepare() {
    _ = Decoder::new(64, &[], DecoderOptions::NONE);
}

/// How the function that was stopped at `ip` returns, unless it makes a call first or needs its
/// frame pointer to find out. A jump to where `is_return_thunk` counts as a return.
pub(crate) fn leaf_exit(
    memory: &impl VirtualMemory,
    [ip, sp, bp]: [u64; 3],
    is_return_thunk: impl Fn(u64) -> bool,
) -> Option<Exit> {
    let mut code = Reader::new(memory);
    // Where paths begin. Each is followed once, until it jumps.
    let mut starts = ArrayVec::<Path, MAX_BRANCHES>::from_iter([Path::new(ip, sp)]);
    let mut followed = 0;
    while let Some(mut path) = starts.get(followed).copied() {
        followed += 1;
        while let Some(instruction) = code.at(path.ip) {
            let flow = instruction.flow_control();
            match flow {
                FlowControl::Return if instruction.mnemonic() == Mnemonic::Ret => {
                    return Some(path.exit);
                }
                // A PLT stub's jump, or a tail call through the GOT.
                FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                    return Some(path.exit);
                }
                FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                    let ip = instruction.near_branch_target();
                    if is_return_thunk(ip) {
                        return Some(path.exit);
                    }
                    if !starts.is_full() && starts.iter().all(|start| start.ip != ip) {
                        starts.push(Path { ip, ..path });
                    }
                    if flow == FlowControl::UnconditionalBranch {
                        break;
                    }
                }
                _ if instruction.mnemonic() == Mnemonic::Syscall => {}
                FlowControl::Call | FlowControl::IndirectCall => return None,
                FlowControl::Next if links_frame(&instruction) => {
                    let sp = path.exit.sp;
                    let is_pushed =
                        path.pushed_bp == Some(sp) || memory.read_u64(VirtAddr(sp)) == Some(bp);
                    // After a tail call, what was pushed is a frame pointer that was restored.
                    return is_pushed.then_some(Exit { sp: sp.wrapping_add(8), ..path.exit });
                }
                FlowControl::Next => {}
                _ => break,
            }
            path.pass(&instruction)?;
        }
    }
    has_no_prologue(memory, ip, sp)?.then_some(Exit { sp, saved_bp: None })
}

/// For a loop with no way out: whether the word on top of the stack follows a call that leads to
/// `ip` with nothing pushed.
fn has_no_prologue(memory: &impl VirtualMemory, ip: u64, sp: u64) -> Option<bool> {
    let mut code = Reader::new(memory);
    let call = code.at(memory.read_u64(VirtAddr(sp))?.wrapping_sub(CALL_LENGTH))?;
    // A call of the next instruction only reads the instruction pointer.
    if !call.is_call_near() || call.near_branch_target() == call.next_ip() {
        return None;
    }
    let mut path = Path::new(call.near_branch_target(), sp);
    while path.ip < ip && path.exit.sp == sp {
        path.pass(&code.at(path.ip)?)?;
    }
    Some(path.ip == ip && path.exit.sp == sp)
}

/// How a trampoline that has no branches and ends before `end` is left, from `ip` on.
pub(super) fn trampoline_exit(
    memory: &impl VirtualMemory,
    ip: u64,
    sp: u64,
    end: u64,
) -> Option<Exit> {
    let (mut code, mut path) = (Reader::new(memory), Path::new(ip, sp));
    while path.ip < end {
        let instruction = code.at(path.ip)?;
        let target = instruction.near_branch_target();
        match instruction.flow_control() {
            // The jump is to a return thunk.
            FlowControl::Return | FlowControl::UnconditionalBranch => break,
            // A call within it makes a slot for the return address, as in a retpoline.
            FlowControl::Call if (path.ip..end).contains(&target) => {
                path.pass(&instruction)?;
                path.ip = target;
            }
            FlowControl::Call => path.ip = instruction.next_ip(),
            FlowControl::Next => path.pass(&instruction)?,
            _ => return None,
        }
    }
    Some(path.exit)
}

/// Whether it is `mov %rsp, %rbp`.
fn links_frame(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Mov
        && instruction.op0_register() == Register::RBP
        && instruction.op1_register() == Register::RSP
}

#[derive(Clone, Copy)]
struct Path {
    ip: u64,
    exit: Exit,
    /// Where the path has pushed the frame pointer. The guest has not written that slot yet.
    pushed_bp: Option<u64>,
}

impl Path {
    fn new(ip: u64, sp: u64) -> Self {
        Self { ip, exit: Exit { sp, saved_bp: None }, pushed_bp: None }
    }

    /// Moves past `instruction`. `None` if that leaves the stack pointer unknown.
    fn pass(&mut self, instruction: &Instruction) -> Option<()> {
        let sp = self.exit.sp;
        let constant = || {
            matches!(instruction.op1_kind(), OpKind::Immediate8to64 | OpKind::Immediate32to64)
                .then(|| instruction.immediate(1))
        };
        let moved = sp.wrapping_add_signed(instruction.stack_pointer_increment().into());
        self.exit.sp = match (instruction.mnemonic(), instruction.op0_register()) {
            (Mnemonic::Push, Register::RBP) => *self.pushed_bp.insert(moved),
            (Mnemonic::Pop, Register::RBP) => {
                if self.pushed_bp != Some(sp) {
                    self.exit.saved_bp = Some(sp);
                }
                moved
            }
            (Mnemonic::Push, _) => moved,
            (Mnemonic::Add, Register::RSP) => sp.wrapping_add(constant()?),
            (Mnemonic::Sub, Register::RSP) => sp.wrapping_sub(constant()?),
            (Mnemonic::Leave | Mnemonic::Enter, _) | (_, Register::RSP | Register::ESP) => {
                return None;
            }
            _ => moved,
        };
        self.ip = instruction.next_ip();
        Some(())
    }
}

/// Reads a bounded number of instructions, most of them in a row.
struct Reader<'a, M> {
    memory: &'a M,
    start: u64,
    bytes: ArrayVec<u8, WINDOW>,
    left: usize,
}

impl<'a, M: VirtualMemory> Reader<'a, M> {
    fn new(memory: &'a M) -> Self {
        Self { memory, start: 0, bytes: ArrayVec::new(), left: MAX_READ }
    }

    fn at(&mut self, ip: u64) -> Option<Instruction> {
        self.left = self.left.checked_sub(1)?;
        self.decode(ip).or_else(|| {
            (self.start, self.bytes) = (ip, [0; WINDOW].into());
            if self.memory.read(VirtAddr(ip), &mut self.bytes).is_none() {
                self.bytes.truncate(usize::try_from(PAGE_SIZE - ip % PAGE_SIZE).ok()?);
                if self.memory.read(VirtAddr(ip), &mut self.bytes).is_none() {
                    self.bytes.clear();
                }
            }
            self.decode(ip)
        })
    }

    fn decode(&self, ip: u64) -> Option<Instruction> {
        let bytes = self.bytes.get(usize::try_from(ip.wrapping_sub(self.start)).ok()?..)?;
        let mut decoder = Decoder::try_with_ip(64, bytes, ip, DecoderOptions::NONE).ok()?;
        Some(decoder.decode()).filter(|it| !it.is_invalid())
    }
}
