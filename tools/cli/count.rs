//! `tprof-vmm count`.

use std::fs::File;
use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tprof_analyzer::{Counts, Format, Key};
use tprof_profile::Batch;
use tprof_runner::{Watcher, Whereabouts};
use tprof_sampler::DEFAULT_RATE;

use crate::monitor::WindowArgs;
use crate::{analyze, guest, values};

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

struct Counter {
    counts: Counts,
    format: Format,
    out: Box<dyn Write>,
    interval_ns: Option<u128>,
    /// The intervals of the present run that have been written.
    intervals: u128,
}

impl Watcher for Counter {
    fn notice(&mut self, text: &str) {
        guest::Notices.notice(text);
    }

    fn whereabouts(&mut self, cpu: &Whereabouts) {
        guest::Notices.whereabouts(cpu);
    }

    fn counters_wanted(&mut self) {
        _ = self.counts.write_progress(&mut io::stderr().lock());
    }

    fn recorded(&mut self, batch: &Batch) {
        self.counts.add(batch);
        let Some(interval_ns) = self.interval_ns else { return };
        let intervals = u128::from(self.counts.elapsed_ns()) / interval_ns;
        if intervals > std::mem::replace(&mut self.intervals, intervals) || batch.end.is_some() {
            // If this fails, so does the report at the end.
            _ = self.counts.write_interval(self.format, &mut self.out);
        }
    }
}

/// Counts, and returns the exit status. A run that fails is the last.
pub fn run(args: Args) -> Result<u8> {
    let by_ending = args.output.as_deref().map_or(Some(Format::Table), Format::of_file);
    let format = args.format.or(by_ending).filter(|it| Counts::FORMATS.contains(it));
    let format = format.context("counts are written as .txt, .json or .csv; or give --format")?;
    ensure!(args.interval.is_none_or(|it| it >= SHORTEST_INTERVAL), "-i must be at least 0.1");

    let mut options = args.guest.into_options()?;
    let recording = options.recording.insert(args.window.recording(&args.events, DEFAULT_RATE)?);
    recording.settings.counts_only = true;
    recording.settings.by_task = !args.by.is_empty();

    let out: Box<dyn Write> = match &args.output {
        Some(path) => Box::new(LazyFile::open(path)?),
        // Standard output is the command's alone.
        None if !options.payload.command.is_empty() => Box::new(io::stderr()),
        None => Box::new(io::stdout()),
    };
    // So is the guest's console no part of a report that a program will read.
    if format != Format::Table && args.output.is_none() && options.payload.command.is_empty() {
        options.console.get_or_insert(tprof_runner::Console::Stderr);
    }
    let interval_ns = args.interval.map(|it| it.as_nanos());
    let counts = Counts::by(&args.by);
    let mut counter = Counter { counts, format, out, interval_ns, intervals: 0 };
    let mut statuses = (0..args.repeat).map(|_| guest::run(&options, &mut counter));
    let status = statuses.find(|status| !matches!(status, Ok(0))).unwrap_or(Ok(0))?;
    if !counter.counts.is_empty() {
        match counter.counts.write(format, &mut counter.out) {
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
