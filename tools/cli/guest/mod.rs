//! Runs a guest at a terminal.

mod args;
mod outcome;

use std::io;

use anyhow::Result;
use tprof_analyzer::Counts;
use tprof_files::stderr;
use tprof_runner::{Options, Run, Update, Watcher};

pub use self::args::{Args, BOOT_FLAGS};
pub use self::outcome::{report_outcome, write_stack, write_tasks};
use crate::status::Status;
use crate::terminal::{self, CommandTerminal};

/// Shows notices and backtraces on standard error.
pub fn show(update: Update<'_>) {
    match update {
        Update::Notice(text) => terminal::say(text),
        Update::Backtrace(cpu) => _ = write_stack(cpu, &mut stderr()),
        Update::Tasks(tasks) => _ = write_tasks(tasks, &mut stderr()),
        _ => {}
    }
}

/// The same, and keeps the totals in `counts`, to show them on request.
pub fn show_and_count(update: Update<'_>, counts: &mut Counts) {
    match update {
        Update::Recorded(batch) => counts.add(batch),
        Update::CountersWanted => _ = counts.write_progress(&mut stderr()),
        other => show(other),
    }
}

/// Runs a guest with our input and signals, says how it ended, and returns the exit status.
pub fn run(options: &Options, watcher: &mut dyn Watcher) -> Result<u8> {
    let status = Status::start();
    let run = Run::prepare(options)?;
    terminal::forward_signals(run.handle())?;
    let has_input = terminal::claim_input();
    let (has_keyboard, has_tty) =
        (has_input && terminal::has_keyboard(), options.payload.tty.is_some());
    let mut keyboard = None;
    if has_keyboard && run.is_interactive() {
        status.stop();
        keyboard = Some(terminal::forward_keys(run.handle(), "the guest's console")?);
    } else if !(has_keyboard && has_tty) {
        terminal::forward_stream(run.handle(), has_input && !terminal::is_background(io::stdin()))?;
    }
    let outcome = if has_tty {
        status.stop_when_running();
        let mut terminal = CommandTerminal::new(watcher, run.handle(), has_keyboard);
        run.execute(&mut status.wrap(&mut terminal))
    } else {
        run.execute(&mut status.wrap(watcher))
    };
    drop(keyboard);
    Ok(report_outcome(&outcome?))
}
