//! Profiles that were counted by single-stepping, and what only they can tell.
//!
//! A *call profile* has two events of which every occurrence is a sample. One is `instructions`.
//! The other is `calls`: its sample lies at the callee's first instruction, and the frame above is
//! where that will return. So a function's samples of `calls` are its call count, and the two
//! innermost frames of each are an arc of the call graph.

use std::cmp::Reverse;
use std::ops::AddAssign;

use tprof_profile::{Accel, Event, Source, Stack};

use crate::calls::Numbering;
use crate::count::Count;
use crate::events::name_matches;
use crate::rows::Row;
use crate::{Key, Profile, View};

/// Whether `event`'s samples are all of its occurrences, found by stepping.
pub fn counts_every_event(event: &Event) -> bool {
    event.source() == Source::Exact && event.period == 1
}

/// Whether all was measured by stepping, so that the run's times are those of the stepper.
pub fn is_stepped(events: &[Event]) -> bool {
    !events.is_empty() && events.iter().all(|event| event.source() == Source::Exact)
}

/// The numbers of a call profile's two events.
#[derive(Clone, Copy)]
pub struct CallEvents {
    pub calls: usize,
    pub instructions: usize,
}

/// What a call profile says of one function.
#[derive(Clone, Copy, Default, PartialEq, serde::Serialize)]
pub struct Cost {
    /// From anywhere, itself included.
    pub calls: u64,
    /// Its own instructions.
    pub own: u64,
    /// Those that ran with it on the stack, however many times over.
    pub total: u64,
}

impl Profile {
    /// `None` unless this is a call profile, and `view` shows both of its events.
    pub(crate) fn call_events(&self, view: &View) -> Option<CallEvents> {
        let shown = view.filter.shown_events(self);
        let find = |name| {
            let is_wanted =
                |event: &Event| counts_every_event(event) && name_matches(name, &event.name);
            shown.iter().copied().find(|&number| is_wanted(&self.events[number]))
        };
        Some(CallEvents { calls: find("calls")?, instructions: find("instructions")? })
    }

    /// Whether what was measured depends on an emulated CPU's speed. Stepping does not.
    pub(crate) fn has_emulated_times(&self) -> bool {
        self.run.as_ref().is_some_and(|run| run.accel() == Accel::Emulated)
            && !is_stepped(&self.events)
    }

    /// The event for a report that has room for only one.
    pub(crate) fn main_event(&self, view: &View) -> Option<usize> {
        match self.call_events(view) {
            Some(events) if view.filter.events.is_empty() => Some(events.instructions),
            _ => view.filter.shown_events(self).first().copied(),
        }
    }
}

/// Each function that ran or called, those with the most instructions of their own first. `None`
/// unless `view` has a row for each function of a call profile.
pub fn costs<'p>(profile: &'p Profile, view: &View) -> Option<Vec<(Row<'p>, Cost)>> {
    let by_function = view.keeps(Key::Symbol)
        && view.by.iter().all(|key| [Key::Symbol, Key::Object].contains(key));
    if !by_function {
        return None;
    }
    let events = profile.call_events(view)?;

    let mut rows = Numbering::new();
    let of_frame: Vec<_> = profile.places().map(|it| rows.number(Row::of_function(it))).collect();
    let mut costs = vec![Cost::default(); rows.values.len()];
    // The instructions of each stack, and then also of the stacks that it called.
    let mut below = vec![0; profile.stacks.len()];
    for (bucket, Count { periods: count, .. }) in view.filter.apply(profile) {
        let cost = &mut costs[of_frame[profile.leaf(bucket)]];
        if bucket.event as usize == events.calls {
            cost.calls += count;
        } else if bucket.event as usize == events.instructions {
            cost.own += count;
            below[bucket.stack as usize] += count;
        }
    }
    add_to_callers(&profile.stacks, &mut below);
    // Only a function's outermost calls count: those that lie past the end of its last one.
    let mut ends = vec![0; costs.len()];
    for (at, (stack, length)) in depth_first(&profile.stacks).into_iter().enumerate() {
        let function = of_frame[profile.stacks[stack].frame as usize];
        if at >= ends[function] {
            ends[function] = at + length;
            costs[function].total += below[stack];
        }
    }

    let mut rows: Vec<_> =
        rows.values.into_iter().zip(costs).filter(|(_, cost)| *cost != Cost::default()).collect();
    rows.sort_unstable_by_key(|&(row, cost)| (Reverse((cost.own, cost.total)), row));
    Some(rows)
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
