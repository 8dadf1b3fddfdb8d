//! A PC without firmware: KVM's APICs, PIC and PIT, hardware-reduced ACPI, and a kernel that
//! starts in long mode.

mod acpi;
mod boot;
mod cpu;
pub(crate) mod cpuid;
mod idt;
mod instruction;
pub(crate) mod layout;
mod long_mode;
pub(crate) mod pmu;
mod snapshot;
mod step;
mod trap;
mod vm;

pub(crate) use boot::load;
pub use cpu::Cpu;
pub use cpuid::has_hardware_virtualization;
pub(crate) use layout::ram_banks;
pub use snapshot::Snapshot;
pub(crate) use step::Stepper;
pub(crate) use trap::{Hit, Purpose, Traps, Unfit};
pub use vm::{MAX_CPUS, check_kvm};
pub(crate) use vm::{clock_hz, create_vcpus, create_vm, open_kvm};
