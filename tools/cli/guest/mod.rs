//! Runs a guest at a terminal.

mod args;
mod outcome;
mod watchers;

use std::io;

use anyhow::Result;
use tprof_runner::{Options, Run, Watcher};

pub use self::args::Args;
pub use self::outcome::{report_outcome, write_stack};
pub use self::watchers::{CountingWatcher, StderrWatcher};
use crate::status::Status;
use crate::terminal;

/// Runs a guest with our input and signals, says how it ended, and returns the exit status.
pub fn run(options: &Options, watcher: &mut dyn Watcher) -> Result<u8> {
    let status = Status::start();
    let run = Run::prepare(options)?;
    terminal::forward_signals(run.handle())?;
    let has_input = terminal::claim_input();
    let keyboard = if has_input && run.is_interactive() && terminal::has_keyboard() {
        status.stop();
        Some(terminal::forward_keys(run.handle())?)
    } else {
        terminal::forward_stream(run.handle(), has_input && !terminal::is_background(io::stdin()))?;
        None
    };
    let outcome = run.execute(&mut status.wrap(watcher));
    drop(keyboard);
    Ok(report_outcome(&outcome?))
}
