//! Linux's `struct pt_regs`, in which an exception saves the registers of what it interrupts.
//!
//! It begins with X0 to X30, SP, PC and PSTATE, and has a frame record near its end, which the
//! handler's own records lead to (`kernel_entry` in arch/arm64/kernel/entry.S). For kernel code
//! that record holds the saved X29 and PC, or from Linux 6.13 zeros. At the bottom of a task's
//! stack it holds zeros.

use super::{Aarch32, Registers};
use crate::memory::{VirtAddr, VirtualMemory, words};

pub(super) const FP: u64 = 29 * 8;
pub(super) const LR: u64 = 30 * 8;
pub(super) const SP: u64 = 31 * 8;
const PC: u64 = 32 * 8;
/// Where the record is. The struct is aligned to 16 bytes, so a record's address tells which.
const RECORD: [u64; 2] = [304, 296];
/// The struct ends no further than this from its record.
const TAIL: u64 = 64;
/// PSTATE.M, and three of its values.
const MODE: u64 = 0x1f;
const EL0: u64 = 0;
const EL1: u64 = 5;
const EL0_AARCH32: u64 = 0x10;

/// What an exception has interrupted.
pub(super) enum Interrupted {
    /// With the address of the struct, if it has been filled in.
    Kernel {
        registers: Registers,
        saved_at: Option<u64>,
    },
    User(Registers, Option<Aarch32>),
}

impl Interrupted {
    /// The code that had `registers`, and `state` in PSTATE.
    pub fn new(registers: Registers, state: u64, saved_at: Option<u64>) -> Option<Self> {
        match (state & MODE, registers.ip.cast_signed()) {
            (EL0, 1..) => Some(Self::User(registers, None)),
            // A 32-bit program keeps its stack and frame pointers in other registers.
            (EL0_AARCH32, 1..) => {
                Some(Self::User(Registers { ip: registers.ip, ..Registers::default() }, None))
            }
            (EL1, ..0) => Some(Self::Kernel { registers, saved_at }),
            _ => None,
        }
    }

    /// Reads the struct that starts at `start`.
    pub fn at(memory: &impl VirtualMemory, start: u64) -> Option<Self> {
        let [fp, lr, sp, ip, state] = words(memory, start.wrapping_add(FP))?;
        let mut it = Self::new(Registers { ip, sp, fp, lr }, state, Some(start))?;
        if let (Self::User(_, aarch32), EL0_AARCH32) = (&mut it, state & MODE) {
            let x = |number| memory.read_u64(VirtAddr(start) + 8 * u64::from(number));
            *aarch32 = Aarch32::new(ip, state, x);
        }
        Some(it)
    }

    /// Reads the struct around the record that is at `record` and holds `[fp, lr]`, if there is
    /// one.
    ///
    /// What an earlier exception left on the stack is told by its PC. But a handler may change the
    /// PC, as those of kprobes do, so it is not compared where entry code made the record.
    pub fn around(
        memory: &impl VirtualMemory,
        record: u64,
        [fp, lr]: [u64; 2],
        is_entry: bool,
    ) -> Option<Self> {
        let start = record.wrapping_sub(RECORD[usize::from(!record.is_multiple_of(16))]);
        let is_blank = [fp, lr] == [0; 2];
        if !is_blank && !is_entry && memory.read_u64(VirtAddr(start) + PC)? != lr {
            return None;
        }
        Self::at(memory, start).filter(|it| match it {
            Self::User(..) => is_blank,
            Self::Kernel { registers, .. } => {
                let is_just_below = (16..=TAIL).contains(&registers.sp.wrapping_sub(record));
                is_just_below && (is_blank || registers.fp == fp)
            }
        })
    }
}

impl Registers {
    /// Reads Linux's `struct pt_regs`, if one is `at`. Also gives whether it is of user code.
    pub fn from_pt_regs(memory: &impl VirtualMemory, at: VirtAddr) -> Option<(Self, bool)> {
        Some(match Interrupted::at(memory, at.0)? {
            Interrupted::Kernel { registers, .. } => (registers, false),
            Interrupted::User(registers, _) => (registers, true),
        })
    }
}
