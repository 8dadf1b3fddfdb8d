//! Gathers the lines of one source into reports.

use super::headline::{kind_of, numbers_an_oops};
use super::{Kind, MAX_LINES, Trouble};

/// Further reports of a kind are counted with the last of these.
const MAX_OF_A_KIND: usize = 4;
pub(super) const LINE_CHARS: usize = 200;
/// A line that comes this many microseconds after a report began is no part of it.
const LONGEST_REPORT: u64 = 1_000_000;

const CUT_HERE: &str = "------------[ cut here ]";
const ENDS: [&str; 2] = ["---[ end ", "</TASK>"];
/// Lines that would push the place of the fault out of a report's first lines.
const ROUTINE: [&str; 12] = [
    "Modules linked in:",
    "Hardware name:",
    "Tainted: [",
    "PGD ",
    "Mem abort info:",
    "Data abort info:",
    "ESR = ",
    "SET = ",
    "EA = ",
    "ISV = ",
    "CM = ",
    "GCS = ",
];

pub(super) struct Report {
    pub(super) trouble: Trouble,
    /// When it was first made, in microseconds.
    pub(super) time: Option<u64>,
    last_time: Option<u64>,
}

impl Report {
    pub(super) fn is_like(&self, other: &Self) -> bool {
        self.repeats_as(other.trouble.kind, &other.trouble.lines[0])
    }

    /// CPUs, process ids and times differ from one repeat to the next.
    fn repeats_as(&self, kind: Kind, headline: &str) -> bool {
        fn words(line: &str) -> impl Iterator<Item = char> {
            line.chars().filter(|it| !it.is_ascii_digit())
        }
        self.trouble.kind == kind && words(&self.trouble.lines[0]).eq(words(headline))
    }
}

#[derive(Default)]
pub(super) struct Scanner {
    pub(super) reports: Vec<Report>,
    /// Whether the last report takes more lines.
    is_open: bool,
    /// Whether an oops has begun, and the line with its number is still to come.
    awaits_number: bool,
    /// Whether the last line was [`CUT_HERE`].
    is_after_cut: bool,
    /// The line that followed it: a warning's message comes before its headline.
    message: Option<String>,
}

impl Scanner {
    pub(super) fn read(&mut self, time: Option<u64>, text: &str) {
        let line: String = text.trim().chars().take(LINE_CHARS).collect();
        let is_cut = line.starts_with(CUT_HERE);
        let is_after_cut = std::mem::replace(&mut self.is_after_cut, is_cut);
        let is_numbered = numbers_an_oops(&line);
        let continues_oops = is_numbered && std::mem::take(&mut self.awaits_number);
        match kind_of(text) {
            Some(kind) if !continues_oops => {
                self.awaits_number = kind == Kind::Oops && !is_numbered;
                self.begin(kind, time, line);
            }
            _ if is_cut || ENDS.iter().any(|it| line.starts_with(it)) => {
                (self.is_open, self.message) = (false, None);
            }
            _ if is_after_cut => self.message = Some(line),
            _ => self.extend(time, line),
        }
    }

    fn begin(&mut self, kind: Kind, time: Option<u64>, headline: String) {
        let message = self.message.take();
        let of_kind = || self.reports.iter().enumerate().filter(|(_, it)| it.trouble.kind == kind);
        let earlier = of_kind().find(|(_, it)| it.repeats_as(kind, &headline));
        if let Some((index, _)) = earlier.or_else(|| of_kind().nth(MAX_OF_A_KIND - 1)) {
            let report = &mut self.reports[index];
            // `dmesg` prints a report again with its old time.
            if time.is_none() || time > report.last_time {
                report.trouble.count += 1;
                report.last_time = time;
            }
            self.is_open = false;
        } else {
            let lines = [headline].into_iter().chain(message).collect();
            let trouble = Trouble { kind, count: 1, lines };
            self.reports.push(Report { trouble, time, last_time: time });
            self.is_open = !matches!(kind, Kind::OutOfMemory | Kind::Taint);
        }
    }

    fn extend(&mut self, time: Option<u64>, line: String) {
        let Some(report) = self.reports.last_mut() else { return };
        let age = time.zip(report.time).map_or(0, |(now, start)| now.abs_diff(start));
        self.is_open &= age <= LONGEST_REPORT && report.trouble.lines.len() < MAX_LINES;
        if self.is_open && !line.is_empty() && !ROUTINE.iter().any(|it| line.starts_with(it)) {
            report.trouble.lines.push(line);
        }
    }
}
