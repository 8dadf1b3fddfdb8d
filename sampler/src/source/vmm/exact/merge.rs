//! Merges equal samples into one with a weight, so that a loop of any length is a few records.
//!
//! The table is allocated at the start, and is emptied into the ring before it would outgrow that.

use rustc_hash::{FxBuildHasher, FxHashMap};

use super::call_tree::{CallTree, NodeId};
use crate::drain::{Collector, Tally};
use crate::ring::{MAX_SAMPLE_FRAMES, PackedFrame, Writer};

const SAMPLES: usize = 200_000;

/// What samples must share to be merged.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key {
    pub(super) event: usize,
    pub(super) callers: NodeId,
    pub(super) leaf: PackedFrame,
}

pub(super) struct Merger<'a> {
    collector: &'a Collector,
    tally: &'a Tally,
    weights: FxHashMap<Key, u64>,
}

impl<'a> Merger<'a> {
    pub(super) fn new(collector: &'a Collector, tally: &'a Tally) -> Self {
        let weights = FxHashMap::with_capacity_and_hasher(SAMPLES, FxBuildHasher);
        Self { collector, tally, weights }
    }

    #[inline]
    pub(super) fn add(&mut self, key: Key, weight: u64, tree: &CallTree, ring: &mut Writer) {
        *self.weights.entry(key).or_default() += weight;
        if self.weights.len() == SAMPLES {
            self.flush(tree, ring);
        }
    }

    /// Sends everything, waiting for room. If the drain has stalled, the rest counts as lost.
    pub(super) fn flush(&mut self, tree: &CallTree, ring: &mut Writer) {
        let (time_ns, mut is_drained) =
            (self.collector.sample_time(tprof_sys::monotonic_ns()), true);
        for (Key { event, callers, leaf }, weight) in self.weights.drain() {
            ring.begin(time_ns, event);
            let (sample, label, mut frames) =
                (&mut ring.sample, tree.label(callers), tree.frames(callers));
            sample.push(leaf);
            for frame in frames.by_ref().take(MAX_SAMPLE_FRAMES - 1) {
                sample.push(frame);
            }
            sample.is_cut = label.is_cut || frames.next().is_some();
            (sample.task, sample.weight) = (label.task, Some(weight));
            is_drained = is_drained && ring.send_or_wait();
            if !is_drained {
                self.tally.events[event].lost.add(weight);
            }
        }
    }
}
