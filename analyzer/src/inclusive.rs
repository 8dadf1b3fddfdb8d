//! Inclusive costs: what ran in a call, and in all that it called.
//!
//! A sample counts for a function once, at the outermost call of that function on its stack. So
//! recursion adds nothing, and a function's cost is the sum over its calls.

use std::collections::BinaryHeap;
use std::mem;
use std::ops::AddAssign;

use tprof_profile::Stack;

use crate::count::Count;
use crate::{Profile, View};

/// Finds the inclusive cost of the call that each stack ends in.
pub struct InclusiveCosts<'p> {
    profile: &'p Profile,
    /// For each stack, whether none of its callers is in its own function.
    is_outermost: Vec<bool>,
}

impl<'p> InclusiveCosts<'p> {
    /// `functions` has the number of each frame's function.
    pub fn new(profile: &'p Profile, functions: &[usize]) -> Self {
        let mut is_outermost = vec![false; profile.stacks.len()];
        // A function's outermost calls are those that lie past the end of its last one.
        let mut ends = vec![0; functions.iter().max().map_or(0, |last| last + 1)];
        for (at, (stack, length)) in depth_first(&profile.stacks).into_iter().enumerate() {
            let function = functions[profile.stacks[stack].frame as usize];
            if at >= ends[function] {
                (ends[function], is_outermost[stack]) = (at + length, true);
            }
        }
        Self { profile, is_outermost }
    }

    /// Each stack that ends in an outermost call, with the periods of `event` in it and below it if
    /// there are any.
    pub fn of(&self, view: &View, event: usize) -> impl Iterator<Item = (&'p Stack, u64)> {
        let stacks = &self.profile.stacks;
        let mut periods = vec![0; stacks.len()];
        for (bucket, count) in view.filter.apply_to_event(self.profile, event) {
            periods[bucket.stack as usize] += count.periods;
        }
        add_to_callers(stacks, &mut periods);
        let all = stacks.iter().zip(periods).zip(&self.is_outermost);
        all.filter_map(|(cost, &is_outermost)| (is_outermost && cost.1 != 0).then_some(cost))
    }

    /// The same for the `own` samples of a few stacks, in a time that does not depend on the others.
    /// `amounts` has an empty count for each stack, before and after.
    pub fn add_up(
        &self,
        own: impl Iterator<Item = (u32, Count)>,
        amounts: &mut [Count],
        mut take: impl FnMut(&Stack, Count),
    ) {
        let mut pending = BinaryHeap::new();
        let add = |amounts: &mut [Count], pending: &mut BinaryHeap<u32>, stack: u32, count| {
            let amount = &mut amounts[stack as usize];
            pending.extend(amount.is_empty().then_some(stack));
            *amount += count;
        };
        own.for_each(|(stack, count)| add(amounts, &mut pending, stack, count));
        // A caller has a lower number than its callees, so it comes off the heap after them.
        while let Some(number) = pending.pop().map(|it| it as usize) {
            let (stack, count) = (&self.profile.stacks[number], mem::take(&mut amounts[number]));
            if self.is_outermost[number] {
                take(stack, count);
            }
            if let Some(caller) = stack.caller {
                add(amounts, &mut pending, caller, count);
            }
        }
    }
}

/// Makes each stack's amount include those of all the stacks that it called.
fn add_to_callers<T: AddAssign + Copy>(stacks: &[Stack], amounts: &mut [T]) {
    for (number, stack) in stacks.iter().enumerate().rev() {
        if let Some(caller) = stack.caller {
            let amount = amounts[number];
            amounts[caller as usize] += amount;
        }
    }
}

/// The stacks' numbers, each followed by all that it called, and each with the length of that run.
fn depth_first(stacks: &[Stack]) -> Vec<(usize, usize)> {
    let mut lengths = vec![1; stacks.len()];
    add_to_callers(stacks, &mut lengths);
    let mut order = vec![(0, 0); stacks.len()];
    let (mut next_root, mut next_callee) = (0, vec![0; stacks.len()]);
    for (number, (stack, length)) in stacks.iter().zip(lengths).enumerate() {
        let next = stack.caller.map_or(&mut next_root, |it| &mut next_callee[it as usize]);
        let at = std::mem::replace(next, *next + length);
        (order[at], next_callee[number]) = ((number, length), at + 1);
    }
    order
}
