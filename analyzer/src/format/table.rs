//! The report for people: a heading, and a table or a tree for each event.

use std::io::{self, Write};

use super::numbers::{counted, grouped, percent};
use super::{grid, heading, mode_name, tree};
use crate::rows::{self, Ranking, Row};
use crate::{Key, Profile, View, notices, printable, trees};

/// The order of the columns, whichever order the view names them in.
const KEYS: [Key; 8] =
    [Key::Cpu, Key::Pid, Key::Tid, Key::Comm, Key::Address, Key::Line, Key::Symbol, Key::Object];

pub fn write(profile: &Profile, view: &View, out: &mut impl Write) -> io::Result<()> {
    let rankings = rows::rank(profile, view);
    heading::write(profile, &rankings, &notices(profile, view), out)?;
    if profile.counts.is_empty() {
        return writeln!(out, "\nNo samples: {}.", why_empty(profile));
    }
    let trees = view.focus.as_ref().map(|focus| (focus, trees::grow(profile, view, focus)));
    for (event, ranking) in rankings.iter().enumerate() {
        writeln!(out)?;
        if rankings.len() > 1 {
            writeln!(out, "{}", printable(&ranking.event.name))?;
        }
        match &trees {
            Some((focus, trees)) if ranking.kept != 0 => tree::write(&trees[event], focus, out)?,
            Some(_) => {}
            None => {
                if !ranking.rows.is_empty() {
                    write_rows(ranking, view, out)?;
                }
                write_hidden(ranking, out)?;
            }
        }
        write_filtered(ranking, out)?;
    }
    Ok(())
}

fn why_empty(profile: &Profile) -> &'static str {
    let events = profile.totals.as_ref().map_or(&[][..], |totals| &totals.events);
    if profile.end.is_none() || events.iter().any(|event| event.lost != 0) {
        "none reached the profile"
    } else if events.iter().any(|event| event.idle != 0) {
        "the guest was idle, or in a mode that was not sampled"
    } else {
        "the guest ran too briefly in the sampled modes; run it for longer or raise -F"
    }
}

fn write_rows(ranking: &Ranking, view: &View, out: &mut impl Write) -> io::Result<()> {
    let mut columns = vec![Column::Share, Column::Samples];
    columns.extend(KEYS.into_iter().filter(|&key| view.keeps(key)).map(Column::Key));
    if view.keeps(Key::Object) {
        columns.push(Column::Mode);
    }

    let lines = || {
        let titles = columns.iter().map(|column| column.title().to_owned()).collect::<Vec<_>>();
        let rows = ranking.rows.iter().map(|(row, samples)| {
            columns.iter().map(|column| column.cell(row, *samples, ranking.samples)).collect()
        });
        [titles].into_iter().chain(rows)
    };
    let is_number: Vec<_> = columns.iter().map(|column| column.is_number()).collect();
    grid::write(&is_number, lines, out)
}

fn amount(samples: u64, ranking: &Ranking) -> String {
    format!("{} ({:.2}%)", counted(samples, "sample"), percent(samples, ranking.samples))
}

/// Accounts for the rows past the limit.
fn write_hidden(ranking: &Ranking, out: &mut impl Write) -> io::Result<()> {
    if ranking.hidden != 0 {
        let shown: u64 = ranking.rows.iter().map(|(_, samples)| samples).sum();
        let rows = counted(ranking.hidden as u64, "more row");
        writeln!(out, "... and {rows} with {}", amount(ranking.kept - shown, ranking))?;
    }
    Ok(())
}

/// Accounts for the samples that the filters leave out.
fn write_filtered(ranking: &Ranking, out: &mut impl Write) -> io::Result<()> {
    if ranking.samples == 0 {
        writeln!(out, "No samples.")
    } else if ranking.kept == 0 {
        writeln!(out, "No samples pass the filters.")
    } else if ranking.kept < ranking.samples {
        writeln!(out, "The filters leave out {}.", amount(ranking.samples - ranking.kept, ranking))
    } else {
        Ok(())
    }
}

#[derive(Clone, Copy)]
enum Column {
    Share,
    Samples,
    Key(Key),
    Mode,
}

impl Column {
    fn title(self) -> &'static str {
        match self {
            Self::Share => "share",
            Self::Samples => "samples",
            Self::Key(key) => key.name(),
            Self::Mode => "mode",
        }
    }

    fn is_number(self) -> bool {
        matches!(self, Self::Share | Self::Samples | Self::Key(Key::Cpu | Key::Pid | Key::Tid))
    }

    fn cell(self, row: &Row, samples: u64, all: u64) -> String {
        let number = |number: u32| number.to_string();
        let text = |text| printable(text).into_owned();
        let cell = match self {
            Self::Share => Some(format!("{:.2}%", percent(samples, all))),
            Self::Samples => Some(grouped(samples)),
            Self::Key(Key::Cpu) => row.cpu.map(number),
            Self::Key(Key::Pid) => row.pid.map(number),
            Self::Key(Key::Tid) => row.tid.map(number),
            Self::Key(Key::Comm) => row.comm.map(text),
            Self::Key(Key::Address) => row.address.map(|address| format!("{address:#018x}")),
            Self::Key(Key::Symbol) => row.function.map(|function| match row.offset {
                Some(offset) => format!("{}+{offset:#x}", text(function.name())),
                None => text(function.name()),
            }),
            Self::Key(Key::Object) => row.object.map(|object| text(object.short())),
            Self::Key(Key::Line) => row.file.map(|file| match row.line {
                Some(line) => format!("{}:{line}", text(file)),
                None => text(file),
            }),
            Self::Key(Key::Task) => None,
            Self::Mode => row.mode.map(|mode| mode_name(mode).to_owned()),
        };
        cell.unwrap_or_else(|| "-".to_owned())
    }
}
