//! How a run ended.

use crate::{VcpuBacktrace, WaitingTasks, status};

pub(crate) const CLOSED_PIPE: &str = "stopped because the output's pipe was closed";

/// Why a run was ended from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interruption {
    /// The user left the console.
    Quit,
    /// We got this signal.
    Signal(u8),
    /// The time ran out.
    Timeout,
    /// The program that read the output has left, as `head` does.
    ClosedPipe,
}

/// How a run ended. Its strings come from the guest: escape them before showing them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The exit status.
    pub status: u8,
    /// The reason, in words.
    pub reason: String,
    /// Whether the guest ended normally. If so the reason need not be shown.
    pub is_orderly: bool,
    /// After a crash or a timeout, the last lines of a console that the user has not seen.
    pub console: Vec<String>,
    /// After a crash or a timeout, each vCPU.
    pub cpus: Vec<VcpuBacktrace>,
    /// After a timeout, where a Linux's tasks waited.
    pub tasks: Option<WaitingTasks>,
}

impl Outcome {
    pub(crate) fn orderly(status: u8, reason: impl Into<String>) -> Self {
        Self { is_orderly: true, ..Self::abrupt(status, reason) }
    }

    pub(crate) fn abrupt(status: u8, reason: impl Into<String>) -> Self {
        let (console, cpus, tasks) = Default::default();
        Self { status, reason: reason.into(), is_orderly: false, console, cpus, tasks }
    }

    pub(crate) fn interrupted(why: Interruption) -> Self {
        match why {
            Interruption::Quit => Self::orderly(0, "the user quit"),
            Interruption::ClosedPipe => Self::orderly(0, CLOSED_PIPE),
            Interruption::Signal(n) => {
                Self::abrupt(128 + n, format!("stopped by {}", signal_name(n)))
            }
            Interruption::Timeout => Self::abrupt(status::TIMEOUT, "the timeout ran out"),
        }
    }
}

fn signal_name(number: u8) -> String {
    match number {
        1 => "SIGHUP".to_owned(),
        2 => "SIGINT".to_owned(),
        15 => "SIGTERM".to_owned(),
        _ => format!("signal {number}"),
    }
}
