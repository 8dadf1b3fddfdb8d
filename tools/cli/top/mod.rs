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

use anyhow::Result;
use tprof_analyzer::{Lens, Live};
use tprof_profile::Batch;
use tprof_runner::{Run, Stream};

use crate::monitor::SamplingArgs;
use crate::status::Status;
use crate::{guest, terminal, values};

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
}

/// The samples so far, and how the user wants to see them.
struct Board {
    live: Live,
    lens: Lens,
    interval: Duration,
    /// When the current interval began. The first begins with the sampling.
    since: Option<Instant>,
}

impl Board {
    /// Adds a batch, and says whether it has ended an interval.
    fn add(&mut self, batch: &Batch) -> Result<bool> {
        self.live.add(batch.clone())?;
        if !self.live.has_begun() {
            return Ok(false);
        }
        let since = self.since.get_or_insert_with(Instant::now);
        // The view that stays on the screen is not to be an empty one.
        let is_bare_end = batch.end.is_some() && !self.live.has_news();
        let is_over = since.elapsed() >= self.interval && !is_bare_end;
        if is_over {
            // Intervals keep their beat, unless we have fallen a whole one behind.
            let is_on_time =
                since.elapsed().checked_sub(self.interval).map(|it| it < self.interval);
            *since = if is_on_time == Some(true) { *since + self.interval } else { Instant::now() };
            self.live.turn();
        }
        Ok(is_over)
    }

    fn clear(&mut self) {
        self.live.clear();
        self.since = None;
    }

    /// The view as plain lines.
    fn text(&self, width: usize, rows: usize) -> String {
        let snapshot = self.live.snapshot(self.lens, width, rows);
        let blocks = [snapshot.heading].into_iter().chain(snapshot.tables);
        blocks.map(|lines| lines.join("\n") + "\n\n").collect()
    }
}

/// Shows the view until the guest ends or the user leaves, and returns the exit status.
pub fn run(args: Args) -> Result<u8> {
    let mut options = args.guest.into_options()?;
    let mut recording = args.sampling.recording()?;
    // No caller is shown, so none is worth stopping the guest for.
    recording.settings.call_graph = false;
    options.recording = Some(recording);
    let mut lens = Lens::default();
    lens.accumulate = args.accumulate;
    lens.counters = args.counters;
    lens.kernel_only = args.kernel_only;
    let board = Board { live: Live::default(), lens, interval: args.interval, since: None };

    let status = Status::start();
    let run = Run::prepare(&options)?;
    terminal::forward_signals(run.handle())?;
    terminal::forward_stream(run.handle(), !io::stdin().is_terminal())?;
    // A command's redirected output is its alone.
    let is_commands = !options.payload.command.is_empty() && !io::stdout().is_terminal();
    let stream = if is_commands { Stream::Stderr } else { Stream::Stdout };
    let outcome = if terminal::is_screen(stream) && !terminal::output_is_piped() {
        drop(status);
        let mut screen = screen::Screen::open(board, stream, run.handle())?;
        run.execute(&mut screen)
    } else {
        let mut plain = plain::Plain::new(board, stream);
        let outcome = run.execute(&mut status.around(&mut plain));
        plain.finish()?;
        outcome
    };
    Ok(guest::conclude(&outcome?))
}
