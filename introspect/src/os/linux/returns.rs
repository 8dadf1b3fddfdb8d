//! The return addresses that Linux's tracers have taken off a task's stack.
//!
//! To see a function return, a tracer swaps its return address for a trampoline's, and keeps the
//! real one with the task. It notes the call's *frame* beside it: on x86 the address of the stack
//! slot, on arm64 the caller's frame pointer.
//!
//! Kretprobes, and fprobes up to Linux 6.13, keep a list (kernel/trace/rethook.c, or
//! kernel/kprobes.c where there is no rethook). The function graph tracer, and later fprobes, keep
//! a stack (kernel/trace/fgraph.c).

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use super::types::Types;
use super::{in_kernel, list, pointer};
use crate::memory::{VirtAddr, VirtualMemory};

/// The most entries that are read of the list, and of the stack, which has room for about 120.
const MAX_ENTRIES: usize = 128;
/// In the word on top of an entry and its data, the number of words down to that entry.
const FRAME_OFFSET_MASK: u64 = 0x3ff;

/// A return address that a tracer has replaced.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SavedReturn {
    /// The call's frame.
    pub frame: u64,
    /// Where it was to return. After a tail call, or under two tracers, that is a trampoline.
    pub address: u64,
}

/// One task's. Where several have the same frame, the earlier is right.
pub type SavedReturns = ArrayVec<SavedReturn, { 2 * MAX_ENTRIES + 1 }>;

/// The offsets of a [`SavedReturn`]'s parts.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Members {
    frame: u64,
    address: u64,
}

impl Members {
    fn new(types: &Types, tag: &str, frame: &str, address: &str) -> Option<Self> {
        Some(Self { frame: types.get(tag, frame)?, address: types.get(tag, address)? })
    }

    fn read(self, memory: &impl VirtualMemory, entry: VirtAddr) -> Option<SavedReturn> {
        let frame = memory.read_u64(entry + self.frame)?;
        Some(SavedReturn { frame, address: memory.read_u64(entry + self.address)? })
    }
}

/// The list of a task's `rethook_node`s or `kretprobe_instance`s.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct ReturnHooks {
    head: u64,
    node: u64,
    members: Members,
}

impl ReturnHooks {
    pub fn new(types: &Types) -> Option<Self> {
        let list = |head, tag, frame| {
            Some(Self {
                head: types.get("task_struct", head)?,
                node: types.get(tag, "llist")?,
                members: Members::new(types, tag, frame, "ret_addr")?,
            })
        };
        list("rethooks", "rethook_node", "frame")
            .or_else(|| list("kretprobe_instances", "kretprobe_instance", "fp"))
    }

    pub fn entry(&self, memory: &impl VirtualMemory, at: u64) -> Option<SavedReturn> {
        self.members.read(memory, in_kernel(at)?)
    }

    pub fn read(&self, memory: &impl VirtualMemory, task: VirtAddr, saved: &mut SavedReturns) {
        let nodes = list::chain(memory, task + self.head).take(MAX_ENTRIES);
        let entries = nodes.map(|node| list::container(node, self.node));
        saved.extend(entries.map_while(|entry| self.members.read(memory, entry)));
    }
}

/// A task's stack of `ftrace_ret_stack`s.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct GraphStack {
    base: u64,
    top: u64,
    entry_size: u64,
    members: Members,
    /// Where several tracers can share it, each by its `idx`, the stack is one of words, with their
    /// data between the entries, and `top` counts the words in use. Otherwise it is an array, and
    /// `top` is the last index.
    is_shared: bool,
}

impl GraphStack {
    pub fn new(types: &Types) -> Option<Self> {
        Some(Self {
            base: types.get("task_struct", "ret_stack")?,
            top: types.get("task_struct", "curr_ret_stack")?,
            entry_size: types.size("ftrace_ret_stack")?,
            members: Members::new(types, "ftrace_ret_stack", "retp", "ret")?,
            is_shared: types
                .size("fgraph_ops")
                .map(|_| types.get("fgraph_ops", "idx").is_some())?,
        })
    }

    /// Adds the entries oldest first, since the newest may be half-written. The one that was popped
    /// last follows them: its function has yet to get back to its caller.
    pub fn read(
        &self,
        memory: &impl VirtualMemory,
        task: VirtAddr,
        saved: &mut SavedReturns,
    ) -> Option<()> {
        let base = pointer(memory, task + self.base)?;
        let top = memory.read_u32(task + self.top)?;
        let mut offsets = ArrayVec::<u64, { MAX_ENTRIES + 1 }>::new();
        if self.is_shared {
            let below = |&words: &u64| {
                let last = words.checked_sub(1)?;
                last.checked_sub(memory.read_u64(base + 8 * last)? & FRAME_OFFSET_MASK)
            };
            let starts = std::iter::successors(Some(top.into()), below);
            offsets.extend(starts.take(offsets.capacity()).map(|words| 8 * words));
            offsets.reverse();
        } else {
            let indices = (0..=u64::from(top.wrapping_add(1))).take(offsets.capacity());
            offsets.extend(indices.map(|index| index.wrapping_mul(self.entry_size)));
        }
        saved.extend(offsets.iter().map_while(|&offset| self.members.read(memory, base + offset)));
        Some(())
    }
}
