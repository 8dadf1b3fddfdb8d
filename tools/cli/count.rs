//! `tprof-vmm count`.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tprof_analyzer::{Counts, Format, Key};
use tprof_runner::Confinement;
use tprof_sampler::DEFAULT_RATE;

use crate::guest::Counting;
use crate::monitor::WindowArgs;
use crate::{analyze, guest, terminal, values};

/// The engine sends its totals this often.
const SHORTEST_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[group(id = "count")]
pub struct Args {
    /// What to count: NAME[:u|k|uk]; `tprof-vmm list` has the names
    #[arg(short, long = "event", alias = "profile", value_name = "EVENT")]
    #[arg(default_values = ["cycles", "exits"])]
    events: Vec<String>,
    /// Also split the counts by these properties of a Linux guest's tasks
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    #[arg(value_parser = analyze::one_of(Counts::KEYS, Key::name))]
    by: Vec<Key>,
    /// Also print what was counted in each stretch of this length
    #[arg(short, long, value_name = "SECONDS", value_parser = values::seconds)]
    interval: Option<Duration>,
    /// Run N times, and give the median and the spread
    #[arg(long, value_name = "N", default_value_t = 1)]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    repeat: u32,
    /// The form of the report [default: by OUT's ending, else table]
    #[arg(long, value_parser = analyze::one_of(Counts::FORMATS, Format::name))]
    format: Option<Format>,
    /// Write the report to this file
    #[arg(short, long, value_name = "OUT")]
    output: Option<PathBuf>,
    /// Show no status line
    #[arg(short, long)]
    quiet: bool,
    #[command(flatten)]
    window: WindowArgs,
    #[command(flatten)]
    guest: guest::Args,
}

/// Counts, and returns the exit status. A run that fails is the last.
pub fn run(args: Args) -> Result<u8> {
    let by_ending = args.output.as_deref().map_or(Some(Format::Table), Format::of_file);
    let format = args.format.or(by_ending).filter(|it| Counts::FORMATS.contains(it));
    let format = format.context("counts are written as .txt, .json or .csv; or give --format")?;
    ensure!(args.interval.is_none_or(|it| it >= SHORTEST_INTERVAL), "-i must be at least 0.1");

    let mut options = args.guest.into_options()?;
    if args.repeat > 1 && options.confinement == Confinement::Process {
        options.confinement = Confinement::Launcher;
    }
    let recording = options.recording.insert(args.window.recording(&args.events, DEFAULT_RATE)?);
    recording.settings.counts_only = true;
    recording.settings.by_task = !args.by.is_empty();

    let mut out: Box<dyn Write> = match &args.output {
        Some(path) => Box::new(LazyFile::open(path)?),
        // Standard output is the command's alone.
        None if !options.payload.command.is_empty() => Box::new(io::stderr()),
        None => Box::new(io::stdout()),
    };
    // So is the guest's console no part of a report that a program will read.
    if format != Format::Table && args.output.is_none() && options.payload.command.is_empty() {
        options.console.get_or_insert(tprof_runner::Console::Stderr);
    }
    // The intervals of the present run that have been written.
    let mut written = 0;
    let mut counter = Counting::new(Counts::by(&args.by), |batch, counts| {
        let Some(interval) = args.interval else { return };
        let intervals = u128::from(counts.elapsed_ns()) / interval.as_nanos();
        if (intervals > std::mem::replace(&mut written, intervals) || batch.end.is_some())
            && let Err(error) = counts.write_interval(format, &mut out)
        {
            terminal::stop_for(&error);
        }
    });
    let mut statuses = (0..args.repeat).map(|_| guest::run(&options, &mut counter));
    let status = statuses.find(|status| !matches!(status, Ok(0))).unwrap_or(Ok(0))?;
    let mut counts = counter.counts;
    if !counts.is_empty() {
        match counts.write(format, &mut out) {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {}
            written => written.context("cannot write the counts")?,
        }
    }
    Ok(status)
}

/// A file that is known to be writable, and keeps its content until there is something to write.
struct LazyFile {
    file: File,
    is_begun: bool,
}

impl LazyFile {
    fn open(path: &std::path::Path) -> Result<Self> {
        let file = File::options().write(true).create(true).truncate(false).open(path);
        let file = file.with_context(|| format!("cannot write {}", path.display()))?;
        Ok(Self { is_begun: !file.metadata()?.is_file(), file })
    }
}

impl Write for LazyFile {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        if !std::mem::replace(&mut self.is_begun, true) {
            self.file.set_len(0)?;
        }
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.file.flush()
    }
}
