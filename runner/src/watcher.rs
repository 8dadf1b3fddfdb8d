//! How a run's caller follows it.

use std::io::{self, Write};
use std::path::Path;

use tprof_profile::Batch;

use crate::{Stream, Whereabouts};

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

/// Follows a run as it goes.
pub trait Watcher {
    /// A message for the user.
    fn notice(&mut self, text: &str);

    /// The run has reached this stage.
    fn stage(&mut self, _: Stage) {}

    /// The guest has written to the console that the user sees, or the command to one of its
    /// outputs. By default that goes to our own standard output or error.
    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        match stream {
            Stream::Stdout => tprof_files::stdout().write_all(bytes),
            Stream::Stderr => tprof_files::stderr().write_all(bytes),
        }
    }

    /// Where a vCPU is, in answer to [`RunHandle::ask_for_stacks`](crate::RunHandle::ask_for_stacks).
    fn whereabouts(&mut self, _: &Whereabouts) {}

    /// [`RunHandle::ask_for_counters`](crate::RunHandle::ask_for_counters) was called.
    fn counters_wanted(&mut self) {}

    /// The profile goes to this file, because another run is writing the one that was asked for.
    fn profile_redirected(&mut self, _: &Path) {}

    /// The next part of the profile, as it was written.
    fn recorded(&mut self, batch: &Batch);
}
