//! The task that a CPU is running.
//!
//! A per-CPU variable points to its `task_struct`. It is `current_task`, which some kernels keep
//! inside the struct `pcpu_hot`. On arm64 it is `__entry_task`, which is only needed in user mode:
//! the kernel has the pointer in a register.

mod init_task;

use serde::{Deserialize, Serialize};

use self::init_task::InitTaskLinks;
use super::addresses::Addresses;
use super::types::Types;
use super::{in_kernel, pointer};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::os::Task;

/// `PID_MAX_LIMIT` in include/linux/threads.h.
const PID_LIMIT: u32 = 4 << 20;
/// `TASK_COMM_LEN`.
pub const NAME_BYTES: usize = 16;

/// Where a per-CPU variable is.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum PerCpu {
    /// The symbol is an offset from the CPU's base.
    ZeroBased(u64),
    /// The symbol is the first copy's address, and the base is the distance to this CPU's copy.
    Linked(VirtAddr),
    /// A kernel built for one CPU has one copy, and ignores the base.
    Single(VirtAddr),
}

impl PerCpu {
    fn current_task(addresses: &Addresses, types: Option<&Types>) -> Option<Self> {
        let in_hot = types.and_then(|types| types.get("pcpu_hot", "current_task")).unwrap_or(0);
        let symbol = addresses.current_task.or(addresses.pcpu_hot.map(|hot| hot + in_hot))?;
        Some(Self::new(symbol, addresses.is_smp))
    }

    pub fn new(symbol: VirtAddr, is_smp: bool) -> Self {
        match (in_kernel(symbol.0).is_some(), is_smp) {
            (false, _) => Self::ZeroBased(symbol.0),
            (true, true) => Self::Linked(symbol),
            (true, false) => Self::Single(symbol),
        }
    }

    pub fn address(self, bias: u64, base: VirtAddr) -> VirtAddr {
        match self {
            Self::ZeroBased(offset) => base + offset,
            Self::Linked(symbol) => symbol + bias + base.0,
            Self::Single(symbol) => symbol + bias,
        }
    }
}

/// Offsets in `task_struct`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct TaskOffsets {
    pub pid: u64,
    pub tgid: u64,
    pub comm: u64,
    pub mm: u64,
}

impl TaskOffsets {
    pub fn read(&self, memory: &impl VirtualMemory, task: VirtAddr) -> Option<Task> {
        let id = |offset| memory.read_u32(task + offset).filter(|&id| id < PID_LIMIT);
        let comm = Task::read_name(memory, task + self.comm, NAME_BYTES)?;
        let mm = pointer(memory, task + self.mm);
        Some(Task { address: task, pid: id(self.tgid)?, tid: id(self.pid)?, comm, mm })
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Tasks {
    pub current: PerCpu,
    pub offsets: TaskOffsets,
    /// Present until offsets that were inferred have been confirmed in the guest.
    unconfirmed: Option<InitTaskLinks>,
}

impl Tasks {
    pub fn from_types(addresses: &Addresses, types: &Types) -> Option<Self> {
        let task = |member| types.get("task_struct", member);
        let (pid, tgid, comm, mm) = (task("pid")?, task("tgid")?, task("comm")?, task("mm")?);
        let current = PerCpu::current_task(addresses, Some(types))?;
        Some(Self { current, offsets: TaskOffsets { pid, tgid, comm, mm }, unconfirmed: None })
    }

    /// `init_task` is the image's contents from that symbol on.
    pub fn infer(addresses: &Addresses, init_task: &[u8]) -> Option<Self> {
        let (offsets, links) = InitTaskLinks::infer(addresses, init_task)?;
        let current = PerCpu::current_task(addresses, None)?;
        Some(Self { current, offsets, unconfirmed: Some(links) })
    }

    pub fn current(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        per_cpu_base: VirtAddr,
    ) -> Option<Task> {
        self.running(memory, bias, pointer(memory, self.current.address(bias, per_cpu_base))?)
    }

    pub fn running(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        task: VirtAddr,
    ) -> Option<Task> {
        // The offsets were taken from `init_task`, so for it they need no check.
        if let Some(links) = self.unconfirmed.filter(|links| task != links.init_task + bias) {
            links.confirm(memory, bias, &self.offsets)?;
            self.unconfirmed = None;
        }
        self.offsets.read(memory, task)
    }
}
