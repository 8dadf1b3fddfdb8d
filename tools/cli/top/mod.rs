//! `tprof-vmm top`: the hottest symbols, as the guest runs.
//!
//! Batches reach the supervisor wherever the engine is, so the emulated host needs nothing special.
//! On a terminal the view fills the [`screen`]; anywhere else it is [`plain`] text.

mod backlog;
mod plain;
mod screen;
mod tty;

use std::io::{self, IsTerminal};
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use tprof_analyzer::{LiveProfile, LiveView};
use tprof_profile::Batch;
use tprof_runner::{Error, Outcome, Run, Stream, Watcher};

use crate::sampling::SamplingArgs;
use crate::status::Status;
use crate::{attach, guest, terminal, values};

#[derive(clap::Args)]
#[group(id = "top")]
pub struct Args {
    /// Accumulate the samples, instead of starting afresh at each interval (key: a)
    #[arg(short, long)]
    accumulate: bool,
    /// Show how far each counter has advanced (key: c)
    #[arg(short, long)]
    counters: bool,
    /// Keep only the kernel's symbols
    #[arg(short, long)]
    kernel_only: bool,
    /// Show user code too, as is the default; for NetBSD tprof's habit
    #[arg(short, long, conflicts_with = "kernel_only")]
    user: bool,
    /// Show no status line
    #[arg(short, long)]
    quiet: bool,
    /// The time between two views
    #[arg(short, long, value_name = "SECONDS", default_value = "1", value_parser = values::seconds)]
    interval: Duration,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    guest: guest::Args,
    #[command(flatten)]
    attach: attach::OptionArgs,
}

/// Runs the guest, or stays attached to it.
type Execute = Box<dyn FnOnce(&mut dyn Watcher) -> Result<Outcome, Error>>;

/// The samples so far, and how the user wants to see them.
struct Dashboard {
    live: LiveProfile,
    view: LiveView,
    interval: Duration,
    /// When the current interval began. The first begins with the sampling.
    interval_start: Option<Instant>,
}

impl Dashboard {
    /// Adds a batch, and says whether it has ended an interval.
    fn add(&mut self, batch: &Batch) -> Result<bool> {
        self.live.add(batch.clone())?;
        // The batches of the boot have the events, and no time.
        let has_sampled = batch.totals.as_ref().is_some_and(|it| it.duration_ns > 0);
        if !self.live.has_begun() || self.interval_start.is_none() && !has_sampled {
            return Ok(false);
        }
        let since = self.interval_start.get_or_insert_with(Instant::now);
        // The last view stays on the screen, so it should not be an empty one.
        let is_empty_end = batch.end.is_some() && !self.live.has_new_samples();
        let is_over = since.elapsed() >= self.interval && !is_empty_end;
        if is_over {
            // Intervals do not drift, unless we have fallen a whole one behind.
            let end = *since + self.interval;
            *since = if end.elapsed() < self.interval { end } else { Instant::now() };
            self.live.end_interval();
        }
        Ok(is_over)
    }

    fn clear(&mut self) {
        self.live.clear();
        self.interval_start = None;
    }

    /// The view as plain lines.
    fn text(&self, width: usize, rows: usize) -> String {
        let snapshot = self.live.snapshot(self.view, width, rows);
        let blocks = [snapshot.heading].into_iter().chain(snapshot.tables);
        blocks.map(|lines| lines.join("\n") + "\n\n").collect()
    }
}

/// Shows the view until the guest ends or the user leaves, and returns the exit status.
pub fn run(args: Args) -> Result<u8> {
    ensure!(
        !args.guest.asks_for_tty(),
        "top needs the terminal for itself; use --tty with monitor"
    );
    let mut options = args.guest.into_options()?;
    // Nor does a shell get one by default.
    options.payload.tty = None;
    // The view must not mix with a command's redirected output.
    let stdout_is_taken = !options.payload.command.is_empty() && !io::stdout().is_terminal();
    let stream = if stdout_is_taken { Stream::Stderr } else { Stream::Stdout };
    let is_screen = terminal::is_screen(stream) && !terminal::output_is_piped();
    let mut recording = args.sampling.recording()?;
    // Only the screen has keys for callers and for waiting.
    recording.settings.call_graph &= is_screen;
    recording.settings.tries_off_cpu = is_screen && !recording.settings.exact;
    options.recording = Some(recording);
    let Args { accumulate, counters, kernel_only, interval, .. } = args;
    let view = LiveView { accumulate, counters, kernel_only, waiting: is_screen.then_some(false) };
    let dashboard =
        Dashboard { live: LiveProfile::default(), view, interval, interval_start: None };

    let status = Status::start();
    let (handle, execute): (_, Execute) = match args.attach.options(&mut options)? {
        Some(options) => {
            let attachment = attach::prepare(&options)?;
            (attachment.handle(), Box::new(|watcher| attachment.execute(watcher)))
        }
        None => {
            let run = Run::prepare(&options)?;
            terminal::forward_signals(run.handle())?;
            terminal::forward_stream(run.handle(), !io::stdin().is_terminal())?;
            (run.handle(), Box::new(|watcher| run.execute(watcher)))
        }
    };
    let outcome = if is_screen {
        drop(status);
        let mut screen = screen::Screen::open(dashboard, stream, handle)?;
        execute(&mut screen)
    } else {
        let mut plain = plain::Plain::new(dashboard, stream);
        let outcome = execute(&mut status.wrap(&mut plain));
        plain.finish()?;
        outcome
    };
    Ok(guest::report_outcome(&outcome?))
}
