//! Capture on x86-64.

use tprof_introspect::memory::{PhysAddr, VirtAddr, VirtualMemory};
use tprof_introspect::os::Task;
use tprof_introspect::os::linux::Reader;
use tprof_introspect::paging::x86_64::Paging;
use tprof_introspect::unwind::x86_64::{KernelWalker, Registers};
use tprof_introspect::unwind::{End, Rules, Visitor};

use super::code::Code;
use super::guest::Guest;
use super::vcpu::{Architecture, Vcpu};

/// Linux's real-mode code lies below this, and a bzImage is loaded here.
const HIGH_MEMORY: u64 = 1 << 20;

/// x86-64, with its 16 and 32-bit modes.
#[derive(Default)]
pub struct X86_64 {
    /// Where the kernel last had this CPU's own variables.
    per_cpu_base: Option<VirtAddr>,
}

/// The registers in which a kernel keeps the address of a CPU's own variables.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum X86Register {
    /// The base of GS.
    GsBase,
    /// The MSR that SWAPGS exchanges it with.
    KernelGsBase,
}

impl Architecture for X86_64 {
    type Registers = Registers;
    type Register = X86Register;
    type Paging = Paging;
    type Thread = Registers;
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
        thread: &Registers,
        visitor: impl Visitor,
    ) -> End<Registers> {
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

    fn thread(registers: Registers, cpu: &mut impl Vcpu<Arch = Self>) -> Registers {
        let is_32_bit = registers.is_32_bit || cpu.is_32_bit_program_at(registers.ip);
        Registers { is_32_bit, ..registers }
    }

    fn switched_out(
        memory: &impl VirtualMemory,
        context: VirtAddr,
        _: &Paging,
    ) -> Option<(VirtAddr, Registers)> {
        Registers::of_switched_out(memory, context).map(|it| (VirtAddr(it.ip), it))
    }

    fn bias(
        guest: &Guest,
        memory: &impl VirtualMemory,
        _: &mut impl Vcpu<Arch = Self>,
    ) -> Option<u64> {
        guest.bias(memory)
    }

    fn special_code(
        guest: &Guest,
        ip: VirtAddr,
        memory: &impl VirtualMemory,
        _: &mut impl Vcpu<Arch = Self>,
    ) -> Option<Option<Code>> {
        if guest.os.unwind_rules()?.may_be_code(ip) {
            return None;
        }
        // A bzImage in which we found no kernel may be anything.
        if ip.0.cast_signed() < 0 || guest.text.is_empty() {
            return Some(None);
        }
        // Linux runs at low addresses, and maps them, only while a CPU starts.
        Some(guest.early_image(memory, ip).or_else(|| match ip.0 < HIGH_MEMORY {
            true => guest.known_bias().and(memory.read_u8(ip)).map(|_| Code::Trampoline),
            false => guest.is_unpacking(memory).then_some(Code::Decompressor),
        }))
    }

    fn current_task(
        &mut self,
        reader: &mut Reader,
        memory: &impl VirtualMemory,
        bias: u64,
        cpu: &mut impl Vcpu<Arch = Self>,
    ) -> Option<Task> {
        reader.task(memory, bias, self.find_per_cpu_base(cpu)?)
    }

    /// In user mode and in entry code, GS is the user's. The kernel's is then in an MSR, which is
    /// slow to read, but does not change.
    fn find_per_cpu_base(&mut self, cpu: &mut impl Vcpu<Arch = Self>) -> Option<VirtAddr> {
        let if_kernel = |base: Option<u64>| base.filter(|it| it.cast_signed() < 0).map(VirtAddr);
        let live = if cpu.is_user() { None } else { if_kernel(cpu.register(X86Register::GsBase)) };
        self.per_cpu_base = live
            .or(self.per_cpu_base)
            .or_else(|| if_kernel(cpu.register(X86Register::KernelGsBase)));
        self.per_cpu_base
    }

    fn per_cpu_base(&self) -> Option<VirtAddr> {
        self.per_cpu_base
    }
}
