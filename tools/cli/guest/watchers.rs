//! The watchers that show a run's messages on standard error.

use std::path::{Path, PathBuf};

use tprof_analyzer::Counts;
use tprof_files::stderr;
use tprof_profile::Batch;
use tprof_runner::{Watcher, Whereabouts};

use super::outcome::write_stack;
use crate::terminal;

/// Shows notices and backtraces, and ignores the profile.
pub struct StderrWatcher;

impl Watcher for StderrWatcher {
    fn notice(&mut self, text: &str) {
        terminal::say(text);
    }

    fn whereabouts(&mut self, cpu: &Whereabouts) {
        _ = write_stack(cpu, &mut stderr());
    }

    fn recorded(&mut self, _: &Batch) {}
}

/// The same, but it keeps the totals and passes each batch to a closure.
pub struct CountingWatcher<F> {
    pub counts: Counts,
    /// Where the profile went, if not where it was asked to.
    pub redirected_to: Option<PathBuf>,
    on_batch: F,
}

impl<F: FnMut(&Batch, &mut Counts)> CountingWatcher<F> {
    pub fn new(counts: Counts, on_batch: F) -> Self {
        Self { counts, redirected_to: None, on_batch }
    }
}

impl<F: FnMut(&Batch, &mut Counts)> Watcher for CountingWatcher<F> {
    fn notice(&mut self, text: &str) {
        StderrWatcher.notice(text);
    }

    fn whereabouts(&mut self, cpu: &Whereabouts) {
        StderrWatcher.whereabouts(cpu);
    }

    fn counters_wanted(&mut self) {
        _ = self.counts.write_progress(&mut stderr());
    }

    fn profile_redirected(&mut self, path: &Path) {
        self.redirected_to = Some(path.to_owned());
    }

    fn recorded(&mut self, batch: &Batch) {
        self.counts.add(batch);
        (self.on_batch)(batch, &mut self.counts);
    }
}
