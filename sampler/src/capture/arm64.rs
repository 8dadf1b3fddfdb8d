//! Capture on arm64.

use tprof_introspect::memory::{PhysAddr, VirtAddr, VirtualMemory};
use tprof_introspect::os::Task;
use tprof_introspect::os::linux::Reader;
use tprof_introspect::paging::arm::Paging;
use tprof_introspect::unwind::arm64::{Aarch32, KernelWalker, Register, Registers, Thread};
use tprof_introspect::unwind::{End, Rules, Visitor};

use super::code::Code;
use super::guest::Guest;
use super::vcpu::{Architecture, Vcpu};

/// 32-bit Linux keeps its modules in this much below its image, and nothing lower.
const MODULES_32: u64 = 32 << 20;
/// The vectors of page-table isolation, and the return to user code, are within this of VBAR_EL1.
const TRAMPOLINE: u64 = 3 << 12;

/// arm64. In a 32-bit kernel, only the innermost frame is captured.
#[derive(Default)]
pub struct Arm64;

/// The registers that only some samples need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Arm64Register {
    /// One that a stack walk may ask for.
    Walk(Register),
    /// PSTATE.
    Pstate,
    /// TPIDR_EL1, in which Linux keeps the offset of a CPU's own variables.
    Tpidr,
    /// VBAR_EL1, the address of the exception vectors.
    Vbar,
}

impl Architecture for Arm64 {
    type Registers = Registers;
    type Register = Arm64Register;
    type Paging = Paging;
    type Thread = Thread;
    type KernelWalker = KernelWalker;

    #[inline]
    fn ip(registers: &Registers) -> VirtAddr {
        VirtAddr(registers.ip)
    }

    fn kernel_walker(rules: &Rules) -> KernelWalker {
        KernelWalker::new(rules)
    }

    fn walk_kernel(
        walker: &mut KernelWalker,
        memory: &impl VirtualMemory,
        bias: u64,
        thread: &Thread,
        visitor: impl Visitor,
    ) -> End<Thread> {
        walker.walk(memory, bias, thread, visitor)
    }

    fn root(paging: &Paging) -> u64 {
        paging.root().0
    }

    fn with_root(paging: &Paging, root: PhysAddr) -> Paging {
        paging.with_root(root)
    }

    fn without_isolation(paging: &Paging) -> Option<Paging> {
        paging.without_isolation()
    }

    fn thread(registers: Registers, cpu: &mut impl Vcpu<Arch = Self>) -> Thread {
        let paging = cpu.paging();
        let address_bits = [true, false].map(|user| paging.address_bits(user));
        let aarch32 = cpu.is_32_bit_program_at(registers.ip).then(|| {
            let state = cpu.register(Arm64Register::Pstate)?;
            Aarch32::new(registers.ip, state, |it| Self::walk_register(cpu, Register::X(it)))
        });
        Thread { registers, address_bits, aarch32: aarch32.flatten() }
    }

    fn switched_out(
        memory: &impl VirtualMemory,
        context: VirtAddr,
        paging: &Paging,
    ) -> Option<(VirtAddr, Thread)> {
        let address_bits = [true, false].map(|user| paging.address_bits(user));
        let thread = Thread::of_switched_out(memory, context, address_bits)?;
        Some((VirtAddr(thread.registers.ip), thread))
    }

    fn walk_register(cpu: &mut impl Vcpu<Arch = Self>, register: Register) -> Option<u64> {
        cpu.register(Arm64Register::Walk(register))
    }

    fn can_unwind(cpu: &mut impl Vcpu<Arch = Self>) -> bool {
        cpu.code_bits() == 64 || cpu.is_user() && cpu.register(Arm64Register::Pstate).is_some()
    }

    fn bias(
        guest: &Guest,
        memory: &impl VirtualMemory,
        cpu: &mut impl Vcpu<Arch = Self>,
    ) -> Option<u64> {
        guest
            .known_bias()
            .or_else(|| guest.bias_around(memory, VirtAddr(cpu.register(Arm64Register::Vbar)?)))
            .or_else(|| guest.bias_around(memory, cpu.ip()))
    }

    fn special_code(
        guest: &Guest,
        ip: VirtAddr,
        memory: &impl VirtualMemory,
        cpu: &mut impl Vcpu<Arch = Self>,
    ) -> Option<Option<Code>> {
        if cpu.has_aarch32_kernel() {
            if ip.0 >= guest.text.start.saturating_sub(MODULES_32) {
                return Some(guest.text.contains(&ip.0).then_some(Code::Image(0)));
            }
            let decompressor = || guest.is_unpacking(memory).then_some(Code::Decompressor);
            return Some(guest.early_image(memory, ip).or_else(decompressor));
        }
        // An arm64 Image has no decompressor.
        if ip.0.cast_signed() >= 0 {
            return Some(guest.early_image(memory, ip));
        }
        let bias = guest.known_bias()?;
        let in_image = |address: u64| guest.text.contains(&address.wrapping_sub(bias));
        let is_near = |vectors: u64| !in_image(vectors) && ip.0.abs_diff(vectors) < TRAMPOLINE;
        (!in_image(ip.0) && is_near(cpu.register(Arm64Register::Vbar)?))
            .then_some(Some(Code::Trampoline))
    }

    /// Linux keeps it in SP_EL0, except while that is the stack pointer of user code.
    fn current_task(
        &mut self,
        reader: &mut Reader,
        memory: &impl VirtualMemory,
        bias: u64,
        cpu: &mut impl Vcpu<Arch = Self>,
    ) -> Option<Task> {
        if !cpu.is_user()
            && let Some(task) = Self::walk_register(cpu, Register::SpEl0)
            && task.cast_signed() < 0
        {
            return reader.running_task(memory, bias, VirtAddr(task));
        }
        reader.task(memory, bias, VirtAddr(cpu.register(Arm64Register::Tpidr)?))
    }
}
