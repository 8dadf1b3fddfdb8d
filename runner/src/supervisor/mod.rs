//! The half of a run that has the files: it acts on the engine's reports.
//!
//! When something that the guest writes cannot be passed on, the guest is stopped cleanly and the
//! error is held back, so that the samples still on their way reach the profile.

mod backend;
mod file_server;
mod finish;
mod header;
mod output;
mod reports;
mod shared_programs;
mod shutdown;
mod triggers;

use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::thread;
use std::time::{Duration, Instant};

use tprof_emulated_host::Emulator;
use tprof_files::Usage;
use tprof_guest_images::copy_out::Receiver;
use tprof_introspect::user::Program;
use tprof_machine::check_violations;
use tprof_profile::{self as profile, Batch};
use tprof_sampler::TaskList;

pub(crate) use self::backend::Backend;
use self::file_server::Request;
use self::header::header;
use self::output::{WRITE_CONSOLE, console_sinks};
use self::shutdown::Shutdown;
pub(crate) use self::triggers::StartStopTriggers;
use crate::image::Image;
use crate::link::window::WindowEvent;
use crate::link::{Ending, Init, Job, Order, Report};
use crate::plan::{DeferredFiles, SharedFiles};
use crate::pmu_journal::PmuJournalReader;
use crate::recorder::{Recorded, Recorder};
use crate::sink::Sink;
use crate::verdict::{ConsoleTail, KernelLogReader, OutputMatcher};
use crate::{
    Accel, Error, Interruption, Options, RunHandle, Stage, Update, VcpuBacktrace, WaitingTasks,
    Watcher,
};

/// After this long without a report, the emulated arm64 host gets an [`Order::Kick`].
const KICK_PERIOD: Duration = Duration::from_secs(2);
/// Under the sampler's own interval, so that each of its batches follows an [`Order::CpuTime`].
const CPU_TIME_PERIOD: Duration = Duration::from_millis(80);

pub(crate) struct Supervisor {
    pub(crate) handle: RunHandle,
    /// Until the file server takes them.
    pub(crate) shared: Option<SharedFiles>,
    shared_programs: Option<mpsc::Receiver<(Program, PathBuf)>>,
    image: Image,
    deferred: Option<DeferredFiles>,
    init: Init,
    accel: Accel,
    needs_kicks: bool,
    /// Those that still have a reader.
    console: Vec<Sink>,
    triggers: StartStopTriggers,
    matcher: OutputMatcher,
    shutdown: Shutdown,
    /// Only for Linux.
    kernel_log: Option<KernelLogReader>,
    pmu_journal: Option<PmuJournalReader>,
    /// Whether the user has overridden our `panic=-1`, so that a panic may never end by itself.
    panic_may_hang: bool,
    tail: ConsoleTail,
    copy_out: Receiver,
    header: profile::Run,
    recorder: Option<Recorder>,
    final_backtraces: Vec<VcpuBacktrace>,
    /// As the timeout found them.
    final_tasks: Option<WaitingTasks>,
    /// Whether the reader of one of the command's outputs has left.
    has_closed_output: bool,
    /// Why the guest's output, trace or files could not be written.
    failure: Option<Error>,
}

impl Supervisor {
    /// Opens the files of the console and the PMU trace, without emptying them.
    pub(crate) fn new(
        options: &Options,
        job: &Job,
        accel: Accel,
        image: Image,
        deferred: Option<DeferredFiles>,
        recorder: Option<Recorder>,
        copy_out: Receiver,
    ) -> Result<Self, Error> {
        let recording = options.recording.as_ref();
        let os = job.machine.protocol.os();
        let shutdown = Shutdown::new(options, job.init, os);
        Ok(Self {
            handle: RunHandle::new(shutdown.first_order()),
            header: header(options, job, &image, accel),
            shared: None,
            shared_programs: None,
            image,
            deferred,
            init: job.init,
            accel,
            needs_kicks: accel == Accel::Emulated && job.machine.protocol.is_arm(),
            console: console_sinks(options.console.as_ref(), job.init)?,
            triggers: StartStopTriggers::new(
                recording.and_then(|it| it.start_on.clone()),
                recording.and_then(|it| it.stop_on.clone()),
            ),
            matcher: OutputMatcher::new(&options.pass_on, &options.fail_on),
            shutdown,
            kernel_log: os.has_kernel_log().then(|| KernelLogReader::new(job.machine.memory)),
            pmu_journal: PmuJournalReader::new(options)?,
            panic_may_hang: options.append.as_ref().is_some_and(|it| it.contains("panic=")),
            tail: ConsoleTail::default(),
            copy_out,
            recorder,
            final_backtraces: Vec::new(),
            final_tasks: None,
            has_closed_output: false,
            failure: None,
        })
    }

    /// Acts on reports until the last one. `None` if we disconnected without waiting for it.
    pub(crate) fn read_reports(
        &mut self,
        link: UnixStream,
        emulator: Option<&mut Emulator>,
        watcher: &mut dyn Watcher,
    ) -> Result<Option<Ending>, Error> {
        let (requests, reports) =
            reports::split(link).map_err(|it| Error::Engine(format!("cannot start: {it}")))?;
        let mut requests = Some(requests);
        while let Some(report) = self.next_report(&reports) {
            self.defer_error(|_| Ok(check_violations()?));
            for (program, host) in self.shared_programs.iter().flat_map(|it| it.try_iter()) {
                self.image.add_shared(program, host);
            }
            match report {
                Report::Started => {
                    self.guest_started(watcher)?;
                    self.start_file_server(requests.take())?;
                    self.report_cpu_time(emulator.as_deref());
                }
                Report::InitStarted => self.command_started(watcher),
                Report::Reached(event) => self.triggers.reached(event),
                Report::CountersWanted => watcher.update(Update::CountersWanted),
                Report::Notice(text) => watcher.notice(&text),
                Report::Console(bytes) => {
                    self.shutdown.read_console(&bytes, &self.handle);
                    if let Some(log) = &mut self.kernel_log {
                        log.read_console(&bytes);
                    }
                    self.defer_error(|it| it.console_output(&bytes, watcher));
                }
                Report::KernelLog(records) => {
                    if let Some(log) = &mut self.kernel_log {
                        log.read_records(&records);
                    }
                }
                Report::Output(to, bytes) => {
                    self.defer_error(|it| it.command_output(to, &bytes, watcher))
                }
                Report::CopyOut(piece) => {
                    self.handle.extend_shutdown();
                    self.defer_error(|it| it.copy_out.feed(&piece).map_err(copy_out_error));
                }
                // These have gone to the file server.
                Report::Fuse(_) | Report::WantPrograms(_) => {}
                Report::WantInput => self.handle.want_input(),
                Report::WantGuestInfo => self.send_guest_info()?,
                Report::Batch(bytes) => {
                    let batch =
                        Batch::from_bytes(&bytes).map_err(|it| Error::Engine(it.to_string()))?;
                    self.record(batch, watcher)?;
                }
                Report::Journal { cpu, records } => self.defer_error(|it| {
                    let Some(journal) = &mut it.pmu_journal else { return Ok(()) };
                    journal.read(cpu, records, &it.image, watcher)
                }),
                Report::Backtrace(raw) => {
                    watcher.update(Update::Backtrace(&VcpuBacktrace::new(raw, &self.image)))
                }
                Report::Tasks(list) => self.tasks_listed(list, watcher),
                Report::FinalBacktrace(raw) => {
                    self.final_backtraces.push(VcpuBacktrace::new(raw, &self.image))
                }
                Report::Ended(ending) => return ending.map(Some).map_err(Error::Engine),
            }
            if self.kernel_log.as_mut().is_some_and(KernelLogReader::take_hung_task) {
                watcher.notice("the guest's kernel has found a hung task");
                self.handle.send(&Order::Tasks);
            }
        }
        if let Some(why) = self.handle.interruption() {
            if why == Interruption::Timeout && !self.handle.has_started() {
                watcher.notice("the guest never started");
            }
            return Ok(None);
        }
        Err(Error::Engine(match emulator {
            Some(emulator) => format!("the emulated host died: {}", emulator.diagnose()),
            None => "the machine's threads died".to_owned(),
        }))
    }

    fn next_report(&mut self, reports: &mpsc::Receiver<Report>) -> Option<Report> {
        loop {
            let kick = self.needs_kicks.then(|| Instant::now() + KICK_PERIOD);
            let Some(deadline) = self.matcher.deadline().into_iter().chain(kick).min() else {
                return reports.recv().ok();
            };
            let report = reports.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            if !matches!(report, Err(RecvTimeoutError::Timeout)) {
                return report.ok();
            } else if self.matcher.match_due_lines(Instant::now()) {
                self.handle.shut_down();
            } else if self.needs_kicks {
                self.handle.send(&Order::Kick);
            }
        }
    }

    /// Does `work` unless earlier work has failed. The first failure stops the guest, but its
    /// reports are read to the end, for the last samples.
    fn defer_error(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Error>) {
        if self.failure.is_none()
            && let Err(error) = work(self)
        {
            self.failure = Some(error);
            self.handle.interrupt(Interruption::Quit);
        }
    }

    fn guest_started(&mut self, watcher: &mut dyn Watcher) -> Result<(), Error> {
        self.handle.set_started();
        self.console.iter_mut().try_for_each(|sink| sink.begin(WRITE_CONSOLE))?;
        self.pmu_journal.as_mut().map_or(Ok(()), PmuJournalReader::begin)?;
        watcher.update(Update::Stage(if self.init == Init::Own {
            Stage::Running
        } else {
            Stage::Booting
        }));
        if self.init != Init::Command {
            self.triggers.start_timers(&self.handle);
        }
        let Some(recorder) = &mut self.recorder else { return Ok(()) };
        recorder.begin(self.header.clone(), watcher)?;
        if let Some(path) = recorder.redirected_path() {
            self.copy_out.files().add(Usage::Output, "-o", [path]);
        }
        Ok(())
    }

    /// By now the profile exists, so it can be protected.
    fn start_file_server(
        &mut self,
        requests: Option<mpsc::Receiver<Request>>,
    ) -> Result<(), Error> {
        let Some((shared, requests)) = self.shared.take().zip(requests) else { return Ok(()) };
        let server =
            file_server::start(shared, requests, self.copy_out.files(), self.handle.clone());
        self.shared_programs =
            Some(server.map_err(|it| Error::Engine(format!("cannot share files: {it}")))?);
        Ok(())
    }

    /// Lets the sampler leave out the time in which QEMU had no core.
    fn report_cpu_time(&self, emulator: Option<&Emulator>) {
        let (Some(emulator), Some(_)) = (emulator, &self.recorder) else { return };
        let (Some(clock), handle) = (emulator.cpu_clock(), self.handle.clone()) else { return };
        thread::spawn(move || {
            while !handle.is_over()
                && let Some(real_ns) = clock.read()
            {
                handle.send(&Order::CpuTime(real_ns));
                thread::sleep(CPU_TIME_PERIOD);
            }
        });
    }

    fn tasks_listed(&mut self, list: TaskList, watcher: &mut dyn Watcher) {
        let log = self.kernel_log.as_ref().map(KernelLogReader::last_lines).unwrap_or_default();
        let tasks = WaitingTasks::new(list, log, &self.image);
        match self.handle.interruption() {
            Some(Interruption::Timeout) => self.final_tasks = Some(tasks),
            _ => watcher.update(Update::Tasks(&tasks)),
        }
    }

    fn command_started(&mut self, watcher: &mut dyn Watcher) {
        watcher.update(Update::Stage(Stage::Running));
        self.triggers.start_timers(&self.handle);
    }

    /// The message is larger than the link's buffer, so reports must be read while it is sent.
    fn send_guest_info(&mut self) -> Result<(), Error> {
        if let Some(files) = self.deferred.take() {
            files.load_into(&mut self.image)?;
        }
        let (handle, info) = (self.handle.clone(), Box::new(self.image.describe()));
        thread::spawn(move || handle.send(&Order::GuestInfo(info)));
        Ok(())
    }

    fn record(&mut self, batch: Batch, watcher: &mut dyn Watcher) -> Result<(), Error> {
        let Some(recorder) = &mut self.recorder else { return Ok(()) };
        if matches!(recorder.record(batch, &self.image, watcher)?, Recorded::ReachedMaxSize) {
            self.handle.send(&Order::Window(WindowEvent::Stop));
            watcher.notice("the profile has reached --max-size; the guest runs on unsampled");
        }
        Ok(())
    }
}

pub(crate) fn copy_out_error(error: impl std::fmt::Display) -> Error {
    Error::Refused(error.to_string())
}
