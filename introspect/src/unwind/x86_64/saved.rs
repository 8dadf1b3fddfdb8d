//! The registers that an interrupt, exception or system call leaves on the stack.

use super::Registers;
use crate::memory::{VirtualMemory, words};

/// The start of `struct pt_regs` (arch/x86/include/asm/ptrace.h), as indices of
/// [`Registers::general`]. `orig_ax` and an iret frame follow.
const PT_REGS: [usize; 15] = [15, 14, 13, 12, 6, 3, 11, 10, 9, 8, 0, 2, 1, 4, 5];
pub(super) const DI_IN_PT_REGS: u64 = 14 * 8;
const IRET_IN_PT_REGS: u64 = 16 * 8;

/// The same of FreeBSD's `struct trapframe` (sys/x86/include/frame.h).
const TRAPFRAME: [usize; 15] = [5, 4, 1, 2, 8, 9, 0, 3, 6, 10, 11, 12, 13, 14, 15];
pub(super) const IRET_IN_TRAPFRAME: u64 = 19 * 8;
pub(super) const TRAPFRAME_SIZE: u64 = IRET_IN_TRAPFRAME + 5 * 8;

/// A kernel's segment selectors.
pub(super) struct Selectors {
    kernel_cs: u64,
    kernel_ds: u64,
    user32_cs: u64,
    user_ds: u64,
    user_cs: u64,
}

/// From arch/x86/include/asm/segment.h.
pub(super) const LINUX: Selectors =
    Selectors { kernel_cs: 0x10, kernel_ds: 0x18, user32_cs: 0x23, user_ds: 0x2b, user_cs: 0x33 };
/// From sys/x86/include/segments.h.
pub(super) const FREEBSD: Selectors =
    Selectors { kernel_cs: 0x20, kernel_ds: 0x28, user32_cs: 0x33, user_ds: 0x3b, user_cs: 0x43 };

/// The code that was running when the kernel was entered.
pub(super) struct Interrupted {
    pub registers: Registers,
    pub is_user: bool,
}

impl Interrupted {
    /// Reads an iret frame, if the selectors show that it is one. It lacks most registers, which
    /// are taken from `current`.
    pub fn from_iret(
        memory: &impl VirtualMemory,
        at: u64,
        current: &Registers,
        known: &Selectors,
    ) -> Option<Self> {
        let [ip, cs, _flags, sp, ss] = words(memory, at)?;
        // FRED keeps other state above the selectors.
        let (cs, ss) = (cs & 0xffff, ss & 0xffff);
        let is_user = (cs == known.user_cs || cs == known.user32_cs) && ss == known.user_ds;
        if !(is_user || cs == known.kernel_cs && (ss == 0 || ss == known.kernel_ds)) {
            return None;
        }
        let mut registers = Registers { ip, is_32_bit: cs == known.user32_cs, ..*current };
        registers.general[Registers::SP] = sp;
        Some(Self { registers, is_user })
    }

    /// Reads a `struct pt_regs`, if the selectors show that it is one.
    pub fn from_pt_regs(memory: &impl VirtualMemory, at: u64) -> Option<Self> {
        let registers = general_registers(memory, at, PT_REGS)?;
        Self::from_iret(memory, at.wrapping_add(IRET_IN_PT_REGS), &registers, &LINUX)
    }

    /// Likewise, a `struct trapframe`.
    pub fn from_trapframe(memory: &impl VirtualMemory, at: u64) -> Option<Self> {
        let registers = general_registers(memory, at, TRAPFRAME)?;
        Self::from_iret(memory, at.wrapping_add(IRET_IN_TRAPFRAME), &registers, &FREEBSD)
    }
}

fn general_registers(
    memory: &impl VirtualMemory,
    at: u64,
    order: [usize; 15],
) -> Option<Registers> {
    let values: [u64; 15] = words(memory, at)?;
    let mut registers = Registers::default();
    for (index, value) in order.into_iter().zip(values) {
        registers.general[index] = value;
    }
    Some(registers)
}
