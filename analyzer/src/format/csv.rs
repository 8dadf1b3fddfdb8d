//! The rows for spreadsheets and data frames: a record for each row of each event, with the same
//! columns whatever the view, and then one for data addresses if it has them.

use std::io::{self, Write};

use super::mode_name;
use crate::rows::{self, Row};
use crate::text::spreadsheet_cell;
use crate::{Key, Profile, View};

const ROW_TITLES: [&str; 10] =
    ["symbol", "object", "mode", "address", "file", "line", "cpu", "pid", "tid", "comm"];

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let rankings = rows::rank(profile, view);
    let records = rankings.iter().flat_map(|ranking| {
        ranking.rows.iter().map(|(row, count)| {
            let share = format!("{:.4}", count.percent_of(ranking.all));
            ([spreadsheet_cell(&ranking.event.name), count.samples.to_string(), share], row)
        })
    });
    write_records(["event", "samples", "percent"], records, view, out)
}

/// Writes records that start with columns of these `titles`, and go on with those of their row.
pub fn write_records<'p, const N: usize>(
    titles: [&str; N],
    records: impl Iterator<Item = ([String; N], &'p Row<'p>)>,
    view: &View,
    out: &mut impl Write,
) -> io::Result<()> {
    let mut writer = csv::Writer::from_writer(out);
    let data = view.keeps(Key::Data).then_some(Key::Data.name());
    writer.write_record(titles.iter().chain(&ROW_TITLES).chain(&data)).map_err(io_error)?;
    for (figures, row) in records {
        let cells = cells(row).map(Option::unwrap_or_default);
        let data = data.map(|_| row.data.map(|it| format!("{it:#x}")).unwrap_or_default());
        writer.write_record(figures.iter().chain(&cells).chain(&data)).map_err(io_error)?;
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
