//! The forms that a [`Verdict`] takes.
//!
//! Its table is Markdown, for a pull request's comment, and is laid out for a terminal too. All that
//! comes from a profile stands in [code spans](code_span).

use std::io::{self, BufWriter, Write};

use serde::Serialize;

use super::diff::{amount, cells_with_decimals, signed};
use super::numbers::counted;
use super::table::KeyColumns;
use super::{Format, grid, source_name};
use crate::diff::{Change, EventChanges, GrowthLimit, Verdict};
use crate::rows::Row;
use crate::text::code_span;

/// The rows of each event, unless the view has a limit.
const DEFAULT_ROWS: usize = 10;
/// Limits are often under 1%.
const DECIMALS: usize = 2;
const TITLES: [&str; 4] = ["before", "after", "change", "percent"];

/// The verdict in a comparison's JSON.
#[derive(Serialize)]
pub struct Gate<'p> {
    passed: bool,
    limit_percent: GrowthLimit,
    failed_events: Vec<&'p str>,
}

impl Verdict<'_> {
    /// One printable line, which starts with `PASS` or `FAIL`.
    pub fn summary(&self) -> String {
        let failed: Vec<_> = self.failed_events().map(code_span).collect();
        let limit = self.limit;
        if !failed.is_empty() {
            return format!("FAIL: {} grew by more than {limit}.", failed.join(", "));
        }
        let has_noise = self.comparison.events.iter().any(|event| event.total.noise() > 0.0);
        let noise = if has_noise { " and beyond noise" } else { "" };
        format!("PASS: no event grew by more than {limit}{noise}.")
    }

    /// Writes it in one of [`Comparison::FORMATS`](crate::Comparison::FORMATS). CSV and SVG hold
    /// only the comparison. `out` need not be buffered.
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match format {
            Format::Table => self.write_markdown(&mut out),
            Format::Json => {
                let failed_events = self.failed_events().collect();
                let gate = Gate { passed: self.passes(), limit_percent: self.limit, failed_events };
                self.comparison.write_json(Some(gate), &mut out)
            }
            _ => self.comparison.write(format, &mut out),
        }?;
        out.flush()
    }

    fn write_markdown(&self, out: &mut impl Write) -> io::Result<()> {
        let comparison = self.comparison;
        writeln!(out, "{}\n", self.summary())?;
        let kernel = |side, label| Some((label, comparison.kernel(side)?));
        let range = comparison.profiles[1].time_filter.describe().map(|range| ("range", range));
        let facts = [kernel(0, "old"), kernel(1, "new"), range].into_iter().flatten();
        for (label, text) in
            facts.chain(comparison.warnings().into_iter().map(|it| ("warning", it)))
        {
            writeln!(out, "- {label}: {}", code_span(&text))?;
        }
        for event in &comparison.events {
            write_total(event, out)?;
            self.write_growth(event, out)?;
        }
        Ok(())
    }

    /// Writes the rows that grew beyond noise, the greatest growth first.
    fn write_growth(&self, event: &EventChanges, out: &mut impl Write) -> io::Result<()> {
        let view = self.comparison.view;
        let has_grown = |(_, change): &&(_, Change)| change.growth() > 0.0 && !change.is_noise();
        let grown: Vec<_> = event.rows.iter().filter(has_grown).collect();
        let (shown, hidden) = grown.split_at(grown.len().min(view.limit.unwrap_or(DEFAULT_ROWS)));
        if !shown.is_empty() {
            let columns = KeyColumns::new(view);
            let line = |&(row, change): &&(Row, Change)| {
                let [change, percent, old, new] = cells_with_decimals(change, event.unit, DECIMALS);
                let keys = columns.cells(row).map(|cell| code_span(&cell));
                [old, new, change, percent].into_iter().chain(keys).collect()
            };
            let titles = TITLES.map(String::from).into_iter().chain(columns.titles()).collect();
            let lines: Vec<_> = [titles].into_iter().chain(shown.iter().map(line)).collect();
            writeln!(out)?;
            grid::write_markdown(&columns.is_number_after(TITLES.len()), &lines, out)?;
        }
        if !hidden.is_empty() {
            let growth = signed(hidden.iter().map(|(_, it)| it.growth()).sum(), event.unit);
            writeln!(out, "\n... and {} with {growth}", counted(hidden.len() as u64, "more row"))?;
        }
        Ok(())
    }
}

fn write_total(event: &EventChanges, out: &mut impl Write) -> io::Result<()> {
    let (total, source) = (&event.total, source_name(event.rankings[1].event.source()));
    let [_, percent, old, new] = cells_with_decimals(total, event.unit, DECIMALS);
    // The cell has `~` for noise, and in Markdown two of those strike out the text between them.
    let change = signed(total.growth(), event.unit);
    write!(out, "\n{} ({source}): {old} -> {new}: {change}, {percent}", code_span(event.name()))?;
    if total.noise() > 0.0 {
        write!(out, "; noise is up to {}", amount(total.noise(), event.unit))?;
    }
    writeln!(out)
}
