//! The A32 and T32 instructions that branch or that make and remove frames (Arm ARM, "The AArch32
//! Instruction Sets"). Addresses of code have the Thumb bit.
//!
//! A conditional return counts as taken, with the instructions that prepare it.

use crate::memory::{VirtAddr, VirtualMemory};

pub(super) const SP: usize = 13;
pub(super) const LR: usize = 14;
pub(super) const PC: usize = 15;
/// A register whose value is never known.
const ANY: usize = 0;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Operation {
    Call,
    Jump(u32),
    Conditional(u32),
    /// Also a move, and a jump to a register.
    Add {
        to: usize,
        from: usize,
        amount: u32,
    },
    /// It lowers the stack pointer by `room`, and stores this set of registers there.
    Push {
        registers: u32,
        room: u32,
    },
    Pop {
        registers: u32,
        room: u32,
    },
    Other,
}

use Operation::{Add, Call, Conditional, Jump, Other, Pop, Push};

/// Where it leads is not in the code.
const UNKNOWN_JUMP: Operation = copy(PC, ANY);

const fn copy(to: usize, from: usize) -> Operation {
    Add { to, from, amount: 0 }
}

fn push(registers: u32) -> Operation {
    Push { registers, room: 4 * registers.count_ones() }
}

fn pop(registers: u32) -> Operation {
    Pop { registers, room: 4 * registers.count_ones() }
}

/// The register whose number is in four bits from `low` on.
fn register(word: u32, low: u32) -> usize {
    (word >> low & 15) as usize
}

/// `base`, plus the signed number in the low `bits` of `distance`.
fn offset(base: u32, distance: u32, bits: u32) -> u32 {
    base.wrapping_add_signed((distance << (32 - bits)).cast_signed() >> (32 - bits))
}

/// The instruction at `pc`, and the address of the next.
pub(super) fn decode(memory: &impl VirtualMemory, pc: u32) -> Option<(Operation, u32)> {
    let at = VirtAddr((pc & !1).into());
    if pc & 1 == 0 {
        return Some((a32(memory.read_u32(at)?, pc), pc.wrapping_add(4)));
    }
    let first = u32::from(memory.read_u16(at)?);
    Some(match first {
        ..0xe800 => (narrow(first, pc), pc.wrapping_add(2)),
        _ => (wide(first << 16 | u32::from(memory.read_u16(at + 2)?), pc), pc.wrapping_add(4)),
    })
}

/// Whether a call ends at `pc`; `None` if the code is not present.
pub(super) fn ends_with_call(memory: &impl VirtualMemory, pc: u32) -> Option<bool> {
    let is_call = |length| Some(decode(memory, pc.checked_sub(length)?)? == (Call, pc));
    Some(pc & 3 != 2 && (is_call(4)? || pc & 1 == 1 && is_call(2)?))
}

/// T32, of 16 bits.
fn narrow(word: u32, pc: u32) -> Operation {
    let (ahead, low) = (pc.wrapping_add(4), word & 0xff);
    let high_register = ((word >> 4 & 8) | (word & 7)) as usize;
    match word >> 8 {
        0x37 => Add { to: 7, from: 7, amount: low },
        0x3f => Add { to: 7, from: 7, amount: low.wrapping_neg() },
        // ADD of a register.
        0x44 => copy(high_register, ANY),
        0x46 => copy(high_register, register(word, 3)),
        0x47 if low & 0x80 != 0 => Call,
        // `bx pc` goes on in A32, at the start of a PLT stub.
        0x47 if register(word, 3) == PC => Jump(ahead & !3),
        0x47 => copy(PC, register(word, 3)),
        0xaf => Add { to: 7, from: SP, amount: 4 * low },
        0xb0 if low < 0x80 => Add { to: SP, from: SP, amount: 4 * low },
        0xb0 => Add { to: SP, from: SP, amount: (4 * (low - 0x80)).wrapping_neg() },
        // CBZ and CBNZ.
        0xb1 | 0xb3 | 0xb9 | 0xbb => {
            Conditional(ahead.wrapping_add((word >> 3 & 0x40) | (word >> 2 & 0x3e)))
        }
        0xb4 | 0xb5 => push(low | (word >> 8 & 1) << LR),
        0xbc | 0xbd => pop(low | (word >> 8 & 1) << PC),
        0xd0..=0xdd => Conditional(offset(ahead, word << 1, 9)),
        // UDF.
        0xde => UNKNOWN_JUMP,
        0xe0..=0xe7 => Jump(offset(ahead, word << 1, 12)),
        _ => Other,
    }
}

/// T32, of 32 bits, with the first half on top.
fn wide(word: u32, pc: u32) -> Operation {
    let is = |mask: u32, value: u32| word & mask == value;
    let bit = |number: u32| word >> number & 1;
    let (ahead, low) = (pc.wrapping_add(4), word & 0xff);
    let (to, from) = (register(word, 8), register(word, 16));
    let (one, two) = (1 << register(word, 12), 1 << register(word, 12) | 1 << to);
    let immediate = bit(26) << 11 | (word >> 4 & 0x700) | low;
    let signed = |amount: u32| if bit(23) == 1 { amount.wrapping_neg() } else { amount };
    match word >> 16 {
        0xe92d => push(word & 0xffff),
        0xe8bd => pop(word & 0xffff),
        // STRD and LDRD, and then STR and LDR, that move the stack pointer.
        0xe96d => Push { registers: two, room: 4 * low },
        0xe8fd => Pop { registers: two, room: 4 * low },
        0xf84d if is(0xf00, 0xd00) => Push { registers: one, room: low },
        0xf85d if is(0xf00, 0xb00) => Pop { registers: one, room: low },
        // BL and BLX.
        _ if is(0xf800_c000, 0xf000_c000) => Call,
        _ if is(0xf800_d000, 0xf000_9000) => {
            let top = bit(26) << 2 | (bit(13) ^ bit(26) ^ 1) << 1 | (bit(11) ^ bit(26) ^ 1);
            Jump(offset(ahead, top << 22 | (word >> 4 & 0x3f_f000) | (word & 0x7ff) << 1, 25))
        }
        _ if is(0xf800_d000, 0xf000_8000) && !is(0x0380_0000, 0x0380_0000) => {
            let top = bit(26) << 2 | bit(11) << 1 | bit(13);
            Conditional(offset(ahead, top << 18 | (word >> 4 & 0x3_f000) | (word & 0x7ff) << 1, 21))
        }
        // With PC as their destination, the next three are comparisons.
        _ if to != PC && (is(0xfbe0_8000, 0xf100_0000) || is(0xfbe0_8000, 0xf1a0_0000)) => {
            match immediate {
                ..0x100 => Add { to, from, amount: signed(low) },
                0x400.. => {
                    Add { to, from, amount: signed((low | 0x80).rotate_right(immediate >> 7)) }
                }
                _ => copy(to, ANY),
            }
        }
        // ADDW and SUBW.
        _ if to != PC && (is(0xfbf0_8000, 0xf200_0000) || is(0xfbf0_8000, 0xf2a0_0000)) => {
            Add { to, from, amount: signed(immediate) }
        }
        // Arithmetic on registers.
        _ if to != PC && is(0xfe00_0000, 0xea00_0000) => copy(to, ANY),
        // TBB and TBH, and LDR to PC.
        _ if is(0xfff0_ffe0, 0xe8d0_f000) || is(0xff70_f000, 0xf850_f000) => UNKNOWN_JUMP,
        _ if word >> 28 == 0xe => floating_point(word),
        _ => Other,
    }
}

fn a32(word: u32, pc: u32) -> Operation {
    let is = |mask: u32, value: u32| word & mask == value;
    let (to, from) = (register(word, 12), register(word, 16));
    let immediate = (word & 0xff).rotate_right(word >> 7 & 0x1e);
    let (target, is_always) = (offset(pc.wrapping_add(8), word << 2, 26), word >> 28 == 0xe);
    match word >> 28 {
        // BLX, among the instructions that have no condition.
        0xf if is(0x0e00_0000, 0x0a00_0000) => Call,
        0xf => Other,
        _ if is(0x0f00_0000, 0x0b00_0000) || is(0x0fff_fff0, 0x012f_ff30) => Call,
        _ if is(0x0f00_0000, 0x0a00_0000) && is_always => Jump(target),
        _ if is(0x0f00_0000, 0x0a00_0000) => Conditional(target),
        _ if is(0x0fff_fff0, 0x012f_ff10) => copy(PC, register(word, 0)),
        _ if is(0x0fff_0000, 0x092d_0000) => push(word & 0xffff),
        _ if is(0x0fff_0000, 0x08bd_0000) => pop(word & 0xffff),
        _ if is(0x0fff_0000, 0x052d_0000) => Push { registers: 1 << to, room: word & 0xfff },
        _ if is(0x0fff_0000, 0x049d_0000) => Pop { registers: 1 << to, room: word & 0xfff },
        // STRD and LDRD that move the stack pointer.
        _ if is(0x0fff_00f0, 0x016d_00f0) => Push { registers: 3 << to, room: split_byte(word) },
        _ if is(0x0fff_00f0, 0x00cd_00d0) => Pop { registers: 3 << to, room: split_byte(word) },
        _ if is(0x0fe0_0000, 0x0280_0000) => Add { to, from, amount: immediate },
        _ if is(0x0fe0_0000, 0x0240_0000) => Add { to, from, amount: immediate.wrapping_neg() },
        _ if is(0x0fef_0ff0, 0x01a0_0000) => copy(to, register(word, 0)),
        // `ldr pc, [ip, #n]!` ends a PLT stub, whose function returns to the stub's caller.
        _ if is(0x0fff_f000, 0x05bc_f000) => copy(PC, LR),
        // Other arithmetic and loads, and UDF. A conditional jump through a table may fall through.
        _ if is_always && (to == PC || to == SP) && writes_destination(word) => copy(to, ANY),
        _ if is(0xfff0_00f0, 0xe7f0_00f0) => UNKNOWN_JUMP,
        _ => floating_point(word),
    }
}

fn split_byte(word: u32) -> u32 {
    (word >> 4 & 0xf0) | (word & 0xf)
}

/// Whether an A32 instruction is an LDR, or arithmetic other than a comparison.
fn writes_destination(word: u32) -> bool {
    word & 0x0c50_0000 == 0x0410_0000 && word & 0x0200_0010 != 0x0200_0010
        || word & 0x0c00_0000 == 0 && word & 0x0180_0000 != 0x0100_0000
}

/// VPUSH and VPOP, which both instruction sets encode alike.
fn floating_point(word: u32) -> Operation {
    let room = 4 * (word & 0xff);
    match word & 0x0fbf_0e00 {
        0x0d2d_0a00 => Push { registers: 0, room },
        0x0cbd_0a00 => Pop { registers: 0, room },
        _ => Other,
    }
}
