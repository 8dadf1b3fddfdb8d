//! Reads tasks, modules and mappings from a running Linux, at each sample.

use std::ops::Range;

use super::vma::Process;
use super::{Bpf, CachedFile, Layout, Module, SavedReturn, SavedReturns, in_kernel, list};
use crate::memory::{PhysAddr, VirtAddr, VirtualMemory};
use crate::os::Task;
use crate::unwind::KprobeSlot;
use crate::user::mapping::Mappings;

/// More modules and BPF programs than a workload keeps busy.
const HINTS: usize = 32;

/// Kernel code outside the image.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// A module's text.
    Module(Module),
    /// A BPF program.
    Bpf(Bpf),
}

impl Code {
    /// Its addresses.
    pub fn range(&self) -> &Range<u64> {
        match self {
            Self::Module(module) => &module.range,
            Self::Bpf(program) => &program.range,
        }
    }
}

/// The list node of the record that describes some code.
#[derive(Clone, Copy, Debug)]
enum Node {
    Module(VirtAddr),
    Bpf(VirtAddr),
}

/// Where a range of code was last described. It skips the search; the record is read again.
#[derive(Debug)]
struct Hint {
    range: Range<u64>,
    node: Node,
}

/// Reads one vCPU's view of the guest. No call allocates or locks, and each ends quickly whatever
/// the guest holds. `bias` is always the KASLR slide.
#[derive(Debug)]
pub struct Reader {
    layout: Layout,
    hints: [Option<Hint>; HINTS],
    oldest_hint: usize,
}

impl Reader {
    /// A reader that has seen nothing yet.
    pub fn new(layout: &Layout) -> Self {
        Self { layout: layout.clone(), hints: [const { None }; HINTS], oldest_hint: 0 }
    }

    /// Whether `memory` maps the kernel's data. Under page-table isolation, the tables that user
    /// code runs on do not.
    pub fn holds_kernel(&self, memory: &impl VirtualMemory, bias: u64) -> bool {
        memory.read_u8(self.layout.data + bias).is_some()
    }

    /// The task that is running on the CPU whose kernel GS base, or TPIDR_EL1, is `per_cpu_base`.
    pub fn task(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        per_cpu_base: VirtAddr,
    ) -> Option<Task> {
        self.layout.tasks.as_mut()?.current(memory, bias, per_cpu_base)
    }

    /// Whether the layout says how to find that.
    pub fn knows_tasks(&self) -> bool {
        self.layout.tasks.is_some()
    }

    /// Where that CPU keeps the address of its running task.
    pub fn task_pointer(&self, bias: u64, per_cpu_base: VirtAddr) -> Option<VirtAddr> {
        Some(self.layout.tasks.as_ref()?.current.address(bias, per_cpu_base))
    }

    /// Where the name of `task` is.
    pub fn name_address(&self, task: &Task) -> Option<VirtAddr> {
        Some(task.address + self.layout.tasks.as_ref()?.offsets.comm)
    }

    /// The running task, where a register says that its `task_struct` is at `address`.
    pub fn running_task(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        address: VirtAddr,
    ) -> Option<Task> {
        self.layout.tasks.as_mut()?.running(memory, bias, address)
    }

    /// The task whose `task_struct` is at `address`.
    pub fn task_at(&self, memory: &impl VirtualMemory, address: VirtAddr) -> Option<Task> {
        self.layout.tasks.as_ref()?.offsets.read(memory, address)
    }

    /// The module or BPF program that holds `address` at this moment.
    pub fn code(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        address: VirtAddr,
    ) -> Option<Code> {
        in_kernel(address.0)?;
        let Self { layout, hints, oldest_hint } = self;
        let read = |node| match node {
            Node::Module(at) => {
                layout.modules.as_ref()?.holding(memory, at, address).map(Code::Module)
            }
            Node::Bpf(at) => layout.programs.as_ref()?.holding(memory, at, address).map(Code::Bpf),
        };

        for slot in hints.iter_mut() {
            let Some(hint) = slot.as_ref().filter(|hint| hint.range.contains(&address.0)) else {
                continue;
            };
            let (Node::Module(at) | Node::Bpf(at)) = hint.node;
            match list::is_linked(memory, at).then(|| read(hint.node)).flatten() {
                Some(code) => return Some(code),
                None => *slot = None,
            }
        }

        let modules = layout.modules.iter().flat_map(|it| list::nodes(memory, it.head + bias));
        let programs = layout.programs.iter().flat_map(|it| list::nodes(memory, it.head + bias));
        let mut nodes = modules.map(Node::Module).chain(programs.map(Node::Bpf));
        let (node, code) = nodes.find_map(|node| Some((node, read(node)?)))?;
        hints[*oldest_hint] = Some(Hint { range: code.range().clone(), node });
        *oldest_hint = (*oldest_hint + 1) % HINTS;
        Some(code)
    }

    /// The kprobe's slot that holds `address` at this moment.
    pub fn kprobe_slot(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        address: VirtAddr,
    ) -> Option<KprobeSlot> {
        self.layout.kprobes.as_ref()?.holding(memory, bias, address)
    }

    /// The return addresses that tracers have taken off the stack of the task at `task`.
    pub fn saved_returns(&self, memory: &impl VirtualMemory, task: VirtAddr) -> SavedReturns {
        let mut saved = SavedReturns::new();
        if let Some(hooks) = &self.layout.return_hooks {
            hooks.read(memory, task, &mut saved);
        }
        if let Some(stack) = &self.layout.graph_stack {
            stack.read(memory, task, &mut saved);
        }
        saved
    }

    /// What a kretprobe's record would hold, if there is one at `address`.
    pub fn return_hook_at(&self, memory: &impl VirtualMemory, address: u64) -> Option<SavedReturn> {
        self.layout.return_hooks.as_ref()?.entry(memory, address)
    }

    /// Whether `task` is so far into `exit` or `execve` that its saved registers are of a program
    /// which it no longer has.
    pub fn has_left_program(&self, memory: &impl VirtualMemory, task: &Task) -> bool {
        let is_new = |mm| self.layout.mm.as_ref().is_some_and(|it| it.lacks_program(memory, mm));
        task.mm.is_none_or(is_new)
    }

    /// The root of the page tables of `task`. Amid a context switch the CPU has another's.
    pub fn root_table(&self, memory: &impl VirtualMemory, task: &Task) -> Option<PhysAddr> {
        self.layout.mm.as_ref()?.root_table(memory, task.mm?)
    }

    /// The mappings of the process whose [`Task::mm`] is `mm`, if the layout
    /// [knows how to find them](Layout::knows_mappings).
    pub fn mappings<'a, M: VirtualMemory>(
        &'a self,
        memory: &'a M,
        mm: VirtAddr,
    ) -> Option<impl Mappings + 'a> {
        Some(Process { vmas: self.layout.vmas.as_ref()?, memory, mm, probed: None })
    }

    /// The same as `task` sees them, with what uprobes have done to its frames.
    pub fn mappings_of<'a, M: VirtualMemory>(
        &'a self,
        memory: &'a M,
        task: &Task,
    ) -> Option<impl Mappings + use<'a, M>> {
        let probed = self.layout.uprobes.as_ref().map(|uprobes| (uprobes, task.address));
        Some(Process { vmas: self.layout.vmas.as_ref()?, memory, mm: task.mm?, probed })
    }

    /// The file that the process whose [`Task::mm`] is `mm` has mapped at `address`.
    pub fn mapped_file(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        mm: VirtAddr,
        address: VirtAddr,
    ) -> Option<CachedFile<'_>> {
        let process = Process { vmas: self.layout.vmas.as_ref()?, memory, mm, probed: None };
        let (inode, size) = (process.inode(address)?, process.find(address)?.file?.size);
        Some(CachedFile { cache: &self.layout.perf_maps.as_ref()?.cache, bias, inode, size })
    }

    /// The `/tmp/perf-PID.map` of the task at `task`.
    pub fn perf_map(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        task: VirtAddr,
    ) -> Option<CachedFile<'_>> {
        self.layout.perf_maps.as_ref()?.find(memory, bias, task)
    }
}
