//! The hottest symbols of a run that is still going.
//!
//! Samples are counted twice: in the current interval, and in a total since the last clearing. So
//! a viewer can switch between the two and lose nothing. Only a count for each event, vCPU and
//! address is kept, so memory follows the code that ran and not for how long it ran.

use std::mem;

use foldhash::HashMap;
use tprof_profile::{Accel, Batch, EventTotals, InvalidBatch, Mode, Source, Totals};
use unicode_width::UnicodeWidthStr;

use crate::count::Count;
use crate::exact::is_stepped;
use crate::format::numbers::{counted, duration, grouped};
use crate::format::{heading, source_name};
use crate::names::{Function, ObjectName};
use crate::rows::hottest;
use crate::text::shorten;
use crate::{Profile, printable};

/// The most characters of a symbol, and of an object, that a row shows.
const SYMBOL_CHARS: usize = 47;
const OBJECT_CHARS: usize = 19;
const GAP: &str = "  ";

/// Follows a run's batches.
#[derive(Debug, Default)]
pub struct Live {
    /// Has everything but the samples.
    profile: Profile,
    current: Window,
    /// The last interval that is over.
    last: Option<Window>,
    total: Window,
}

/// The samples of a stretch of the run, and the running totals at its ends.
#[derive(Debug, Default)]
struct Window {
    counts: HashMap<Site, Count>,
    start: Totals,
    end: Totals,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
struct Site {
    event: usize,
    cpu: usize,
    frame: usize,
}

/// What a [`Snapshot`] shows. The default is the last interval's samples of all modes.
#[derive(Clone, Copy, Debug, Default)]
#[non_exhaustive]
pub struct Lens {
    /// Everything since the last clearing.
    pub accumulate: bool,
    /// How far each counter has advanced, too.
    pub counters: bool,
    /// Only the rows of the guest's kernel. Shares stay those of all samples.
    pub kernel_only: bool,
}

/// Lines of text that are safe on a terminal.
#[derive(Debug)]
#[non_exhaustive]
pub struct Snapshot {
    /// What was measured.
    pub heading: Vec<String>,
    /// A table for each event, whose first line has the titles.
    pub tables: Vec<Vec<String>>,
}

impl Window {
    fn starting_at(totals: &Totals) -> Self {
        Self { counts: HashMap::default(), start: totals.clone(), end: totals.clone() }
    }

    /// By how much one of an event's totals has grown.
    fn growth(&self, event: usize, total: impl Fn(&EventTotals) -> u64) -> u64 {
        let at = |totals: &Totals| totals.events.get(event).map_or(0, &total);
        at(&self.end).saturating_sub(at(&self.start))
    }

    fn count(&self, event: usize) -> Count {
        self.counts.iter().filter(|(site, _)| site.event == event).map(|(_, &count)| count).sum()
    }
}

impl Live {
    /// Adds the run's next batch.
    pub fn add(&mut self, batch: Batch) -> Result<(), InvalidBatch> {
        let samples = self.profile.add_records(batch)?;
        for window in [&mut self.current, &mut self.total] {
            for sample in samples.iter().filter(|sample| sample.weight() != 0) {
                let stack = self.profile.stacks[sample.stack as usize];
                let (event, cpu) = (sample.event as usize, sample.cpu as usize);
                let site = Site { event, cpu, frame: stack.frame as usize };
                *window.counts.entry(site).or_default() += Count::of(sample);
            }
            window.end = self.profile.totals.clone().unwrap_or_default();
        }
        Ok(())
    }

    /// Whether the run has said what it samples.
    pub fn has_begun(&self) -> bool {
        !self.profile.events.is_empty()
    }

    /// Whether the current interval has a sample.
    pub fn has_news(&self) -> bool {
        !self.current.counts.is_empty()
    }

    /// Ends the current interval, which becomes the one that is shown.
    pub fn turn(&mut self) {
        let next = Window::starting_at(&self.current.end);
        self.last = Some(mem::replace(&mut self.current, next));
    }

    /// Forgets every sample so far.
    pub fn clear(&mut self) {
        self.current = Window::starting_at(&self.current.end);
        self.total = Window::starting_at(&self.current.end);
        self.last = None;
    }

    /// Up to `rows` symbols of each event, with a column for as many vCPUs as fit in `width`.
    /// Until an interval is over, the part of it that has passed stands for it.
    pub fn snapshot(&self, lens: Lens, width: usize, rows: usize) -> Snapshot {
        let interval = self.last.as_ref().unwrap_or(&self.current);
        let window = if lens.accumulate { &self.total } else { interval };
        let table = |event| self.table(window, event, lens, rows).lines(width);
        let tables = (0..self.profile.events.len()).map(table).collect();
        Snapshot { heading: self.heading(window, lens), tables }
    }

    fn cpus(&self) -> usize {
        self.profile.run.as_ref().map_or(0, |run| run.cpus as usize)
    }

    fn heading(&self, window: &Window, lens: Lens) -> Vec<String> {
        let Some(run) = &self.profile.run else { return Vec::new() };
        let mut lines = vec![format!(
            "{} on {}: {} {} of {}{}",
            run.kernel,
            counted(run.cpus.into(), "vCPU"),
            if lens.accumulate { "accumulated over" } else { "an interval of" },
            duration(window.end.duration_ns.saturating_sub(window.start.duration_ns)),
            duration(window.end.duration_ns),
            if lens.kernel_only { ", kernel only" } else { "" },
        )];
        if run.accel() == Accel::Emulated && !is_stepped(&self.profile.events) {
            lines.push("emulated host: times are those of an emulated CPU".to_owned());
        }
        for (number, event) in self.profile.events.iter().enumerate() {
            let amount = |count, noun| match event.unit.as_str() {
                "ns" => duration(count),
                _ => counted(count, noun),
            };
            let totals = window.end.events.get(number);
            let shared = totals.and_then(|it| it.multiplexed).map_or("", |_| ", multiplexed");
            let partial = if self.profile.is_partial(number) { ", partial" } else { "" };
            // Stepping counts nothing on a halted vCPU.
            let idle = match event.source() {
                Source::Exact => String::new(),
                _ => format!(", {} idle", grouped(window.growth(number, |it| it.idle))),
            };
            let count = window.count(number);
            let throttled =
                heading::throttled(event, count, window.growth(number, |it| it.throttled));
            lines.push(format!(
                "{} ({}{shared}{partial}, every {}): {}{idle}, {} lost, {throttled}",
                event.name,
                source_name(event.source()),
                amount(event.period, "event"),
                counted(count.samples, "sample"),
                grouped(window.growth(number, |it| it.lost)),
            ));
            if lens.counters {
                let of_cpu = |cpu| {
                    let count = |it: &EventTotals| it.per_cpu.get(cpu).copied().unwrap_or(0);
                    format!(", cpu{cpu} +{}", amount(window.growth(number, count), "event"))
                };
                let cpus = totals.map_or(0, |it| it.per_cpu.len());
                let each: String = (0..cpus).filter(|_| cpus > 1).map(of_cpu).collect();
                let all = amount(window.growth(number, |it| it.count), "event");
                lines.push(format!("  counter +{all}{each}"));
            }
        }
        lines.iter().map(|line| printable(line).into_owned()).collect()
    }

    fn table(&self, window: &Window, event: usize, lens: Lens, limit: usize) -> Table {
        let mut sums: HashMap<(Function, Option<ObjectName>), Count> = HashMap::default();
        let mut by_cpu: HashMap<_, u64> = HashMap::default();
        for (site, &count) in window.counts.iter().filter(|(site, _)| site.event == event) {
            let place = self.profile.place(site.frame);
            if !lens.kernel_only || place.mode == Mode::Kernel {
                *sums.entry((place.function, place.object)).or_default() += count;
                *by_cpu.entry(((place.function, place.object), site.cpu)).or_default() +=
                    count.samples;
            }
        }
        let (rows, all) = (hottest(sums, Some(limit)), window.count(event));
        let count_title = match self.profile.events.as_slice() {
            [_] => "samples".to_owned(),
            events => cell(&events[event].name, SYMBOL_CHARS),
        };
        let shares = rows.iter().map(|(_, count)| format!("{:.2}%", count.percent_of(all)));
        let symbols = rows.iter().map(|((function, _), _)| cell(function.name(), SYMBOL_CHARS));
        let objects = (rows.iter())
            .map(|((_, object), _)| cell(object.map_or("-", ObjectName::short), OBJECT_CHARS));
        let of_cpu = |cpu| {
            let count = |(key, _): &(_, _)| by_cpu.get(&(*key, cpu)).copied();
            let cells = rows.iter().map(|row| count(row).map_or("-".to_owned(), grouped));
            Column::numbers(&format!("cpu{cpu}"), cells)
        };
        Table {
            fixed: [
                Column::numbers("  share", shares),
                Column::numbers(&count_title, rows.iter().map(|(_, count)| grouped(count.samples))),
                Column::names("symbol", symbols),
                Column::names("object", objects),
            ],
            // The only vCPU's column would repeat the samples.
            cpus: (0..self.cpus()).filter(|_| self.cpus() > 1).map(of_cpu).collect(),
        }
    }
}

fn cell(name: &str, chars: usize) -> String {
    let mut cell = printable(name).into_owned();
    shorten(&mut cell, chars);
    cell
}

struct Table {
    fixed: [Column; 4],
    cpus: Vec<Column>,
}

impl Table {
    fn lines(&self, width: usize) -> Vec<String> {
        let mut lines: Vec<_> = self.fixed[0].cells.clone();
        let mut used = self.fixed[0].width;
        for (number, column) in self.fixed.iter().chain(&self.cpus).enumerate().skip(1) {
            used += GAP.len() + column.width;
            if used > width && number >= self.fixed.len() {
                break;
            }
            lines.iter_mut().zip(&column.cells).for_each(|(line, cell)| line.extend([GAP, cell]));
        }
        lines.iter().map(|line| line.trim_end().to_owned()).collect()
    }
}

/// A title and cells, padded to one width.
struct Column {
    cells: Vec<String>,
    width: usize,
}

impl Column {
    fn numbers(title: &str, cells: impl Iterator<Item = String>) -> Self {
        Self::new(title, cells, |cell, padding| padding + &cell)
    }

    fn names(title: &str, cells: impl Iterator<Item = String>) -> Self {
        Self::new(title, cells, |cell, padding| cell + &padding)
    }

    fn new(
        title: &str,
        cells: impl Iterator<Item = String>,
        join: fn(String, String) -> String,
    ) -> Self {
        let cells: Vec<_> = [title.to_owned()].into_iter().chain(cells).collect();
        let width = cells.iter().map(|cell| cell.width()).max().unwrap_or(0);
        let pad = |cell: String| {
            let padding = " ".repeat(width - cell.width());
            join(cell, padding)
        };
        Self { cells: cells.into_iter().map(pad).collect(), width }
    }
}
