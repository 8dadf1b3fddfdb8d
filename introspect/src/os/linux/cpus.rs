//! The way from a CPU to its task and its stacks, for a reader that has few of its registers, or
//! that must copy them before they change.

use serde::{Deserialize, Serialize};

use super::task::{PerCpu, Tasks};
use super::types::Types;
use super::{Layout, pointer};
use crate::Arch;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::symbols::SymbolTable;

/// `NR_CPUS` is never more.
const MAX_CPUS: u32 = 8192;
/// `THREAD_SIZE`, unless the image says otherwise.
const USUAL_STACK: u64 = 16 << 10;
const MAX_STACK: u64 = 64 << 10;

/// Offsets that lead from a task to what changes as it runs. Each is in the struct that its name
/// begins with.
#[derive(Clone, Copy, Debug)]
pub struct TaskFields {
    /// Of its two ids.
    pub task_ids: [u64; 2],
    /// Of its name.
    pub task_name: u64,
    /// Of its address space.
    pub task_mm: u64,
    /// The way to its stacks, if the kernel has types.
    pub stacks: Option<StackFields>,
}

/// The part of [`TaskFields`] that only types tell.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct StackFields {
    /// Of the lowest address of its kernel stack.
    pub task_stack: u64,
    /// The length of that stack.
    pub size: u64,
    /// How far below its top the user's stack pointer is saved.
    pub user_sp_depth: u64,
    /// Of the root of its page tables.
    pub mm_root: u64,
    /// Of the top of its first thread's stack.
    pub mm_stack_top: u64,
}

/// Where one CPU keeps its variables.
#[derive(Clone, Copy, Debug, Default)]
pub struct CpuVariables {
    /// Its running task.
    pub task: u64,
    /// On x86, the top of its interrupt stack and a byte that says whether it is on that.
    pub irq_stack: Option<[u64; 2]>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Cpus {
    stacks: Option<StackFields>,
    irq_stack: Option<[PerCpu; 2]>,
    /// `nr_cpu_ids`, `__per_cpu_offset` and `x86_cpu_to_apicid`.
    apic_ids: Option<(VirtAddr, VirtAddr, PerCpu)>,
}

impl Cpus {
    pub fn new(arch: Arch, symbols: &SymbolTable, types: &Types) -> Self {
        let address = |name: &str| symbols.address_of(name).map(VirtAddr);
        let (bases, hot) = (address("__per_cpu_offset"), address("pcpu_hot"));
        let per_cpu = |name: &str| {
            let in_hot = || Some(hot? + types.get("pcpu_hot", name)?);
            Some(PerCpu::new(in_hot().or_else(|| address(name))?, bases.is_some()))
        };
        let size = || {
            let end = address("__end_init_stack").or_else(|| address("__end_init_task"))?;
            let size = end.0.checked_sub(address("init_stack")?.0)?;
            (size.is_power_of_two() && size <= MAX_STACK).then_some(size.max(USUAL_STACK))
        };
        // `pt_regs` lies at the top. A kernel that knows FRED leaves two words above it.
        let user_sp_depth = || match arch {
            Arch::X86 => Some(if address("asm_fred_entrypoint_user").is_some() { 32 } else { 16 }),
            _ => types.size("pt_regs")?.checked_sub(types.get("pt_regs", "sp")?),
        };
        let stacks = || {
            Some(StackFields {
                task_stack: types.get("task_struct", "stack")?,
                size: size().unwrap_or(USUAL_STACK),
                user_sp_depth: user_sp_depth()?,
                mm_root: types.get("mm_struct", "pgd")?,
                mm_stack_top: types.get("mm_struct", "start_stack")?,
            })
        };
        let irq_stack = || Some([per_cpu("hardirq_stack_ptr")?, per_cpu("hardirq_stack_inuse")?]);
        let apic_ids = || Some((address("nr_cpu_ids")?, bases?, per_cpu("x86_cpu_to_apicid")?));
        Self { stacks: stacks(), irq_stack: irq_stack(), apic_ids: apic_ids() }
    }
}

impl Layout {
    /// `None` if tasks cannot be read.
    pub fn task_fields(&self) -> Option<TaskFields> {
        let Tasks { offsets, .. } = self.tasks.as_ref()?;
        Some(TaskFields {
            task_ids: [offsets.pid, offsets.tgid],
            task_name: offsets.comm,
            task_mm: offsets.mm,
            stacks: self.cpus.stacks,
        })
    }

    /// The kernel's GS base on the x86 CPU that has this `apic_id`.
    pub fn per_cpu_base(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        apic_id: u32,
    ) -> Option<VirtAddr> {
        if matches!(self.tasks.as_ref()?.current, PerCpu::Single(_)) {
            return Some(VirtAddr(u64::MAX));
        }
        let (count, bases, ids) = self.cpus.apic_ids?;
        let cpus = 0..u64::from(memory.read_u32(count + bias)?.min(MAX_CPUS));
        // Before Linux 6.7 an id has 16 bits.
        let has_id = |&base: &VirtAddr| {
            memory.read_u16(ids.address(bias, base)).map(u32::from) == Some(apic_id)
        };
        cpus.filter_map(|cpu| pointer(memory, bases + bias + 8 * cpu)).find(has_id)
    }

    /// Those of the CPU whose kernel GS base, or TPIDR_EL1, is `base`.
    pub fn cpu_variables(&self, bias: u64, base: VirtAddr) -> Option<CpuVariables> {
        let address = |variable: PerCpu| variable.address(bias, base).0;
        let irq_stack = self.cpus.irq_stack.map(|it| it.map(address));
        Some(CpuVariables { task: address(self.tasks.as_ref()?.current), irq_stack })
    }
}
