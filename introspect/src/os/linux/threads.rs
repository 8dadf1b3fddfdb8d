//! Every thread, and where those that are not running have stopped.
//!
//! `init_task.tasks` links the processes, and each one's `signal_struct` its threads. A thread that
//! is switched out leaves its registers in its `task_struct`, or on x86 on its stack.

use serde::{Deserialize, Serialize};

use super::addresses::Addresses;
use super::task::PerCpu;
use super::types::Types;
use super::{Layout, list, pointer};
use crate::memory::{PhysAddr, VirtAddr, VirtualMemory};
use crate::os::Task;

/// No more threads than this are listed.
pub const MAX_THREADS: usize = 1 << 17;

// From include/linux/sched.h.
const TASK_UNINTERRUPTIBLE: u32 = 0x2;
const TASK_DEAD: u32 = 0x80;
const TASK_WAKING: u32 = 0x200;
const TASK_NOLOAD: u32 = 0x400;
const TASK_NEW: u32 = 0x800;
const TASK_RTLOCK_WAIT: u32 = 0x1000;
const PF_KTHREAD: u32 = 0x0020_0000;

/// Why a thread is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum WaitState {
    /// It waits for an event, or is stopped. It adds nothing to the load average.
    Sleeping,
    /// It waits for an event, and no ordinary signal wakes it: `D` in `ps`.
    Uninterruptible,
    /// It waits for a CPU.
    Runnable,
}

/// A thread that is not running.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Waiting {
    /// Which one.
    pub task: Task,
    /// Why.
    pub state: WaitState,
    /// How often it has been switched out. While this stays, so does its stack.
    pub switches: u64,
    /// The CPU that it last ran on, or is to run on next.
    pub cpu: u32,
    /// Whether it is one of the kernel's own.
    pub is_kernel_thread: bool,
}

impl Waiting {
    /// Whether it belongs to the first process.
    pub fn is_init(&self) -> bool {
        self.task.pid == 1
    }
}

/// Offsets in `task_struct`, unless a comment says otherwise.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Threads {
    init_task: VirtAddr,
    /// The address of `init_mm.pgd`.
    kernel_root: VirtAddr,
    tasks: u64,
    signal: u64,
    /// In `signal_struct`.
    thread_head: u64,
    thread_node: u64,
    state: u64,
    flags: u64,
    switches: [u64; 2],
    on_rq: u64,
    /// Since Linux 6.12 a thread that has gone to sleep may stay on its run queue for a while.
    sched_delayed: Option<u64>,
    /// A kernel for one CPU has neither.
    on_cpu: Option<u64>,
    wake_cpu: Option<u64>,
    /// Of `thread.cpu_context` on arm64, and of `thread.sp` on x86.
    context: u64,
}

impl Threads {
    pub fn new(addresses: &Addresses, types: &Types) -> Option<Self> {
        let task = |member| types.get("task_struct", member);
        let thread = |member| types.get("thread_struct", member);
        let sched_delayed = || task("se")?.checked_add(types.get("sched_entity", "sched_delayed")?);
        Some(Self {
            init_task: addresses.init_task?,
            kernel_root: addresses.init_mm? + types.get("mm_struct", "pgd")?,
            tasks: task("tasks")?,
            signal: task("signal")?,
            thread_head: types.get("signal_struct", "thread_head")?,
            thread_node: task("thread_node")?,
            state: task("__state").or_else(|| task("state"))?,
            flags: task("flags")?,
            switches: [task("nvcsw")?, task("nivcsw")?],
            on_rq: task("on_rq")?,
            sched_delayed: sched_delayed(),
            on_cpu: task("on_cpu"),
            wake_cpu: task("wake_cpu"),
            context: task("thread")?
                .checked_add(thread("cpu_context").or_else(|| thread("sp"))?)?,
        })
    }
}

/// Reads the threads of a Linux that runs on meanwhile.
#[derive(Clone, Copy)]
pub struct ThreadReader<'a> {
    layout: &'a Layout,
    offsets: &'a Threads,
    bias: u64,
}

impl Layout {
    /// `None` unless the kernel has types, and names its variables. `bias` is the KASLR slide.
    pub fn threads(&self, bias: u64) -> Option<ThreadReader<'_>> {
        self.tasks.as_ref()?;
        Some(ThreadReader { layout: self, offsets: self.threads.as_ref()?, bias })
    }
}

impl ThreadReader<'_> {
    /// The root of the kernel's own page tables, which outlive every process. `None` until there is
    /// a process, since the kernel changes them as it starts.
    pub fn kernel_root(&self, memory: &impl VirtualMemory) -> Option<PhysAddr> {
        list::Walk::new(memory, self.processes()).next()?;
        memory.to_physical(pointer(memory, self.offsets.kernel_root + self.bias)?)
    }

    fn processes(&self) -> VirtAddr {
        self.offsets.init_task + self.bias + self.offsets.tasks
    }

    /// Puts the address of each thread but the idle ones in `found`. False if some may be missing,
    /// because a list was changing, corrupt or too long.
    pub fn list(&self, memory: &impl VirtualMemory, found: &mut Vec<VirtAddr>) -> bool {
        let Threads { tasks, signal, thread_head, thread_node, .. } = *self.offsets;
        let (mut processes, mut is_whole) = (list::Walk::new(memory, self.processes()), true);
        found.clear();
        for node in processes.by_ref().take(MAX_THREADS) {
            let Some(signal) = pointer(memory, list::container(node, tasks) + signal) else {
                is_whole = false;
                continue;
            };
            let mut threads = list::Walk::new(memory, signal + thread_head);
            let room = MAX_THREADS - found.len();
            found.extend(threads.by_ref().take(room).map(|it| list::container(it, thread_node)));
            is_whole &= threads.is_whole();
        }
        is_whole && processes.is_whole()
    }

    /// The thread at `address`, unless it is running, has yet to start or has ended.
    pub fn waiting(&self, memory: &impl VirtualMemory, address: VirtAddr) -> Option<Waiting> {
        let (offsets, word) = (self.offsets, |offset| memory.read_u32(address + offset));
        // A thread is counted as switched out before it has left its CPU.
        let switches = self.switches(memory, address)?;
        let bits = word(offsets.state)?;
        if self.is_running(memory, address)? || bits & (TASK_DEAD | TASK_NEW) != 0 {
            return None;
        }
        let is_delayed = || memory.read_u8(address + offsets.sched_delayed?).map(|it| it != 0);
        // A thread may be preempted between setting its state and going to sleep.
        let is_queued = word(offsets.on_rq)? & 0xff != 0 && is_delayed() != Some(true);
        let state = if bits == 0 || bits & TASK_WAKING != 0 || is_queued {
            WaitState::Runnable
        } else if bits & (TASK_UNINTERRUPTIBLE | TASK_RTLOCK_WAIT) != 0 && bits & TASK_NOLOAD == 0 {
            WaitState::Uninterruptible
        } else {
            WaitState::Sleeping
        };
        Some(Waiting {
            task: self.layout.tasks.as_ref()?.offsets.read(memory, address)?,
            state,
            switches,
            cpu: offsets.wake_cpu.map_or(Some(0), word)?,
            is_kernel_thread: word(offsets.flags)? & PF_KTHREAD != 0,
        })
    }

    /// Whether `thread` has not run since it was read.
    pub fn has_stood_still(&self, memory: &impl VirtualMemory, thread: &Waiting) -> bool {
        let address = thread.task.address;
        self.is_running(memory, address) == Some(false)
            && self.switches(memory, address) == Some(thread.switches)
    }

    /// Where `thread` has left its registers.
    pub fn context(&self, thread: &Waiting) -> VirtAddr {
        thread.task.address + self.offsets.context
    }

    /// The reads before this one are done before it, and those after it later.
    fn is_running(&self, memory: &impl VirtualMemory, address: VirtAddr) -> Option<bool> {
        use std::sync::atomic::{Ordering::Acquire, fence};
        fence(Acquire);
        let is_running = match (self.offsets.on_cpu, self.layout.tasks.as_ref()?.current) {
            (Some(on_cpu), _) => memory.read_u8(address + on_cpu)? != 0,
            (None, PerCpu::Single(current)) => memory.read_u64(current + self.bias)? == address.0,
            _ => return None,
        };
        fence(Acquire);
        Some(is_running)
    }

    fn switches(&self, memory: &impl VirtualMemory, address: VirtAddr) -> Option<u64> {
        let [voluntary, forced] = self.offsets.switches.map(|it| memory.read_u64(address + it));
        Some(voluntary?.wrapping_add(forced?))
    }
}
