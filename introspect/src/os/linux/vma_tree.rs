//! The search for a process's `vm_area_struct` by address, in a maple tree or a red-black tree.
//!
//! Another vCPU may be changing the tree, so the answer is only a candidate for the caller to
//! check.

use serde::{Deserialize, Serialize};

use super::types::Types;
use super::{in_kernel, list, pointer};
use crate::bytes::u64_at;
use crate::memory::{VirtAddr, VirtualMemory};

/// A maple node has this size and alignment, which frees the low byte of a pointer to one. Bits 3
/// to 6 give the node's type (include/linux/maple_tree.h).
const NODE_SIZE: usize = 256;
const NODE_MASK: u64 = NODE_SIZE as u64 - 1;
/// The low two bits of a root that is a node, and not a lone entry for address zero.
const ROOT_IS_NODE: u64 = 0b10;
/// `MAPLE_HEIGHT_MAX`.
const MAX_MAPLE_HEIGHT: usize = 31;
/// Enough for a red-black tree of 2^32 nodes.
const MAX_RED_BLACK_HEIGHT: usize = 64;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) enum VmaTree {
    Maple(Maple),
    RedBlack(RedBlack),
}

impl VmaTree {
    pub fn new(types: &Types) -> Option<Self> {
        Maple::new(types).map(Self::Maple).or_else(|| RedBlack::new(types).map(Self::RedBlack))
    }

    /// `start_of` reads where a VMA starts.
    pub fn find(
        &self,
        memory: &impl VirtualMemory,
        mm: VirtAddr,
        address: VirtAddr,
        start_of: impl Fn(VirtAddr) -> Option<u64>,
    ) -> Option<VirtAddr> {
        match self {
            Self::Maple(tree) => tree.find(memory, mm, address),
            Self::RedBlack(tree) => tree.find(memory, mm, address, start_of),
        }
    }
}

/// A type of maple node: an array of pivots, then an array of slots that is longer by one. A slot
/// covers the addresses up to and including its pivot, and the last covers the rest.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct NodeType {
    code: u64,
    pivots: usize,
    slots: usize,
}

impl NodeType {
    fn new(types: &Types, code: &str, tag: &str) -> Option<Self> {
        let at = |member| usize::try_from(types.get(tag, member)?).ok();
        Some(Self {
            code: types.get("maple_type", code)?,
            pivots: at("pivot")?,
            slots: at("slot")?,
        })
    }

    fn slot(&self, node: &[u8], address: VirtAddr) -> Option<u64> {
        let (pivots, _) = node.get(self.pivots..self.slots)?.as_chunks();
        let below = pivots.iter().take_while(|&&pivot| u64::from_le_bytes(pivot) < address.0);
        u64_at(node, self.slots + 8 * below.count())
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Maple {
    /// In `mm_struct`.
    root: u64,
    leaf: NodeType,
    branches: [NodeType; 2],
}

impl Maple {
    fn new(types: &Types) -> Option<Self> {
        let tree = types.get("mm_struct", "mm_mt")?;
        Some(Self {
            root: tree.checked_add(types.get("maple_tree", "ma_root")?)?,
            leaf: NodeType::new(types, "maple_leaf_64", "maple_range_64")?,
            branches: [
                NodeType::new(types, "maple_range_64", "maple_range_64")?,
                NodeType::new(types, "maple_arange_64", "maple_arange_64")?,
            ],
        })
    }

    fn find(&self, memory: &impl VirtualMemory, mm: VirtAddr, at: VirtAddr) -> Option<VirtAddr> {
        let mut entry = memory.read_u64(mm + self.root).filter(|it| it & 0b11 == ROOT_IS_NODE)?;
        let mut node = [0; NODE_SIZE];
        for _ in 0..MAX_MAPLE_HEIGHT {
            memory.read(in_kernel(entry & !NODE_MASK)?, &mut node)?;
            let code = (entry >> 3) & 0xf;
            if code == self.leaf.code {
                return in_kernel(self.leaf.slot(&node, at)?);
            }
            entry = self.branches.iter().find(|it| it.code == code)?.slot(&node, at)?;
        }
        None
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct RedBlack {
    /// In `mm_struct`.
    root: u64,
    /// In `vm_area_struct`.
    node: u64,
    left: u64,
    right: u64,
}

impl RedBlack {
    fn new(types: &Types) -> Option<Self> {
        Some(Self {
            root: types.get("mm_struct", "mm_rb")?,
            node: types.get("vm_area_struct", "vm_rb")?,
            left: types.get("rb_node", "rb_left")?,
            right: types.get("rb_node", "rb_right")?,
        })
    }

    /// The last VMA that starts at or before `address`.
    fn find(
        &self,
        memory: &impl VirtualMemory,
        mm: VirtAddr,
        address: VirtAddr,
        start_of: impl Fn(VirtAddr) -> Option<u64>,
    ) -> Option<VirtAddr> {
        let (mut link, mut best) = (mm + self.root, None);
        for _ in 0..MAX_RED_BLACK_HEIGHT {
            let Some(node) = pointer(memory, link) else { return best };
            let vma = list::container(node, self.node);
            if start_of(vma)? <= address.0 {
                (link, best) = (node + self.right, Some(vma));
            } else {
                link = node + self.left;
            }
        }
        None
    }
}
