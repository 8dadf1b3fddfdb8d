//! An Arm machine without firmware: KVM's GIC, timer and PSCI, a device tree, and a kernel that
//! starts at EL1 with its MMU off. "Arm ARM" is the Architecture Reference Manual for A-profile.

mod board;
mod boot;
pub(crate) mod cpu;
pub(crate) mod debug;
mod device_tree;
mod exception;
mod exit;
mod gic;
mod layout;
mod perf;
pub(crate) mod pmu;
pub(crate) mod register;
mod vm;

pub(crate) use board::Devices;
pub(crate) use boot::load;
pub use cpu::Cpu;
pub(crate) use debug::Breakpoints;
/// A debug exception. While we ask for any kind, all come to us, the guest's own too.
pub(crate) use exception::Syndrome as Request;
pub(crate) use exit::{decode, find_trap, serve};
pub(crate) use layout::ram_banks;
pub(crate) use perf::guest_interrupt_pc;
pub use perf::ring_tells_mode;
pub(crate) use tprof_introspect::paging::arm::AddressSpace;
pub use tprof_introspect::unwind::arm64::Registers;
pub use vm::MAX_CPUS;
pub(crate) use vm::{NEEDED_CAPS, clock_hz, create};

/// On Arm there is no other kind of KVM.
pub fn has_hardware_virtualization() -> bool {
    true
}
