//! The forms that a report takes, and the words that they share.

mod folded;
mod grid;
mod heading;
mod json;
mod numbers;
mod table;
mod tree;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use tprof_profile::{Mode, Source};

use crate::{Profile, View};

/// A form of report.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Format {
    /// For people: what was measured, and then the rows.
    Table,
    /// For programs: one object with the totals and the rows.
    Json,
    /// For flame graph tools: a line for each stack. It has no use for [`View::by`] or
    /// [`View::focus`].
    Folded,
}

impl Format {
    /// Every format.
    pub const ALL: &[Self] = &[Self::Table, Self::Json, Self::Folded];

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Table => "table",
            Self::Json => "json",
            Self::Folded => "folded",
        }
    }

    /// The format that a file's name asks for. A name with no ending asks for a table.
    pub fn of_file(path: &Path) -> Option<Self> {
        let Some(ending) = path.extension() else { return Some(Self::Table) };
        match ending.to_ascii_lowercase().to_str()? {
            "txt" => Some(Self::Table),
            "json" => Some(Self::Json),
            "folded" => Some(Self::Folded),
            _ => None,
        }
    }

    /// Writes this view of `profile`. `out` need not be buffered.
    pub fn write(self, profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match self {
            Self::Table => table::write(profile, view, &mut out),
            Self::Json => json::write(profile, view, &mut out),
            Self::Folded => folded::write(profile, view, &mut out),
        }?;
        out.flush()
    }
}

fn mode_name(mode: Mode) -> &'static str {
    match mode {
        Mode::Kernel => "kernel",
        Mode::User => "user",
        Mode::Vmm => "vmm",
        _ => "unknown",
    }
}

fn source_name(source: Source) -> &'static str {
    match source {
        Source::Timer => "timer",
        Source::Hardware => "hardware",
        Source::Software => "software",
        Source::Exact => "exact",
        _ => "unknown",
    }
}
