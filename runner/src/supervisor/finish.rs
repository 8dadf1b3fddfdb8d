//! Ends a run: decides its outcome, closes the profile and completes the copies.

use tprof_introspect::Arch;
use tprof_machine::check_violations;
use tprof_profile::{Batch, End};

use super::{Supervisor, copy_out_error};
use crate::link::Ending;
use crate::outcome::CLOSED_PIPE;
use crate::pmu_journal::PmuJournalReader;
use crate::recorder::Recorder;
use crate::sink::Sink;
use crate::verdict::{Evidence, Troubles};
use crate::{Error, Interruption, Outcome, Update, Watcher, status};

/// A command's status when SIGPIPE has killed it.
const SIGPIPE_STATUS: u8 = 128 + 13;

fn not_shared(arch: Arch) -> String {
    let transport = match arch {
        Arch::X86 => "PCI_MSI, CONFIG_VIRTIO_PCI (or give --virtio mmio)",
        _ => "VIRTIO_MMIO",
    };
    format!(
        "this kernel cannot mount the host's files; build it with CONFIG_{transport}, \
         CONFIG_FUSE_FS, CONFIG_VIRTIO_FS and CONFIG_OVERLAY_FS, or name its modules with --modules"
    )
}

impl Supervisor {
    /// Starts from how the guest stopped. That is amended by its kernel's log, the user's patterns,
    /// whether it synced its disks, and the PMU checker, in that order.
    fn judge(
        &mut self,
        ending: Option<&Ending>,
        troubles: &Troubles,
        watcher: &mut dyn Watcher,
    ) -> Outcome {
        let interruption = self.handle.interruption();
        if matches!(interruption, None | Some(Interruption::Timeout)) {
            self.matcher.flush();
        }
        let Some(ending) = ending else {
            let why = interruption.unwrap_or(Interruption::Quit);
            return self.amend(Outcome::interrupted(why), None, troubles);
        };
        let evidence = Evidence {
            init: self.init,
            accel: self.accel,
            os: self.image.kernel.os(),
            interruption,
            console: &self.tail,
            console_was_shown: self.console.iter().any(|it| matches!(it, Sink::Stream(_))),
        };
        let outcome = evidence.judge(ending, std::mem::take(&mut self.final_backtraces));
        let tasks = self.final_tasks.take().filter(|_| !outcome.is_orderly);
        let outcome = self.amend(Outcome { tasks, ..outcome }, Some(ending), troubles);
        match self.pmu_journal.as_ref().and_then(PmuJournalReader::checker) {
            Some(checker) => checker.amend(outcome, ending.pmu_accesses, watcher),
            None => outcome,
        }
    }

    fn amend(&self, outcome: Outcome, ending: Option<&Ending>, troubles: &Troubles) -> Outcome {
        let outcome = self.matcher.amend(troubles.amend(outcome));
        if self.handle.is_shutting_down() { self.shutdown.amend(outcome, ending) } else { outcome }
    }

    /// Closes the profile, however the run has ended.
    pub(crate) fn finish(
        mut self,
        ending: Result<Option<Ending>, Error>,
        watcher: &mut dyn Watcher,
    ) -> Result<Outcome, Error> {
        if ending.is_ok()
            && let Some(downloads) = self.recorder.as_mut().and_then(Recorder::downloads)
            && downloads.finish(&self.handle, watcher)
        {
            self.defer_error(|it| it.record(Batch::default(), watcher));
        }
        let failure = check_violations().err().map(Error::from).or(self.failure.take());
        let last_state = ending.as_ref().ok().and_then(Option::as_ref);
        let troubles = self.kernel_log.take().map(|it| it.finish(last_state)).unwrap_or_default();
        troubles.report(watcher);
        if last_state.is_some_and(|it| it.init.is_unshared && it.init.has_failed()) {
            watcher.notice(&not_shared(self.image.kernel.arch()));
        }
        let ending = failure.map_or(ending, Err);
        let outcome = ending.map(|ending| self.judge(ending.as_ref(), &troubles, watcher));
        if let Ok(outcome) = &outcome {
            if self.handle.interruption() == Some(Interruption::ClosedPipe)
                || self.has_closed_output && outcome.status == SIGPIPE_STATUS
            {
                watcher.notice(CLOSED_PIPE);
            }
            if let Some(text) = self.triggers.never_started() {
                watcher.notice(text);
            }
            self.triggers.never_reached().for_each(|text| watcher.notice(&text));
        }
        self.copy_out.notices().for_each(|text| watcher.notice(&text));
        let end = match &outcome {
            Ok(outcome) => End::new(outcome.status, &outcome.reason),
            Err(error) => End::new(status::FAILURE, error.to_string()),
        };
        let last = self.recorder.as_mut().map_or(Ok(None), |it| it.finish(end, troubles.records()));
        if let Ok(Some(batch)) = &last {
            watcher.update(Update::Recorded(batch));
        }
        let outcome = outcome.and_then(|outcome| last.map(|_| outcome)).inspect_err(|_| {
            let path = self.recorder.as_ref().and_then(Recorder::path);
            if let Some(path) = path.filter(|it| it.is_file()) {
                watcher.notice(&format!("the samples so far are in {}", path.display()));
            }
        })?;
        match self.copy_out.finish().map_err(copy_out_error) {
            Err(error) if outcome.status == 0 => return Err(error),
            // The run's own failure is the likely cause, and its status must not be hidden.
            Err(error) => watcher.notice(&error.to_string()),
            Ok(()) => {}
        }
        Ok(outcome)
    }
}
