//! What grew and what shrank between two profiles.
//!
//! Rows are matched by name, since addresses move with KASLR and with every build. They are
//! compared by amount, the sum of what their samples stand for: a share changes when something else
//! does.
//!
//! A row's samples are taken to be a Poisson process, so the variance of their sum is the sum of
//! their squares. That of a change is the sum of both sides'. A side on which stepping counted
//! every event adds nothing to it.

mod clones;
mod gate;
mod warnings;

use foldhash::HashMap;

pub use clones::original;
pub use gate::{BadGrowthLimit, GrowthLimit, Refusal, Verdict};

use crate::count::Count;
use crate::exact::counts_every_event;
use crate::names::{Function, ObjectName};
use crate::rows::{self, Ranking, Row};
use crate::{Key, Profile, View};

/// A change of at most this many standard deviations is noise. At two, one row in twenty of an
/// unchanged program would stand out; at three, one in 370.
pub const NOISE_DEVIATIONS: f64 = 3.0;

/// Two profiles, and a view of both. It ignores [`View::focus`].
pub struct Comparison<'p> {
    /// The old one and the new one, as in every pair here.
    pub(crate) profiles: [&'p Profile; 2],
    pub(crate) view: &'p View,
    pub(crate) events: Vec<EventChanges<'p>>,
}

/// An event of the old profile, paired with one of the new.
pub struct EventChanges<'p> {
    pub rankings: [Ranking<'p>; 2],
    /// What amounts are in. It is `samples` if the two have no other measure in common.
    pub unit: &'p str,
    /// Of the samples that pass the filter.
    pub total: Change,
    /// Every row, the greatest change first.
    pub rows: Vec<(Row<'p>, Change)>,
}

/// Samples before and after.
#[derive(Clone, Copy)]
pub struct Change {
    pub counts: [Count; 2],
    /// The amount that one period stands for.
    pub weights: [f64; 2],
    /// Whether the samples are all the events, and so no estimate.
    pub counts_every_event: [bool; 2],
}

impl Change {
    pub fn amounts(&self) -> [f64; 2] {
        [0, 1].map(|side| self.counts[side].periods as f64 * self.weights[side])
    }

    pub fn growth(&self) -> f64 {
        let [old, new] = self.amounts();
        new - old
    }

    /// The growth as a percentage of the old amount, if there was any.
    pub fn percent(&self) -> Option<f64> {
        (!self.counts[0].is_empty()).then(|| 100.0 * self.growth() / self.amounts()[0])
    }

    /// The greatest change that counts as noise.
    pub fn noise(&self) -> f64 {
        let variance = |side: usize| match self.counts_every_event[side] {
            true => 0.0,
            false => self.counts[side].squares as f64 * self.weights[side].powi(2),
        };
        NOISE_DEVIATIONS * (variance(0) + variance(1)).sqrt()
    }

    pub fn is_noise(&self) -> bool {
        self.growth().abs() <= self.noise()
    }
}

impl<'p> Comparison<'p> {
    /// Pairs each event of `new` with the one of its name in `old`. If they share no name, their
    /// first events are compared.
    pub fn new(old: &'p Profile, new: &'p Profile, view: &'p View) -> Self {
        let profiles = [old, new];
        let unlimited = View { limit: None, ..view.clone() };
        let [mut olds, news] = profiles.map(|profile| rows::rank(profile, &unlimited));
        let (mut pairs, mut unpaired) = (Vec::new(), None);
        for new in news {
            match olds.iter().position(|old| old.event.name == new.event.name) {
                Some(old) => pairs.push([olds.remove(old), new]),
                None => unpaired = unpaired.or(Some(new)),
            }
        }
        if pairs.is_empty() {
            pairs.extend(olds.into_iter().next().zip(unpaired).map(<[_; 2]>::from));
        }
        let events = pairs.into_iter().map(|pair| EventChanges::new(profiles, pair, view));
        Self { profiles, view, events: events.collect() }
    }
}

impl<'p> EventChanges<'p> {
    /// The event's name in the new profile.
    pub fn name(&self) -> &'p str {
        &self.rankings[1].event.name
    }

    fn new(profiles: [&'p Profile; 2], rankings: [Ranking<'p>; 2], view: &View) -> Self {
        let [old, new] = rankings.each_ref().map(|ranking| ranking.event);
        let (unit, weights) = match old.unit == new.unit && old.period != 0 && new.period != 0 {
            true => (new.unit.as_str(), [0, 1].map(|it| weight(profiles[it], &rankings[it]))),
            false => ("samples", rankings.each_ref().map(samples_per_period)),
        };
        let kernels = profiles.map(Profile::kernel_name);
        let mut counts = HashMap::<_, [Count; 2]>::default();
        for (side, ranking) in rankings.iter().enumerate() {
            for &(mut row, samples) in &ranking.rows {
                // A kernel other than Linux is named after its file, which two builds don't share.
                if row.object.is_some() && row.object == kernels[side] {
                    row.object = kernels[1].or(row.object);
                }
                counts.entry(comparable(row, view)).or_default()[side] += samples;
            }
        }
        let counts_every_event = [old, new].map(counts_every_event);
        let change = |counts| Change { counts, weights, counts_every_event };
        let mut rows: Vec<_> = counts.into_iter().map(|(row, it)| (row, change(it))).collect();
        rows.sort_unstable_by(|(a_row, a), (b_row, b)| {
            b.growth().abs().total_cmp(&a.growth().abs()).then(a_row.cmp(b_row))
        });
        let total = change(rankings.each_ref().map(|ranking| ranking.kept));
        Self { rankings, unit, total, rows }
    }
}

/// A multiplexed event's sample also stands for the time when the event had no counter.
fn weight(profile: &Profile, ranking: &Ranking) -> f64 {
    let part = profile.multiplexed(ranking.number).filter(|&part| part > f64::EPSILON);
    ranking.event.period as f64 / part.unwrap_or(1.0)
}

fn samples_per_period(ranking: &Ranking) -> f64 {
    ranking.all.samples.max(1) as f64 / ranking.all.periods.max(1) as f64
}

/// `row` without what differs between two builds or boots of the same code.
fn comparable<'p>(mut row: Row<'p>, view: &View) -> Row<'p> {
    if let Some(Function::Symbol { name, .. }) = row.function {
        // An offset counts from the start of the clone.
        let name = if view.keeps(Key::Address) { name } else { original(name) };
        row.function = Some(Function::Symbol { name, start: None });
        row.address = None;
    }
    row.object = row.object.map(ObjectName::without_folders);
    row
}
