//! A probe on x86-64.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::entry;
use tprof_introspect::os::linux::{Reader, Task};
pub(crate) use tprof_introspect::paging::x86_64::AddressSpace;
use tprof_introspect::paging::x86_64::Paging;
use tprof_introspect::unwind::arm64::Register;
pub(crate) use tprof_introspect::unwind::x86_64::{KernelWalker, Registers};
use tprof_machine::Cpu;

use crate::Guest;
use crate::ring::Code;

/// What a walk starts from.
pub(crate) type Thread = Registers;

/// What must be added to the stack pointer after a return, for it to be above the one at the
/// function's entry.
pub(crate) const RETURN_RISE: u64 = 0;

/// Linux's real-mode code lies below this, and a bzImage is loaded here.
const HIGH_MEMORY: u64 = 1 << 20;

pub(crate) fn sp(registers: &Registers) -> u64 {
    registers.general[Registers::SP]
}

pub(crate) fn thread(registers: Registers, _: &mut Cpu) -> Thread {
    registers
}

/// Only arm64's walks ask for one.
pub(crate) fn register(_: &mut Cpu, _: Register) -> Option<u64> {
    None
}

/// Whether it runs code whose callers cannot be found.
pub(crate) fn is_flat(_: &mut Cpu) -> bool {
    false
}

/// The width of the code that it runs, if that is narrower than 64 bits.
pub(crate) fn x86_bits(cpu: &mut Cpu) -> Option<u32> {
    Some(cpu.bitness()).filter(|&bits| bits < 64)
}

/// At a function's entry, its first argument.
pub(crate) fn argument(cpu: &mut Cpu) -> VirtAddr {
    VirtAddr(cpu.registers().arguments()[0])
}

/// At the entry to Linux's handler of page faults: the saved registers, and the address.
pub(crate) fn page_fault(cpu: &mut Cpu) -> (VirtAddr, u64) {
    let [saved, _, address] = cpu.registers().arguments();
    (VirtAddr(saved), address)
}

/// At a function's entry, the caller's registers, if a breakpoint would mislead a walk from here.
pub(crate) fn caller(registers: Registers, cpu: &mut Cpu) -> Option<Registers> {
    entry::caller(&cpu.memory(), registers)
}

/// The tables that would map all of Linux, if those in use may not.
pub(crate) fn paging_without_isolation(cpu: &mut Cpu) -> Option<Paging> {
    cpu.paging_without_isolation()
}

/// How far Linux has moved.
pub(crate) fn bias(guest: &Guest, memory: &impl VirtualMemory, _: &mut Cpu) -> Option<u64> {
    guest.bias(memory)
}

/// Looks for Linux now, if it could not be found from every sample.
pub(crate) fn locate(_: &Guest, _: &mut Cpu) {}

/// What Linux runs at `ip`, if that is outside its usual places.
pub(crate) fn special_code(guest: &Guest, ip: VirtAddr, cpu: &mut Cpu) -> Option<Option<Code>> {
    if guest.os.unwind_rules()?.may_be_code(ip) {
        return None;
    }
    // A bzImage in which we found no kernel may be anything.
    if ip.0.cast_signed() < 0 || guest.text.is_empty() {
        return Some(None);
    }
    // Linux runs at low addresses only on its way up, and maps them only for that.
    let memory = cpu.memory();
    Some(guest.early_image(&memory, ip).or_else(|| match ip.0 < HIGH_MEMORY {
        true => guest.known_bias().and(memory.read_u8(ip)).map(|_| Code::Trampoline),
        false => guest.is_unpacking(&memory).then_some(Code::Decompressor),
    }))
}

/// Finds the task that one vCPU runs.
#[derive(Default)]
pub(crate) struct Current {
    /// Where Linux last had this CPU's own variables.
    per_cpu_base: Option<VirtAddr>,
}

impl Current {
    pub(crate) fn task(
        &mut self,
        reader: &mut Reader,
        memory: &impl VirtualMemory,
        bias: u64,
        cpu: &mut Cpu,
    ) -> Option<Task> {
        self.per_cpu_base = cpu.per_cpu_base(self.per_cpu_base);
        reader.task(memory, bias, self.per_cpu_base?)
    }
}
