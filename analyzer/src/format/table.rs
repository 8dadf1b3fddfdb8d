//! The report for people: a heading, and then one table with columns for each event, or a tree for
//! each. The two events of a call profile share a table or a tree.

use std::cmp::Reverse;
use std::io::{self, Write};
use std::slice::from_ref;

use foldhash::HashMap;
use tprof_profile::OFF_CPU;

use super::numbers::{counted, duration, grouped, percent};
use super::{grid, heading, mode_name, tree};
use crate::count::Count;
use crate::exact::{self, Cost, counts_every_event, is_stepped};
use crate::rows::{self, Ranking, Row};
use crate::{Focus, Key, Profile, View, notices, printable, trees};

/// The order of the columns, whichever order the view names them in.
const KEYS: [Key; 11] = [
    Key::Cpu,
    Key::Pid,
    Key::Tid,
    Key::Comm,
    Key::State,
    Key::Wait,
    Key::Data,
    Key::Address,
    Key::Line,
    Key::Symbol,
    Key::Object,
];

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    // A row that is shown has its figure for every event, however low it ranks there.
    let rankings = rows::rank(profile, &View { limit: None, ..view.clone() });
    let apart = rows::totals_apart(profile, view);
    heading::write(profile, rankings.iter().chain(&apart), &notices(profile, view), out)?;
    if profile.counts.is_empty() {
        return writeln!(out, "\nNo samples: {}.", why_empty(profile));
    }
    // Any further event needs the general form.
    let call_events = if rankings.len() == 2 { profile.call_events(view) } else { None };
    let instructions =
        call_events.and_then(|events| rankings.iter().find(|it| it.number == events.instructions));
    if let Some(focus) = &view.focus {
        return write_trees(profile, view, focus, instructions.map_or(&rankings, from_ref), out);
    }
    match instructions.and_then(|it| Some((exact::costs(profile, view)?, it.all.periods))) {
        Some((costs, instructions)) => write_costs(&costs, instructions, view, out),
        None => write_rows(&rankings, view, out),
    }?;
    write_filtered(&rankings, out)
}

/// In one table, the functions that wait would all rank below those that run.
pub fn write_summary(profile: &Profile, rows: usize, out: &mut impl Write) -> io::Result<()> {
    let all = View { limit: Some(rows), ..View::default() };
    if profile.off_cpu.is_none() || profile.counts.is_empty() {
        return write(profile, &all, out);
    }
    let rankings = rows::rank(profile, &View::default());
    heading::write(profile, rankings.iter(), &notices(profile, &all), out)?;
    let running: Vec<_> = rankings.into_iter().filter(|it| !it.event.is_off_cpu()).collect();
    if !running.is_empty() {
        write_rows(&running, &all, out)?;
    }
    let mut waits = View { by: vec![Key::Wait], ..View::default() };
    waits.filter.events.push(OFF_CPU.to_owned());
    write_rows(&rows::rank(profile, &waits), &View { limit: Some(rows), ..waits }, out)
}

fn why_empty(profile: &Profile) -> &'static str {
    let events = profile.totals.as_ref().map_or(&[][..], |totals| &totals.events);
    if profile.time_filter.left_out != 0 {
        "none lie in that range of time"
    } else if profile.end.as_ref().is_some_and(|end| end.reached_max_size) {
        "the first ones did not fit; raise --max-size"
    } else if profile.end.is_none() || events.iter().any(|event| event.lost != 0) {
        "none reached the profile"
    } else if is_stepped(&profile.events) {
        "less than a period was counted; check --within and the events' modes"
    } else if events.iter().any(|event| event.idle != 0) {
        "the guest was idle, or in a mode that was not sampled"
    } else {
        "the guest ran too briefly in the sampled modes; run it for longer or raise -F"
    }
}

fn write_trees(
    profile: &Profile,
    view: &View,
    focus: &Focus,
    rankings: &[Ranking],
    out: &mut impl Write,
) -> io::Result<()> {
    let trees = trees::build(profile, view, focus);
    for ranking in rankings {
        writeln!(out)?;
        if rankings.len() > 1 {
            writeln!(out, "{}", printable(&ranking.event.name))?;
        }
        if !ranking.kept.is_empty() {
            tree::write(&trees[ranking.number], focus, out)?;
        }
        write_filtered(from_ref(ranking), out)?;
    }
    Ok(())
}

/// The table of a call profile that has this many `instructions`.
fn write_costs(
    costs: &[(Row, Cost)],
    instructions: u64,
    view: &View,
    out: &mut impl Write,
) -> io::Result<()> {
    let (shown, hidden) = view.split(costs);
    let share = |part| format!("{:.2}%", percent(part, instructions.max(1)));
    let cells = |Cost { calls, own, total }| {
        vec![grouped(calls), grouped(own), share(own), grouped(total), share(total)]
    };
    writeln!(out)?;
    if !shown.is_empty() {
        let titles = ["calls", "own", "share", "total", "share"].map(String::from);
        write_grid(&titles, || shown.iter().map(|(row, cost)| (cells(*cost), row)), view, out)?;
    }
    if !hidden.is_empty() {
        let own = hidden.iter().map(|(_, cost)| cost.own).sum();
        let rows = counted(hidden.len() as u64, "more row");
        writeln!(out, "... and {rows} with {} ({})", counted(own, "instruction"), share(own))?;
    }
    Ok(())
}

fn write_rows(rankings: &[Ranking], view: &View, out: &mut impl Write) -> io::Result<()> {
    let rows = side_by_side(rankings);
    let (shown, hidden) = view.split(&rows);
    let titles = rankings.iter().flat_map(|ranking| {
        let name = printable(&ranking.event.name);
        let (total, share) = match (rankings.len(), view.children) {
            (1, true) => (Some("total".to_owned()), "own".to_owned()),
            (1, false) => (None, "share".to_owned()),
            (_, true) => (Some(format!("{name} total")), "own".to_owned()),
            (_, false) => (None, name.into_owned()),
        };
        let count = if counts_every_event(ranking.event) { "count" } else { "samples" };
        let time = ranking.event.is_off_cpu().then(|| "time".to_owned());
        total.into_iter().chain([share, count.to_owned()]).chain(time)
    });
    let lines = || {
        shown.iter().map(|(row, counts)| {
            let cells = counts.iter().zip(rankings).flat_map(|(&it, ranking)| figures(it, ranking));
            (cells.collect(), row)
        })
    };
    writeln!(out)?;
    if !shown.is_empty() {
        write_grid(&titles.collect::<Vec<_>>(), lines, view, out)?;
    }
    if !hidden.is_empty() {
        let samples = |event: usize| hidden.iter().map(|(_, samples)| samples[event].own).sum();
        let rows = counted(hidden.len() as u64, "more row");
        match amounts(rankings, samples) {
            own if own.is_empty() => writeln!(out, "... and {rows}"),
            own => writeln!(out, "... and {rows} with {own}"),
        }?;
    }
    Ok(())
}

/// A row's samples of one event.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
struct Samples {
    /// Empty unless the view has totals.
    total: Count,
    own: Count,
}

/// The total's share if there is one, the own share and count, and for `off-cpu` the time.
fn figures(Samples { total, own }: Samples, ranking: &Ranking) -> impl Iterator<Item = String> {
    let unless_empty = |count: Count, text| if count.is_empty() { "-".to_owned() } else { text };
    let share =
        |count: Count| unless_empty(count, format!("{:.2}%", count.percent_of(ranking.all)));
    let time = || unless_empty(own, duration(own.periods.saturating_mul(ranking.event.period)));
    let first = ranking.totals.as_ref().map(|_| share(total));
    let last = ranking.event.is_off_cpu().then(time);
    first.into_iter().chain([share(own), unless_empty(own, grouped(own.samples))]).chain(last)
}

/// Each row with its samples of every event, ranked by the first event, then by the next.
fn side_by_side<'p>(rankings: &[Ranking<'p>]) -> Vec<(Row<'p>, Vec<Samples>)> {
    let mut rows = HashMap::default();
    for (event, ranking) in rankings.iter().enumerate() {
        for &(row, own) in &ranking.rows {
            rows.entry(row).or_insert_with(|| vec![Samples::default(); rankings.len()])[event] =
                Samples { total: ranking.total(&row).unwrap_or_default(), own };
        }
    }
    let mut rows = Vec::from_iter(rows);
    rows.sort_unstable_by(|a, b| (Reverse(&a.1), &a.0).cmp(&(Reverse(&b.1), &b.0)));
    rows
}

/// Writes lines that start with figures under these `titles`, and go on with what the view keeps of
/// their row.
pub fn write_grid<'p, L: Iterator<Item = (Vec<String>, &'p Row<'p>)>>(
    titles: &[String],
    lines: impl Fn() -> L,
    view: &View,
    out: &mut impl Write,
) -> io::Result<()> {
    let columns = KeyColumns::new(view);
    let lines = || {
        let rows = lines().map(|(mut cells, row)| {
            cells.extend(columns.cells(row));
            cells
        });
        [titles.iter().cloned().chain(columns.titles()).collect()].into_iter().chain(rows)
    };
    grid::write(&columns.is_number_after(titles.len()), lines, out)
}

/// The columns that tell a view's rows apart.
pub struct KeyColumns {
    keys: Vec<Key>,
    has_mode: bool,
}

impl KeyColumns {
    pub fn new(view: &View) -> Self {
        let keys = KEYS.into_iter().filter(|&key| view.keeps(key)).collect();
        Self { keys, has_mode: view.keeps(Key::Object) }
    }

    pub fn titles(&self) -> impl Iterator<Item = String> {
        let names = self.keys.iter().map(|key| key.name());
        names.chain(self.has_mode.then_some("mode")).map(String::from)
    }

    pub fn cells(&self, row: &Row) -> impl Iterator<Item = String> {
        let cells = self.keys.iter().map(|&key| cell(key, row).unwrap_or_else(|| "-".to_owned()));
        cells.chain(self.has_mode.then(|| row.mode.map_or("-", mode_name).to_owned()))
    }

    /// For each column of a table that starts with this many `figures`, whether it has numbers.
    pub fn is_number_after(&self, figures: usize) -> Vec<bool> {
        let mut is_number = vec![true; figures];
        is_number.extend(self.keys.iter().map(|key| matches!(key, Key::Cpu | Key::Pid | Key::Tid)));
        is_number.extend(self.has_mode.then_some(false));
        is_number
    }
}

/// Some `samples` of each ranking, in words.
fn amounts(rankings: &[Ranking], samples: impl Fn(usize) -> Count) -> String {
    let amount = |(event, ranking): (usize, &Ranking)| {
        let samples = Some(samples(event)).filter(|it| !it.is_empty())?;
        let (count, share) = (counted(samples.samples, "sample"), samples.percent_of(ranking.all));
        Some(match rankings.len() {
            1 => format!("{count} ({share:.2}%)"),
            _ => format!("{count} of {} ({share:.2}%)", printable(&ranking.event.name)),
        })
    };
    rankings.iter().enumerate().filter_map(amount).collect::<Vec<_>>().join(", ")
}

/// Accounts for the samples that the filters leave out.
fn write_filtered(rankings: &[Ranking], out: &mut impl Write) -> io::Result<()> {
    if rankings.iter().all(|ranking| ranking.all.is_empty()) {
        writeln!(out, "No samples.")
    } else if rankings.iter().all(|ranking| ranking.kept.is_empty()) {
        writeln!(out, "No samples pass the filters.")
    } else if rankings.iter().any(|ranking| ranking.kept < ranking.all) {
        let left_out = |event: usize| rankings[event].all - rankings[event].kept;
        writeln!(out, "The filters leave out {}.", amounts(rankings, left_out))
    } else {
        Ok(())
    }
}

fn cell(key: Key, row: &Row) -> Option<String> {
    let number = |number: u32| number.to_string();
    let text = |text| printable(text).into_owned();
    match key {
        Key::Cpu => row.cpu.map(number),
        Key::Pid => row.pid.map(number),
        Key::Tid => row.tid.map(number),
        Key::Comm => row.comm.map(text),
        Key::Address => row.address.map(|address| format!("{address:#018x}")),
        Key::Data => row.data.map(|address| format!("{address:#018x}")),
        Key::Symbol => row.function.map(|function| match row.offset {
            Some(offset) => format!("{}+{offset:#x}", text(function.name())),
            None => text(function.name()),
        }),
        Key::Object => row.object.map(|object| text(object.short())),
        Key::Line => row.file.map(|file| match row.line {
            Some(line) => format!("{}:{line}", text(file)),
            None => text(file),
        }),
        Key::State => row.state.map(text),
        Key::Wait => row.wait.map(text),
        Key::Task => None,
    }
}
