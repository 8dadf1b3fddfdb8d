//! Finds the return address of x86 code that no table describes, by reading on to its return.
//!
//! On the way, only what moves the stack pointer or restores the frame pointer is followed. Every
//! path to a return leaves the stack as deep, so any will do.
//!
//! But a call may never come back, and the next function then follows it. That one returns with the
//! stack as it found it. So a return counts only if it is higher up than each call on the way.

use arrayvec::ArrayVec;
use iced_x86::{Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic, OpKind, Register};

use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;

/// The most instructions that one search reads.
const MAX_READ: usize = 1024;
const MAX_BRANCHES: usize = 64;
/// Code is read in pieces of this many bytes.
const WINDOW: usize = 128;
const PAGE_SIZE: u64 = 4096;
const CALL_LENGTH: u64 = 5;
/// Stands for the stack pointer in a search whose result is to hold for any.
const ORIGIN: u64 = 1 << 62;

/// The stack as some code will leave it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Exit {
    /// The stack pointer, which at a return is the address of the return address.
    pub sp: u64,
    /// Where the frame pointer will have been restored from, if it is not the present one.
    pub saved_bp: Option<u64>,
}

/// How the code at some address returns, wherever its stack is.
#[derive(Clone, Copy, Debug)]
pub(crate) struct FarExit {
    exit: Exit,
    /// If not, it leaves by a jump that may be a tail call, or a `switch`.
    pub is_certain: bool,
}

impl FarExit {
    pub fn with_sp(self, sp: u64) -> Exit {
        let moved = |at: u64| at.wrapping_sub(ORIGIN).wrapping_add(sp);
        Exit { sp: moved(self.exit.sp), saved_bp: self.exit.saved_bp.map(moved) }
    }
}

/// Builds the decoder's tables, which it would otherwise allocate during a walk.
pub(crate) fn prepare() {
    _ = Decoder::new(64, &[], DecoderOptions::NONE);
}

/// Code of 32 or 64 `bits`.
pub(crate) struct Lookahead<'a, M> {
    pub memory: &'a M,
    pub bits: u32,
}

/// How a search ends.
enum Outcome {
    Returns(Exit),
    /// The code shows that it takes more than a search can know.
    Unknown,
    /// No path returns. With the stack at the first jump to an unknown place.
    Endless(Option<Exit>),
}

impl<M: VirtualMemory> Lookahead<'_, M> {
    /// How the function that was stopped at `ip` returns, unless it makes a call first or needs its
    /// frame pointer to find out. A jump to where `is_return_thunk` counts as a return.
    pub fn leaf_exit(
        &self,
        [ip, sp, bp]: [u64; 3],
        is_return_thunk: impl Fn(u64) -> bool,
    ) -> Option<Exit> {
        match self.search(Path::new(ip, sp), Some(bp), is_return_thunk) {
            Outcome::Returns(exit) => Some(exit),
            Outcome::Unknown => None,
            Outcome::Endless(_) => self.exit_without_prologue(ip, sp),
        }
    }

    /// How the function of `frame` returns, past any calls, unless it needs its frame pointer.
    pub fn far_exit(&self, frame: Frame) -> Option<FarExit> {
        let highest_call = if frame.is_return { ORIGIN } else { ORIGIN - 1 };
        let start = Path { highest_call, ..Path::new(frame.address.0, ORIGIN) };
        match self.search(start, None, |_| false) {
            Outcome::Returns(exit) => Some(FarExit { exit, is_certain: true }),
            Outcome::Unknown => None,
            Outcome::Endless(exit) => Some(FarExit { exit: exit?, is_certain: false }),
        }
    }

    /// For code that shows no return: whether the word on top of the stack follows a call that
    /// leads to `ip` with nothing pushed.
    pub fn exit_without_prologue(&self, ip: u64, sp: u64) -> Option<Exit> {
        let mut code = Reader::new(self.memory, self.bits);
        let call = code.at(self.word(sp)?.wrapping_sub(CALL_LENGTH))?;
        // A call of the next instruction only reads the instruction pointer.
        if !call.is_call_near() || call.near_branch_target() == call.next_ip() {
            return None;
        }
        let mut path = Path::new(call.near_branch_target(), sp);
        while path.ip < ip && path.exit.sp == sp {
            match code.at(path.ip)? {
                call if is_call(&call) => path.ip = call.next_ip(),
                other => path.pass(&other)?,
            }
        }
        (path.ip == ip && path.exit.sp == sp).then_some(path.exit)
    }

    fn word(&self, at: u64) -> Option<u64> {
        match self.bits {
            32 => self.memory.read_u32(VirtAddr(at)).map(u64::from),
            _ => self.memory.read_u64(VirtAddr(at)),
        }
    }

    /// Given the frame pointer of the stopped code, it gives up at a call. Otherwise it reads no
    /// stack, and follows first the paths with fewer calls.
    fn search(&self, start: Path, bp: Option<u64>, is_thunk: impl Fn(u64) -> bool) -> Outcome {
        let mut code = Reader::new(self.memory, self.bits);
        // Where paths begin. Each is followed once, until it jumps.
        let mut starts = ArrayVec::<Path, MAX_BRANCHES>::from_iter([start]);
        let (mut followed, mut at_unknown_jump) = (0, None);
        while let Some(mut path) = starts.get(followed).copied() {
            followed += 1;
            let mut queue = |path: Path| {
                if !starts.is_full() && starts.iter().all(|start| start.ip != path.ip) {
                    starts.push(path);
                }
            };
            let exit = loop {
                let Some(instruction) = code.at(path.ip) else { break None };
                let (flow, sp) = (instruction.flow_control(), path.exit.sp);
                match flow {
                    FlowControl::Return if instruction.mnemonic() == Mnemonic::Ret => {
                        break Some(path.exit);
                    }
                    // A PLT stub's jump, or a tail call through the GOT.
                    FlowControl::IndirectBranch if instruction.is_ip_rel_memory_operand() => {
                        break Some(path.exit);
                    }
                    FlowControl::IndirectBranch if sp > path.highest_call => {
                        at_unknown_jump.get_or_insert(path.exit);
                        break None;
                    }
                    FlowControl::UnconditionalBranch | FlowControl::ConditionalBranch => {
                        let ip = instruction.near_branch_target();
                        if is_thunk(ip) {
                            break Some(path.exit);
                        }
                        queue(Path { ip, ..path });
                        if flow == FlowControl::UnconditionalBranch {
                            break None;
                        }
                    }
                    _ if is_system_call(&instruction) => {}
                    _ if is_call(&instruction) && bp.is_some() => return Outcome::Unknown,
                    _ if is_call(&instruction) => {
                        let highest_call = path.highest_call.max(sp);
                        queue(Path { ip: instruction.next_ip(), highest_call, ..path });
                        break None;
                    }
                    FlowControl::Next if links_frame(&instruction) => {
                        // After a tail call, what was pushed is a frame pointer that was restored.
                        if path.pushed_bp == Some(sp) || bp.is_some() && self.word(sp) == bp {
                            let sp = sp.wrapping_add((self.bits / 8).into());
                            break Some(Exit { sp, ..path.exit });
                        } else if bp.is_some() {
                            return Outcome::Unknown;
                        }
                    }
                    FlowControl::Next => {}
                    _ => break None,
                }
                if path.pass(&instruction).is_none() {
                    return Outcome::Unknown;
                }
            };
            if let Some(exit) = exit.filter(|exit| exit.sp > path.highest_call) {
                return Outcome::Returns(exit);
            }
        }
        Outcome::Endless(at_unknown_jump)
    }
}

/// How a trampoline that has no branches and ends before `end` is left, from `ip` on.
pub(super) fn trampoline_exit(
    memory: &impl VirtualMemory,
    ip: u64,
    sp: u64,
    end: u64,
) -> Option<Exit> {
    let (mut code, mut path) = (Reader::new(memory, 64), Path::new(ip, sp));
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

fn is_system_call(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Syscall
        || instruction.mnemonic() == Mnemonic::Int && instruction.immediate8() == 0x80
}

fn is_call(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Call
}

/// Whether it is `mov %rsp, %rbp`.
fn links_frame(instruction: &Instruction) -> bool {
    instruction.mnemonic() == Mnemonic::Mov
        && instruction.op0_register().full_register() == Register::RBP
        && instruction.op1_register().full_register() == Register::RSP
}

#[derive(Clone, Copy)]
struct Path {
    ip: u64,
    exit: Exit,
    /// Where the path has pushed the frame pointer. The guest has not written that slot yet.
    pushed_bp: Option<u64>,
    /// The highest stack pointer at any of its calls.
    highest_call: u64,
}

impl Path {
    fn new(ip: u64, sp: u64) -> Self {
        Self { ip, exit: Exit { sp, saved_bp: None }, pushed_bp: None, highest_call: 0 }
    }

    /// Moves past `instruction`. `None` if that leaves the stack pointer unknown.
    fn pass(&mut self, instruction: &Instruction) -> Option<()> {
        let sp = self.exit.sp;
        let constant = || {
            use OpKind::{Immediate8to32, Immediate8to64, Immediate32, Immediate32to64};
            match instruction.op1_kind() {
                Immediate8to64 | Immediate32to64 | Immediate8to32 => Some(instruction.immediate(1)),
                Immediate32 => {
                    Some(i64::from(instruction.immediate32().cast_signed()).cast_unsigned())
                }
                _ => None,
            }
        };
        let moved = sp.wrapping_add_signed(instruction.stack_pointer_increment().into());
        self.exit.sp = match (instruction.mnemonic(), instruction.op0_register().full_register()) {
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
            (Mnemonic::Leave | Mnemonic::Enter, _) | (_, Register::RSP) => return None,
            _ => moved,
        };
        self.ip = instruction.next_ip();
        Some(())
    }
}

/// Reads a bounded number of instructions, most of them in a row.
struct Reader<'a, M> {
    memory: &'a M,
    bits: u32,
    start: u64,
    bytes: ArrayVec<u8, WINDOW>,
    left: usize,
}

impl<'a, M: VirtualMemory> Reader<'a, M> {
    fn new(memory: &'a M, bits: u32) -> Self {
        Self { memory, bits, start: 0, bytes: ArrayVec::new(), left: MAX_READ }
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
        let mut decoder = Decoder::try_with_ip(self.bits, bytes, ip, DecoderOptions::NONE).ok()?;
        Some(decoder.decode()).filter(|it| !it.is_invalid())
    }
}
