//! The rows for spreadsheets and data frames: a record for each row of each event, with the same
//! columns whatever the view, and then one for each further key that it has.

use std::io::{self, Write};

use super::mode_name;
use crate::count::Count;
use crate::rows::{self, Ranking, Row};
use crate::text::spreadsheet_cell;
use crate::{Key, Profile, View};

const ROW_TITLES: [&str; 10] =
    ["symbol", "object", "mode", "address", "file", "line", "cpu", "pid", "tid", "comm"];
const FURTHER_KEYS: [Key; 3] = [Key::Data, Key::State, Key::Wait];

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let rankings = rows::rank(profile, view);
    let rows =
        || rankings.iter().flat_map(|it| it.rows.iter().map(move |(row, own)| (it, row, *own)));
    let figures = |ranking: &Ranking, count: Count| {
        [count.samples.to_string(), format!("{:.4}", count.percent_of(ranking.all))]
    };
    let records = rows().map(|(ranking, row, own)| {
        let counts = [own].into_iter().chain(ranking.total(row));
        let event = spreadsheet_cell(&ranking.event.name);
        ([event].into_iter().chain(counts.flat_map(|it| figures(ranking, it))), row)
    });
    let totals = ["total", "total_percent"].into_iter().filter(|_| view.children);
    write_records(["event", "samples", "percent"].into_iter().chain(totals), records, view, out)
}

/// Writes records that start with columns of these `titles`, and go on with those of their row.
pub fn write_records<'p>(
    titles: impl IntoIterator<Item = &'static str>,
    records: impl Iterator<Item = (impl IntoIterator<Item = String>, &'p Row<'p>)>,
    view: &View,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let keys: Vec<_> = FURTHER_KEYS.into_iter().filter(|&key| view.keeps(key)).collect();
    let titles = titles.into_iter().chain(ROW_TITLES).chain(keys.iter().map(|key| key.name()));
    writer.write_record(titles).map_err(io_error)?;
    for (figures, row) in records {
        let further = keys.iter().map(|key| match key {
            Key::State => row.state.map(str::to_owned),
            Key::Wait => row.wait.map(str::to_owned),
            _ => row.data.map(|it| format!("{it:#x}")),
        });
        let cells = cells(row).into_iter().chain(further).map(Option::unwrap_or_default);
        writer.write_record(figures.into_iter().chain(cells)).map_err(io_error)?;
    }
    writer.flush()
}

fn cells(row: &Row) -> [Option<String>; ROW_TITLES.len()] {
    let number = |number: Option<u32>| number.map(|it| it.to_string());
    [
        row.function.map(|function| spreadsheet_cell(function.name())),
        row.object.map(|object| spreadsheet_cell(object.full)),
        row.mode.map(|mode| mode_name(mode).to_owned()),
        row.address.map(|address| format!("{address:#x}")),
        row.file.map(spreadsheet_cell),
        number(row.line),
        number(row.cpu),
        number(row.pid),
        number(row.tid),
        row.comm.map(spreadsheet_cell),
    ]
}

/// csv's own conversion loses the kind, by which a closed pipe is known.
fn io_error(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => error.into(),
    }
}
