//! The lines above a table, which say what was measured.

use std::io::{self, Write};

use tprof_profile::{Accel, EventTotals, Mode, Totals};

use super::numbers::{counted, duration, grouped, percent};
use super::{mode_name, source_name};
use crate::rows::Ranking;
use crate::text::{printable, shorten};
use crate::{Notice, Profile};

/// A command can be a whole script; its start is enough to know it by.
const COMMAND_CHARS: usize = 160;

pub fn write(
    profile: &Profile,
    rankings: &[Ranking],
    notices: &[Notice],
    out: &mut impl Write,
) -> io::Result<()> {
    let mut lines = Vec::new();
    if let Some(run) = &profile.run {
        lines.push(("kernel", format!("{} on {}", run.kernel, counted(run.cpus.into(), "vCPU"))));
        if !run.command.is_empty() {
            lines.push(("command", command(&run.command)));
        }
        if run.accel() == Accel::Emulated {
            lines.push(("host", "emulated: times are those of an emulated CPU".to_owned()));
        }
    }
    if let Some(totals) = &profile.totals {
        lines.push((if booted(profile) { "time to init" } else { "time" }, time(totals)));
    }
    for (number, ranking) in rankings.iter().enumerate() {
        lines.push(("event", event(ranking, profile.event_totals(number))));
    }
    lines.extend(stacks(profile).map(|text| ("stacks", text)));
    if let Some(end) = profile.end.as_ref().filter(|end| end.status != 0) {
        lines.push(("ended", format!("{} (status {})", end.reason, end.status)));
    }
    lines.extend(notices.iter().map(|notice| ("note", notice.to_string())));

    let width = lines.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    lines.iter().try_for_each(|(label, text)| writeln!(out, "{label:width$}  {}", printable(text)))
}

/// The share of each mode's stacks that are whole.
fn stacks(profile: &Profile) -> Option<String> {
    let share = |mode| {
        let reach = profile.reach(mode).filter(|reach| reach.stacks != 0)?;
        // Rounded down, so that 100.0% means every one.
        let tenths = (reach.stacks - reach.cut) * 1000 / reach.stacks;
        let (all, mode) = (grouped(reach.stacks), mode_name(mode));
        Some(format!("{}.{}% of {all} {mode}", tenths / 10, tenths % 10))
    };
    let shares: Vec<_> = [Mode::Kernel, Mode::User].into_iter().filter_map(share).collect();
    (!shares.is_empty()).then(|| format!("{} stacks reach an entry point", shares.join(" and ")))
}

/// A boot that crashed or was stopped has a duration, but no time to init.
fn booted(profile: &Profile) -> bool {
    profile.run.as_ref().is_some_and(|run| run.boot_only)
        && profile.end.as_ref().is_some_and(|end| end.status == 0)
}

fn command(words: &[String]) -> String {
    let show = |word: &String| match word.is_empty() || word.contains(' ') {
        true => format!("'{word}'"),
        false => word.clone(),
    };
    let mut line = words.iter().map(show).collect::<Vec<_>>().join(" ");
    shorten(&mut line, COMMAND_CHARS);
    line
}

/// The duration, and how the vCPUs spent it.
fn time(totals: &Totals) -> String {
    let parts = [
        (totals.running_ns, "running"),
        (totals.idle_ns, "idle"),
        (totals.vmm_ns, "in the VMM"),
        (totals.waiting_ns, "waiting for a core"),
    ];
    let whole = parts.iter().map(|(ns, _)| *ns).fold(0, u64::saturating_add);
    let share = |&(ns, state)| match percent(ns, whole) {
        ..0.05 => format!("<0.1% {state}"),
        share => format!("{share:.1}% {state}"),
    };
    let shares: Vec<_> = parts.iter().filter(|(ns, _)| *ns != 0).map(share).collect();
    let duration = duration(totals.duration_ns);
    if shares.is_empty() { duration } else { format!("{duration}: {}", shares.join(", ")) }
}

/// The event, what counted it, and what became of its periods.
fn event(ranking: &Ranking, totals: Option<&EventTotals>) -> String {
    let event = ranking.event;
    let period = match event.unit.as_str() {
        "ns" => duration(event.period),
        _ => counted(event.period, "event"),
    };
    let (source, samples) = (source_name(event.source()), counted(ranking.samples, "sample"));
    let mut line = format!("{} ({source}, every {period}): {samples}", event.name);
    let totals = totals.copied().unwrap_or_default();
    let others = [(totals.idle, "idle"), (totals.lost, "lost"), (totals.throttled, "throttled")];
    for (count, fate) in others.into_iter().filter(|(count, _)| *count != 0) {
        line += &format!(", {} {fate}", grouped(count));
    }
    line
}
