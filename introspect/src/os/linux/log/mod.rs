//! Finds Linux's own reports of trouble in its log.
//!
//! There are two sources. The records of `/dev/kmsg` say who wrote them, but arrive only while the
//! built-in init gets to run. The console works through a hang or a panic and under any init, but
//! any program can write to it. So the console counts only for the times that the records do not
//! cover, and what it says is checked against the kernel's taint flags.

mod headline;
mod scanner;
mod taint;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ops::RangeInclusive;

use self::scanner::{LINE_CHARS, Report, Scanner};

/// The most lines that a [`Trouble`] has.
pub const MAX_LINES: usize = 10;
/// After so many losses of records, a new one is not noted.
const MAX_GAPS: usize = 256;

/// What went wrong.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    /// The kernel faulted or hit a `BUG()`, and killed the task.
    Oops,
    /// A CPU stayed in the kernel without scheduling, or without taking interrupts.
    Lockup,
    /// An RCU grace period did not end.
    RcuStall,
    /// A task slept uninterruptibly for too long.
    HungTask,
    /// A process was killed for its memory.
    OutOfMemory,
    /// A `WARN()`, or a finding of one of the kernel's checkers.
    Warning,
    /// Taint flags that no other trouble explains.
    Taint,
}

impl Kind {
    /// Its name in profiles and reports.
    pub fn name(self) -> &'static str {
        match self {
            Self::Oops => "oops",
            Self::Lockup => "lockup",
            Self::RcuStall => "rcu-stall",
            Self::HungTask => "hung-task",
            Self::OutOfMemory => "out-of-memory",
            Self::Warning => "warning",
            Self::Taint => "taint",
        }
    }
}

/// One report of the kernel's, and its repeats.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Trouble {
    /// What it is about.
    pub kind: Kind,
    /// How often it was made.
    pub count: u64,
    /// The first lines of the first one; at least one. Escape them before showing them.
    pub lines: Vec<String>,
}

impl Trouble {
    /// Whether the whole guest ran out of memory, and not just a control group.
    pub fn needs_more_memory(&self) -> bool {
        self.kind == Kind::OutOfMemory && !self.lines[0].starts_with("Memory cgroup")
    }
}

/// What is known of the kernel when the run is over.
#[derive(Clone, Copy, Debug, Default)]
pub struct FinalState {
    /// Its taint flags, if they could be read.
    pub taint: Option<u64>,
    /// A panic may come between a report and its taint flag.
    pub has_panicked: bool,
    /// Whether the records were read to their end.
    pub has_all_records: bool,
}

/// Follows the log of one boot.
#[derive(Default)]
pub struct KernelLog {
    records: Scanner,
    console: Scanner,
    /// The times, in microseconds, of each unbroken run of records.
    covered: Vec<RangeInclusive<u64>>,
    next_sequence: Option<u64>,
    /// Whether this kernel starts its console lines with the time.
    console_has_times: bool,
    /// The last [`MAX_LINES`] lines of the records.
    tail: VecDeque<String>,
}

impl KernelLog {
    /// Takes whole records of `/dev/kmsg`: `PRIORITY,SEQUENCE,TIME,FLAGS;TEXT`, each on a line.
    pub fn read_records(&mut self, bytes: &[u8]) {
        for record in String::from_utf8_lossy(bytes).lines() {
            self.read_record(record);
        }
    }

    fn read_record(&mut self, record: &str) -> Option<()> {
        let (fields, text) = record.split_once(';')?;
        let mut numbers = fields.split(',').map(|it| it.parse::<u64>().ok());
        let (priority, sequence, time) = (numbers.next()??, numbers.next()??, numbers.next()??);
        let follows = self.next_sequence.replace(sequence.wrapping_add(1)) == Some(sequence);
        let is_full = self.covered.len() == MAX_GAPS;
        match self.covered.last_mut() {
            Some(last) if follows || is_full => *last = *last.start()..=time.max(*last.end()),
            _ => self.covered.push(time..=time),
        }
        // The facility is above the three bits of the level.
        if priority >> 3 == 0 {
            for line in text.split(r"\x0a") {
                let line = line.replace(r"\x09", " ");
                self.records.read(Some(time), &line);
                if self.tail.len() == MAX_LINES {
                    self.tail.pop_front();
                }
                let (seconds, micros) = (time / 1_000_000, time % 1_000_000);
                self.tail.push_back(format!("[{seconds:5}.{micros:06}] {line:.LINE_CHARS$}"));
            }
        }
        Some(())
    }

    /// Takes a line of the console.
    pub fn read_console(&mut self, line: &str) {
        match split_time(line) {
            Some((time, text)) => {
                if !std::mem::replace(&mut self.console_has_times, true) {
                    self.console = Scanner::default();
                }
                self.console.read(Some(time), text);
            }
            None if self.console_has_times => {}
            None => self.console.read(None, line),
        }
    }

    /// The last lines of the records, each after its time. Escape them before showing them.
    pub fn last_lines(&self) -> Vec<String> {
        self.tail.iter().cloned().collect()
    }

    /// Whether either source has had a report of this `kind` so far.
    pub fn has_seen(&self, kind: Kind) -> bool {
        self.records.reports.iter().chain(&self.console.reports).any(|it| it.trouble.kind == kind)
    }

    /// All that was found, the most severe first.
    pub fn troubles(&self, state: FinalState) -> Vec<Trouble> {
        let mut reports: Vec<_> = self.records.reports.iter().collect();
        for report in &self.console.reports {
            let is_known = reports.iter().any(|it| it.is_like(report));
            if !is_known && !self.covers(report, state) && !taint::contradicts(report, state) {
                reports.push(report);
            }
        }
        let mut troubles = reports.into_iter().map(|it| it.trouble.clone()).collect();
        taint::add(&mut troubles, state.taint);
        troubles.sort_by_key(|it| it.kind);
        troubles
    }

    /// Whether a report of the console's would be among the records if it were the kernel's.
    fn covers(&self, report: &Report, state: FinalState) -> bool {
        let Some(last) = self.covered.last() else { return false };
        let Some(time) = report.time else { return state.has_all_records };
        self.covered.iter().any(|it| it.contains(&time))
            || state.has_all_records && time > *last.end()
    }
}

/// The time in microseconds and the text of `[ 1.234567] text`, which may follow a prompt.
fn split_time(line: &str) -> Option<(u64, &str)> {
    let (time, text) = line.match_indices('[').find_map(|(at, _)| {
        let (seconds, rest) = split_number(line[at + 1..].trim_start_matches(' '))?;
        let (fraction, rest) = rest.strip_prefix('.')?.split_at_checked(6)?;
        let time = seconds.checked_mul(1_000_000)?.checked_add(fraction.parse().ok()?)?;
        Some((time, rest.strip_prefix(']')?))
    })?;
    // With CONFIG_PRINTK_CALLER, `[  T123]` follows.
    let after_caller = text.strip_prefix('[').and_then(|it| it.split_once(']'));
    let text = after_caller.map_or(text, |(_, text)| text);
    Some((time, text.strip_prefix(' ').unwrap_or(text)))
}

fn split_number(text: &str) -> Option<(u64, &str)> {
    let rest = text.trim_start_matches(|it: char| it.is_ascii_digit());
    Some((text[..text.len() - rest.len()].parse().ok()?, rest))
}
