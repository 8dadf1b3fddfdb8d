//! The VMM's arm64 vCPU. `x86_64.rs` has the same names.

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::arm64::Register;
pub(super) use tprof_introspect::unwind::arm64::Registers;
use tprof_machine::Cpu;

use crate::capture::{Architecture, Arm64, Arm64Register, Guest, GuestMemory};

pub(super) type Host = Arm64;

/// A return pops nothing: it leaves the stack pointer as it was at the function's entry.
pub(super) const RETURN_RISE: u64 = 8;

pub(super) fn code_bits(cpu: &mut Cpu) -> u32 {
    if cpu.is_in_aarch32() { 32 } else { 64 }
}

pub(super) fn register(cpu: &mut Cpu, register: Arm64Register) -> Option<u64> {
    Some(match register {
        Arm64Register::Walk(Register::X(number)) => cpu.general(number),
        Arm64Register::Walk(Register::SpEl0) => cpu.sp_el0(),
        Arm64Register::Walk(Register::Elr) => cpu.elr_el1(),
        Arm64Register::Walk(Register::Spsr) => cpu.spsr_el1(),
        Arm64Register::Pstate => cpu.pstate(),
        Arm64Register::Tpidr => cpu.tpidr_el1(),
        Arm64Register::Vbar => cpu.vectors().0,
    })
}

pub(super) fn sp(registers: &Registers) -> u64 {
    registers.sp
}

/// At the entry to Linux's handler of page faults: the saved registers, and the address.
pub(super) fn page_fault(cpu: &mut Cpu) -> (VirtAddr, u64) {
    (VirtAddr(cpu.general(2)), cpu.general(0))
}

/// A breakpoint changes no code, so a walk may start on it.
pub(super) fn caller(_: Registers, _: &mut Cpu) -> Option<Registers> {
    None
}

/// Whether Linux may have called a function at its final address. It makes no exit that tells.
pub(super) fn may_have_started_linux(_: &mut Cpu) -> bool {
    true
}

/// Looks for Linux now. Under page-table isolation, no register points into it while user code
/// runs, so a sample may be unable to.
pub(super) fn locate_kernel(guest: &Guest, cpu: &mut Cpu) {
    if guest.known_bias().is_none() {
        Host::bias(guest, &cpu.ram().through(cpu.paging()), cpu);
    }
}
