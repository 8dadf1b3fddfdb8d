//! Linux's lists. Most are circular: a `list_head` is two pointers, `next` and then `prev`.

use super::pointer;
use crate::memory::{VirtAddr, VirtualMemory, words};

/// More modules or BPF programs than a guest has.
const MAX_NODES: usize = 4096;

/// The nodes after `head`, up to a limit.
pub(super) fn nodes(memory: &impl VirtualMemory, head: VirtAddr) -> impl Iterator<Item = VirtAddr> {
    Walk::new(memory, head).take(MAX_NODES)
}

/// The nodes after a head. The walk ends at one that does not point back to where we came from,
/// which also ends any loop at its first repeat.
pub(super) struct Walk<'a, M> {
    memory: &'a M,
    head: VirtAddr,
    previous: VirtAddr,
    next: Option<VirtAddr>,
}

impl<'a, M: VirtualMemory> Walk<'a, M> {
    pub(super) fn new(memory: &'a M, head: VirtAddr) -> Self {
        Self { memory, head, previous: head, next: memory.read_u64(head).map(VirtAddr) }
    }

    /// Whether it has come back to its head.
    pub(super) fn is_whole(&self) -> bool {
        self.next == Some(self.head)
    }
}

impl<M: VirtualMemory> Iterator for Walk<'_, M> {
    type Item = VirtAddr;

    fn next(&mut self) -> Option<VirtAddr> {
        let node = self.next.take_if(|node| *node != self.head)?;
        let [next, previous] = words(self.memory, node.0)?;
        (previous == self.previous.0).then(|| {
            (self.previous, self.next) = (node, Some(VirtAddr(next)));
            node
        })
    }
}

/// The nodes of an `hlist` or an `llist`, each of which begins with a pointer to the next. A
/// corrupt one has no end.
pub(super) fn chain(memory: &impl VirtualMemory, head: VirtAddr) -> impl Iterator<Item = VirtAddr> {
    std::iter::successors(pointer(memory, head), |&node| pointer(memory, node))
}

/// Whether `node` is still on a list. Removal poisons its `prev`, and links its neighbours.
pub(super) fn is_linked(memory: &impl VirtualMemory, node: VirtAddr) -> bool {
    let previous = memory.read_u64(node + 8).filter(|&previous| previous != node.0);
    previous.and_then(|previous| memory.read_u64(VirtAddr(previous))) == Some(node.0)
}

/// The struct that has `member` at `offset`.
pub(super) fn container(member: VirtAddr, offset: u64) -> VirtAddr {
    member + offset.wrapping_neg()
}
