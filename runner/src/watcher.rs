//! How a run's caller follows it.

use std::io;
use std::path::Path;

use tprof_profile::Batch;

use crate::{Stream, VcpuBacktrace, WaitingTasks};

/// What a run is doing.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Stage {
    /// The emulated host is booting.
    StartingHost,
    /// The guest runs, and its command has not started yet.
    Booting,
    /// The command runs, or a guest that has none.
    Running,
}

/// What a run tells its caller.
#[derive(Clone, Copy)]
#[non_exhaustive]
pub enum Update<'a> {
    /// A message for the user.
    Notice(&'a str),
    /// The run has reached this stage.
    Stage(Stage),
    /// One vCPU's answer to [`ask_for_stacks`](crate::RunHandle::ask_for_stacks).
    Backtrace(&'a VcpuBacktrace),
    /// The rest of that answer. It also follows the kernel's first report of a hung task.
    Tasks(&'a WaitingTasks),
    /// [`ask_for_counters`](crate::RunHandle::ask_for_counters) was called.
    CountersWanted,
    /// The profile goes to this file, because another run is writing the one that was asked for.
    ProfileRedirected(&'a Path),
    /// The next part of the profile, as it was written.
    Recorded(&'a Batch),
}

/// Follows a run as it goes. A closure that takes an [`Update`] is one.
pub trait Watcher {
    /// Takes the next update.
    fn update(&mut self, update: Update<'_>);

    /// The guest has written to the console that the user sees, or the command to one of its
    /// outputs. By default that goes to our own standard output or error.
    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        stream.write_all(bytes)
    }

    /// Short for an [`Update::Notice`].
    fn notice(&mut self, text: &str) {
        self.update(Update::Notice(text));
    }
}

impl<F: FnMut(Update<'_>)> Watcher for F {
    fn update(&mut self, update: Update<'_>) {
        self(update);
    }
}
