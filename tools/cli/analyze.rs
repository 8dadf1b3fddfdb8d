//! `tprof-vmm analyze`, and the table that follows a recording.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Seek, Write};
use std::path::PathBuf;

use anyhow::{Context, Result, ensure};
use tprof_analyzer::{Direction, Focus, Format, Key, PerfSymbolFiles, Profile, View, notices};
use tprof_emulated_host::cache_folder;
use tprof_profile::ReadError;

use crate::perf_habits;
use crate::report::{check_output, printable_path, with_damage, write_report};
use crate::terminal::{self, ignore_broken_pipe};
use crate::values::one_of;
use crate::view::ViewArgs;

/// The rows shown after a recording: with the heading, about one screen.
const TOP_ROWS: usize = 20;
/// How much of a foreign file is read to see whether it is NetBSD's.
const SNIFF_BYTES: u64 = 4096;
/// The arguments that choose rows, which a tree does not have.
const ROW_CHOICES: [&str; 6] =
    ["by", "sort", "merge_cpus", "merge_threads", "merge_processes", "merge_addresses"];

/// The arguments of `analyze`.
#[derive(clap::Args)]
pub struct Args {
    /// The profile
    #[arg(default_value = "tprof.out")]
    file: PathBuf,
    /// What wrote FILE
    #[arg(long, value_name = "KIND", default_value = "tprof-vmm")]
    input_format: InputFormat,
    /// Add names and lines from a vmlinux, a program, a System.map, nm or kallsyms text, or a
    /// folder of them
    #[arg(long, aliases = ["vmlinux", "kallsyms"], value_name = "PATH")]
    symbols: Vec<PathBuf>,
    /// The form of the report [default: by OUT's ending, else table]
    #[arg(long, value_parser = one_of(Format::ALL, Format::name))]
    format: Option<Format>,
    /// Write to this file, not to standard output (.txt, .json, .csv, .folded, .svg; .pb.gz for
    /// pprof, .json.gz for firefox, .data for perf, gmon.out or .gmon for gmon, callgrind.out* or
    /// .callgrind for callgrind)
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Give each row a total too: its own samples and those of all that it has called
    #[arg(long, conflicts_with = "tree", help_heading = "Rows")]
    children: bool,
    #[command(flatten)]
    tree: TreeArgs,
    #[command(flatten)]
    view: ViewArgs,
    /// The profile, in place of FILE
    #[arg(short, long, value_name = "FILE", conflicts_with = "file")]
    #[arg(help_heading = perf_habits::HEADING)]
    input: Option<PathBuf>,
}

#[derive(Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
enum InputFormat {
    /// A profile that tprof-vmm recorded
    TprofVmm,
    /// The raw tprof.out of NetBSD's tprof; give its kernel to --symbols
    Tprof,
}

#[derive(clap::Args)]
#[command(next_help_heading = "Trees")]
struct TreeArgs {
    /// Show the tree of functions that called this one
    #[arg(long, value_name = "SYMBOL", group = "tree", conflicts_with_all = ROW_CHOICES)]
    callers: Option<String>,
    /// Show the tree of functions that this one called
    #[arg(long, value_name = "SYMBOL", group = "tree", conflicts_with_all = ROW_CHOICES)]
    callees: Option<String>,
}

/// Writes the report that `args` ask for.
pub fn run(mut args: Args) -> Result<()> {
    args.file = args.input.take().unwrap_or(args.file);
    let format = args.format()?;
    args.view.check(format)?;
    ensure!(
        !matches!(format, Format::Folded | Format::Csv | Format::Svg)
            || args.tree.focus().is_none(),
        "only the table and json show a tree; leave out --callers and --callees"
    );
    ensure!(
        !args.children || matches!(format, Format::Table | Format::Json | Format::Csv),
        "{} output has whole stacks, not rows; leave out --children",
        format.name()
    );
    args.check_export(format)?;
    check_output(args.output.as_deref(), &[&args.file], &args.symbols)?;

    // The output is not touched until every input has proved good.
    let mut profile =
        args.open(format).with_context(|| format!("cannot read {}", printable_path(&args.file)))?;
    let view = View { focus: args.tree.focus(), children: args.children, ..args.view.view() };
    let damage = profile.damage();
    let mut report = || {
        profile.check_events(&view.filter.events)?;
        profile.add_symbols(&args.symbols)?;
        if let Some(focus) = &view.focus {
            focus.check(&profile)?;
        }
        write_report(args.output.as_deref(), |out| match format {
            Format::Perf => perf_symbol_files(&profile).export(&profile, &view, out),
            _ => format.write(&profile, &view, out),
        })
    };
    with_damage(damage, report())?;
    if format != Format::Table {
        for notice in notices(&profile, &view) {
            terminal::say(&notice.to_string());
        }
    }
    Ok(())
}

/// They go in the cache, since the export itself may go to a pipe.
fn perf_symbol_files(profile: &Profile) -> PerfSymbolFiles {
    let save = || {
        let folder = cache_folder().context("there is no home folder")?.join("perf");
        PerfSymbolFiles::save(profile, &folder)
            .with_context(|| format!("cannot write in {}", printable_path(&folder)))
    };
    save().unwrap_or_else(|error| {
        terminal::say(&format!("perf will show user functions as objects: {error:#}"));
        PerfSymbolFiles::default()
    })
}

/// Writes the hottest symbols of a profile.
pub fn print_top(profile: &Profile, out: &mut dyn Write) -> Result<()> {
    ignore_broken_pipe(Format::write_summary(profile, TOP_ROWS, out))
        .context("cannot write the report")
}

impl Args {
    fn open(&self, format: Format) -> Result<Profile> {
        let mut file = File::open(&self.file)?;
        if self.input_format == InputFormat::Tprof {
            ensure!(
                self.view.time().is_none() && !format.needs_timeline(),
                "NetBSD's samples have no times; leave out --time, and the firefox and perf formats"
            );
            return Ok(Profile::read_netbsd(file)?);
        }
        let read =
            if format.needs_timeline() { Profile::read_timeline } else { Profile::read_within };
        let profile = read(&file, self.view.time().unwrap_or_default());
        let is_netbsds = matches!(profile, Err(ReadError::NotAProfile))
            && file.rewind().is_ok()
            && Profile::read_netbsd(file.take(SNIFF_BYTES)).is_ok();
        ensure!(
            !is_netbsds,
            "this is not a tprof-vmm profile; if it is from NetBSD's tprof, as it seems, add \
             --input-format tprof --symbols netbsd"
        );
        Ok(profile?)
    }

    fn format(&self) -> Result<Format> {
        match (self.format, &self.output) {
            (Some(Format::Firefox), Some(path)) if path.extension() == Some("gz".as_ref()) => {
                Ok(Format::FirefoxGzip)
            }
            (Some(format), _) => Ok(format),
            (None, None) => Ok(Format::Table),
            (None, Some(path)) => Format::of_file(path).with_context(|| {
                let path = printable_path(path);
                format!(
                    "no format ends like {path}; use one such as .json or .svg, or give --format"
                )
            }),
        }
    }

    /// Refuses what makes no sense for another profiler's format.
    fn check_export(&self, format: Format) -> Result<()> {
        let name = format.name();
        let keys = self.view.keys();
        match format {
            Format::Firefox | Format::FirefoxGzip => ensure!(
                matches!(keys.as_deref(), None | Some([Key::Cpu | Key::Tid])),
                "firefox output has a track for each thread or vCPU; give --by tid or --by cpu"
            ),
            Format::Pprof | Format::Perf | Format::Gmon | Format::Callgrind => ensure!(
                keys.is_none(),
                "{name} output has whole stacks, not rows; leave out --by and -CLPs"
            ),
            _ => return Ok(()),
        }
        ensure!(
            self.tree.focus().is_none() && self.view.view().limit.is_none(),
            "{name} output has every stack; leave out --callers, --callees and --limit"
        );
        ensure!(
            !(format.is_binary() && self.output.is_none() && io::stdout().is_terminal()),
            "{name} output is binary, and standard output is a terminal; name a file with -o"
        );
        Ok(())
    }
}

impl TreeArgs {
    fn focus(&self) -> Option<Focus> {
        let focus =
            |direction, symbol: &Option<String>| Some(Focus::new(direction, symbol.as_ref()?));
        focus(Direction::Callers, &self.callers).or(focus(Direction::Callees, &self.callees))
    }
}
