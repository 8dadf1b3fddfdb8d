//! What the instructions around an address say of the frame there.
//!
//! No table is needed, nor the function's bounds. Whichever way the code goes on, it comes to an
//! instruction that makes sense only with a frame record (a call, or the record's removal) or only
//! without one (a return, or the record's making). The encodings are those of the Arm ARM, "A64
//! Instruction Set Encoding".

use arrayvec::ArrayVec;

use crate::memory::{VirtAddr, VirtualMemory};

const LENGTH: u64 = 4;
/// The most instructions that one search reads. Unrolled ciphers run for a few thousand.
const MAX_READ: usize = 4096;
const MAX_BRANCHES: usize = 64;
/// Code is read in aligned pieces of this many bytes.
const LINE: usize = 128;
/// `mov x9, x30`, with which a function of Linux begins if it can be traced. The next instruction
/// may be a call of the tracer.
const KEEP_LR: u32 = 0xaa1e_03e9;
/// `brk #4`, which a kprobe puts in place of an instruction.
const KPROBE: u32 = 0xd420_0080;
/// `brk #6`, which follows that instruction in the kprobe's slot.
const KPROBE_STEPPED: u32 = 0xd420_00c0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Instruction {
    /// With its target, unless that is in a register.
    Call(Option<u64>),
    Jump(u64),
    Conditional(u64),
    /// It points the frame pointer at a new record.
    Link,
    /// It loads the link register from the stack.
    Unlink,
    /// A return, or a jump through X16 or X17, which are for veneers and tail calls.
    Leave,
    /// Where it leads is not in the code.
    Unknown,
    Other,
}

impl Instruction {
    fn decode(word: u32, at: u64) -> Self {
        let is = |mask: u32, value: u32| word & mask == value;
        let target = |low: u32, bits: u32| {
            let words = (word << (32 - low - bits)).cast_signed() >> (32 - bits);
            at.wrapping_add_signed(i64::from(words) << 2)
        };
        match word {
            KPROBE => Self::Other,
            _ if is(0xfc00_0000, 0x9400_0000) => Self::Call(Some(target(0, 26))),
            _ if is(0xfc00_0000, 0x1400_0000) => Self::Jump(target(0, 26)),
            // B.cond, and CBZ and CBNZ.
            _ if is(0xff00_0000, 0x5400_0000) || is(0x7e00_0000, 0x3400_0000) => {
                Self::Conditional(target(5, 19))
            }
            // TBZ and TBNZ.
            _ if is(0x7e00_0000, 0x3600_0000) => Self::Conditional(target(5, 14)),
            // BLR, RET and BR, with authentication or without.
            _ if is(0xfeff_f000, 0xd63f_0000) => Self::Call(None),
            _ if is(0xffff_f000, 0xd65f_0000) || is(0xfeff_f3c0, 0xd61f_0200) => Self::Leave,
            // Other branches to a register, BRK and UDF.
            _ if is(0xfe00_0000, 0xd600_0000) || is(0xffe0_001f, 0xd420_0000) => Self::Unknown,
            ..=0xffff => Self::Unknown,
            _ if is_link(word) => Self::Link,
            // LDP with X30 second or first, and LDR X30, all from SP.
            _ if is(0xfe40_7fe0, 0xa840_7be0) || is(0xfe40_03ff, 0xa840_03fe) => Self::Unlink,
            _ if is(0xfec0_03ff, 0xf840_03fe) => Self::Unlink,
            _ => Self::Other,
        }
    }
}

/// Whether it is `add x29, sp, #n`.
pub(super) fn is_link(word: u32) -> bool {
    word & 0xffc0_03ff == 0x9100_03fd
}

/// The `n` of `add sp, sp, #n`.
pub(super) fn popped_bytes(word: u32) -> Option<u64> {
    (word & 0xffc0_03ff == 0x9100_03ff).then_some(u64::from(word >> 10 & 0xfff))
}

/// The instructions from `ip` on, if calls return and no conditional branch is taken.
pub(super) fn straight_line(memory: &impl VirtualMemory, ip: u64) -> impl Iterator<Item = u32> {
    let (mut code, mut next) = (Reader::new(memory), Some(ip));
    std::iter::from_fn(move || {
        let (at, word) = (next?, code.word(next?)?);
        next = match Instruction::decode(word, at) {
            Instruction::Jump(to) => Some(to),
            Instruction::Leave | Instruction::Unknown => None,
            _ => Some(at.wrapping_add(LENGTH)),
        };
        Some(word)
    })
}

/// Reads a bounded number of instructions, most of them in a row.
struct Reader<'a, M> {
    memory: &'a M,
    line: Option<(u64, [u8; LINE])>,
    left: usize,
}

impl<'a, M: VirtualMemory> Reader<'a, M> {
    fn new(memory: &'a M) -> Self {
        Self { memory, line: None, left: MAX_READ }
    }

    fn at(&mut self, address: u64) -> Option<Instruction> {
        Some(Instruction::decode(self.word(address)?, address))
    }

    fn word(&mut self, address: u64) -> Option<u32> {
        self.left = self.left.checked_sub(1)?;
        let start = address & !(LINE as u64 - 1);
        if self.line.is_none_or(|(held, _)| held != start) {
            let mut bytes = [0; LINE];
            self.memory.read(VirtAddr(start), &mut bytes)?;
            self.line = Some((start, bytes));
        }
        let rest = self.line.as_ref()?.1.get(usize::try_from(address - start).ok()?..)?;
        Some(u32::from_le_bytes(*rest.first_chunk()?))
    }
}

fn before(memory: &impl VirtualMemory, address: u64) -> Option<Instruction> {
    let at = address.wrapping_sub(LENGTH);
    Some(Instruction::decode(memory.read_u32(VirtAddr(at))?, at))
}

/// Whether a call ends at `address`; `None` if the code is not present.
pub(crate) fn follows_call(memory: &impl VirtualMemory, address: u64) -> Option<bool> {
    Some(matches!(before(memory, address)?, Instruction::Call(_)) && address.is_multiple_of(LENGTH))
}

pub(super) fn is_in_kprobe_slot(memory: &impl VirtualMemory, ip: u64) -> bool {
    [0, LENGTH].iter().any(|&ahead| memory.read_u32(VirtAddr(ip) + ahead) == Some(KPROBE_STEPPED))
}

/// Whether the code at `ip` has no frame record, so that it returns to `lr` and the frame pointer
/// is its caller's.
pub(crate) fn is_caller_in_link_register(memory: &impl VirtualMemory, ip: u64, lr: u64) -> bool {
    by_what_follows(memory, ip).unwrap_or_else(|| has_no_prologue(memory, ip, lr))
}

/// `None` if no path tells, as in an endless loop.
fn by_what_follows(memory: &impl VirtualMemory, ip: u64) -> Option<bool> {
    let mut code = Reader::new(memory);
    // Where paths begin. Each is followed once, until it jumps.
    let mut starts = ArrayVec::<u64, MAX_BRANCHES>::from_iter([ip]);
    let mut followed = 0;
    while let Some(mut at) = starts.get(followed).copied() {
        followed += 1;
        while let Some(instruction) = code.at(at) {
            match instruction {
                Instruction::Link | Instruction::Leave => return Some(true),
                // It may be the call of a tracer, which comes before the prologue.
                Instruction::Call(_)
                    if matches!(code.word(at.wrapping_sub(LENGTH)), Some(KEEP_LR | KPROBE)) => {}
                Instruction::Call(_) | Instruction::Unlink => return Some(false),
                Instruction::Jump(to) | Instruction::Conditional(to)
                    if !starts.contains(&to) && !starts.is_full() =>
                {
                    starts.push(to);
                }
                _ => {}
            }
            if matches!(instruction, Instruction::Jump(_) | Instruction::Unknown) {
                break;
            }
            at = at.wrapping_add(LENGTH);
        }
    }
    None
}

/// Whether the call before `lr` led to code that comes to `ip` without making a record.
fn has_no_prologue(memory: &impl VirtualMemory, ip: u64, lr: u64) -> bool {
    let Some(Instruction::Call(Some(start))) = before(memory, lr) else { return false };
    let mut code = Reader::new(memory);
    let is_plain = |it| !matches!(it, Instruction::Link | Instruction::Call(_));
    start <= ip && (start..ip).step_by(4).all(|at| code.at(at).is_some_and(is_plain))
}
