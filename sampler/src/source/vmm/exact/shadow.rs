//! The callers of the instruction that is being stepped, kept up by watching calls and returns.
//!
//! This needs no unwind tables, and costs nothing per instruction. A return is matched to its call
//! by where the return address lies, so a thunk that overwrites that address does no harm. When
//! nothing matches, the guest has changed stacks, and the shadow must be seeded by a real walk.

use tprof_introspect::memory::VirtAddr;

use super::has_left;
use crate::ring::PackedFrame;

/// A shadow that grows deeper forgets its outer half.
const MAX_DEPTH: usize = 4096;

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

pub(super) struct ShadowStack {
    /// Outermost first.
    callers: Vec<(PackedFrame, Link)>,
    /// Whether the outermost has callers that are not known.
    pub(super) is_cut: bool,
    /// Whether it must be seeded again before use.
    pub(super) is_stale: bool,
}

impl ShadowStack {
    pub(super) fn new() -> Self {
        Self { callers: Vec::with_capacity(MAX_DEPTH), is_cut: false, is_stale: true }
    }

    /// Starts again from a walk's frames, which come innermost first.
    pub(super) fn seed(&mut self, callers: &[PackedFrame], is_cut: bool) {
        self.callers.clear();
        self.callers.extend(callers.iter().rev().map(|&frame| (frame, Link::Found)));
        (self.is_cut, self.is_stale) = (is_cut, false);
    }

    /// Outermost first.
    pub(super) fn callers(&self) -> impl ExactSizeIterator<Item = PackedFrame> {
        self.callers.iter().map(|&(frame, _)| frame)
    }

    pub(super) fn push(&mut self, frame: PackedFrame, link: Link) {
        if self.callers.len() == MAX_DEPTH {
            self.callers.drain(..MAX_DEPTH / 2);
            self.is_cut = true;
        }
        self.callers.push((frame, link));
    }

    /// A return has taken `target` from `slot`.
    pub(super) fn returned(&mut self, slot: u64, target: VirtAddr) {
        self.jumped(slot);
        self.is_stale |= !match self.callers.pop() {
            Some((_, Link::Called(own))) => own == slot,
            Some((frame, Link::Found)) => frame.address() == target,
            Some((_, Link::Trapped)) | None => false,
        };
    }

    /// Drops the calls that a `longjmp` to this stack pointer has abandoned.
    pub(super) fn jumped(&mut self, sp: u64) {
        while matches!(self.callers.last(), Some(&(_, Link::Called(slot))) if has_left(slot, sp)) {
            self.callers.pop();
        }
    }

    /// A handler has gone back to `target`.
    pub(super) fn resumed(&mut self, target: VirtAddr) {
        let trap = self.callers.iter().rposition(|&(_, link)| link == Link::Trapped);
        match trap.filter(|&at| self.callers[at].0.address() == target) {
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
        shadow.push(PackedFrame::at(0x20), Link::Called(0x9000));
        shadow.push(PackedFrame::at(0x30), Link::Called(0x8fe0));
        shadow
    }

    fn addresses(shadow: &ShadowStack) -> Option<Vec<u64>> {
        (!shadow.is_stale).then(|| shadow.callers().map(|it| it.address().0).collect())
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
        shadow.push(PackedFrame::at(0x40), Link::Trapped);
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
