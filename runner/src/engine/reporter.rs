//! The engine's sending side of the link.

use std::fs::File;

use parking_lot::Mutex;

use crate::link::{self, Report};

/// Blocks while the supervisor is behind, so a guest that floods its console is slowed down and
/// fills no queue.
pub(super) struct Reporter(Mutex<File>);

impl Reporter {
    pub(super) fn new(link: File) -> Self {
        Self(Mutex::new(link))
    }

    /// If the supervisor is gone, the thread that reads its orders stops the machine.
    pub(super) fn send(&self, report: &Report) {
        let _ = link::send(&*self.0.lock(), report);
    }
}
