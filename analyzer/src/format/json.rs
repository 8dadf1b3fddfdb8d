//! The JSON report of docs/reference/formats.md. Later releases only add keys.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::{Formatter, Serializer};
use tprof_profile::{Ending, EventTotals, Mode};

use super::{accel_name, mode_name, source_name};
use crate::exact::{self, Cost};
use crate::names::Function;
use crate::rows::{self, Ranking};
use crate::text::needs_escape;
use crate::trees::{self, Label};
use crate::{Focus, Profile, View};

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
    sampling_ns: Option<u64>,
    accel: Option<&'static str>,
    method: Option<&'static str>,
    complete: bool,
    troubles: Vec<Trouble<'p>>,
    kernel_stacks: Option<u64>,
    kernel_stacks_cut: Option<u64>,
    user_stacks: Option<u64>,
    user_stacks_cut: Option<u64>,
    events: Vec<Event<'p>>,
    rows: Vec<Row<'p>>,
    tree: Option<Tree<'p>>,
    functions: Option<Vec<FunctionCost<'p>>>,
}

#[derive(Serialize)]
pub struct Trouble<'p> {
    kind: &'p str,
    count: u64,
    lines: &'p [String],
}

impl<'p> Trouble<'p> {
    pub fn new(trouble: &'p tprof_profile::Trouble) -> Self {
        Self { kind: &trouble.kind, count: trouble.count, lines: &trouble.lines }
    }
}

/// A row of a call profile.
#[derive(Serialize)]
struct FunctionCost<'p> {
    symbol: Option<&'p str>,
    object: Option<&'p str>,
    mode: Option<&'static str>,
    #[serde(flatten)]
    cost: Cost,
}

#[derive(Serialize)]
pub struct Event<'p> {
    name: &'p str,
    source: &'static str,
    count: Option<u64>,
    unit: &'p str,
    period: Option<u64>,
    multiplexed: Option<f64>,
    partial: bool,
    samples: u64,
    periods: u64,
}

impl<'p> Event<'p> {
    pub fn new(profile: &Profile, ranking: &Ranking<'p>) -> Self {
        Self {
            name: &ranking.event.name,
            source: source_name(ranking.event.source()),
            count: profile.event_totals(ranking.number).map(|totals| totals.count),
            unit: &ranking.event.unit,
            period: Some(ranking.event.period).filter(|&period| period != 0),
            multiplexed: profile.multiplexed(ranking.number),
            partial: profile.is_partial(ranking.number),
            samples: ranking.all.samples,
            periods: ranking.all.periods,
        }
    }
}

#[derive(Serialize)]
struct Row<'p> {
    event: &'p str,
    samples: u64,
    periods: u64,
    percent: f64,
    total: Option<u64>,
    total_percent: Option<f64>,
    #[serde(flatten)]
    keys: Keys<'p>,
}

/// What sets a row apart.
#[derive(Serialize)]
pub struct Keys<'p> {
    symbol: Option<&'p str>,
    object: Option<&'p str>,
    mode: Option<&'static str>,
    address: Option<String>,
    file: Option<&'p str>,
    line: Option<u32>,
    cpu: Option<u32>,
    pid: Option<u32>,
    tid: Option<u32>,
    comm: Option<&'p str>,
    data: Option<String>,
    state: Option<&'static str>,
    wait: Option<&'static str>,
}

#[derive(Serialize)]
struct Tree<'p> {
    direction: &'static str,
    symbol: &'p str,
    rows: Vec<Branch<'p>>,
}

/// Branches are listed with their depth, not nested: parsers limit nesting.
#[derive(Serialize)]
struct Branch<'p> {
    event: &'p str,
    depth: usize,
    symbol: Option<&'p str>,
    object: Option<&'p str>,
    mode: Option<&'static str>,
    folded: Option<u64>,
    total: u64,
    total_percent: f64,
    own: u64,
    own_percent: f64,
    calls: Option<u64>,
    recursive_calls: Option<u64>,
}

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let (rankings, apart) = (rows::rank(profile, view), rows::totals_apart(profile, view));
    let totals = profile.totals.as_ref();
    let sum = |field: fn(&EventTotals) -> u64| {
        let shown = rankings.iter().filter_map(|ranking| profile.event_totals(ranking.number));
        totals.map(|_| shown.map(field).fold(0, u64::saturating_add))
    };
    let (kernel, user) = (profile.stack_counts(Mode::Kernel), profile.stack_counts(Mode::User));
    let cost = |(row, cost)| {
        let Keys { symbol, object, mode, .. } = Keys::new(row);
        FunctionCost { symbol, object, mode, cost }
    };
    let costs = exact::costs(profile, view);
    let report = Report {
        samples: rankings.iter().map(|ranking| ranking.all.samples).sum(),
        idle: sum(|event| event.idle),
        lost: sum(|event| event.lost),
        throttled: sum(|event| event.throttled),
        duration_ns: totals.map(|totals| totals.duration_ns),
        running_ns: totals.map(|totals| totals.running_ns),
        idle_ns: totals.map(|totals| totals.idle_ns),
        vmm_ns: totals.map(|totals| totals.vmm_ns),
        waiting_ns: totals.map(|totals| totals.waiting_ns),
        sampling_ns: totals.map(|totals| totals.sampling_ns),
        accel: profile.run.as_ref().map(|run| accel_name(run.accel())),
        method: profile.run.as_ref().and_then(|run| match run.method() {
            tprof_profile::Method::Bpf => Some("bpf"),
            tprof_profile::Method::Ptrace => Some("ptrace"),
            _ => None,
        }),
        complete: profile.ending == Some(Ending::Complete),
        troubles: profile.troubles.iter().map(Trouble::new).collect(),
        kernel_stacks: kernel.map(|counts| counts.stacks),
        kernel_stacks_cut: kernel.map(|counts| counts.cut),
        user_stacks: user.map(|counts| counts.stacks),
        user_stacks_cut: user.map(|counts| counts.cut),
        events: rankings.iter().chain(&apart).map(|it| Event::new(profile, it)).collect(),
        rows: rankings.iter().flat_map(rows_of).collect(),
        tree: view.focus.as_ref().map(|focus| tree(profile, view, focus)),
        functions: costs.as_ref().map(|it| view.split(it).0.iter().copied().map(cost).collect()),
    };
    write_value(&report, out)
}

pub fn write_value(value: &impl Serialize, out: &mut impl Write) -> io::Result<()> {
    value.serialize(&mut Serializer::with_formatter(&mut *out, TerminalSafe))?;
    writeln!(out)
}

fn rows_of<'p>(ranking: &Ranking<'p>) -> impl Iterator<Item = Row<'p>> {
    ranking.rows.iter().map(|&(row, count)| Row {
        event: &ranking.event.name,
        samples: count.samples,
        periods: count.periods,
        percent: count.percent_of(ranking.all),
        total: ranking.total(&row).map(|total| total.samples),
        total_percent: ranking.total(&row).map(|total| total.percent_of(ranking.all)),
        keys: Keys::new(row),
    })
}

impl<'p> Keys<'p> {
    pub fn new(row: rows::Row<'p>) -> Self {
        Self {
            symbol: row.function.map(Function::name),
            object: row.object.map(|object| object.full),
            mode: row.mode.map(mode_name),
            address: row.address.map(|address| format!("{address:#x}")),
            file: row.file,
            line: row.line,
            cpu: row.cpu,
            pid: row.pid,
            tid: row.tid,
            comm: row.comm,
            data: row.data.map(|address| format!("{address:#x}")),
            state: row.state,
            wait: row.wait,
        }
    }
}

fn tree<'p>(profile: &'p Profile, view: &View, focus: &'p Focus) -> Tree<'p> {
    let mut rows = Vec::new();
    let trees = trees::build(profile, view, focus);
    for tree in view.filter.shown_events(profile).into_iter().map(|event| &trees[event]) {
        rows.extend(tree.lines.iter().map(|line| {
            let (routine, folded) = match line.label {
                Label::Routine(routine) => (Some(routine), None),
                Label::Folded(branches) => (None, Some(branches)),
            };
            Branch {
                event: &tree.event.name,
                depth: line.depth,
                symbol: routine.map(|routine| routine.name),
                object: routine.and_then(|routine| routine.object).map(|object| object.full),
                mode: routine.and_then(|routine| routine.mode).map(mode_name),
                folded,
                total: line.weight.total.samples,
                total_percent: line.weight.total.percent_of(tree.all),
                own: line.weight.own.samples,
                own_percent: line.weight.own.percent_of(tree.all),
                calls: tree.has_calls.then_some(line.weight.calls),
                recursive_calls: tree.has_calls.then_some(line.weight.recursive_calls),
            }
        }));
    }
    Tree { direction: focus.direction.into(), symbol: &focus.symbol, rows }
}

/// JSON `text`, with `\u` escapes also for the controls that JSON lets through.
pub fn escape_controls(text: &str) -> String {
    let mut safe = String::new();
    for c in text.chars() {
        match needs_escape(c) && c != '\n' {
            true => safe.extend(c.encode_utf16(&mut [0; 2]).iter().map(|u| format!("\\u{u:04x}"))),
            false => safe.push(c),
        }
    }
    safe
}

/// A row to a line, and strings [`escape_controls`]. A parser gets the guest's own text back.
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
        out.write_all(escape_controls(fragment).as_bytes())
    }
}
