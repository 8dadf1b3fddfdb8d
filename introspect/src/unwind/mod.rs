//! Stack walks.

use crate::memory::VirtAddr;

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
