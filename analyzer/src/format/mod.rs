//! The forms that a report takes, and the words that they share.

mod callgrind;
mod counts;
mod csv;
mod diff;
mod export;
mod firefox;
mod folded;
mod gmon;
pub(crate) mod grid;
pub(crate) mod heading;
mod json;
pub(crate) mod numbers;
mod perf;
mod pprof;
mod svg;
mod table;
mod task_counts;
pub(crate) mod tree;
mod verdict;

pub use counts::Counts;
pub use perf::PerfSymbolFiles;

use std::io::{self, BufWriter, Write};
use std::path::Path;

use strum::VariantArray;
use tprof_profile::{Accel, Mode, Source};

use self::export::gzip;
use crate::{Profile, View};

/// A form of report.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Format {
    /// [`Self::Firefox`], compressed. Only a file's ending asks for it.
    #[strum(serialize = "firefox")]
    FirefoxGzip,
    /// For people: what was measured, and then the rows.
    Table,
    /// For programs: one object with the totals and the rows.
    Json,
    /// For flame graph tools: a line for each stack. It ignores [`View::by`] and [`View::focus`].
    Folded,
    /// For spreadsheets: a record for each row. It ignores [`View::focus`].
    Csv,
    /// For browsers: a flame graph of the first event that the view shows. Of the view, only the
    /// filter counts.
    Svg,
    /// For pprof. Of the view, only the filter counts.
    Pprof,
    /// For the Firefox Profiler: a track for each thread, or for each vCPU if [`View::by`] has it.
    Firefox,
    /// For Linux perf: a perf.data. Of the view, only the filter counts. Its user functions are
    /// symbols only with [`PerfSymbolFiles`].
    Perf,
    /// For GNU gprof: the kernel's samples of one event, and a call profile's arcs. Of the view,
    /// only the filter counts.
    Gmon,
    /// For `callgrind_annotate` and KCachegrind: the costs of each instruction and each call. Of the
    /// view, only the filter counts.
    Callgrind,
}

impl Format {
    /// Every format that can be asked for by name: all but the first.
    pub const ALL: &[Self] = Self::VARIANTS.split_at(1).1;

    /// Its name on the command line.
    pub fn name(self) -> &'static str {
        self.into()
    }

    /// Whether it is unfit for a terminal.
    pub fn is_binary(self) -> bool {
        matches!(self, Self::Pprof | Self::FirefoxGzip | Self::Perf | Self::Gmon)
    }

    /// Whether it can be written only of a profile from [`Profile::read_timeline`].
    pub fn needs_timeline(self) -> bool {
        matches!(self, Self::Firefox | Self::FirefoxGzip | Self::Perf)
    }

    /// The format that a file's name asks for. A name with no ending asks for a table.
    pub fn of_file(path: &Path) -> Option<Self> {
        let Some(ending) = path.extension() else { return Some(Self::Table) };
        let inner = Path::new(path.file_stem()?).extension();
        let follows = |word| inner.is_some_and(|inner| inner.eq_ignore_ascii_case(word));
        match ending.to_ascii_lowercase().to_str()? {
            "gz" if follows("pb") => Some(Self::Pprof),
            "gz" if follows("json") => Some(Self::FirefoxGzip),
            "json" if follows("firefox") => Some(Self::Firefox),
            "txt" => Some(Self::Table),
            "json" => Some(Self::Json),
            "folded" => Some(Self::Folded),
            "csv" => Some(Self::Csv),
            "svg" => Some(Self::Svg),
            "pprof" => Some(Self::Pprof),
            "data" => Some(Self::Perf),
            "gmon" => Some(Self::Gmon),
            "out" if path.file_stem()?.eq_ignore_ascii_case("gmon") => Some(Self::Gmon),
            "callgrind" => Some(Self::Callgrind),
            "gz" => None,
            _ if path.file_name()?.to_str()?.starts_with("callgrind.out") => Some(Self::Callgrind),
            _ => None,
        }
    }

    /// Writes the table that follows a recording: the hottest `rows` symbols, and then as many waits.
    pub fn write_summary(profile: &Profile, rows: usize, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        table::write_summary(profile, rows, &mut out)?;
        out.flush()
    }

    /// Writes this view of `profile`. `out` need not be buffered.
    pub fn write(self, profile: &Profile, view: &View, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        match self {
            Self::Table => table::write(profile, view, &mut out),
            Self::Json => json::write(profile, view, &mut out),
            Self::Folded => folded::write(profile, view, &mut out),
            Self::Csv => csv::write(profile, view, &mut out),
            Self::Svg => svg::write(profile, view, &mut out),
            Self::Pprof => pprof::write(profile, view, &mut out),
            Self::Firefox => firefox::write(profile, view, &mut out),
            Self::FirefoxGzip => gzip(&mut out, |out| firefox::write(profile, view, out)),
            Self::Perf => perf::write(profile, view, &PerfSymbolFiles::default(), &mut out),
            Self::Gmon => gmon::write(profile, view, &mut out),
            Self::Callgrind => callgrind::write(profile, view, &mut out),
        }?;
        out.flush()
    }
}

pub(crate) fn accel_name(accel: Accel) -> &'static str {
    match accel {
        Accel::Kvm => "kvm",
        Accel::Emulated => "emulated",
        _ => "unknown",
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

/// The word for `source` in every report.
pub fn source_name(source: Source) -> &'static str {
    match source {
        Source::Timer => "timer",
        Source::Hardware => "hardware",
        Source::Software => "software",
        Source::Exact => "exact",
        _ => "unknown",
    }
}
