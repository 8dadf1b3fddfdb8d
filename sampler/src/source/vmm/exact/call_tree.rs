//! The stacks that samples have, as paths in a tree of frames, so that a stack is one number.
//!
//! A function that calls itself from two places has twice as many stacks at each level. So deep
//! recursion is folded: a call that is already on the path leads back to that node, provided that
//! no frame is lost from the path. Each function then still has the right callers and the right
//! total.

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::capture::RawTask;
use crate::ring::PackedFrame;

const NODES: usize = 100_000;
const ROOTS: usize = 1000;
/// A path may repeat this many frames before it is folded.
const MAX_REPEATS: u8 = 8;
/// The most frames that one fold drops.
const MAX_CYCLE: usize = 64;

/// What all samples under one root share.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Label {
    pub(super) task: Option<RawTask>,
    /// Whether the outermost frame has callers that are not known.
    pub(super) is_cut: bool,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct NodeId(u32);

impl NodeId {
    /// A number of 32 bits that no other node has.
    #[inline]
    pub(super) fn bits(self) -> u64 {
        self.0.into()
    }
}

#[derive(Clone, Copy)]
enum Node {
    Root(Label),
    Call { frame: PackedFrame, caller: NodeId, repeats: u8 },
}

/// Its tables are allocated at the start.
pub(super) struct CallTree {
    nodes: Vec<Node>,
    roots: FxHashMap<Label, NodeId>,
    callees: FxHashMap<(NodeId, PackedFrame), NodeId>,
}

impl CallTree {
    pub(super) fn new() -> Self {
        Self {
            nodes: Vec::with_capacity(NODES + ROOTS),
            roots: FxHashMap::with_capacity_and_hasher(ROOTS, FxBuildHasher),
            callees: FxHashMap::with_capacity_and_hasher(NODES, FxBuildHasher),
        }
    }

    /// Whether there is room for one more root, with a path of `depth` frames.
    pub(super) fn has_room(&self, depth: usize) -> bool {
        self.roots.len() < ROOTS && self.callees.len() + depth <= NODES
    }

    pub(super) fn clear(&mut self) {
        self.nodes.clear();
        self.roots.clear();
        self.callees.clear();
    }

    pub(super) fn root(&mut self, label: Label) -> NodeId {
        *self.roots.entry(label).or_insert_with(|| add(&mut self.nodes, Node::Root(label)))
    }

    /// The stack of `caller`, and inside it `frame`.
    pub(super) fn callee(&mut self, caller: NodeId, frame: PackedFrame) -> NodeId {
        if let Some(&known) = self.callees.get(&(caller, frame)) {
            return known;
        }
        let repeats = match self.nodes[caller.0 as usize] {
            Node::Call { repeats, .. } => repeats,
            Node::Root(_) => 0,
        };
        let earlier = self.path(caller).enumerate().find(|(_, it)| it.1 == frame);
        let node = match earlier {
            Some((dropped, (same, _)))
                if repeats >= MAX_REPEATS && self.may_drop(caller, dropped) =>
            {
                same
            }
            _ => {
                let repeats = repeats.saturating_add(earlier.is_some().into());
                add(&mut self.nodes, Node::Call { frame, caller, repeats })
            }
        };
        self.callees.insert((caller, frame), node);
        node
    }

    /// Whether each of the `count` innermost frames is on the path again further out.
    fn may_drop(&self, node: NodeId, count: usize) -> bool {
        let is_kept = |frame| self.frames(node).skip(count).any(|it| it == frame);
        count <= MAX_CYCLE && self.frames(node).take(count).all(is_kept)
    }

    /// Innermost first.
    pub(super) fn frames(&self, node: NodeId) -> impl Iterator<Item = PackedFrame> {
        self.path(node).map(|(_, frame)| frame)
    }

    fn path(&self, mut node: NodeId) -> impl Iterator<Item = (NodeId, PackedFrame)> {
        std::iter::from_fn(move || match self.nodes[node.0 as usize] {
            Node::Call { frame, caller, .. } => Some((std::mem::replace(&mut node, caller), frame)),
            Node::Root(_) => None,
        })
    }

    pub(super) fn label(&self, mut node: NodeId) -> Label {
        loop {
            match self.nodes[node.0 as usize] {
                Node::Call { caller, .. } => node = caller,
                Node::Root(label) => return label,
            }
        }
    }
}

#[expect(clippy::cast_possible_truncation, reason = "there are far fewer nodes")]
fn add(nodes: &mut Vec<Node>, node: Node) -> NodeId {
    nodes.push(node);
    NodeId(nodes.len() as u32 - 1)
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;

    fn stack(tree: &mut CallTree, calls: &[u64]) -> Vec<u64> {
        let root = tree.root(Label::default());
        let node = calls.iter().fold(root, |node, &it| tree.callee(node, PackedFrame::at(it)));
        let mut frames: Vec<_> = tree.frames(node).map(|it| it.address().0).collect();
        frames.reverse();
        frames
    }

    #[test]
    fn shallow_recursion_keeps_every_frame() {
        let calls = [1, 2, 3, 2, 2, 3, 3, 2, 3, 2, 2];
        assert_eq!(stack(&mut CallTree::new(), &calls), calls);
    }

    #[test]
    fn deep_recursion_keeps_its_innermost_frame_and_all_of_its_functions_in_few_nodes() {
        let (mut tree, mut random) = (CallTree::new(), fastrand::Rng::with_seed(1));
        for _ in 0..20_000 {
            let rare = random.usize(..60);
            let call = |depth| if depth == rare { 9 } else { random.u64(1..=2) };
            let calls: Vec<_> = (0..50).map(call).collect();
            let folded = stack(&mut tree, &calls);
            assert_eq!(folded.last(), calls.last());
            assert_eq!(BTreeSet::from_iter(&folded), BTreeSet::from_iter(&calls));
        }
        assert!(tree.nodes.len() < 40_000, "{}", tree.nodes.len());
    }
}
