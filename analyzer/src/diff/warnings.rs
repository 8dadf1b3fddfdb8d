//! Warnings that two profiles may not be comparable.

use tprof_profile::{Event, Run};

use super::Comparison;
use crate::format::heading::{command, failure, multiplexing, period};
use crate::format::numbers::counted;
use crate::format::{accel_name, source_name};
use crate::rows::Ranking;
use crate::{Profile, notices, printable};

/// A setting's name, and how to read it from a record.
type Setting<T> = (&'static str, fn(&T) -> String);

const RUN_SETTINGS: [Setting<Run>; 4] = [
    ("accel", |run| accel_name(run.accel()).to_owned()),
    ("vCPUs", |run| run.cpus.to_string()),
    ("call graph", |run| if run.call_graph { "auto" } else { "none" }.to_owned()),
    ("command", |run| if run.command.is_empty() { "none".into() } else { command(&run.command) }),
];

const EVENT_SETTINGS: [Setting<Event>; 2] =
    [("source", |event| source_name(event.source()).to_owned()), ("period", period)];

impl Comparison<'_> {
    /// How the two were measured differently, and what each lacks: a printable line for each. A
    /// table and JSON include them.
    pub fn warnings(&self) -> Vec<String> {
        let mut warnings = Vec::new();
        let names = self.profiles.map(|profile| self.event_names(profile));
        warnings.extend(difference("events", names));
        for event in &self.events {
            let events = event.rankings.each_ref().map(|ranking| ranking.event);
            let name = &events[1].name;
            for (setting, read) in EVENT_SETTINGS {
                warnings.extend(difference(&format!("{setting} of {name}"), events.map(read)));
            }
            if event.unit == "samples" {
                warnings.push(format!("{name} has no unit in common; amounts are bare samples"));
            }
        }
        if let [Some(old), Some(new)] = self.profiles.map(|profile| profile.run.as_ref()) {
            for (setting, read) in RUN_SETTINGS {
                warnings.extend(difference(setting, [old, new].map(read)));
            }
            // Long commands are shown cut.
            if old.command != new.command && command(&old.command) == command(&new.command) {
                warnings.push("measured differently: the commands start alike, then differ".into());
            }
            if self.profiles.into_iter().all(Profile::has_emulated_times) {
                warnings.push("an emulated CPU's times are no basis to judge a regression".into());
            }
        }
        for (side, label) in ["old", "new"].into_iter().enumerate() {
            warnings.extend(self.caveats(side).iter().map(|it| format!("{label}: {it}")));
        }
        warnings.iter().map(|warning| printable(warning).into_owned()).collect()
    }

    /// In order of name: the order of recording changes nothing.
    pub(super) fn event_names(&self, profile: &Profile) -> String {
        let shown = self.view.filter.shown_events(profile);
        let mut names: Vec<_> = shown.iter().map(|&it| profile.events[it].name.as_str()).collect();
        names.sort_unstable();
        names.join(", ")
    }

    /// What makes one side's amounts too small, or estimates.
    fn caveats(&self, side: usize) -> Vec<String> {
        let profile = self.profiles[side];
        let mut lines: Vec<_> =
            notices(profile, self.view).iter().map(|it| it.to_string()).collect();
        lines.extend(failure(profile));
        for ranking in self.events.iter().map(|event| &event.rankings[side]) {
            let name = &ranking.event.name;
            lines.extend(gaps(profile, ranking));
            let shared = multiplexing(profile, ranking.number);
            lines.extend(shared.map(|it| format!("{name} was {it}, and is scaled up")));
        }
        lines
    }
}

/// Why the samples of `ranking` stand for less than what happened.
pub fn gaps(profile: &Profile, ranking: &Ranking) -> Vec<String> {
    let (name, mut lines) = (&ranking.event.name, Vec::new());
    let totals = profile.event_totals(ranking.number);
    // Format 1 has throttled periods that no sample stands for.
    let missed = totals.map_or(0, |it| match ranking.all.is_weighted() {
        true => it.lost,
        false => it.lost.saturating_add(it.throttled),
    });
    if missed != 0 {
        lines.push(format!("{} of {name} lost or throttled", counted(missed, "sample")));
    }
    if profile.is_partial(ranking.number) {
        lines.push(format!("{name} is partial: some entries may have been missed"));
    }
    lines
}

fn difference(setting: &str, [old, new]: [String; 2]) -> Option<String> {
    (old != new).then(|| format!("measured differently: {setting}: {old} -> {new}"))
}
