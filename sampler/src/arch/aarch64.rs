//! A probe on arm64.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::{Reader, Task};
pub(crate) use tprof_introspect::paging::arm::AddressSpace;
use tprof_introspect::paging::arm::Paging;
use tprof_introspect::unwind::arm64::Register;
pub(crate) use tprof_introspect::unwind::arm64::{KernelWalker, Registers, Thread};
use tprof_machine::Cpu;

use crate::Guest;
use crate::ring::Code;

/// A return pops nothing: it leaves the stack pointer as it was at the function's entry.
pub(crate) const RETURN_RISE: u64 = 8;
/// 32-bit Linux keeps its modules in this much below its image, and nothing lower.
const MODULES_32: u64 = 32 << 20;
/// The vectors of page-table isolation, and the way back to user code, are within this of VBAR_EL1.
const TRAMPOLINE: u64 = 3 << 12;

pub(crate) fn sp(registers: &Registers) -> u64 {
    registers.sp
}

pub(crate) fn thread(registers: Registers, cpu: &mut Cpu) -> Thread {
    let paging = cpu.paging();
    Thread { registers, address_bits: [true, false].map(|user| paging.address_bits(user)) }
}

pub(crate) fn register(cpu: &mut Cpu, register: Register) -> Option<u64> {
    Some(match register {
        Register::X(number) => cpu.general(number),
        Register::SpEl0 => cpu.sp_el0(),
        Register::Elr => cpu.elr_el1(),
        Register::Spsr => cpu.spsr_el1(),
    })
}

/// Whether it runs code whose callers cannot be found.
pub(crate) fn is_flat(cpu: &mut Cpu) -> bool {
    cpu.is_in_aarch32()
}

pub(crate) fn x86_bits(_: &mut Cpu) -> Option<u32> {
    None
}

/// At a function's entry, its first argument.
pub(crate) fn argument(cpu: &mut Cpu) -> VirtAddr {
    VirtAddr(cpu.general(0))
}

/// At the entry to Linux's handler of page faults: the saved registers, and the address.
pub(crate) fn page_fault(cpu: &mut Cpu) -> (VirtAddr, u64) {
    (VirtAddr(cpu.general(2)), cpu.general(0))
}

/// A breakpoint changes no code, so a walk may start on it.
pub(crate) fn caller(_: Registers, _: &mut Cpu) -> Option<Registers> {
    None
}

/// The tables that would map all of Linux, if those in use may not.
pub(crate) fn paging_without_isolation(cpu: &mut Cpu) -> Option<Paging> {
    cpu.paging().without_isolation()
}

/// How far Linux has moved.
pub(crate) fn bias(guest: &Guest, memory: &impl VirtualMemory, cpu: &mut Cpu) -> Option<u64> {
    guest.known_bias().or_else(|| {
        [cpu.vectors(), cpu.ip()].into_iter().find_map(|code| guest.bias_around(memory, code))
    })
}

/// Under page-table isolation, no register points into Linux while user code runs.
pub(crate) fn locate(guest: &Guest, cpu: &mut Cpu) {
    if guest.known_bias().is_none() {
        let ram = cpu.ram();
        bias(guest, &AddressSpace::new(&ram, cpu.paging()), cpu);
    }
}

/// What Linux runs at `ip`, if that is outside its usual places.
pub(crate) fn special_code(guest: &Guest, ip: VirtAddr, cpu: &mut Cpu) -> Option<Option<Code>> {
    if cpu.is_32_bit() {
        if ip.0 >= guest.text.start.saturating_sub(MODULES_32) {
            return Some(guest.text.contains(&ip.0).then_some(Code::Image(0)));
        }
        let memory = cpu.memory();
        let decompressor = || guest.is_unpacking(&memory).then_some(Code::Decompressor);
        return Some(guest.early_image(&memory, ip).or_else(decompressor));
    }
    // An arm64 Image has no decompressor.
    if ip.0.cast_signed() >= 0 {
        return Some(guest.early_image(&cpu.memory(), ip));
    }
    let bias = guest.known_bias()?;
    let in_image = |address: VirtAddr| guest.text.contains(&address.0.wrapping_sub(bias));
    let is_near = |vectors: VirtAddr| !in_image(vectors) && ip.0.abs_diff(vectors.0) < TRAMPOLINE;
    (!in_image(ip) && is_near(cpu.vectors())).then_some(Some(Code::Trampoline))
}

/// Finds the task that one vCPU runs.
#[derive(Default)]
pub(crate) struct Current {}

impl Current {
    /// Linux keeps it in SP_EL0, except while that is the stack pointer of user code.
    pub(crate) fn task(
        &mut self,
        reader: &mut Reader,
        memory: &impl VirtualMemory,
        bias: u64,
        cpu: &mut Cpu,
    ) -> Option<Task> {
        match (!cpu.is_user()).then(|| cpu.sp_el0()).filter(|task| task.cast_signed() < 0) {
            Some(task) => reader.running_task(memory, bias, VirtAddr(task)),
            None => reader.task(memory, bias, VirtAddr(cpu.tpidr_el1())),
        }
    }
}
