//! The registers that an interrupt, exception or system call leaves on the stack.

use super::Registers;
use crate::memory::{VirtualMemory, words};

/// The start of `struct pt_regs` (arch/x86/include/asm/ptrace.h), as indices of
/// [`Registers::general`]. `orig_ax` and an iret frame follow.
const PT_REGS: [usize; 15] = [15, 14, 13, 12, 6, 3, 11, 10, 9, 8, 0, 2, 1, 4, 5];
pub(super) const DI_IN_PT_REGS: u64 = 14 * 8;
const IRET_IN_PT_REGS: u64 = 16 * 8;

// Linux's selectors (arch/x86/include/asm/segment.h).
const KERNEL_CS: u64 = 0x10;
const KERNEL_DS: u64 = 0x18;
const USER32_CS: u64 = 0x23;
const USER_DS: u64 = 0x2b;
const USER_CS: u64 = 0x33;

/// The code that was running when the kernel was entered.
pub(super) struct Interrupted {
    pub registers: Registers,
    pub is_user: bool,
}

impl Interrupted {
    /// Reads an iret frame, if the selectors show that it is one. It lacks most registers, which
    /// are taken from `current`.
    pub fn from_iret(memory: &impl VirtualMemory, at: u64, current: &Registers) -> Option<Self> {
        let [ip, cs, _flags, sp, ss] = words(memory, at)?;
        // FRED keeps other state above the selectors.
        let is_user = match (cs & 0xffff, ss & 0xffff) {
            (KERNEL_CS, 0 | KERNEL_DS) => false,
            (USER_CS | USER32_CS, USER_DS) => true,
            _ => return None,
        };
        let mut registers = Registers { ip, is_32_bit: cs & 0xffff == USER32_CS, ..*current };
        registers.general[Registers::SP] = sp;
        Some(Self { registers, is_user })
    }

    /// Reads a `struct pt_regs`, if the selectors show that it is one.
    pub fn from_pt_regs(memory: &impl VirtualMemory, at: u64) -> Option<Self> {
        let values: [u64; PT_REGS.len()] = words(memory, at)?;
        let mut registers = Registers::default();
        for (index, value) in PT_REGS.into_iter().zip(values) {
            registers.general[index] = value;
        }
        Self::from_iret(memory, at.wrapping_add(IRET_IN_PT_REGS), &registers)
    }
}
