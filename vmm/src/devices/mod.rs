//! The devices that KVM does not provide. Each architecture's `board` gives them their addresses.

pub(crate) mod disk;
pub(crate) mod mailbox;
#[cfg(target_arch = "x86_64")]
pub(crate) mod pci;
mod uart;
pub(crate) mod virtio;

use tprof_introspect::memory::VirtAddr;

pub(crate) use self::uart::{Role, Uart};
use crate::{Stop, arch};

/// What an exit asks of the vCPU that made it.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Effect {
    None,
    /// Serve the mailbox request at this address.
    Call(VirtAddr),
    /// It has made a single step.
    Stepped,
    /// Something that only its architecture knows.
    Cpu(arch::Request),
    Stop(Stop),
    /// Nothing can be done about it.
    Unhandled,
}

/// Fills `data` from `registers`, with zeros past their end.
pub(crate) fn read_bytes(registers: &[u8], offset: usize, data: &mut [u8]) {
    let mut bytes = registers.iter().skip(offset);
    data.fill_with(|| bytes.next().copied().unwrap_or(0));
}
