//! The VMM's arm64 vCPU. `x86_64.rs` has the same names.

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::paging::arm::Paging;
use tprof_introspect::unwind::arm64::Register;
pub(super) use tprof_introspect::unwind::arm64::Registers;
use tprof_machine::{Cpu, Ram};

use crate::capture::{Architecture, Arm64, Arm64Register, Guest, GuestMemory, Vcpu};

pub(super) type Host = Arm64;

/// A return pops nothing: it leaves the stack pointer as it was at the function's entry.
pub(super) const RETURN_RISE: u64 = 8;

impl Vcpu for Cpu {
    type Arch = Host;
    type Memory = Ram;

    fn ip(&mut self) -> VirtAddr {
        Cpu::ip(self)
    }

    fn is_user(&mut self) -> bool {
        Cpu::is_user(self)
    }

    fn code_bits(&mut self) -> u32 {
        if self.is_in_aarch32() { 32 } else { 64 }
    }

    fn has_aarch32_kernel(&self) -> bool {
        self.is_32_bit()
    }

    fn registers(&mut self) -> Registers {
        Cpu::registers(self)
    }

    fn register(&mut self, register: Arm64Register) -> Option<u64> {
        Some(match register {
            Arm64Register::Walk(Register::X(number)) => self.general(number),
            Arm64Register::Walk(Register::SpEl0) => self.sp_el0(),
            Arm64Register::Walk(Register::Elr) => self.elr_el1(),
            Arm64Register::Walk(Register::Spsr) => self.spsr_el1(),
            Arm64Register::Tpidr => self.tpidr_el1(),
            Arm64Register::Vbar => self.vectors().0,
        })
    }

    fn paging(&mut self) -> Paging {
        Cpu::paging(self)
    }

    fn guest_memory(&self) -> Ram {
        self.ram()
    }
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
