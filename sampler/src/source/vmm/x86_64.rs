//! The VMM's x86-64 vCPU. `aarch64.rs` has the same names.

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::os::linux::entry;
pub(super) use tprof_introspect::unwind::x86_64::Registers;
use tprof_machine::Cpu;

use crate::capture::{Guest, X86_64, X86Register};

pub(super) type Host = X86_64;

/// What must be added to the stack pointer after a return, for it to be above the one at the
/// function's entry.
pub(super) const RETURN_RISE: u64 = 0;

pub(super) fn code_bits(cpu: &mut Cpu) -> u32 {
    cpu.bitness()
}

pub(super) fn register(cpu: &mut Cpu, register: X86Register) -> Option<u64> {
    match register {
        X86Register::GsBase => Some(cpu.gs_base()),
        X86Register::KernelGsBase => cpu.kernel_gs_base(),
    }
}

pub(super) fn sp(registers: &Registers) -> u64 {
    registers.general[Registers::SP]
}

/// At the entry to Linux's handler of page faults: the saved registers, and the address.
pub(super) fn page_fault(cpu: &mut Cpu) -> (VirtAddr, u64) {
    let [saved, _, address] = cpu.registers().arguments();
    (VirtAddr(saved), address)
}

/// At a function's entry, the caller's registers, if a breakpoint would mislead a walk from here.
pub(super) fn caller(registers: Registers, cpu: &mut Cpu) -> Option<Registers> {
    entry::caller(&cpu.memory(), registers)
}

/// Whether Linux may have called a function at its final address. It enables SYSCALL before that,
/// just after the exit of [`tprof_machine::Config::exits_on_efer_read`].
pub(super) fn may_have_started_linux(cpu: &mut Cpu) -> bool {
    cpu.is_syscall_enabled()
}

/// Any sample can find the kernel, so there is no need to look for it earlier.
pub(super) fn locate_kernel(_: &Guest, _: &mut Cpu) {}
