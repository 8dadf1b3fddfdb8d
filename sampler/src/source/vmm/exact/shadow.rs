//! The callers of the instruction that runs, kept up by watching calls and returns.
//!
//! This needs no unwind tables, and costs nothing per instruction. A return is matched to its call
//! by where the return address lies, so a thunk that overwrites that address does no harm. When
//! nothing matches, the guest has changed stacks, and the shadow must be seeded by a real walk.

use tprof_introspect::memory::VirtAddr;

use super::call_tree::NodeId;
use super::has_left;
use crate::ring::PackedFrame;

/// A shadow that grows deeper forgets its outer half.
pub(super) const MAX_DEPTH: usize = 4096;

/// How a frame came to be a caller.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Link {
    /// By a call, whose return address is in this slot of the stack.
    Called(u64),
    /// By a fault, an interrupt or a system call.
    Trapped,
    /// Before we were watching.
    Found,
}

#[derive(Clone, Copy)]
struct Caller {
    frame: PackedFrame,
    link: Link,
    /// The stack up to and with it.
    node: NodeId,
}

pub(super) struct ShadowStack {
    /// Outermost first.
    callers: Vec<Caller>,
    /// The stack with no frames.
    root: NodeId,
    /// Whether the outermost has callers that are not known.
    pub(super) is_cut: bool,
    /// Whether it must be seeded again before use.
    pub(super) is_stale: bool,
}

impl ShadowStack {
    pub(super) fn new() -> Self {
        let (callers, root) = (Vec::with_capacity(MAX_DEPTH), NodeId::default());
        Self { callers, root, is_cut: false, is_stale: true }
    }

    /// Starts again from a walk's frames, which come innermost first. It must then be relinked.
    pub(super) fn seed(&mut self, callers: &[PackedFrame], is_cut: bool) {
        self.callers.clear();
        let found = |&frame| Caller { frame, link: Link::Found, node: self.root };
        self.callers.extend(callers.iter().rev().map(found));
        (self.is_cut, self.is_stale) = (is_cut, false);
    }

    /// The whole stack.
    #[inline]
    pub(super) fn node(&self) -> NodeId {
        self.callers.last().map_or(self.root, |it| it.node)
    }

    /// Finds each frame's node anew, from the outermost in.
    pub(super) fn relink(
        &mut self,
        root: NodeId,
        mut callee: impl FnMut(NodeId, PackedFrame) -> NodeId,
    ) {
        let mut node = root;
        for caller in &mut self.callers {
            node = callee(node, caller.frame);
            caller.node = node;
        }
        self.root = root;
    }

    /// False if it has been cut, and must be relinked.
    #[inline]
    pub(super) fn push(&mut self, frame: PackedFrame, link: Link, node: NodeId) -> bool {
        let has_room = self.callers.len() < MAX_DEPTH;
        if !has_room {
            self.callers.drain(..MAX_DEPTH / 2);
            self.is_cut = true;
        }
        self.callers.push(Caller { frame, link, node });
        has_room
    }

    /// A return has taken `target` from `slot`.
    #[inline]
    pub(super) fn returned(&mut self, slot: u64, target: VirtAddr) {
        self.jumped(slot);
        self.is_stale |= !match self.callers.pop() {
            Some(Caller { link: Link::Called(own), .. }) => own == slot,
            Some(Caller { frame, link: Link::Found, .. }) => frame.address() == target,
            Some(Caller { link: Link::Trapped, .. }) | None => false,
        };
    }

    /// Drops the calls that a `longjmp` to this stack pointer has abandoned.
    #[inline]
    pub(super) fn jumped(&mut self, sp: u64) {
        while let Some(&Caller { link: Link::Called(slot), .. }) = self.callers.last()
            && has_left(slot, sp)
        {
            self.callers.pop();
        }
    }

    /// A handler has gone back to `target`.
    pub(super) fn resumed(&mut self, target: VirtAddr) {
        let trap = self.callers.iter().rposition(|it| it.link == Link::Trapped);
        match trap.filter(|&at| self.callers[at].frame.address() == target) {
            Some(at) => self.callers.truncate(at),
            None => self.is_stale = true,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// `main` was found at 0x10, and has called from 0x20 and then from 0x30.
    fn two_calls_deep() -> ShadowStack {
        let mut shadow = ShadowStack::new();
        shadow.seed(&[PackedFrame::at(0x10)], false);
        shadow.push(PackedFrame::at(0x20), Link::Called(0x9000), NodeId::default());
        shadow.push(PackedFrame::at(0x30), Link::Called(0x8fe0), NodeId::default());
        shadow
    }

    fn addresses(shadow: &ShadowStack) -> Option<Vec<u64>> {
        (!shadow.is_stale).then(|| shadow.callers.iter().map(|it| it.frame.address().0).collect())
    }

    #[test]
    fn a_retpoline_returns_elsewhere_from_the_same_slot() {
        let mut shadow = two_calls_deep();
        shadow.returned(0x8fe0, VirtAddr(0x777));
        assert_eq!(addresses(&shadow), Some(vec![0x10, 0x20]));
    }

    #[test]
    fn a_longjmp_abandons_the_calls_below_it() {
        let mut shadow = two_calls_deep();
        shadow.jumped(0x8fe0);
        assert_eq!(addresses(&shadow), Some(vec![0x10, 0x20, 0x30]));
        shadow.jumped(0x9008);
        assert_eq!(addresses(&shadow), Some(vec![0x10]));
    }

    #[test]
    fn a_handler_on_its_own_stack_leaves_the_callers_alone() {
        let mut shadow = two_calls_deep();
        shadow.push(PackedFrame::at(0x40), Link::Trapped, NodeId::default());
        shadow.jumped(0x9800);
        shadow.resumed(VirtAddr(0x40));
        assert_eq!(addresses(&shadow), Some(vec![0x10, 0x20, 0x30]));
    }

    #[test]
    fn a_return_on_another_stack_is_noticed() {
        for slot in [0x4000, 0xe000] {
            let mut shadow = two_calls_deep();
            shadow.returned(slot, VirtAddr(0x30));
            assert_eq!(addresses(&shadow), None);
        }
    }
}
