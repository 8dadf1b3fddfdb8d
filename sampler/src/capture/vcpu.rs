//! What capture needs of a source of samples, and of an architecture.

use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr, VirtualMemory};
use tprof_introspect::os::Task;
use tprof_introspect::os::linux::Reader;
use tprof_introspect::paging::{AddressSpace, Translate};
use tprof_introspect::unwind::{End, Rules, Visitor, arm64};
use tprof_introspect::user::Isa;

use super::code::Code;
use super::guest::Guest;

/// The registers and memory of a stopped vCPU, or a copy of them. Methods take `&mut self` so that
/// a register can be fetched when it is first needed.
pub trait Vcpu {
    /// Its architecture.
    type Arch: Architecture;
    /// A handle to the guest's memory.
    type Memory: GuestMemory<<Self::Arch as Architecture>::Paging>;

    /// The address of the next instruction.
    fn ip(&mut self) -> VirtAddr;

    /// Whether it runs unprivileged code.
    fn is_user(&mut self) -> bool;

    /// The width of the code that it runs: 16, 32 or 64.
    fn code_bits(&mut self) -> u32;

    /// The same, if it is less than 64.
    fn narrow_bits(&mut self) -> Option<u32> {
        Some(self.code_bits()).filter(|&bits| bits < 64)
    }

    /// Whether it is a 32-bit program that is stopped at `ip`.
    fn is_32_bit_program_at(&mut self, ip: u64) -> bool {
        self.is_user() && self.ip().0 == ip && self.code_bits() == 32
    }

    /// Whether it is an Arm vCPU with a 32-bit kernel.
    fn has_aarch32_kernel(&self) -> bool {
        false
    }

    /// The registers that a stack walk starts from.
    fn registers(&mut self) -> <Self::Arch as Architecture>::Registers;

    /// A register that only some samples need, if the source has it.
    fn register(&mut self, register: <Self::Arch as Architecture>::Register) -> Option<u64>;

    /// How it translates addresses.
    fn paging(&mut self) -> <Self::Arch as Architecture>::Paging;

    /// The guest's memory. This must not allocate.
    fn guest_memory(&self) -> Self::Memory;
}

/// Memory that is read through page tables of type `P`. All RAM is. A source that has a copy of the
/// stack answers reads of those addresses from the copy.
pub trait GuestMemory<P> {
    /// The memory that `paging` maps.
    fn through(&self, paging: P) -> impl VirtualMemory;
}

impl<M: PhysicalMemory, P: Translate> GuestMemory<P> for M {
    #[inline]
    fn through(&self, paging: P) -> impl VirtualMemory {
        AddressSpace::new(self, paging)
    }
}

/// The part of capture that differs between architectures. A value is the state kept for one vCPU.
pub trait Architecture: Default {
    /// See [`Vcpu::registers`].
    type Registers: Copy;
    /// See [`Vcpu::register`].
    type Register;
    /// A paging mode and its root tables.
    type Paging: Copy;
    /// The registers, with whatever else a walk needs.
    type Thread: Isa;
    /// Walks Linux's stacks.
    type KernelWalker;

    /// The instruction pointer.
    fn ip(registers: &Self::Registers) -> VirtAddr;

    /// Where a walk from `registers` starts.
    fn thread(registers: Self::Registers, cpu: &mut impl Vcpu<Arch = Self>) -> Self::Thread;

    /// The same for a Linux thread that has left its registers in `context`, after its instruction
    /// pointer.
    fn switched_out(
        memory: &impl VirtualMemory,
        context: VirtAddr,
        paging: &Self::Paging,
    ) -> Option<(VirtAddr, Self::Thread)>;

    /// Allocates all that kernel walks need.
    fn kernel_walker(rules: &Rules) -> Self::KernelWalker;

    /// Walks a kernel stack.
    fn walk_kernel(
        walker: &mut Self::KernelWalker,
        memory: &impl VirtualMemory,
        bias: u64,
        thread: &Self::Thread,
        visitor: impl Visitor,
    ) -> End<Self::Thread>;

    /// A register that a walk asks for. Only arm64's do.
    fn walk_register(_: &mut impl Vcpu<Arch = Self>, _: arm64::Register) -> Option<u64> {
        None
    }

    /// Whether the running code's callers can be found.
    fn can_unwind(_: &mut impl Vcpu<Arch = Self>) -> bool {
        true
    }

    /// The physical address of the root table.
    fn root(paging: &Self::Paging) -> u64;

    /// The same, with another process's root table.
    fn with_root(paging: &Self::Paging, root: PhysAddr) -> Self::Paging;

    /// The tables that map all of Linux, if page-table isolation may be hiding it from `paging`.
    fn without_isolation(paging: &Self::Paging) -> Option<Self::Paging>;

    /// The KASLR slide. It is searched for until it is known.
    fn bias(
        guest: &Guest,
        memory: &impl VirtualMemory,
        cpu: &mut impl Vcpu<Arch = Self>,
    ) -> Option<u64>;

    /// `Some` if Linux runs `ip` outside its image and modules, with the code there if it is known.
    fn special_code(
        guest: &Guest,
        ip: VirtAddr,
        memory: &impl VirtualMemory,
        cpu: &mut impl Vcpu<Arch = Self>,
    ) -> Option<Option<Code>>;

    /// The Linux task that is running.
    fn current_task(
        &mut self,
        reader: &mut Reader,
        memory: &impl VirtualMemory,
        bias: u64,
        cpu: &mut impl Vcpu<Arch = Self>,
    ) -> Option<Task>;

    /// Where the kernel keeps this CPU's own variables, if a register of x86's tells.
    fn find_per_cpu_base(&mut self, _: &mut impl Vcpu<Arch = Self>) -> Option<VirtAddr> {
        None
    }

    /// Where the CPU's own variables were when its task was last read, if that is remembered.
    fn per_cpu_base(&self) -> Option<VirtAddr> {
        None
    }
}
