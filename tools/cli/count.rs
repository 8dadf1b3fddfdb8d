//! `tprof-vmm count`.

use std::io::{self, Write};
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tprof_analyzer::{Counts, Format, Key};
use tprof_files::{Replacement, stderr, stdout};
use tprof_runner::{Confinement, LogTarget, Update};

use crate::sampling::WindowArgs;
use crate::{attach, guest, perf_habits, report, terminal, values};

/// The engine sends its totals this often.
const MIN_INTERVAL: Duration = Duration::from_millis(100);

#[derive(clap::Args)]
#[group(id = "count")]
pub struct Args {
    /// What to count: NAME[:u|k|uk]; `tprof-vmm list` has the names [default: cycles exits, or with --attach cycles]
    #[arg(short, long = "event", alias = "profile", value_name = "EVENT")]
    events: Vec<String>,
    /// Also split the counts by these properties of a Linux guest's tasks
    #[arg(long, value_name = "KEY,...", value_delimiter = ',')]
    #[arg(value_parser = values::one_of(Counts::KEYS, Key::name))]
    by: Vec<Key>,
    /// Also print what was counted in each stretch of this length
    #[arg(short, long, value_name = "SECONDS", value_parser = values::seconds)]
    interval: Option<Duration>,
    /// Run N times, and give the median and the spread
    #[arg(short, long, value_name = "N", default_value_t = 1, conflicts_with = "attach")]
    #[arg(value_parser = clap::value_parser!(u32).range(1..=10_000))]
    repeat: u32,
    /// The form of the report [default: by OUT's ending, else table]
    #[arg(long, value_parser = values::one_of(Counts::FORMATS, Format::name))]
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
    #[command(flatten)]
    attach: attach::OptionArgs,
    /// The same as -i, in milliseconds
    #[arg(short = 'I', long, value_name = "MS", conflicts_with = "interval")]
    #[arg(help_heading = perf_habits::HEADING)]
    interval_print: Option<u64>,
}

/// Counts, and returns the exit status. A run that fails is the last.
pub fn run(args: Args) -> Result<u8> {
    let by_ending = args.output.as_deref().map_or(Some(Format::Table), Format::of_file);
    let format = args.format.or(by_ending).filter(|it| Counts::FORMATS.contains(it));
    let format = format.context("counts are written as .txt, .json or .csv; or give --format")?;
    let interval = args.interval.or(args.interval_print.map(Duration::from_millis));
    ensure!(interval.is_none_or(|it| it >= MIN_INTERVAL), "-i must be at least 0.1, and -I 100");

    let mut options = args.guest.into_options()?;
    if args.repeat > 1 && options.confinement == Confinement::Process {
        options.confinement = Confinement::Launcher;
    }
    let usual = [if args.attach.is_given() { "cycles" } else { "cycles,exits" }.to_owned()];
    let events = if args.events.is_empty() { &usual[..] } else { &args.events };
    let recording = options.recording.insert(args.window.recording(events, None)?);
    recording.settings.counts_only = true;
    recording.settings.by_task = !args.by.is_empty();

    options.report.clone_from(&args.output);
    options.files().check()?;
    let cannot_write = || match &args.output {
        Some(path) => format!("cannot write {}", report::printable_path(path)),
        None => "cannot write the counts".to_owned(),
    };
    let mut out = match &args.output {
        Some(path) => Sink::File(Replacement::open(path).with_context(cannot_write)?),
        // Standard output is the command's alone.
        None if !options.payload.command.is_empty() => Sink::Stream(Box::new(stderr())),
        None => Sink::Stream(Box::new(stdout())),
    };
    // Keep the guest's console out of a report that a program will read.
    if format != Format::Table && args.output.is_none() && options.payload.command.is_empty() {
        options.console.get_or_insert(LogTarget::Stderr);
    }
    // The intervals of the present run that have been written.
    let (mut written, mut failure) = (0, None);
    let mut counts = Counts::by(&args.by);
    let mut watcher = |update: Update<'_>| {
        guest::show_and_count(update, &mut counts);
        // Once attached, we may no longer put a file in place.
        if let (Update::Recorded(batch), Sink::File(file)) = (update, &mut out)
            && batch.run.is_some()
            && args.attach.is_given()
            && let Err(error) = file.commit()
        {
            terminal::stop_for(&error);
            failure = Some(error);
        }
        let (Update::Recorded(batch), Some(interval)) = (update, interval) else { return };
        let intervals = u128::from(counts.elapsed_ns()) / interval.as_nanos();
        if (intervals > std::mem::replace(&mut written, intervals) || batch.end.is_some())
            && failure.is_none()
            && let Err(error) = out.write(|out| counts.write_interval(format, out))
        {
            terminal::stop_for(&error);
            failure = Some(error);
        }
    };
    // Each run opens its files anew, and the one before may have put a link in a writable share.
    let (paths, attached) = (options.changeable_paths(), args.attach.options(&mut options)?);
    let uses_bpf = options.recording.as_ref().is_some_and(|it| it.settings.uses_bpf);
    ensure!(args.repeat == 1 || !uses_bpf, "--repeat cannot be used with --method bpf");
    let mut statuses = (0..args.repeat).map(|_| {
        if let Some((path, _)) = options.changeable_paths().iter().find(|it| !paths.contains(it)) {
            anyhow::bail!("{} leads elsewhere than before the first run", path.display());
        }
        match &attached {
            Some(attached) => attach::record(attached, &mut watcher),
            None => guest::run(&options, &mut watcher),
        }
    });
    let status = statuses.find(|status| !matches!(status, Ok(0))).unwrap_or(Ok(0))?;
    let written = match failure {
        Some(error) => Err(error),
        None if counts.is_empty() => Ok(()),
        None => out.write(|out| counts.write(format, out)),
    };
    terminal::ignore_broken_pipe(written).with_context(cannot_write)?;
    Ok(status)
}

/// Where the counts go.
enum Sink {
    File(Replacement),
    Stream(Box<dyn Write>),
}

impl Sink {
    /// Writes one part of the report. The first whole one replaces the old file.
    fn write(&mut self, part: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
        let mut text = Vec::new();
        part(&mut text)?;
        match self {
            Self::File(_) if text.is_empty() => Ok(()),
            Self::File(file) => file.write_all(&text).and_then(|()| file.commit()),
            Self::Stream(stream) => stream.write_all(&text),
        }
    }
}
