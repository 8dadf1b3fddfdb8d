//! The forms that a [`Comparison`] takes.

use std::io::{self, BufWriter, Write};

use foldhash::HashSet;
use serde::Serialize;

use super::numbers::{counted, duration, grouped};
use super::verdict::Gate;
use super::{Format, csv, heading, json, svg, table};
use crate::diff::{Change, Comparison, EventChanges, NOISE_DEVIATIONS, original};
use crate::flame::Flame;
use crate::rows;
use crate::text::{printable, spreadsheet_cell};

/// Enough to tell two builds apart.
const BUILD_ID_BYTES: usize = 6;
/// In periods. inferno adds up as many as 2^22 boxes in 64 bits.
const WIDEST_BOX: f64 = (1_u64 << 40) as f64;

impl Comparison<'_> {
    /// The formats that can show a comparison.
    pub const FORMATS: &'static [Format] = &[Format::Table, Format::Json, Format::Csv, Format::Svg];

    /// Writes it in one of [`Self::FORMATS`]. `out` need not be buffered.
    pub fn write(&self, format: Format, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match format {
            Format::Table => self.write_table(&mut out),
            Format::Json => self.write_json(None, &mut out),
            Format::Csv => self.write_csv(&mut out),
            Format::Svg => self.write_svg(&mut out),
            _ => Err(io::ErrorKind::Unsupported.into()),
        }?;
        out.flush()
    }

    fn write_table(&self, out: &mut impl Write) -> io::Result<()> {
        let mut lines = Vec::new();
        for (side, label) in ["old", "new"].into_iter().enumerate() {
            let profile = self.profiles[side];
            let time = heading::timed(profile).map(|totals| duration(totals.duration_ns));
            let facts: Vec<_> = self.kernel(side).into_iter().chain(time).collect();
            lines.push((label, facts.join(", ") + svg::host(&[profile])));
        }
        lines.extend(self.profiles[1].time_filter.describe().map(|range| ("range", range)));
        lines.extend(self.warnings().into_iter().map(|warning| ("warning", warning)));
        heading::write_lines(&lines, out)?;
        self.events.iter().try_for_each(|event| self.write_changes(event, out))?;
        if self.events.iter().all(|event| event.total.counts_every_event == [true; 2]) {
            return Ok(());
        }
        writeln!(out, "\n~ is within sampling noise: {NOISE_DEVIATIONS} standard deviations.")
    }

    /// One side's kernel, with what sets it apart from the other's.
    pub(super) fn kernel(&self, side: usize) -> Option<String> {
        let run = self.profiles[side].run.as_ref()?;
        let mut text = heading::machine(run);
        let Some(other) = &self.profiles[1 - side].run else { return Some(text) };
        let id = &run.kernel_build_id;
        if text == heading::machine(other) && *id != other.kernel_build_id && !id.is_empty() {
            text += ", build ";
            text.extend(id.iter().take(BUILD_ID_BYTES).map(|byte| format!("{byte:02x}")));
        }
        let theirs: HashSet<_> = other.kernel_arguments.split_whitespace().collect();
        let own = run.kernel_arguments.split_whitespace().filter(|it| !theirs.contains(it));
        let own: Vec<_> = own.map(str::to_owned).collect();
        if !own.is_empty() {
            text += &format!(", with {}", heading::command(&own));
        }
        Some(text)
    }

    fn write_changes(&self, event: &EventChanges, out: &mut impl Write) -> io::Result<()> {
        let [old, new] = event.total.counts.map(|it| counted(it.samples, "sample"));
        let [change, percent, old_total, new_total] = cells(&event.total, event.unit);
        writeln!(out, "\n{}", printable(&heading::measure(event.rankings[1].event)))?;
        writeln!(out, "total {old_total} ({old}) -> {new_total} ({new}): {change}, {percent}\n")?;
        let (shown, hidden) = self.view.split(&event.rows);
        let lines = || shown.iter().map(|(row, change)| (cells(change, event.unit).into(), row));
        let titles = ["change", "percent", "old", "new"].map(String::from);
        table::write_grid(&titles, lines, self.view, out)?;
        if !hidden.is_empty() {
            let growth = signed(hidden.iter().map(|(_, it)| it.growth()).sum(), event.unit);
            writeln!(out, "... and {} with {growth}", counted(hidden.len() as u64, "more row"))?;
        }
        Ok(())
    }

    fn shown_rows(&self) -> impl Iterator<Item = (&EventChanges<'_>, &rows::Row<'_>, Figures)> {
        self.events.iter().flat_map(|event| {
            let (shown, _) = self.view.split(&event.rows);
            shown.iter().map(move |(row, change)| (event, row, Figures::new(change)))
        })
    }

    pub(super) fn write_json(&self, gate: Option<Gate>, out: &mut impl Write) -> io::Result<()> {
        let events = self.events.iter().map(|event| {
            let [old, new] =
                [0, 1].map(|it| json::Event::new(self.profiles[it], &event.rankings[it]));
            let (name, total) = (event.name(), Figures::new(&event.total));
            Event { name, unit: event.unit, old, new, total }
        });
        let rows = self.shown_rows().map(|(event, row, figures)| Row {
            event: event.name(),
            figures,
            offset: offset(row),
            keys: json::Keys::new(*row),
        });
        let (events, rows) = (events.collect(), rows.collect());
        let [old, new] = [0, 1].map(|side| self.kernel(side));
        json::write_value(&Report { old, new, gate, warnings: self.warnings(), events, rows }, out)
    }

    fn write_csv(&self, out: &mut impl Write) -> io::Result<()> {
        let records = self.shown_rows().map(|(event, row, it)| {
            let figures = [
                spreadsheet_cell(event.name()),
                spreadsheet_cell(event.unit),
                it.old_samples.to_string(),
                it.new_samples.to_string(),
                format!("{:.0}", it.old),
                format!("{:.0}", it.new),
                format!("{:.0}", it.change),
                it.percent.map(|percent| format!("{percent:.4}")).unwrap_or_default(),
                format!("{:.0}", it.noise),
                it.within_noise.to_string(),
                offset(row).unwrap_or_default(),
            ];
            (figures, row)
        });
        csv::write_records(CSV_TITLES, records, self.view, out)
    }

    /// inferno colours a box by the change in its own samples, so the old ones are restated at the
    /// new period.
    fn write_svg(&self, out: &mut impl Write) -> io::Result<()> {
        let Some(event) = self.events.first() else { return svg::write_empty(out) };
        let mut flame = Flame::new();
        for (side, (profile, ranking)) in self.profiles.iter().zip(&event.rankings).enumerate() {
            flame.add(side, (profile, ranking.number), &self.view.filter, original, |it| it)?;
        }
        let [old_weight, new_weight] = event.total.weights;
        let lines = flame.lines().into_iter().map(|(path, [old, new])| {
            let old = (old as f64 * old_weight / new_weight).min(WIDEST_BOX);
            format!("{path} {old:.0} {new}")
        });

        let [change, percent, ..] = cells(&event.total, event.unit);
        let measure = heading::measure(event.rankings[1].event);
        let title = format!("{measure}: {change}, {percent}{}", svg::host(&self.profiles));
        let mut facts = vec!["widths are the new profile's; red grew, blue shrank".to_owned()];
        facts.extend(self.profiles[1].time_filter.describe());
        facts.extend(self.warnings());
        svg::draw(svg::options(&title, &facts.join("; ")), event.total.counts[1], lines, out)
    }
}

/// What stands in for an address.
fn offset(row: &rows::Row) -> Option<String> {
    row.offset.map(|offset| format!("{offset:#x}"))
}

/// The change, its percentage, and the old and new amounts.
fn cells(change: &Change, unit: &str) -> [String; 4] {
    cells_with_decimals(change, unit, 1)
}

/// Likewise, with this many `decimals` in the percentage.
pub fn cells_with_decimals(change: &Change, unit: &str, decimals: usize) -> [String; 4] {
    let mark = if change.is_noise() && change.counts_every_event != [true; 2] { "~" } else { "" };
    let percent = match change.percent() {
        Some(percent) => format!("{percent:+.decimals$}%"),
        None if change.counts[1].is_empty() => "-".to_owned(),
        None => "new".to_owned(),
    };
    let [old, new] = change.amounts().map(|it| amount(it, unit));
    [format!("{mark}{}", signed(change.growth(), unit)), percent, old, new]
}

pub fn signed(growth: f64, unit: &str) -> String {
    format!("{}{}", if growth < 0.0 { '-' } else { '+' }, amount(growth.abs(), unit))
}

/// Times are all in one unit, so that a column can be compared by eye.
pub fn amount(amount: f64, unit: &str) -> String {
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "it saturates")]
    let whole = |amount: f64| amount.round() as u64;
    match unit {
        "ns" => {
            let hundredths = whole(amount / 1e4);
            format!("{}.{:02} ms", grouped(hundredths / 100), hundredths % 100)
        }
        _ => grouped(whole(amount)),
    }
}

const CSV_TITLES: [&str; 11] = [
    "event",
    "unit",
    "old_samples",
    "new_samples",
    "old",
    "new",
    "change",
    "percent",
    "noise",
    "within_noise",
    "offset",
];

/// Later releases only add keys; docs/reference/formats.md describes them.
#[derive(Serialize)]
struct Report<'p> {
    old: Option<String>,
    new: Option<String>,
    gate: Option<Gate<'p>>,
    warnings: Vec<String>,
    events: Vec<Event<'p>>,
    rows: Vec<Row<'p>>,
}

#[derive(Serialize)]
struct Event<'p> {
    name: &'p str,
    unit: &'p str,
    old: json::Event<'p>,
    new: json::Event<'p>,
    total: Figures,
}

#[derive(Serialize)]
struct Row<'p> {
    event: &'p str,
    #[serde(flatten)]
    figures: Figures,
    offset: Option<String>,
    #[serde(flatten)]
    keys: json::Keys<'p>,
}

#[derive(Serialize)]
struct Figures {
    old_samples: u64,
    new_samples: u64,
    old: f64,
    new: f64,
    change: f64,
    percent: Option<f64>,
    noise: f64,
    within_noise: bool,
}

impl Figures {
    fn new(change: &Change) -> Self {
        let [old_samples, new_samples] = change.counts.map(|it| it.samples);
        let [old, new] = change.amounts();
        Self {
            old_samples,
            new_samples,
            old,
            new,
            change: change.growth(),
            percent: change.percent(),
            noise: change.noise(),
            within_noise: change.is_noise(),
        }
    }
}
