//! Samples the guest by BPF, on a thread that attaches when the command is about to start.

use std::error::Error;
use std::panic::{self, AssertUnwindSafe};
use std::sync::{Arc, OnceLock};

use tprof_machine::{Filter, Ram};
use tprof_sampler::{AttachedOutput, AttachedSampler, Detachment, Guest, Output, OwnVm};

const RESTARTED: &str = "the guest's kernel has shut down or restarted, so sampling has ended";

#[derive(Default)]
pub(super) struct BpfSampler {
    /// True once the guest has booted, and false if it has ended first.
    has_booted: OnceLock<bool>,
    /// `None` if attaching has failed, or was never tried.
    sampler: OnceLock<Option<AttachedSampler>>,
}

impl BpfSampler {
    /// Samples from [`Self::attach`] until [`Self::stop`]. It calls `give_up` if it cannot.
    pub(super) fn run(
        &self,
        (vm, guest, ram): (OwnVm, Arc<Guest>, Ram),
        filter: Option<Filter>,
        emit: impl Fn(Output) + Sync,
        give_up: impl FnOnce(),
    ) -> Result<(), String> {
        let attach = || -> Result<_, Box<dyn Error>> {
            let attached = panic::catch_unwind(AssertUnwindSafe(|| vm.attach(guest, ram)));
            let sampler = attached.map_err(|_| "the thread that attaches has panicked")??;
            filter.map_or(Ok(()), Filter::apply)?;
            Ok(sampler)
        };
        let attached = self.has_booted.wait().then(attach).transpose();
        let failure = attached.as_ref().err().map(ToString::to_string);
        let pass_on = |output| {
            if let AttachedOutput::Drained(output) = output {
                emit(output);
            }
        };
        let sampler = self.sampler.get_or_init(|| attached.ok().flatten());
        match (failure, sampler.as_ref().map(|it| it.run(&pass_on))) {
            (Some(why), _) | (_, Some(Detachment::Failed(why))) => {
                give_up();
                return Err(why);
            }
            (_, Some(Detachment::Restarted)) => emit(Output::Notice(RESTARTED.to_owned())),
            _ => {}
        }
        Ok(())
    }

    /// Returns when sampling can be switched on, or has failed.
    pub(super) fn attach(&self) {
        _ = self.has_booted.set(true);
        self.sampler.wait();
    }

    pub(super) fn get(&self) -> Option<&AttachedSampler> {
        self.sampler.get()?.as_ref()
    }

    /// Makes [`Self::run`] return.
    pub(super) fn stop(&self) {
        _ = self.has_booted.set(false);
        self.sampler.wait().as_ref().inspect(|it| it.stop());
    }
}
