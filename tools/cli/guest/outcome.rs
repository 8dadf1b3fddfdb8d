//! Prints how a run ended, and where its vCPUs and tasks were.

use std::io::{self, Write};

use tprof_analyzer::printable;
use tprof_files::stderr;
use tprof_runner::{Outcome, VcpuBacktrace, WaitingTasks};

use crate::terminal;

/// Says how a run ended, unless it ended normally, and returns the exit status.
pub fn report_outcome(outcome: &Outcome) -> u8 {
    if !outcome.is_orderly {
        terminal::say(&outcome.reason);
        _ = write_crash_state(outcome, &mut stderr());
    }
    outcome.status
}

fn write_crash_state(outcome: &Outcome, out: &mut impl Write) -> io::Result<()> {
    if !outcome.console.is_empty() {
        writeln!(out, "\nThe console's last lines:")?;
        outcome.console.iter().try_for_each(|line| writeln!(out, "  {}", printable(line)))?;
    }
    for cpu in &outcome.cpus {
        write_stack(cpu, out)?;
        if !cpu.snapshot.is_reset() {
            writeln!(out, "{}", cpu.snapshot)?;
        }
    }
    outcome.tasks.iter().try_for_each(|tasks| write_tasks(tasks, out))?;
    if outcome.cpus.is_empty() { Ok(()) } else { writeln!(out) }
}

pub fn write_stack(it: &VcpuBacktrace, out: &mut impl Write) -> io::Result<()> {
    write!(out, "\nvCPU {} ", it.cpu)?;
    let (false, [leaf, callers @ ..]) = (it.snapshot.is_reset(), it.stack.as_slice()) else {
        return writeln!(out, "has no state: it was never started, or KVM has reset it");
    };
    let doing = if it.snapshot.is_idle { "is halted" } else { "is" };
    let task = it.task.as_ref().map(|(name, tid)| format!(", as {} ({tid})", printable(name)));
    writeln!(out, "{doing} in {}{}", printable(leaf), task.unwrap_or_default())?;
    write_callers(callers, it.is_cut, out)
}

pub fn write_tasks(tasks: &WaitingTasks, out: &mut impl Write) -> io::Result<()> {
    for it in &tasks.tasks {
        let task = it.task.as_ref().map(|(name, tid)| format!("{} ({tid})", printable(name)));
        write!(out, "\n{} ", task.as_deref().unwrap_or("A task"))?;
        match it.alike {
            0 => writeln!(out, "is {}", it.state),
            more => writeln!(out, "and {more} more are {}", it.state),
        }?;
        write_callers(&it.stack, it.is_cut, out)?;
    }
    if tasks.left_out > 0 {
        writeln!(out, "\n{} more tasks are not shown.", tasks.left_out)?;
    }
    if !tasks.log.is_empty() {
        writeln!(out, "\nThe kernel's log ends with:")?;
    }
    tasks.log.iter().try_for_each(|line| writeln!(out, "  {}", printable(line)))
}

fn write_callers(frames: &[String], is_cut: bool, out: &mut impl Write) -> io::Result<()> {
    frames.iter().try_for_each(|frame| writeln!(out, "  from {}", printable(frame)))?;
    if is_cut { writeln!(out, "  [cut]") } else { Ok(()) }
}
