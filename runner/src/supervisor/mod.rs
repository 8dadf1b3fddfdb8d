//! The half of a run that has the files: it starts the engine and acts on its reports.
//!
//! When something that the guest writes cannot be passed on, the guest is stopped in good order
//! and the error waits, so that the samples still on their way reach the profile.

pub(crate) mod console;
pub(crate) mod header;
pub(crate) mod shutdown;

use std::io::{self, BufReader};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, Instant, SystemTime};

use tprof_emulated_host::Emulator;
use tprof_files::Usage;
use tprof_guest_images::copy_out::Receiver;
use tprof_machine::check_violations;
use tprof_profile::{self as profile, Batch, End};

use crate::image::Image;
use crate::link::window::{Cue, Lookout};
use crate::link::{self, Ending, Glance, Init, Job, Order, Report, Stream, decode};
use crate::plan::Plan;
use crate::plan::accel::Venue;
use crate::plan::arm_build;
use crate::plan::disk::OpenDisks;
use crate::pmu_journal::Bench;
use crate::recorder::{Recorded, Recorder};
use crate::remote::TIME_TO_START;
use crate::supervisor::console::{Outlets, Readers, Tail, place_of};
use crate::supervisor::header::header;
use crate::supervisor::shutdown::Shutdown;
use crate::verdict::lines;
use crate::verdict::output_matcher::Referee;
use crate::verdict::trouble::{TroubleWatch, Troubles};
use crate::verdict::{CLOSED_PIPE, Evidence};
use crate::{
    Accel, Error, Interruption, Options, Outcome, Remote, Stage, Watcher, Whereabouts, status,
};

/// The silence after which the emulated arm64 host gets an [`Order::Nudge`].
const NUDGE_PERIOD: Duration = Duration::from_secs(2);
/// Under the sampler's own interval, so that each of its batches follows an [`Order::CpuTime`].
const CPU_TIME_PERIOD: Duration = Duration::from_millis(80);
/// A command's status when SIGPIPE has killed it.
const DIED_OF_SIGPIPE: u8 = 128 + 13;

/// A run that has been checked, and is ready to boot.
pub struct Run {
    job: Job,
    venue: Venue,
    disks: OpenDisks,
    supervisor: Supervisor,
}

struct Supervisor {
    remote: Remote,
    image: Image,
    init: Init,
    accel: Accel,
    needs_nudges: bool,
    timeout: Option<Duration>,
    outlets: Outlets,
    lookout: Lookout,
    referee: Referee,
    shutdown: Shutdown,
    /// Only Linux has one.
    trouble: Option<TroubleWatch>,
    bench: Option<Bench>,
    /// Whether the user has overridden our `panic=-1`, so that a panic may never end by itself.
    panic_may_linger: bool,
    tail: Tail,
    copy_out: Receiver,
    header: profile::Run,
    recorder: Option<Recorder>,
    last_glances: Vec<Whereabouts>,
    /// Whether the reader of one of the command's outputs has left.
    has_closed_output: bool,
    /// Why the guest's output, trace or files could not be written.
    failure: Option<Error>,
}

impl Run {
    /// Reads and checks everything that the run needs. An existing profile is not touched.
    pub fn prepare(options: &Options) -> Result<Self, Error> {
        let (files, began) = (options.files(), SystemTime::now());
        files.check().map_err(|clash| Error::Refused(clash.to_string()))?;
        let recording = options.recording.as_ref();
        let recorder = recording.map(Recorder::new).transpose()?;
        let Plan { job, image } = Plan::new(options)?;
        let disks = OpenDisks::new(&options.disks, &job.machine.disks);
        let venue = Venue::choose(options.accel, &job.machine)?;
        let copy_out =
            Receiver::new(&options.payload.copy_out, files, began).map_err(copy_out_error)?;

        let outlets = Outlets::open(options.console.as_ref(), job.init)?;
        let start_on = recording.and_then(|it| it.start_on.clone());
        let lookout = Lookout::new(start_on, recording.and_then(|it| it.stop_on.clone()));
        let header = header(options, &job, &image, venue.accel());
        let is_linux = job.machine.protocol.is_linux();
        let shutdown = Shutdown::new(options, job.init, is_linux);
        let supervisor = Supervisor {
            remote: Remote::new(shutdown.first_order()),
            shutdown,
            trouble: is_linux.then(|| TroubleWatch::new(job.machine.memory)),
            image,
            init: job.init,
            accel: venue.accel(),
            needs_nudges: venue.accel() == Accel::Emulated && job.machine.protocol.is_arm(),
            timeout: options.timeout,
            outlets,
            lookout,
            referee: Referee::new(&options.pass_on, &options.fail_on),
            bench: Bench::new(options)?,
            panic_may_linger: options.append.as_ref().is_some_and(|it| it.contains("panic=")),
            tail: Tail::default(),
            copy_out,
            header,
            recorder,
            last_glances: Vec::new(),
            has_closed_output: false,
            failure: None,
        };
        Ok(Self { job, venue, disks, supervisor })
    }

    /// A handle for other threads.
    pub fn remote(&self) -> Remote {
        self.supervisor.remote.clone()
    }

    /// Whether the guest has a terminal of its own on the console, which edits lines itself.
    pub fn is_interactive(&self) -> bool {
        self.job.init == Init::Own && self.job.machine.protocol.is_linux()
    }

    /// Boots the guest, and returns when it has ended.
    pub fn execute(self, watcher: &mut dyn Watcher) -> Result<Outcome, Error> {
        let remote = self.remote();
        let outcome = self.start_and_follow(watcher);
        remote.set_over();
        outcome
    }

    fn start_and_follow(self, watcher: &mut dyn Watcher) -> Result<Outcome, Error> {
        let Self { job, venue, disks, mut supervisor } = self;
        venue.notice().iter().for_each(|text| watcher.notice(text));
        if let Venue::Emulated { engine: Some(engine), .. } = &venue {
            arm_build::staleness(engine).iter().for_each(|text| watcher.notice(text));
        }
        if venue.accel() == Accel::Emulated {
            watcher.stage(Stage::StartingHost);
        }
        if let Some(timeout) = supervisor.timeout {
            supervisor.remote.set_timeout(timeout, timeout.max(TIME_TO_START));
        }
        let (link, mut emulator) = venue.start(job)?;
        let remote = supervisor.remote.clone();
        remote.connect(link.try_clone().map_err(|it| Error::Engine(it.to_string()))?);
        let ending = supervisor.follow(link, emulator.as_mut(), watcher);
        remote.hang_up();
        drop(emulator);
        let disk_failure = ending.as_ref().ok().and_then(|it| it.as_ref()?.disk_failure);
        supervisor.conclude(disks.close(disk_failure).and(ending), watcher)
    }
}

impl Supervisor {
    /// Acts on reports until the last one. `None` if we hung up without waiting for it.
    fn follow(
        &mut self,
        link: UnixStream,
        emulator: Option<&mut Emulator>,
        watcher: &mut dyn Watcher,
    ) -> Result<Option<Ending>, Error> {
        let mut link = BufReader::new(link);
        while let Ok(report) = self.next_report(&mut link) {
            self.attempt(|_| Ok(check_violations()?));
            match report {
                Report::Started => {
                    self.start(watcher)?;
                    self.report_cpu_time(emulator.as_deref());
                }
                Report::InitStarted => self.start_command(watcher),
                Report::Reached(cue) => self.lookout.reached(cue),
                Report::CountersWanted => watcher.counters_wanted(),
                Report::Notice(text) => watcher.notice(&text),
                Report::Console(bytes) => {
                    self.shutdown.read_console(&bytes, &self.remote);
                    if let Some(trouble) = &mut self.trouble {
                        trouble.read_console(&bytes);
                    }
                    self.attempt(|it| it.console(&bytes, watcher));
                }
                Report::KernelLog(records) => {
                    if let Some(trouble) = &mut self.trouble {
                        trouble.read_records(&records);
                    }
                }
                Report::Output(to, bytes) => self.attempt(|it| it.output(to, &bytes, watcher)),
                Report::CopyOut(piece) => {
                    self.remote.extend_shutdown();
                    self.attempt(|it| it.copy_out.feed(&piece).map_err(copy_out_error));
                }
                Report::WantInput => self.remote.want_input(),
                Report::WantBriefing => self.brief()?,
                Report::Batch(bytes) => self.record(decode(&bytes)?, watcher)?,
                Report::Journal { cpu, notes } => self.attempt(|it| {
                    let Some(bench) = &mut it.bench else { return Ok(()) };
                    bench.read(cpu, notes, &it.image, watcher)
                }),
                Report::Glance(glance) => watcher.whereabouts(&self.locate(glance)?),
                Report::LastGlance(glance) => self.last_glances.push(self.locate(glance)?),
                Report::Ended(ending) => return ending.map(Some).map_err(Error::Engine),
            }
        }
        if let Some(why) = self.remote.interruption() {
            if why == Interruption::Timeout && !self.remote.has_started() {
                watcher.notice("the guest never started");
            }
            return Ok(None);
        }
        Err(Error::Engine(match emulator {
            Some(emulator) => format!("the emulated host died: {}", emulator.diagnose()),
            None => "the machine's threads died".to_owned(),
        }))
    }

    fn next_report(&mut self, link: &mut BufReader<UnixStream>) -> io::Result<Report> {
        loop {
            let nudge = self.needs_nudges.then(|| Instant::now() + NUDGE_PERIOD);
            let deadline = self.referee.deadline().into_iter().chain(nudge).min();
            if !deadline.is_some_and(|it| link::is_silent_until(link, it)) {
                return link::receive(link);
            } else if self.referee.settle(Instant::now()) {
                self.remote.shut_down();
            } else if self.needs_nudges {
                self.remote.send(&Order::Nudge);
            }
        }
    }

    /// Does `work` unless some has failed. The first failure stops the guest, but its reports are
    /// read to the end, for the last samples.
    fn attempt(&mut self, work: impl FnOnce(&mut Self) -> Result<(), Error>) {
        if self.failure.is_none()
            && let Err(error) = work(self)
        {
            self.failure = Some(error);
            self.remote.interrupt(Interruption::Quit);
        }
    }

    fn start(&mut self, watcher: &mut dyn Watcher) -> Result<(), Error> {
        self.remote.set_started();
        self.outlets.begin()?;
        self.bench.as_mut().map_or(Ok(()), Bench::begin)?;
        watcher.stage(if self.init == Init::Own { Stage::Running } else { Stage::Booting });
        if self.init != Init::Command {
            self.lookout.start_clocks(&self.remote);
        }
        let mut batch = Batch::default();
        batch.run = Some(self.header.clone());
        self.record(batch, watcher)?;
        if let Some(path) = self.recorder.as_ref().and_then(Recorder::diversion) {
            let shown = path.display();
            watcher.notice(&format!("another run is writing the profile; this one's is {shown}"));
            watcher.diverted_to(path);
            self.copy_out.files().add(Usage::Output, "-o", [path]);
        }
        Ok(())
    }

    /// Lets the sampler leave out the time in which QEMU had no core.
    fn report_cpu_time(&self, emulator: Option<&Emulator>) {
        let (Some(emulator), Some(_)) = (emulator, &self.recorder) else { return };
        let (Some(clock), remote) = (emulator.cpu_clock(), self.remote.clone()) else { return };
        thread::spawn(move || {
            while !remote.is_over()
                && let Some(real_ns) = clock.read()
            {
                remote.send(&Order::CpuTime(real_ns));
                thread::sleep(CPU_TIME_PERIOD);
            }
        });
    }

    fn start_command(&mut self, watcher: &mut dyn Watcher) {
        watcher.stage(Stage::Running);
        self.lookout.start_clocks(&self.remote);
    }

    /// A briefing is more than the link holds, so reports must be read while it is sent.
    fn brief(&mut self) -> Result<(), Error> {
        let (remote, briefing) = (self.remote.clone(), self.image.briefing()?);
        thread::spawn(move || remote.send(&Order::Briefing(Box::new(briefing))));
        Ok(())
    }

    fn locate(&self, glance: Glance) -> Result<Whereabouts, Error> {
        Ok(Whereabouts::new(glance.cpu, glance.snapshot, decode(&glance.batch)?, &self.image))
    }

    fn record(&mut self, mut batch: Batch, watcher: &mut dyn Watcher) -> Result<(), Error> {
        let Some(recorder) = &mut self.recorder else { return Ok(()) };
        match recorder.record(&mut batch, &self.image)? {
            Recorded::Yes => watcher.recorded(&batch),
            Recorded::Full => {
                self.remote.send(&Order::Cue(Cue::Stop));
                watcher.notice("the profile has reached --max-size; the guest runs on unsampled");
            }
            Recorded::No => {}
        }
        Ok(())
    }

    /// `stream` is the command's; none is the console.
    fn look_out(&mut self, stream: Option<Stream>, bytes: &[u8]) {
        let source = lines::source(stream);
        if self.referee.read(source, bytes) {
            self.remote.shut_down();
        }
        let cues = self.lookout.read(source, bytes);
        cues.into_iter().for_each(|cue| self.remote.send(&Order::Cue(cue)));
    }

    fn console(&mut self, bytes: &[u8], watcher: &mut dyn Watcher) -> Result<(), Error> {
        self.look_out(None, bytes);
        self.tail.push(bytes);
        if self.panic_may_linger && self.tail.ends_a_panic() {
            self.remote.send(&Order::Stop);
        }
        let has_left = self.outlets.write(bytes, watcher)? == Readers::Left;
        // That reader has had enough. But a command's status, or a verdict, is still to come.
        if has_left && self.init == Init::Own && !self.referee.is_waiting() {
            self.remote.interrupt(Interruption::ClosedPipe);
        }
        Ok(())
    }

    fn output(
        &mut self,
        stream: Stream,
        bytes: &[u8],
        watcher: &mut dyn Watcher,
    ) -> Result<(), Error> {
        self.look_out(Some(stream), bytes);
        let written = watcher.output(stream, bytes);
        if Readers::after(written, "pass output on to", place_of(stream))? == Readers::Left {
            // The command gets SIGPIPE, as it would outside.
            self.has_closed_output = true;
            self.remote.send(&Order::Close(stream));
        }
        Ok(())
    }

    /// How the guest ended, its kernel's trouble, what it said, whether it synced, and how it
    /// treated its PMU: each overrules the last.
    fn judge(
        &mut self,
        ending: Option<&Ending>,
        troubles: &Troubles,
        watcher: &mut dyn Watcher,
    ) -> Outcome {
        let interruption = self.remote.interruption();
        if matches!(interruption, None | Some(Interruption::Timeout)) {
            self.referee.settle_all();
        }
        let Some(ending) = ending else {
            let why = interruption.unwrap_or(Interruption::Quit);
            return self.overrule(Outcome::interrupted(why), None, troubles);
        };
        let evidence = Evidence {
            init: self.init,
            accel: self.accel,
            image: &self.image,
            interruption,
            console: &self.tail,
            console_was_shown: self.outlets.is_shown(),
        };
        let outcome = evidence.judge(ending, std::mem::take(&mut self.last_glances));
        let outcome = self.overrule(outcome, Some(ending), troubles);
        match self.bench.as_ref().and_then(Bench::checker) {
            Some(checker) => checker.overrule(outcome, ending.pmu_accesses, watcher),
            None => outcome,
        }
    }

    fn overrule(&self, outcome: Outcome, ending: Option<&Ending>, troubles: &Troubles) -> Outcome {
        let outcome = self.referee.overrule(troubles.overrule(outcome));
        if self.remote.is_shutting_down() {
            self.shutdown.overrule(outcome, ending)
        } else {
            outcome
        }
    }

    /// Closes the profile, however the run has ended.
    fn conclude(
        mut self,
        ending: Result<Option<Ending>, Error>,
        watcher: &mut dyn Watcher,
    ) -> Result<Outcome, Error> {
        let failure = check_violations().err().map(Error::from).or(self.failure.take());
        let last_state = ending.as_ref().ok().and_then(Option::as_ref);
        let troubles = self.trouble.take().map(|it| it.finish(last_state)).unwrap_or_default();
        troubles.tell(watcher);
        let ending = failure.map_or(ending, Err);
        let outcome = ending.map(|ending| self.judge(ending.as_ref(), &troubles, watcher));
        if let Ok(outcome) = &outcome {
            if self.remote.interruption() == Some(Interruption::ClosedPipe)
                || self.has_closed_output && outcome.status == DIED_OF_SIGPIPE
            {
                watcher.notice(CLOSED_PIPE);
            }
            self.lookout.never_started().iter().for_each(|text| watcher.notice(text));
            self.lookout.never_reached().for_each(|text| watcher.notice(&text));
        }
        self.copy_out.notices().for_each(|text| watcher.notice(&text));
        let mut last = Batch::default();
        last.troubles = troubles.records();
        last.end = Some(match &outcome {
            Ok(outcome) => End::new(outcome.status, &outcome.reason),
            Err(error) => End::new(status::FAILURE, error.to_string()),
        });
        let closed = self.record(last, watcher);
        let outcome = outcome.and_then(|outcome| closed.map(|()| outcome)).inspect_err(|_| {
            let kept = self.recorder.as_ref().and_then(Recorder::path).filter(|it| it.is_file());
            kept.inspect(|it| {
                watcher.notice(&format!("the samples so far are in {}", it.display()))
            });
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

fn copy_out_error(error: impl std::fmt::Display) -> Error {
    Error::Refused(error.to_string())
}
