//! One run: plans it, starts its engine, and supervises it to the end.

use std::time::{Duration, SystemTime};

use tprof_guest_images::copy_out::Receiver;

use crate::handle::START_TIMEOUT;
use crate::link::{Init, Job};
use crate::plan::{OpenDisks, Plan};
use crate::recorder::Recorder;
use crate::supervisor::{Backend, Supervisor, copy_out_error};
use crate::{Error, Options, Outcome, RunHandle, Watcher};

/// A run that has been checked, and is ready to boot.
pub struct Run {
    job: Job,
    backend: Backend,
    disks: OpenDisks,
    timeout: Option<Duration>,
    supervisor: Supervisor,
    notices: Vec<String>,
}

impl Run {
    /// Reads and checks everything that the run needs. An existing profile is not touched.
    pub fn prepare(options: &Options) -> Result<Self, Error> {
        let (files, began) = (options.files(), SystemTime::now());
        files.check().map_err(|clash| Error::Refused(clash.to_string()))?;
        let recorder = options.recording.as_ref().map(Recorder::new).transpose()?;
        let Plan { job, image, deferred, shared, notices } = Plan::new(options)?;
        let disks = OpenDisks::new(&options.disks, &job.machine.disks);
        let backend = Backend::choose(options.accel, &job.machine)?;
        let copy_out =
            Receiver::new(&options.payload.copy_out, files, began).map_err(copy_out_error)?;
        let mut supervisor =
            Supervisor::new(options, &job, backend.accel(), image, deferred, recorder, copy_out)?;
        supervisor.shared = shared;
        Ok(Self { job, backend, disks, timeout: options.timeout, supervisor, notices })
    }

    /// A handle for other threads.
    pub fn handle(&self) -> RunHandle {
        self.supervisor.handle.clone()
    }

    /// Whether the guest has a terminal of its own on the console, which edits lines itself.
    pub fn is_interactive(&self) -> bool {
        self.job.init == Init::Own && !self.job.machine.protocol.os().is_bare()
    }

    /// Boots the guest, and returns when it has ended.
    pub fn execute(self, watcher: &mut dyn Watcher) -> Result<Outcome, Error> {
        let handle = self.handle();
        let outcome = self.start_and_supervise(watcher);
        handle.set_over();
        outcome
    }

    fn start_and_supervise(self, watcher: &mut dyn Watcher) -> Result<Outcome, Error> {
        let handle = self.handle();
        let Self { job, backend, disks, timeout, mut supervisor, notices } = self;
        for text in notices {
            watcher.notice(&text);
        }
        backend.announce(watcher);
        if let Some(timeout) = timeout {
            handle.set_timeout(timeout, timeout.max(START_TIMEOUT));
        }
        let (link, mut emulator) = backend.start(job)?;
        handle.connect(link.try_clone().map_err(|it| Error::Engine(it.to_string()))?);
        let ending = supervisor.read_reports(link, emulator.as_mut(), watcher);
        handle.disconnect();
        drop(emulator);
        let disk_failure = ending.as_ref().ok().and_then(|it| it.as_ref()?.disk_failure);
        supervisor.finish(disks.close(disk_failure).and(ending), watcher)
    }
}
