//! Prints how a run ended, and where its vCPUs were.

use std::io::{self, Write};

use tprof_analyzer::printable;
use tprof_files::stderr;
use tprof_runner::{Outcome, VcpuBacktrace};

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
    callers.iter().try_for_each(|frame| writeln!(out, "  from {}", printable(frame)))?;
    if it.is_cut { writeln!(out, "  [cut]") } else { Ok(()) }
}
