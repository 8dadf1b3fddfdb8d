//! Totals without samples: what `tprof-vmm count` prints, for one run or several.

use std::io::{self, Write};

use serde_json::{Value, json};
use tprof_profile::{Accel, Batch, Event, EventTotals, Run, Totals, Trouble};

use super::numbers::{duration, grouped, percent, spread};
use super::task_counts::{TaskCounts, TaskKey};
use super::{Format, grid, heading, json, source_name};
use crate::count::subtract_totals;
use crate::exact::is_stepped;
use crate::text::spreadsheet_cell;
use crate::{Key, printable};

const CSV_COLUMNS: &str = "kind,run,time_ns,event,source,unit,cpu,count,multiplexed";
const CSV_TASK_COLUMNS: &str = ",pid,tid,comm";

/// The counters of one run, or of repeats of it.
#[derive(Debug, Default)]
pub struct Counts {
    run: Run,
    events: Vec<Event>,
    /// The latest totals of each run.
    runs: Vec<Totals>,
    /// The current run's totals at the end of its last interval.
    interval_start: Totals,
    /// For JSON, which is one object and so has to wait for the end.
    intervals: Vec<Value>,
    /// Those of all runs.
    troubles: Vec<Trouble>,
    has_csv_header: bool,
    tasks: Option<TaskCounts>,
}

impl Counts {
    /// The formats that counts have.
    pub const FORMATS: &[Format] = &[Format::Table, Format::Json, Format::Csv];

    /// The keys that counts can be split by.
    pub const KEYS: &[Key] = &[Key::Pid, Key::Tid, Key::Comm, Key::Task];

    /// Counts that are also split by some of [`Self::KEYS`], as the batches' samples tell.
    pub fn by(keys: &[Key]) -> Self {
        Self { tasks: (!keys.is_empty()).then(|| TaskCounts::new(keys)), ..Self::default() }
    }

    /// Takes a run's next batch. One that describes a run begins the next.
    pub fn add(&mut self, batch: &Batch) {
        if let Some(run) = &batch.run {
            (self.run, self.interval_start) = (run.clone(), Totals::default());
            self.runs.push(Totals::default());
        }
        if !batch.events.is_empty() {
            self.events.clone_from(&batch.events);
        }
        if let Some((latest, totals)) = self.runs.last_mut().zip(batch.totals.as_ref()) {
            latest.clone_from(totals);
        }
        self.troubles.extend_from_slice(&batch.troubles);
        if let Some(tasks) = &mut self.tasks {
            tasks.add(batch, &self.events);
        }
    }

    /// Whether anything has been counted.
    pub fn is_empty(&self) -> bool {
        self.events.is_empty()
    }

    /// For how long the current run has counted.
    pub fn elapsed_ns(&self) -> u64 {
        self.runs.last().map_or(0, |totals| totals.duration_ns)
    }

    /// Writes what was counted since the last interval.
    pub fn write_interval(&mut self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        let now = self.runs.last().cloned().unwrap_or_default();
        if now == self.interval_start {
            return Ok(());
        }
        let (mut delta, before) = (now.clone(), std::mem::replace(&mut self.interval_start, now));
        subtract_totals(&mut delta.events, &before.events);
        let run = self.runs.len();
        match format {
            Format::Json => {
                let events = self.json_events(&delta);
                self.intervals
                    .push(json!({"run": run, "time_ns": delta.duration_ns, "events": events}));
                Ok(())
            }
            Format::Csv => self.write_csv("interval", Some(run), &delta, out),
            _ => {
                let from = duration(before.duration_ns);
                writeln!(out, "from {from} to {}", duration(delta.duration_ns))?;
                self.write_grid(&delta, None, out).and_then(|()| writeln!(out))
            }
        }
    }

    /// Writes the current run's totals so far, as a table.
    pub fn write_progress(&self, out: &mut dyn Write) -> io::Result<()> {
        writeln!(out, "after {}", duration(self.elapsed_ns()))?;
        self.runs.last().map_or(Ok(()), |totals| self.write_grid(totals, None, out))
    }

    /// Writes the totals; for several runs their median and spread.
    pub fn write(&mut self, format: Format, mut out: &mut dyn Write) -> io::Result<()> {
        let [least, median, greatest] = [0, 1, 2].map(|rank| self.ranked(rank));
        let bounds = (self.runs.len() > 1).then_some((&least, &greatest));
        match format {
            Format::Json => {
                let mut events = self.json_events(&median);
                for (event, (least, greatest)) in
                    events.iter_mut().zip(least.events.iter().zip(&greatest.events))
                {
                    (event["min"], event["max"]) = (least.count.into(), greatest.count.into());
                }
                let run = |it: &Totals| {
                    let events = self.json_events(it);
                    json!({"duration_ns": it.duration_ns, "events": events})
                };
                let report = json!({
                    "accel": if self.run.accel() == Accel::Kvm { "kvm" } else { "emulated" },
                    "duration_ns": median.duration_ns,
                    "events": events,
                    "runs": self.runs.iter().map(run).collect::<Vec<_>>(),
                    "intervals": self.intervals,
                    "troubles": self.troubles.iter().map(json::Trouble::new).collect::<Vec<_>>(),
                    "tasks": self.tasks.as_ref().map(|tasks| tasks.json(&self.events)),
                });
                writeln!(out, "{}", json::escape_controls(&format!("{report:#}")))
            }
            Format::Csv => {
                for (index, totals) in self.runs.clone().iter().enumerate() {
                    self.write_csv("total", Some(index + 1), totals, out)?;
                    self.write_task_csv(index, totals, out)?;
                }
                let ranks = [("median", &median), ("min", &least), ("max", &greatest)];
                if bounds.is_some() {
                    for (kind, totals) in ranks {
                        self.write_csv(kind, None, totals, out)?;
                    }
                }
                Ok(())
            }
            _ => {
                heading::write_lines(&self.heading(&median), &mut out)?;
                writeln!(out).and_then(|()| self.write_grid(&median, bounds, out))?;
                let Some(tasks) = &self.tasks else { return Ok(()) };
                writeln!(out).and_then(|()| tasks.write_table(&self.events, &mut out))
            }
        }
    }

    /// Each figure's least (0), median (1) or greatest (2) value over the runs.
    fn ranked(&self, rank: usize) -> Totals {
        let mut totals = self.runs.last().cloned().unwrap_or_default();
        totals.duration_ns = spread(self.runs.iter().map(|it| it.duration_ns))[rank];
        for (index, event) in totals.events.iter_mut().enumerate() {
            let runs = || self.runs.iter().filter_map(|it| it.events.get(index));
            event.count = spread(runs().map(|it| it.count))[rank];
            event.partial = runs().any(|it| it.partial);
            for (cpu, count) in event.per_cpu.iter_mut().enumerate() {
                *count = spread(runs().filter_map(|it| it.per_cpu.get(cpu).copied()))[rank];
            }
        }
        totals
    }

    fn heading(&self, median: &Totals) -> Vec<(&'static str, String)> {
        let (mut lines, runs) = (heading::of_run(&self.run, &self.events), self.runs.len());
        let of_runs = (runs > 1).then(|| format!("the median of {runs} runs"));
        lines.extend(match (is_stepped(&self.events), of_runs) {
            (true, of_runs) => of_runs.map(|text| ("counts", text)),
            (false, Some(text)) => {
                Some(("time", format!("{}, {text}", duration(median.duration_ns))))
            }
            (false, None) => Some(("time", duration(median.duration_ns))),
        });
        lines
    }

    fn write_grid(
        &self,
        totals: &Totals,
        bounds: Option<(&Totals, &Totals)>,
        mut out: &mut dyn Write,
    ) -> io::Result<()> {
        let cpus = if self.run.cpus > 1 { self.run.cpus as usize } else { 0 };
        let mut titles = ["event", "source", "unit", "total"].map(str::to_owned).to_vec();
        titles.extend((0..cpus).map(|cpu| format!("vCPU {cpu}")));
        titles.extend(bounds.iter().flat_map(|_| ["min", "max", "spread"].map(str::to_owned)));
        let row = |(index, (event, counted)): (usize, (&Event, &EventTotals))| {
            let source = source_name(event.source());
            let mut source = counted.multiplexed.map_or(source.to_owned(), |part| {
                format!("{source}, scaled from {:.0}% of the time", 100.0 * part)
            });
            if counted.partial {
                source.push_str(", partial");
            }
            let name = printable(&event.name).into_owned();
            let mut cells = vec![name, source, event.unit.clone(), grouped(counted.count)];
            cells.extend(counted.per_cpu.iter().take(cpus).map(|&count| grouped(count)));
            if let Some((least, greatest)) = bounds {
                let [least, greatest] = [least, greatest].map(|it| it.events[index].count);
                let spread = percent(greatest - least, counted.count.max(1));
                cells.extend([grouped(least), grouped(greatest), format!("{spread:.1}%")]);
            }
            cells
        };
        let is_number: Vec<_> = (0..titles.len()).map(|column| column >= 3).collect();
        let rows = || self.events.iter().zip(&totals.events).enumerate().map(row);
        grid::write(&is_number, || [titles.clone()].into_iter().chain(rows()), &mut out)
    }

    fn json_events(&self, totals: &Totals) -> Vec<Value> {
        let event = |(event, counted): (&Event, &EventTotals)| {
            json!({
                "name": event.name,
                "source": source_name(event.source()),
                "unit": event.unit,
                "count": counted.count,
                "per_cpu": counted.per_cpu,
                "multiplexed": counted.multiplexed,
                "partial": counted.partial,
            })
        };
        self.events.iter().zip(&totals.events).map(event).collect()
    }

    fn write_csv(
        &mut self,
        kind: &str,
        run: Option<usize>,
        totals: &Totals,
        out: &mut dyn Write,
    ) -> io::Result<()> {
        if !std::mem::replace(&mut self.has_csv_header, true) {
            let more = if self.tasks.is_some() { CSV_TASK_COLUMNS } else { "" };
            writeln!(out, "{CSV_COLUMNS}{more}")?;
        }
        let mut csv = ::csv::WriterBuilder::new().has_headers(false).from_writer(out);
        for (event, counted) in self.events.iter().zip(&totals.events) {
            let (name, source) = (spreadsheet_cell(&event.name), source_name(event.source()));
            let cpus = counted.per_cpu.iter().enumerate().map(|(cpu, &count)| (Some(cpu), count));
            for (cpu, count) in [(None, counted.count)].into_iter().chain(cpus) {
                let (time, unit) = (totals.duration_ns, &event.unit);
                let cells = (kind, run, time, &name, source, unit, cpu, count, counted.multiplexed);
                match self.tasks {
                    Some(_) => csv.serialize((cells, ["", "", ""])),
                    None => csv.serialize(cells),
                }?;
            }
        }
        csv.flush()
    }

    /// Writes each task's counts in the run of this `index`.
    fn write_task_csv(&self, index: usize, totals: &Totals, out: &mut dyn Write) -> io::Result<()> {
        let (Some(tasks), time) = (&self.tasks, totals.duration_ns) else { return Ok(()) };
        let mut csv = ::csv::WriterBuilder::new().has_headers(false).from_writer(out);
        for (TaskKey { pid, tid, comm }, counts) in tasks.shares(|it| it == index, &self.events) {
            let owner = (pid, tid, comm.as_deref().map(spreadsheet_cell));
            for (event, count) in self.events.iter().zip(counts) {
                let what =
                    (spreadsheet_cell(&event.name), source_name(event.source()), &event.unit);
                csv.serialize(("task", index + 1, time, what, "", count, "", &owner))?;
            }
        }
        csv.flush()
    }
}
