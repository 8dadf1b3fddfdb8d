//! Linux's lists. Most are circular: a `list_head` is two pointers, `next` and then `prev`.

use super::pointer;
use crate::bytes::u64_at;
use crate::memory::{VirtAddr, VirtualMemory};

/// More modules or BPF programs than a guest has.
const MAX_NODES: usize = 4096;

/// The nodes after `head`. The walk ends at one that does not point back to where we came from,
/// which also ends any loop at its first repeat.
pub(super) fn nodes(memory: &impl VirtualMemory, head: VirtAddr) -> impl Iterator<Item = VirtAddr> {
    let (mut previous, mut next) = (head, memory.read_u64(head));
    let step = move || {
        let node = next.take().map(VirtAddr).filter(|&node| node != head)?;
        let mut links = [0; 16];
        memory.read(node, &mut links)?;
        (u64_at(&links, 8)? == previous.0).then(|| {
            (previous, next) = (node, u64_at(&links, 0));
            node
        })
    };
    std::iter::from_fn(step).take(MAX_NODES)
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
