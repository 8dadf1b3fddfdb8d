//! Stacks of x86-64.
//!
//! Linux describes nearly every instruction in its ORC tables, entry code and stack switches
//! included. Kernels without them, and code made at run time, are walked by frame pointers. Where
//! neither applies, as in the thunks that guard against speculation, a word on the stack is taken
//! for a return address only if it points just past a call.

pub mod calls;
mod cursor;
mod freebsd;
mod instructions;
pub(crate) mod lookahead;
pub(super) mod orc;
mod saved;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(test)]
mod tests;
mod walker;

pub(crate) use instructions::{MAX_CALL_LENGTH, ends_with_call, follows_call};
pub use walker::KernelWalker;

use crate::memory::{VirtAddr, VirtualMemory, words};

/// Why a walk stopped.
type End = super::End<Registers>;

/// An x86-64 CPU's general registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// The instruction pointer.
    pub ip: u64,
    /// In DWARF's order: rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, then r8 to r15.
    pub general: [u64; 16],
    /// Whether they are known to be of a 32-bit program.
    pub is_32_bit: bool,
}

impl Registers {
    /// The frame pointer's index in `general`.
    pub const BP: usize = 6;
    /// The stack pointer's.
    pub const SP: usize = 7;

    const AX: usize = 0;
    const DX: usize = 1;
    const CX: usize = 2;
    const SI: usize = 4;
    const DI: usize = 5;

    /// At a function's entry, its first three arguments in the System V ABI.
    pub fn arguments(&self) -> [u64; 3] {
        [Self::DI, Self::SI, Self::DX].map(|index| self.general[index])
    }

    /// Those of a Linux thread that is switched out, from the address of its `thread.sp`. That
    /// points at a `struct inactive_task_frame` (arch/x86/include/asm/switch_to.h).
    pub fn of_switched_out(memory: &impl VirtualMemory, context: VirtAddr) -> Option<Self> {
        const SAVED: [usize; 6] = [15, 14, 13, 12, 3, Registers::BP];
        let frame = memory.read_u64(context)?;
        let [saved @ .., ip]: [u64; 7] = words(memory, frame)?;
        let mut registers = Self { ip, ..Self::default() };
        for (index, value) in SAVED.into_iter().zip(saved) {
            registers.general[index] = value;
        }
        registers.general[Self::SP] = frame.wrapping_add(7 * 8);
        Some(registers)
    }

    /// Reads Linux's `struct pt_regs`, if that is what is `at`. Also gives whether it is of user
    /// code.
    pub fn from_pt_regs(memory: &impl VirtualMemory, at: VirtAddr) -> Option<(Self, bool)> {
        saved::Interrupted::from_pt_regs(memory, at.0).map(|it| (it.registers, it.is_user))
    }
}
