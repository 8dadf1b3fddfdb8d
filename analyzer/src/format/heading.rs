//! The lines above a table, in a report or in `top`, which say what was measured.

use std::io::{self, Write};

use tprof_profile::{Accel, Event, EventTotals, Method, Mode, Run, Source, Totals, Trouble};

use super::numbers::{counted, duration, grouped, percent};
use super::{mode_name, source_name};
use crate::count::Count;
use crate::exact::{counts_every_event, is_stepped};
use crate::rows::Ranking;
use crate::text::{printable, shorten};
use crate::{Notice, Profile};

const EMULATED: &str = "emulated: times are those of an emulated CPU";
/// The same, where lines have no labels.
pub const EMULATED_HOST: &str = "emulated host: times are those of an emulated CPU";

/// A command can be a whole script; its start identifies it.
const COMMAND_CHARS: usize = 160;
const TROUBLE_LINES: usize = 4;
/// A trouble's kind is a label, and the longest label sets every line's indentation.
const KIND_BYTES: usize = 16;

pub fn write<'p>(
    profile: &Profile,
    rankings: impl Iterator<Item = &'p Ranking<'p>>,
    notices: &[Notice],
    out: &mut impl Write,
) -> io::Result<()> {
    let mut lines = profile.run.as_ref().map_or(Vec::new(), |run| of_run(run, &profile.events));
    if let Some(totals) = timed(profile) {
        lines.push((if booted(profile) { "time to init" } else { "time" }, time(totals)));
    }
    if let Some(range) = profile.time_filter.describe() {
        let outside = counted(profile.time_filter.left_out, "sample");
        lines.push(("range", format!("{range}, which leaves out {outside}")));
    }
    for &Ranking { number, all, .. } in rankings {
        let totals = profile.event_totals(number);
        lines.push(("event", event(profile, number, all, totals, Zeros::Hide)));
    }
    lines.extend(stacks(profile).map(|text| ("stacks", text)));
    lines.extend(troubles(&profile.troubles));
    lines.extend(failure(profile).map(|text| ("ended", text)));
    lines.extend(notices.iter().map(|notice| ("note", notice.to_string())));
    write_lines(&lines, out)
}

/// Why the run ended, if its status was not 0.
pub fn failure(profile: &Profile) -> Option<String> {
    let end = profile.end.as_ref().filter(|end| end.status != 0)?;
    let status = format!("status {}", end.status);
    let has_status = end.reason.ends_with(&status);
    Some(if has_status { end.reason.clone() } else { format!("{} ({status})", end.reason) })
}

/// The first lines of each of the kernel's reports, under its kind.
pub fn troubles(troubles: &[Trouble]) -> Vec<(&str, String)> {
    let mut lines = Vec::new();
    for trouble in troubles {
        let mut shown = trouble.lines.iter().take(TROUBLE_LINES).cloned();
        let mut first = shown.next().unwrap_or_default();
        if trouble.count > 1 {
            first += &format!(" ({})", counted(trouble.count, "time"));
        }
        let is_plain = trouble.kind.len() <= KIND_BYTES && printable(&trouble.kind) == trouble.kind;
        lines.push((if is_plain { trouble.kind.as_str() } else { "trouble" }, first));
        lines.extend(shown.map(|line| ("", line)));
    }
    lines
}

/// The kernel, the command or the VM if there was one, and the host if it was emulated.
pub fn of_run<'a>(run: &Run, events: &[Event]) -> Vec<(&'a str, String)> {
    let mut lines = vec![("kernel", machine(run))];
    if !run.command.is_empty() {
        lines.push(("command", command(&run.command)));
    }
    match run.method() {
        Method::Bpf if run.vm.is_empty() => lines.push(("method", "BPF".to_owned())),
        Method::Bpf => lines.push(("vm", format!("{}, by BPF", run.vm))),
        Method::Ptrace => lines
            .push(("vm", format!("{}, by ptrace, which pauses a vCPU for each sample", run.vm))),
        _ => {}
    }
    if run.accel() == Accel::Emulated {
        lines.push(("host", if is_stepped(events) { "emulated" } else { EMULATED }.to_owned()));
    }
    lines
}

/// The totals, if their times say anything about the guest.
pub fn timed(profile: &Profile) -> Option<&Totals> {
    if is_stepped(&profile.events) { None } else { profile.totals.as_ref() }
}

/// Writes each text after its label.
pub fn write_lines(lines: &[(&str, String)], out: &mut impl Write) -> io::Result<()> {
    let width = lines.iter().map(|(label, _)| label.len()).max().unwrap_or(0);
    lines.iter().try_for_each(|(label, text)| writeln!(out, "{label:width$}  {}", printable(text)))
}

/// The share of each mode's stacks that are whole.
fn stacks(profile: &Profile) -> Option<String> {
    let share = |mode| {
        let counts = profile.stack_counts(mode).filter(|counts| counts.stacks != 0)?;
        if counts.cut == 0 && profile.events.iter().all(counts_every_event) {
            return None;
        }
        // Rounded down, so that 100.0% means every one.
        let tenths = (counts.stacks - counts.cut) * 1000 / counts.stacks;
        let (all, mode) = (grouped(counts.stacks), mode_name(mode));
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

pub fn machine(run: &Run) -> String {
    let cpus = counted(run.cpus.into(), "vCPU");
    match run.kernel_release.as_str() {
        release if run.kernel.contains(release) => format!("{} on {cpus}", run.kernel),
        release => format!("{} ({release}) on {cpus}", run.kernel),
    }
}

pub fn command(words: &[String]) -> String {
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
        (totals.sampling_ns, "taking samples"),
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

/// The event, what counted it, and how often.
pub fn measure(event: &Event) -> String {
    format!("{} ({}, {})", event.name, source_name(event.source()), period(event))
}

pub fn period(event: &Event) -> String {
    match event.period {
        0 => "period unknown".to_owned(),
        _ if counts_every_event(event) => "every event".to_owned(),
        period => every(event, period),
    }
}

fn every(event: &Event, period: u64) -> String {
    match event.unit.as_str() {
        "ns" => format!("every {}", duration(period)),
        "exits" => format!("every {}", counted(period, "exit")),
        _ => format!("every {}", counted(period, "event")),
    }
}

/// The number of throttled `periods`, and the mean rate at which `count` was sampled.
fn throttled(event: &Event, count: Count, periods: u64) -> String {
    let text = format!("{} throttled", grouped(periods));
    if periods == 0 || !count.is_weighted() {
        return text;
    }
    let mean = event.period.saturating_mul(count.periods) / count.samples;
    format!("{text} (rate lowered to {})", every(event, mean))
}

pub fn multiplexing(profile: &Profile, event: usize) -> Option<String> {
    let part = profile.multiplexed(event)?;
    Some(format!("multiplexed: sampled {:.1}% of the time", 100.0 * part))
}

/// Whether an event's line lists the kinds of missed period of which there were none.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Zeros {
    Hide,
    /// So that a line which is redrawn keeps its shape.
    Show,
}

/// What event `number` measured, its `count` of samples, and the periods in `totals` that have
/// none.
pub fn event(
    profile: &Profile,
    number: usize,
    count: Count,
    totals: Option<&EventTotals>,
    zeros: Zeros,
) -> String {
    let event = &profile.events[number];
    let mut line = match counts_every_event(event) {
        true => format!("{} (exact): {}", event.name, grouped(count.samples)),
        false => format!("{}: {}", measure(event), counted(count.samples, "sample")),
    };
    if event.is_off_cpu() {
        line += &format!(", {} of waiting", duration(count.periods.saturating_mul(event.period)));
    }
    let mut missed = Vec::new();
    if let Some(&EventTotals { idle, lost, throttled: periods, .. }) = totals {
        let show_zeros = zeros == Zeros::Show;
        // Stepping counts nothing on a halted vCPU.
        if idle != 0 || show_zeros && event.source() != Source::Exact && !event.is_off_cpu() {
            missed.push(format!("{} idle", grouped(idle)));
        }
        if lost != 0 || show_zeros {
            missed.push(format!("{} lost", grouped(lost)));
        }
        if periods != 0 || show_zeros {
            missed.push(throttled(event, count, periods));
        }
    }
    if !missed.is_empty() {
        let scope = if profile.time_filter.left_out == 0 { ", " } else { "; in the whole run " };
        line += &format!("{scope}{}", missed.join(", "));
    }
    line.extend(multiplexing(profile, number).map(|text| format!("; {text}")));
    if profile.is_partial(number) {
        line += "; partial: some entries may have been missed";
    }
    line
}
