//! Kernel stack walks, with a `KernelWalker` for each of [`x86_64`] and [`arm64`].
//!
//! [`Rules`] are what a kernel's image says about its stacks, and a walker applies them to a
//! stopped vCPU. Tracers replace return addresses and run code out of line, and a walk undoes both.
//!
//! The guest can write anything to its stacks and tables. A walk may then be wrong, but it is
//! short, and one that loses its way says so with [`End::Cut`].

pub mod arm64;
mod rules;
mod spans;
mod trampolines;
mod visitor;
pub mod x86_64;

pub use rules::Rules;
pub use visitor::{Code, End, KprobeSlot, Visitor};

use crate::memory::VirtAddr;

/// The most frames that a walk gives, of the kernel and of user code each.
pub const MAX_FRAMES: usize = 256;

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
