//! A PC without firmware: KVM's APICs, PIC and PIT, hardware-reduced ACPI, and a kernel that
//! starts in long mode.

mod acpi;
mod board;
mod boot;
mod breakpoints;
pub(crate) mod cpu;
mod cpuid;
mod emulate;
mod exit;
mod fw_cfg;
pub(crate) mod idt;
pub(crate) mod instruction;
mod layout;
mod long_mode;
mod msr_filter;
mod perf;
pub(crate) mod pmu;
mod request;
mod rtc;
pub(crate) mod trap;
mod vm;

pub(crate) use board::Devices;
pub(crate) use boot::{load, premap_ram};
pub(crate) use breakpoints::Breakpoints;
pub use cpu::Cpu;
pub use cpuid::has_hardware_virtualization;
pub(crate) use exit::{decode, find_trap, serve};
pub(crate) use layout::ram_banks;
pub(crate) use perf::guest_interrupt_pc;
pub use perf::ring_tells_mode;
pub(crate) use request::Request;
pub(crate) use tprof_introspect::paging::x86_64::AddressSpace;
pub(crate) use trap::Traps;
pub use vm::MAX_CPUS;
pub(crate) use vm::{NEEDED_CAPS, clock_hz, create};
