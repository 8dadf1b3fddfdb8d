//! The hottest symbols of a run that is still going.
//!
//! Samples are counted twice: in the current interval, and in a total since the last clearing. So
//! a viewer can switch between the two and lose nothing. Only a count for each event, vCPU and
//! stack is kept, so memory grows with the code that ran, not with time.

use std::mem;

use foldhash::HashMap;
use tprof_profile::{Batch, InvalidBatch, Mode, Totals};

use crate::buckets::{Bucket, Buckets};
use crate::count::{Count, subtract_totals};
use crate::format::grid::{Grid, WIDEST_COLUMN};
use crate::format::heading::{self, Zeros};
use crate::format::numbers::{counted, duration, grouped};
use crate::format::tree;
use crate::names::{Function, ObjectName};
use crate::rows::hottest;
use crate::text::clipped;
use crate::{Direction, Filter, Focus, Profile, View, printable, trees};

/// The most characters of a symbol, and of an object, that a row shows before an ellipsis.
const SYMBOL_CHARS: usize = WIDEST_COLUMN - 1;
const OBJECT_CHARS: usize = 19;

/// The samples of a run so far, by interval.
#[derive(Debug, Default)]
pub struct LiveProfile {
    /// Has everything but the samples.
    profile: Profile,
    current: Interval,
    /// The last interval that is over.
    last: Option<Interval>,
    total: Interval,
}

/// The samples of a stretch of the run, and the running totals at its ends.
#[derive(Debug, Default)]
struct Interval {
    /// They have no task and no data address.
    counts: Buckets,
    start: Totals,
    end: Totals,
}

/// What a [`Snapshot`] shows. The default is the last interval's samples of all modes.
#[derive(Clone, Copy, Debug, Default)]
pub struct LiveView {
    /// Everything since the last clearing.
    pub accumulate: bool,
    /// How far each counter has advanced, too.
    pub counters: bool,
    /// Only the rows of the guest's kernel. Shares stay those of all samples.
    pub kernel_only: bool,
    /// Only `off-cpu` if true, and only the other events if false. By default, all events.
    pub waiting: Option<bool>,
}

/// Lines of text that are safe on a terminal.
#[derive(Debug)]
pub struct Snapshot {
    /// What was measured.
    pub heading: Vec<String>,
    /// A table for each event that is not counted apart. Its first line has the titles.
    pub tables: Vec<Vec<String>>,
    /// The symbol of each row of the tables, in order, as [`LiveProfile::callers`] takes it. It is
    /// the guest's text.
    pub symbols: Vec<String>,
}

impl Interval {
    fn starting_at(totals: &Totals) -> Self {
        Self { counts: Buckets::default(), start: totals.clone(), end: totals.clone() }
    }

    fn count(&self, event: usize) -> Count {
        self.of_event(event).map(|(_, count)| count).sum()
    }

    fn of_event(&self, event: usize) -> impl Iterator<Item = (Bucket, Count)> {
        self.counts.iter().filter(move |(bucket, _)| bucket.event as usize == event)
    }
}

impl LiveProfile {
    /// Adds the run's next batch.
    pub fn add(&mut self, batch: Batch) -> Result<(), InvalidBatch> {
        let samples = self.profile.add_records(batch)?;
        for interval in [&mut self.current, &mut self.total] {
            for sample in samples.iter().filter(|sample| sample.weight() != 0) {
                let bucket = Bucket { task: None, data_address: None, ..Bucket::of(sample) };
                interval.counts.count(bucket, Count::of(sample));
            }
            interval.end = self.profile.totals.clone().unwrap_or_default();
        }
        Ok(())
    }

    /// Whether the run has said what it samples.
    pub fn has_begun(&self) -> bool {
        !self.profile.events.is_empty()
    }

    /// Whether the current interval has a sample.
    pub fn has_new_samples(&self) -> bool {
        !self.current.counts.is_empty()
    }

    /// Ends the current interval, which becomes the one that is shown.
    pub fn end_interval(&mut self) {
        let next = Interval::starting_at(&self.current.end);
        self.last = Some(mem::replace(&mut self.current, next));
    }

    /// Forgets every sample so far.
    pub fn clear(&mut self) {
        self.current = Interval::starting_at(&self.current.end);
        self.total = Interval::starting_at(&self.current.end);
        self.last = None;
    }

    /// Up to `rows` symbols of each event, with a column for as many vCPUs as fit in `width`.
    /// Until an interval is over, the part of it that has passed is shown.
    pub fn snapshot(&self, view: LiveView, width: usize, rows: usize) -> Snapshot {
        let (interval, mut symbols) = (self.interval(view), Vec::new());
        let table = |event| self.table(interval, event, view, (width, rows), &mut symbols);
        let tables = self.shown_events(view).into_iter().map(table).collect();
        Snapshot { heading: self.heading(interval, view), tables, symbols }
    }

    /// The same with a tree of the callers of `symbol` for each table.
    pub fn callers(&self, view: LiveView, symbol: &str, rows: usize) -> Snapshot {
        let (interval, focus) = (self.interval(view), Focus::new(Direction::Callers, symbol));
        let limited = View { limit: Some(rows), ..View::default() };
        let trees = trees::build_from(&self.profile, &interval.counts, &limited, &focus);
        let table = |event: usize| {
            let mut text = Vec::new();
            // Writing to memory cannot fail.
            _ = tree::write(&trees[event], &focus, &mut text);
            String::from_utf8_lossy(&text).lines().take(1 + rows).map(str::to_owned).collect()
        };
        let tables = self.shown_events(view).into_iter().map(table).collect();
        Snapshot { heading: self.heading(interval, view), tables, symbols: Vec::new() }
    }

    /// Whether `off-cpu` is among the events.
    pub fn has_waiting(&self) -> bool {
        self.profile.off_cpu.is_some()
    }

    fn interval(&self, view: LiveView) -> &Interval {
        if view.accumulate { &self.total } else { self.last.as_ref().unwrap_or(&self.current) }
    }

    fn shown_events(&self, view: LiveView) -> Vec<usize> {
        let mut events = Filter::default().shown_events(&self.profile);
        events.retain(|&event| self.is_shown(event, view));
        events
    }

    fn is_shown(&self, event: usize, view: LiveView) -> bool {
        let is_waiting = self.profile.off_cpu == Some(event);
        self.profile.events.len() == 1 || view.waiting.is_none_or(|it| it == is_waiting)
    }

    fn heading(&self, interval: &Interval, view: LiveView) -> Vec<String> {
        let Some(run) = &self.profile.run else { return Vec::new() };
        let mut lines = vec![format!(
            "{}: {} {} of {}{}",
            heading::machine(run),
            if view.accumulate { "accumulated over" } else { "an interval of" },
            duration(interval.end.duration_ns.saturating_sub(interval.start.duration_ns)),
            duration(interval.end.duration_ns),
            if view.kernel_only { ", kernel only" } else { "" },
        )];
        if self.profile.has_emulated_times() {
            lines.push(heading::EMULATED_HOST.to_owned());
        }
        let mut growth = interval.end.events.clone();
        subtract_totals(&mut growth, &interval.start.events);
        growth.resize_with(self.profile.events.len(), Default::default);
        let events = self.profile.events.iter().zip(&growth).enumerate();
        for (number, (event, totals)) in events.filter(|it| self.is_shown(it.0, view)) {
            let count = interval.count(number);
            lines.push(heading::event(&self.profile, number, count, Some(totals), Zeros::Show));
            if view.counters {
                let amount = |count| match event.unit.as_str() {
                    "ns" => duration(count),
                    _ => counted(count, "event"),
                };
                let mut line = format!("  counter +{}", amount(totals.count));
                if totals.per_cpu.len() > 1 {
                    for (cpu, &count) in totals.per_cpu.iter().enumerate() {
                        line += &format!(", cpu{cpu} +{}", amount(count));
                    }
                }
                lines.push(line);
            }
        }
        lines.iter().map(|line| printable(line).into_owned()).collect()
    }

    fn table(
        &self,
        interval: &Interval,
        event: usize,
        view: LiveView,
        (width, limit): (usize, usize),
        symbols: &mut Vec<String>,
    ) -> Vec<String> {
        let mut sums: HashMap<(Function, Option<ObjectName>, Option<&str>), Count> =
            HashMap::default();
        let mut by_cpu: HashMap<_, u64> = HashMap::default();
        for (bucket, count) in interval.of_event(event) {
            let place = self.profile.place(self.profile.own_frame(bucket));
            if !view.kernel_only || place.mode == Mode::Kernel {
                let row =
                    (place.function, place.object, self.profile.wait(bucket).map(|it| it.kind));
                *sums.entry(row).or_default() += count;
                *by_cpu.entry((row, bucket.cpu as usize)).or_default() += count.samples;
            }
        }
        // The only vCPU's column would repeat the samples.
        let cpus = self.profile.run.as_ref().map_or(0, |run| run.cpus as usize);
        let cpus = if cpus > 1 { 0..cpus } else { 0..0 };
        let samples = match self.shown_events(view).len() {
            1 => "samples".to_owned(),
            _ => clipped(&self.profile.events[event].name, SYMBOL_CHARS),
        };
        let wait = (self.profile.off_cpu == Some(event)).then_some("wait");
        let titles = ["  share", &samples, "symbol", "object"].into_iter().chain(wait);
        let titles: Vec<_> = titles.map(String::from).collect();
        let mut is_number = vec![true, true];
        is_number.resize(titles.len(), false);
        let required = is_number.len();
        is_number.resize(required + cpus.len(), true);

        let cpu_titles = cpus.clone().map(|cpu| format!("cpu{cpu}"));
        let mut lines: Vec<Vec<_>> = vec![titles.into_iter().chain(cpu_titles).collect()];
        let all = interval.count(event);
        for (row @ (function, object, wait), count) in hottest(sums, Some(limit)) {
            symbols.push(function.name().to_owned());
            let cells = [
                format!("{:.2}%", count.percent_of(all)),
                grouped(count.samples),
                clipped(function.name(), SYMBOL_CHARS),
                clipped(object.map_or("-", ObjectName::short), OBJECT_CHARS),
            ];
            let of_cpu = |cpu| by_cpu.get(&(row, cpu)).map_or("-".to_owned(), |&it| grouped(it));
            let cells = cells.into_iter().chain(wait.map(String::from));
            lines.push(cells.chain(cpus.clone().map(of_cpu)).collect());
        }
        let mut grid = Grid::measure(&is_number, lines.iter());
        grid.truncate(width, required);
        lines.iter().map(|cells| grid.line(cells)).collect()
    }
}
