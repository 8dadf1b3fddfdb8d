//! Judges whether any event grew by more than a limit.
//!
//! A gate that passes by accident is worse than none. So what a plain comparison only warns of is
//! refused here, if it could make a total too small or of another kind.

use std::fmt;
use std::str::FromStr;

use tprof_profile::{Event, Source};

use super::warnings::gaps;
use super::{Comparison, EventChanges};
use crate::format::heading::{failure, measure};
use crate::{Notice, printable};

/// By how many percent a total may grow.
#[derive(Clone, Copy, Debug, PartialEq, serde::Serialize)]
pub struct GrowthLimit(f64);

/// Text that is no [`GrowthLimit`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("write a percentage of 0 or more, such as 1, 0.5 or 1%")]
pub struct BadGrowthLimit;

impl FromStr for GrowthLimit {
    type Err = BadGrowthLimit;

    fn from_str(text: &str) -> Result<Self, BadGrowthLimit> {
        let percent = text.strip_suffix('%').unwrap_or(text).parse::<f64>().ok();
        percent.filter(|it| it.is_finite() && it.is_sign_positive()).map(Self).ok_or(BadGrowthLimit)
    }
}

impl fmt::Display for GrowthLimit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}%", self.0)
    }
}

/// Why two profiles cannot be judged. It displays as one line.
#[derive(Debug, thiserror::Error)]
#[error("cannot judge these profiles: {}", printable(.0))]
pub struct Refusal(String);

/// A comparison of sound profiles, held against a limit.
pub struct Verdict<'c> {
    pub(crate) comparison: &'c Comparison<'c>,
    pub(crate) limit: GrowthLimit,
}

impl<'c> Verdict<'c> {
    /// Whether no event grew by more than the limit, and beyond noise.
    pub fn passes(&self) -> bool {
        self.failed_events().next().is_none()
    }

    pub(crate) fn failed_events(&self) -> impl Iterator<Item = &'c str> {
        self.comparison.events.iter().filter(|event| self.fails(event)).map(EventChanges::name)
    }

    fn fails(&self, EventChanges { total, .. }: &EventChanges) -> bool {
        // Growth from nothing has no percentage, and is over every limit.
        total.percent().is_none_or(|percent| percent > self.limit.0) && !total.is_noise()
    }
}

impl Comparison<'_> {
    /// Holds each event's total against `limit`, unless the profiles are no basis for that.
    pub fn judge(&self, limit: GrowthLimit) -> Result<Verdict<'_>, Refusal> {
        let flaw = |side, label| Some(format!("{label}: {}", self.flaw(side)?));
        let reason = (flaw(0, "old").or_else(|| flaw(1, "new")))
            .or_else(|| self.unpaired_events())
            .or_else(|| self.events.iter().find_map(|event| self.unlike_measures(event)));
        match reason {
            Some(reason) => Err(Refusal(reason)),
            None => Ok(Verdict { comparison: self, limit }),
        }
    }

    /// Why one side's totals may not be those of the whole work.
    fn flaw(&self, side: usize) -> Option<String> {
        let profile = self.profiles[side];
        let unfinished = match &profile.end {
            None => Some(Notice::CutShort),
            Some(end) => end.reached_max_size.then_some(Notice::ReachedMaxSize),
        };
        if let Some(notice) = profile.damage().or(unfinished) {
            return Some(notice.to_string());
        }
        let rankings = || self.events.iter().map(|event| &event.rankings[side]);
        let is_empty = !self.events.is_empty() && rankings().all(|it| it.kept.is_empty());
        (failure(profile).map(|why| format!("the run failed: {why}")))
            .or_else(|| rankings().flat_map(|ranking| gaps(profile, ranking)).next())
            .or_else(|| is_empty.then(|| "it has no samples that pass the filters".to_owned()))
    }

    /// The profiles must share an event, and every event that the view names.
    fn unpaired_events(&self) -> Option<String> {
        let is_shared = |event: &&EventChanges| event.rankings[0].event.name == event.name();
        let shared = self.events.iter().filter(is_shared).count();
        let filter = &self.view.filter;
        let is_any_left = self.profiles.iter().any(|it| filter.shown_events(it).len() > shared);
        (shared == 0 || is_any_left && !filter.events.is_empty()).then(|| {
            let [old, new] = self.profiles.map(|profile| self.event_names(profile));
            format!("their events differ: the old one has {old}, and the new one {new}")
        })
    }

    /// Why the two amounts of `changes` say nothing about the guest's work.
    fn unlike_measures(&self, changes: &EventChanges) -> Option<String> {
        let [old, new] = changes.rankings.each_ref().map(|ranking| ranking.event);
        if old.source != new.source || old.unit != new.unit || old.period == 0 || new.period == 0 {
            return Some(format!("{} is not comparable with {}", measure(old), measure(new)));
        }
        let is_emulated = self.profiles.iter().any(|profile| profile.has_emulated_times());
        (is_emulated && depends_on_speed(new)).then(|| {
            format!("{} was measured on an emulated CPU; record with --exact", changes.name())
        })
    }
}

/// Whether another CPU would give the same work another amount of `event`.
fn depends_on_speed(event: &Event) -> bool {
    event.unit == "ns" || event.source() == Source::Hardware
}

#[cfg(test)]
mod tests;
