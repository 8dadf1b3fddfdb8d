//! Profiles that were counted by single-stepping, and what only they can tell.
//!
//! A *call profile* has two events of which every occurrence is a sample. One is `instructions`.
//! The other is `calls`: its sample lies at the callee's first instruction, and the frame above is
//! where that will return. So a function's samples of `calls` are its call count, and the two
//! innermost frames of each are an arc of the call graph.

use std::cmp::Reverse;

use tprof_profile::{Accel, Event, Source};

use crate::events::name_matches;
use crate::inclusive::InclusiveCosts;
use crate::rows::{self, Row};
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

    /// The calls that `view` keeps: the stack at the callee's first instruction, and how often it
    /// was entered. Only a call profile has any: a sampled stack says where time went, not how
    /// often a call was made.
    pub(crate) fn counted_calls(&self, view: &View) -> impl Iterator<Item = (u32, u64)> {
        let events = self.call_events(view).into_iter();
        let samples = events.flat_map(|events| view.filter.apply_to_event(self, events.calls));
        samples.map(|(bucket, count)| (bucket.stack, count.periods))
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

    let (rows, of_frame) = rows::functions(profile);
    let mut costs = vec![Cost::default(); rows.len()];
    for (callee, calls) in profile.counted_calls(view) {
        costs[of_frame[profile.stacks[callee as usize].frame as usize]].calls += calls;
    }
    for (bucket, count) in view.filter.apply_to_event(profile, events.instructions) {
        costs[of_frame[profile.leaf(bucket)]].own += count.periods;
    }
    for (stack, total) in InclusiveCosts::new(profile, &of_frame).of(view, events.instructions) {
        costs[of_frame[stack.frame as usize]].total += total;
    }

    let mut rows: Vec<_> =
        rows.into_iter().zip(costs).filter(|(_, cost)| *cost != Cost::default()).collect();
    rows.sort_unstable_by_key(|&(row, cost)| (Reverse((cost.own, cost.total)), row));
    Some(rows)
}

#[cfg(test)]
mod tests {
    use tprof_profile::Batch;

    use crate::made_up::{assert_has, batch, report, text, view};
    use crate::{Direction, Focus, Format, LiveProfile, LiveView};

    /// A call profile, without and with events that are counted apart.
    fn profiles() -> [Batch; 2] {
        let own = batch(["calls", "instructions"], &[("main", [0, 10]), ("main;f", [3, 90])]);
        let events = ["calls", "instructions", "calls/interrupts", "instructions/interrupts"];
        let stacks =
            [("main", [0, 10, 0, 0]), ("main;f", [3, 90, 1, 7]), ("main;f;tick", [0, 0, 2, 500])];
        [own, batch(events, &stacks)]
    }

    #[test]
    fn events_counted_apart_add_only_lines_of_the_heading() {
        let lines = "event   calls/interrupts (exact): 3\n\
                     event   instructions/interrupts (exact): 507\n";
        let mut view = view(&[]);
        for focus in [None, Some(Focus::new(Direction::Callees, "main"))] {
            view.focus = focus;
            let [own, all] = profiles().map(|batch| text(Format::Table, &batch, &view));
            assert_has(&own, "\ncalls ");
            assert_eq!(all, own.replace("(exact): 100\n", &format!("(exact): 100\n{lines}")));
        }
        let mut live = LiveProfile::default();
        live.add(profiles()[1].clone()).unwrap();
        assert_eq!(live.snapshot(LiveView::default(), 80, 10).tables.len(), 2);
    }

    #[test]
    fn events_counted_apart_change_no_export() {
        use Format::{Callgrind, Csv, Folded, Gmon, Pprof, Svg};
        for format in [Callgrind, Csv, Folded, Gmon, Pprof, Svg] {
            let [own, all] = profiles().map(|batch| report(format, &batch, &view(&[])));
            assert!(own == all, "{format:?}");
        }
    }

    #[test]
    fn an_event_counted_apart_is_shown_when_it_is_named() {
        let folded = text(Format::Folded, &profiles()[1], &view(&["instructions/interrupts"]));
        assert_eq!(folded, "main_[k];f_[k];tick_[k] 500\nmain_[k];f_[k] 7\n");
    }
}
