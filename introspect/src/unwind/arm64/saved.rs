//! Linux's `struct pt_regs`, in which an exception saves the registers of what it interrupts.
//!
//! It begins with X0 to X30, SP, PC and PSTATE, and has a frame record near its end, which the
//! handler's own records lead to (`kernel_entry` in arch/arm64/kernel/entry.S). For kernel code that
//! record holds the saved X29 and PC, or from Linux 6.13 zeros. At the bottom of a task's stack it
//! holds zeros.

use super::Registers;
use crate::memory::{VirtAddr, VirtualMemory};

const FP: u64 = 29 * 8;
const PC: u64 = 32 * 8;
/// Where the record is. The struct is aligned to 16 bytes, so a record's address tells which.
const RECORD: [u64; 2] = [304, 296];
/// The struct ends no further than this from its record.
const TAIL: u64 = 64;
/// PSTATE.M, and two of its values.
const MODE: u64 = 0x1f;
const EL0: u64 = 0;
const EL1: u64 = 5;

/// What an exception has interrupted.
pub(super) enum Interrupted {
    Kernel(Registers),
    User(Registers),
}

impl Interrupted {
    /// Where the struct would start that has its record at `record`.
    pub fn start(record: u64) -> u64 {
        record.wrapping_sub(RECORD[usize::from(!record.is_multiple_of(16))])
    }

    /// Reads the struct around the record that is at `record` and holds `[fp, lr]`, if there is one.
    pub fn around(memory: &impl VirtualMemory, record: u64, [fp, lr]: [u64; 2]) -> Option<Self> {
        let (start, is_blank) = (VirtAddr(Self::start(record)), [fp, lr] == [0; 2]);
        if !is_blank && memory.read_u64(start + PC)? != lr {
            return None;
        }
        match Registers::from_pt_regs(memory, start)? {
            (registers, true) => is_blank.then_some(Self::User(registers)),
            (registers, false) => {
                let is_just_below = (16..=TAIL).contains(&registers.sp.wrapping_sub(record));
                (is_just_below && (is_blank || registers.fp == fp))
                    .then_some(Self::Kernel(registers))
            }
        }
    }
}

impl Registers {
    /// Reads Linux's `struct pt_regs`, if one of 64-bit code is `at`. Also gives whether it is of
    /// user code.
    pub fn from_pt_regs(memory: &impl VirtualMemory, at: VirtAddr) -> Option<(Self, bool)> {
        let [fp, lr, sp, ip, state] = words(memory, (at + FP).0)?;
        let is_user = match (state & MODE, ip.cast_signed()) {
            (EL0, 1..) => true,
            (EL1, ..0) => false,
            _ => return None,
        };
        Some((Self { ip, sp, fp, lr }, is_user))
    }
}

pub(super) fn words<const N: usize>(memory: &impl VirtualMemory, at: u64) -> Option<[u64; N]> {
    let mut bytes = [[0; 8]; N];
    memory.read(VirtAddr(at), bytes.as_flattened_mut())?;
    Some(bytes.map(u64::from_le_bytes))
}
