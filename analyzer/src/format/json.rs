//! The report for programs. Later releases only add keys; docs/analyze.md describes them.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use tprof_profile::{Accel, Ending, EventTotals};

use super::numbers::percent;
use super::{mode_name, source_name};
use crate::names::Function;
use crate::rows::{self, Ranking};
use crate::text::is_active;
use crate::{Profile, View};

#[derive(Serialize)]
struct Report<'p> {
    samples: u64,
    idle: Option<u64>,
    lost: Option<u64>,
    throttled: Option<u64>,
    duration_ns: Option<u64>,
    running_ns: Option<u64>,
    idle_ns: Option<u64>,
    vmm_ns: Option<u64>,
    waiting_ns: Option<u64>,
    accel: Option<&'static str>,
    complete: bool,
    events: Vec<Event<'p>>,
    rows: Vec<Row<'p>>,
}

#[derive(Serialize)]
struct Event<'p> {
    name: &'p str,
    source: &'static str,
    count: Option<u64>,
    unit: &'p str,
    period: u64,
    samples: u64,
}

#[derive(Serialize)]
struct Row<'p> {
    event: &'p str,
    samples: u64,
    percent: f64,
    symbol: Option<&'p str>,
    object: Option<&'p str>,
    mode: Option<&'static str>,
    address: Option<String>,
    cpu: Option<u32>,
    pid: Option<u32>,
    tid: Option<u32>,
    comm: Option<&'p str>,
}

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let rankings = rows::rank(profile, view);
    let totals = profile.totals.as_ref();
    let sum = |field: fn(&EventTotals) -> u64| {
        totals.map(|totals| totals.events.iter().map(field).fold(0, u64::saturating_add))
    };
    let event = |(number, ranking): (usize, &Ranking)| Event {
        name: &profile.events[number].name,
        source: source_name(ranking.event.source()),
        count: profile.event_totals(number).map(|totals| totals.count),
        unit: &profile.events[number].unit,
        period: ranking.event.period,
        samples: ranking.samples,
    };
    let report = Report {
        samples: rankings.iter().map(|ranking| ranking.samples).sum(),
        idle: sum(|event| event.idle),
        lost: sum(|event| event.lost),
        throttled: sum(|event| event.throttled),
        duration_ns: totals.map(|totals| totals.duration_ns),
        running_ns: totals.map(|totals| totals.running_ns),
        idle_ns: totals.map(|totals| totals.idle_ns),
        vmm_ns: totals.map(|totals| totals.vmm_ns),
        waiting_ns: totals.map(|totals| totals.waiting_ns),
        accel: profile.run.as_ref().map(|run| accel_name(run.accel())),
        complete: profile.ending == Some(Ending::Complete),
        events: rankings.iter().enumerate().map(event).collect(),
        rows: rankings.iter().flat_map(rows_of).collect(),
    };
    report.serialize(&mut Serializer::with_formatter(&mut *out, TerminalSafe))?;
    writeln!(out)
}

fn rows_of<'p>(ranking: &Ranking<'p>) -> impl Iterator<Item = Row<'p>> {
    ranking.rows.iter().map(|&(row, samples)| Row {
        event: &ranking.event.name,
        samples,
        percent: percent(samples, ranking.samples),
        symbol: row.function.map(Function::name),
        object: row.object,
        mode: row.mode.map(mode_name),
        address: row.address.map(|address| format!("{address:#x}")),
        cpu: row.cpu,
        pid: row.pid,
        tid: row.tid,
        comm: row.comm,
    })
}

fn accel_name(accel: Accel) -> &'static str {
    match accel {
        Accel::Kvm => "kvm",
        Accel::Emulated => "emulated",
        _ => "unknown",
    }
}

/// A row to a line, with `\u` escapes also for the controls that JSON lets through. A parser gets
/// the guest's own text back.
struct TerminalSafe;

impl Formatter for TerminalSafe {
    fn begin_array_value<W: Write + ?Sized>(&mut self, out: &mut W, first: bool) -> io::Result<()> {
        out.write_all(if first { b"\n " } else { b",\n " })
    }

    fn write_string_fragment<W: Write + ?Sized>(
        &mut self,
        out: &mut W,
        fragment: &str,
    ) -> io::Result<()> {
        fragment.chars().try_for_each(|c| match is_active(c) {
            true => c.encode_utf16(&mut [0; 2]).iter().try_for_each(|u| write!(out, "\\u{u:04x}")),
            false => out.write_all(c.encode_utf8(&mut [0; 4]).as_bytes()),
        })
    }
}
