//! Stack walks: those of x86-64 here, and those of AArch64 in [`arm64`].
//!
//! [`Rules`] are what a kernel's image says about its stacks, and a [`KernelWalker`] applies them
//! to a stopped vCPU. Linux describes nearly every instruction in its ORC tables, entry code and
//! stack switches included. Kernels without them, and code made at run time, are walked by frame
//! pointers. Where neither holds, as in the thunks that guard against speculation, a word on the
//! stack is believed only if it points just past a call. Tracers replace return addresses and
//! run code out of its place, and a walk undoes both.
//!
//! The guest can write anything to its stacks and tables. A walk may then be wrong, but it is
//! short, and one that loses its way says so with [`End::Cut`].

pub mod arm64;
mod cursor;
mod instructions;
pub(crate) mod lookahead;
mod orc;
mod rules;
mod saved;
#[cfg(test)]
mod tests;
mod trampolines;
mod walker;

pub(crate) use instructions::follows_call;
pub use rules::Rules;
pub use walker::{Code, End, KernelWalker, KprobeSlot, Visitor};

use crate::memory::{VirtAddr, VirtualMemory};

/// The most frames that a walk gives, of the kernel and of user code each.
pub const MAX_FRAMES: usize = 256;

/// An x86-64 CPU's general registers.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Registers {
    /// The instruction pointer.
    pub ip: u64,
    /// In DWARF's order: rax, rdx, rcx, rbx, rsi, rdi, rbp, rsp, then r8 to r15.
    pub general: [u64; 16],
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

    /// Reads Linux's `struct pt_regs`, if that is what is `at`. Also gives whether it is of user
    /// code.
    pub fn from_pt_regs(memory: &impl VirtualMemory, at: VirtAddr) -> Option<(Self, bool)> {
        saved::Interrupted::from_pt_regs(memory, at.0).map(|it| (it.registers, it.is_user))
    }
}

/// A place on a stack.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Frame {
    /// Where the code was interrupted, or will return to.
    pub address: VirtAddr,
    /// Whether it is a return address. If so, the call is the byte before it.
    pub is_return: bool,
}

impl Frame {
    /// An address within the instruction that this frame was running.
    #[inline]
    pub fn instruction(self) -> VirtAddr {
        VirtAddr(self.address.0.wrapping_sub(self.is_return.into()))
    }
}

/// Where a module's ORC tables are in the guest's memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct OrcTables {
    /// `.orc_unwind_ip`.
    pub ips: VirtAddr,
    /// `.orc_unwind`.
    pub entries: VirtAddr,
    /// The length of both.
    pub count: u32,
}
