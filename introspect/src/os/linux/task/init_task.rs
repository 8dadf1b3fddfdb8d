//! Works out a few offsets in `task_struct` for a kernel that describes no types.
//!
//! The image holds one finished `task_struct`, `init_task`, and its values show where members are
//! (init/init_task.c, include/linux/sched.h):
//!
//! - `comm` is "swapper".
//! - `active_mm` points to `init_mm`, and follows `mm`, which is null.
//! - `real_parent`, `parent`, `children`, `sibling` and `group_leader` are neighbours. The task is
//!   its own parent and leader, and both lists are empty.
//! - `pid` and `tgid` come before those, with only the stack's canary between, if there is one.
//!
//! Both ids are zero there, so the last rule is only a guess until the running guest confirms it:
//! the first two children of `init_task` are always init and kthreadd, with the ids 1 and 2. A
//! kernel that shuffles its structs fails one step or the other, and has no tasks.

use serde::{Deserialize, Serialize};

use super::TaskOffsets;
use crate::bytes::{has, u64_at};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::os::linux::addresses::Addresses;
use crate::os::linux::{list, pointer};

/// The members that we want lie in the first 4 KiB or so; debugging options add some.
const SEARCHED: usize = 16 << 10;
const NAME: &[u8; 16] = b"swapper\0\0\0\0\0\0\0\0\0";
/// Distances from `real_parent`.
const CHILDREN: u64 = 16;
const SIBLING: u64 = 32;

/// The links from `init_task` to its children.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct InitTaskLinks {
    pub init_task: VirtAddr,
    real_parent: u64,
}

impl InitTaskLinks {
    /// `bytes` is the image's contents from `init_task` on.
    pub fn infer(addresses: &Addresses, bytes: &[u8]) -> Option<(TaskOffsets, Self)> {
        let (init_task, init_mm) = (addresses.init_task?, addresses.init_mm?);
        let places = || (0..bytes.len().min(SEARCHED)).step_by(8);
        let holds = |at: usize, words: &[VirtAddr]| {
            words.iter().zip((at..).step_by(8)).all(|(word, at)| u64_at(bytes, at) == Some(word.0))
        };

        let comm = places().find(|&at| has(bytes, at, NAME))? as u64;
        let mm = places().find(|&at| holds(at, &[VirtAddr(0), init_mm]))? as u64;
        let real_parent = places().find(|&at| {
            let [children, sibling] = [CHILDREN, SIBLING].map(|list| init_task + at as u64 + list);
            holds(at, &[init_task, init_task, children, children, sibling, sibling, init_task])
        })? as u64;
        let pid = real_parent.checked_sub(if addresses.has_canary { 16 } else { 8 })?;
        Some((TaskOffsets { pid, tgid: pid + 4, comm, mm }, Self { init_task, real_parent }))
    }

    /// Succeeds if `offsets` give the right ids for the children that `init_task` has so far, and
    /// there is one.
    pub fn confirm(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        offsets: &TaskOffsets,
    ) -> Option<()> {
        let init_task = self.init_task + bias;
        let mut confirmed = None;
        for (id, node) in (1..=2).zip(list::nodes(memory, init_task + self.real_parent + CHILDREN))
        {
            let parent = list::container(node, SIBLING);
            let task = offsets.read(memory, list::container(parent, self.real_parent))?;
            let fits = (task.pid, task.tid) == (id, id) && pointer(memory, parent)? == init_task;
            confirmed = Some(fits.then_some(())?);
        }
        confirmed
    }
}
