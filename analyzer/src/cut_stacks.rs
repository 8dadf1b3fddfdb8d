//! How many stacks were followed all the way to an entry point.

use tprof_profile::{GAP, Mode};

use crate::Profile;

/// The stacks of the samples that interrupted one mode.
#[derive(Clone, Copy, Default)]
pub struct StackCounts {
    pub stacks: u64,
    /// Those that break off or have a gap in that mode. A kernel stack that is cut only among the
    /// user frames that called it has reached its entry point.
    pub cut: u64,
}

impl Profile {
    /// Of all samples, whatever the filter. `None` if stacks were not recorded.
    pub(crate) fn stack_counts(&self, mode: Mode) -> Option<StackCounts> {
        if !self.has_call_graph() {
            return None;
        }
        let mode_of = |frame: usize| self.frames[frame].mode();
        let is_gap = |frame: usize| {
            let mapping = self.frames[frame].mapping.map(|it| &self.mappings[it as usize]);
            mapping.is_some_and(|it| self.objects[it.object as usize].name == GAP)
        };
        let mut is_cut = Vec::with_capacity(self.stacks.len());
        for stack in &self.stacks {
            is_cut.push(match stack.caller {
                _ if is_gap(stack.frame as usize) => true,
                Some(caller) => is_cut[caller as usize],
                None => stack.is_cut && mode_of(stack.frame as usize) == mode,
            });
        }
        let mut counts = StackCounts::default();
        for (bucket, count) in self.counts.iter().filter(|it| mode_of(self.leaf(it.0)) == mode) {
            counts.stacks += count.samples;
            counts.cut += if is_cut[bucket.stack as usize] { count.samples } else { 0 };
        }
        Some(counts)
    }

    pub(crate) fn has_call_graph(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.call_graph)
    }
}
