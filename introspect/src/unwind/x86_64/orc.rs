//! The ORC format (Documentation/arch/x86/orc-unwinder.rst, arch/x86/include/asm/orc_types.h).
//!
//! Two parallel tables cover the code. One has ascending addresses, each a 32-bit distance from
//! its own slot. The other has the six-byte entry that holds from that address to the next: an
//! offset for the stack pointer, one for the frame pointer, and 16 bits of fields. An entry leads
//! to the *anchor*, which is the address above a return address or that of saved registers.
//!
//! The fields have changed several times, and distributions backport such changes, so a version
//! number does not tell the [`Layout`]. The entries do.

use serde::{Deserialize, Serialize};

use super::Registers;
use crate::memory::VirtualMemory;
use crate::unwind::OrcTables;

pub(in crate::unwind) const IP_SIZE: u64 = 4;
pub(in crate::unwind) const ENTRY_SIZE: usize = 6;

/// The meaning of an entry's fields. Bits 0 to 3 name the anchor's base, 4 to 7 that of the saved
/// frame pointer, and the type starts at bit 8.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(in crate::unwind) enum Layout {
    /// Up to 6.2: two bits of type, then `end`.
    End,
    /// 6.3: two bits of type, then `signal` and `end`.
    SignalEnd,
    /// From 6.4: three bits of type, then `signal`.
    Typed,
    /// The same, after "objtool/x86: Reorder ORC register numbering".
    Renumbered,
}

/// What is known of the stack at an instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::unwind) enum Rule {
    /// Nothing.
    Undefined,
    /// There is no caller.
    Bottom,
    /// One of those two: before 6.4, `UNWIND_HINT_EMPTY` stands for both.
    Empty,
    /// There is a caller.
    Step(Step),
}

/// The way to the next frame.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::unwind) struct Step {
    pub anchor: Anchor,
    pub saved: Saved,
    pub bp: SavedBp,
    /// Whether the next frame was interrupted before an instruction, not left after one.
    pub signal: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::unwind) enum Anchor {
    /// A register, by its index in [`Registers::general`], plus an offset.
    Register(usize, i16),
    /// The word on top of the stack plus an offset: the code has switched stacks.
    OldStack(i16),
    /// The word at an offset from the frame pointer: the code has realigned its stack.
    Realigned(i16),
}

/// What lies at the anchor.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::unwind) enum Saved {
    /// The caller's stack, with the return address just below.
    Call,
    /// A `struct pt_regs`.
    Registers,
    /// The five words that `iret` pops.
    Iret,
}

/// Where the caller's frame pointer is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(in crate::unwind) enum SavedBp {
    Unchanged,
    FromAnchor(i16),
    FromBp(i16),
}

impl Layout {
    /// Tells the layout of a `.orc_unwind` in any order.
    ///
    /// Every function starts with "a call, anchored 8 bytes above the stack pointer", so most
    /// entries with that offset say so, and how they encode it shows the layout.
    pub fn detect(table: &[u8]) -> Option<Self> {
        let entries = || table.as_chunks().0.iter().map(|&entry| split(entry));
        let starts = || entries().filter(|&(sp_offset, ..)| sp_offset == 8);
        let most_spell =
            |fields| starts().filter(|it| it.2 == fields).count() > starts().count() / 2;
        if most_spell(0x005) {
            let has_bit_11 = entries().any(|(.., fields)| fields & 0x800 != 0);
            Some(if has_bit_11 { Self::SignalEnd } else { Self::End })
        } else if most_spell(0x205) {
            Some(Self::Typed)
        } else {
            most_spell(0x203).then_some(Self::Renumbered)
        }
    }

    /// The rule at `address`, or `None` if the tables cannot be read.
    ///
    /// The guest's copy is sorted even where the image's is not, as before 5.6.
    pub fn find(
        self,
        memory: &impl VirtualMemory,
        tables: OrcTables,
        address: u64,
    ) -> Option<Rule> {
        let (mut low, mut high) = (0, u64::from(tables.count));
        while low < high {
            let middle = low.midpoint(high);
            let slot = tables.ips + middle * IP_SIZE;
            let distance = memory.read_u32(slot)?.cast_signed();
            if slot.0.wrapping_add_signed(distance.into()) <= address {
                low = middle + 1;
            } else {
                high = middle;
            }
        }
        let Some(index) = low.checked_sub(1) else { return Some(Rule::Undefined) };
        let mut entry = [0; ENTRY_SIZE];
        memory.read(tables.entries + index * ENTRY_SIZE as u64, &mut entry)?;
        Some(self.decode(entry).unwrap_or(Rule::Undefined))
    }

    fn decode(self, entry: [u8; ENTRY_SIZE]) -> Option<Rule> {
        let (sp_offset, bp_offset, fields) = split(entry);
        let (sp_base, bp_base) = (fields & 0xf, fields >> 4 & 0xf);
        let bit = |number: u16| fields >> number & 1 != 0;
        let (kind, signal) = match (self, fields >> 8 & 7) {
            (Self::End, _) if sp_base == 0 => return bit(10).then_some(Rule::Empty),
            (Self::SignalEnd, _) if sp_base == 0 => return bit(11).then_some(Rule::Empty),
            (Self::End, kind) => (kind & 3, kind & 3 != 0),
            (Self::SignalEnd, kind) => (kind & 3, bit(10)),
            (_, 1) => return Some(Rule::Bottom),
            (_, kind) => (kind.checked_sub(2)?, bit(11)),
        };
        let saved = *[Saved::Call, Saved::Registers, Saved::Iret].get(usize::from(kind))?;
        let bp = match (bp_base, self == Self::Renumbered) {
            (0, _) => SavedBp::Unchanged,
            (1, false) | (8, true) => SavedBp::FromAnchor(bp_offset),
            (4, _) => SavedBp::FromBp(bp_offset),
            _ => return None,
        };
        Some(Rule::Step(Step { anchor: self.anchor(sp_base, sp_offset)?, saved, bp, signal }))
    }

    fn anchor(self, base: u16, offset: i16) -> Option<Anchor> {
        let register = match (base, self == Self::Renumbered) {
            (10, false) | (1, true) => Registers::AX,
            (2, _) => Registers::DX,
            (3, false) | (5, true) => Registers::DI,
            (4, _) => Registers::BP,
            (5, false) | (3, true) => Registers::SP,
            (6, _) => 10,
            (7, _) => 13,
            (8, false) | (10, true) => return Some(Anchor::Realigned(offset)),
            (9, _) => return Some(Anchor::OldStack(offset)),
            _ => return None,
        };
        Some(Anchor::Register(register, offset))
    }
}

fn split([a, b, c, d, e, f]: [u8; ENTRY_SIZE]) -> (i16, i16, u16) {
    (i16::from_le_bytes([a, b]), i16::from_le_bytes([c, d]), u16::from_le_bytes([e, f]))
}
