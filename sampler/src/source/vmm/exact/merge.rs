//! Merges equal samples into one with a weight, so that a loop of any length is a few records.
//!
//! Stacks are paths in a tree of frames. The tables are allocated at the start, and are emptied
//! into the ring before they would outgrow it.

use rustc_hash::{FxBuildHasher, FxHashMap};

use crate::capture::RawTask;
use crate::drain::Tally;
use crate::ring::{MAX_SAMPLE_FRAMES, PackedFrame, Writer};

const NODES: usize = 1 << 15;
const SAMPLES: usize = 1 << 14;

/// A frame, and its caller's index.
type Node = (PackedFrame, Option<usize>);

/// What samples must share to be merged, besides their stack.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Label {
    pub(super) event: usize,
    pub(super) task: Option<RawTask>,
    pub(super) is_cut: bool,
}

pub(super) struct Merger {
    nodes: Vec<Node>,
    indices: FxHashMap<Node, usize>,
    weights: FxHashMap<(Label, Option<usize>), u64>,
}

impl Merger {
    pub(super) fn new() -> Self {
        Self {
            nodes: Vec::with_capacity(NODES),
            indices: FxHashMap::with_capacity_and_hasher(NODES, FxBuildHasher),
            weights: FxHashMap::with_capacity_and_hasher(SAMPLES, FxBuildHasher),
        }
    }

    /// Whether it must be flushed before the next sample.
    pub(super) fn is_full(&self) -> bool {
        self.nodes.len() + MAX_SAMPLE_FRAMES > NODES || self.weights.len() == SAMPLES
    }

    /// `callers` come outermost first. Those that a sample has no room for are cut off.
    pub(super) fn add(
        &mut self,
        mut label: Label,
        callers: impl ExactSizeIterator<Item = PackedFrame>,
        leaf: PackedFrame,
    ) {
        let excess = (callers.len() + 1).saturating_sub(MAX_SAMPLE_FRAMES);
        label.is_cut |= excess > 0;
        let stack = callers.skip(excess).chain([leaf]).fold(None, |caller, frame| {
            Some(*self.indices.entry((frame, caller)).or_insert_with(|| {
                self.nodes.push((frame, caller));
                self.nodes.len() - 1
            }))
        });
        *self.weights.entry((label, stack)).or_default() += 1;
    }

    /// Sends everything, waiting for room. If the drain has stalled, the rest counts as lost.
    pub(super) fn flush(&mut self, time_ns: u64, ring: &mut Writer, tally: &Tally) {
        let mut is_drained = true;
        for ((label, stack), weight) in self.weights.drain() {
            ring.begin(time_ns, label.event);
            let sample = &mut ring.sample;
            (sample.task, sample.is_cut, sample.weight) = (label.task, label.is_cut, Some(weight));
            let path = std::iter::successors(stack, |&index| self.nodes[index].1);
            for index in path {
                sample.push(self.nodes[index].0);
            }
            is_drained = is_drained && ring.send_or_wait();
            if !is_drained {
                tally.events[label.event].lost.add(weight);
            }
        }
        self.nodes.clear();
        self.indices.clear();
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::capture::Code;
    use crate::ring::{self, CodeId, Page, RawSample, Visitor};

    /// The weight of all samples, and their number.
    #[derive(Default)]
    struct Sums(u64, usize);

    impl Visitor for Sums {
        fn code(&mut self, _: CodeId, _: Code, _: [Vec<u8>; 2]) {}
        fn page(&mut self, _: &Page) {}
        fn perf_map(&mut self, _: u32, _: &crate::ring::MapPiece) {}
        fn sample(&mut self, _: u32, sample: &RawSample) {
            *self = Self(self.0 + sample.weight.unwrap(), self.1 + 1);
        }
    }

    #[test]
    fn more_stacks_than_fit_are_all_sent_and_the_tables_never_grow() {
        let ((mut writer, mut reader), tally) = (ring::new(), Tally::default());
        let (mut merger, mut sums) = (Merger::new(), Sums::default());
        let room =
            |it: &Merger| [it.nodes.capacity(), it.indices.capacity(), it.weights.capacity()];
        let (before, label) = (room(&merger), Label { event: 0, task: None, is_cut: false });
        for step in 0..150_000 {
            let callers = [PackedFrame::at(1), PackedFrame::at(step / 6)];
            merger.add(label, callers.into_iter(), PackedFrame::at(step / 3));
            if merger.is_full() || step == 149_999 {
                merger.flush(0, &mut writer, &tally);
                reader.drain(0, &mut sums);
            }
        }
        assert_eq!((sums.0, room(&merger)), (150_000, before));
        assert!(sums.1 < 50_010);
    }
}
