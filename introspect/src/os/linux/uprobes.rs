//! What uprobes do to a process's frames (kernel/events/uprobes.c).
//!
//! The process gets one more page of code. A probed instruction runs in a slot of that page, and
//! a function with a return probe returns to its start. The task has a list of the real return
//! addresses, innermost first.

use serde::{Deserialize, Serialize};

use super::pointer;
use super::types::Types;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;

/// `MAX_URETPROBE_DEPTH`.
const MAX_RETURNS: usize = 64;
/// No instruction is longer.
const SLOT_LENGTH: u64 = 16;

/// Offsets, each in the struct that its name begins with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Uprobes {
    task_state: u64,
    mm_page: u64,
    page_address: u64,
    state_probed: u64,
    state_slot: u64,
    state_returns: u64,
    return_stack: u64,
    return_address: u64,
    return_next: u64,
}

impl Uprobes {
    pub fn new(types: &Types) -> Option<Self> {
        let page = types.get("uprobes_state", "xol_area")?;
        Some(Self {
            task_state: types.get("task_struct", "utask")?,
            mm_page: types.get("mm_struct", "uprobes_state")?.checked_add(page)?,
            page_address: types.get("xol_area", "vaddr")?,
            state_probed: types.get("uprobe_task", "vaddr")?,
            state_slot: types.get("uprobe_task", "xol_vaddr")?,
            state_returns: types.get("uprobe_task", "return_instances")?,
            return_stack: types.get("return_instance", "stack")?,
            return_address: types.get("return_instance", "orig_ret_vaddr")?,
            return_next: types.get("return_instance", "next")?,
        })
    }

    /// See [`Mappings::undo_probe`](crate::user::mapping::Mappings::undo_probe).
    pub fn undo(
        &self,
        memory: &impl VirtualMemory,
        [task, mm]: [VirtAddr; 2],
        frame: Frame,
        least_sp: u64,
    ) -> Option<u64> {
        let state = pointer(memory, task + self.task_state)?;
        if !frame.is_return {
            let slot = memory.read_u64(state + self.state_slot).filter(|&slot| slot != 0)?;
            let done = frame.address.0.wrapping_sub(slot);
            let probed = memory.read_u64(state + self.state_probed)?;
            return (done < SLOT_LENGTH).then(|| probed.wrapping_add(done));
        }
        let page = memory.read_u64(pointer(memory, mm + self.mm_page)? + self.page_address)?;
        let first = pointer(memory, state + self.state_returns).filter(|_| frame.address.0 == page);
        let next = |&it: &VirtAddr| pointer(memory, it + self.return_next);
        // Each has the stack pointer at its function's entry. Lower ones are of inner frames.
        let own = std::iter::successors(first, next)
            .take(MAX_RETURNS)
            .find(|&it| memory.read_u64(it + self.return_stack) >= Some(least_sp))?;
        memory.read_u64(own + self.return_address)
    }
}
