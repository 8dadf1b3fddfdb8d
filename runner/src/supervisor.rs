//! The half of a run that has the files: it starts the engine and acts on its reports.

use std::fs::File;
use std::io::{self, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::thread;
use std::time::{Duration, SystemTime};

use tprof_emulated_host::Emulator;
use tprof_guest_images::copy_out::Receiver;
use tprof_profile::{self as profile, Batch, End};

use crate::accel::Venue;
use crate::console::Tail;
use crate::image::Image;
use crate::link::{self, Ending, Glance, Init, Job, Order, Report, Stream};
use crate::outcome::Evidence;
use crate::plan::Plan;
use crate::recorder::{Destination, Recorder};
use crate::{Accel, Console, Error, Interruption, Options, Outcome, Remote, Whereabouts, status};

/// Follows a run as it goes.
pub trait Watcher {
    /// Something that the user should know.
    fn notice(&mut self, text: &str);

    /// Where a vCPU is, in answer to [`Remote::ask_for_stacks`].
    fn whereabouts(&mut self, _: &Whereabouts) {}

    /// The next part of the profile, as it was written.
    fn recorded(&mut self, batch: &Batch);
}

/// A run that has been checked, and is ready to boot.
pub struct Run {
    job: Job,
    venue: Venue,
    supervisor: Supervisor,
}

struct Supervisor {
    remote: Remote,
    image: Image,
    init: Init,
    accel: Accel,
    timeout: Option<Duration>,
    /// The places that show the console.
    consoles: Vec<Box<dyn Write>>,
    console_is_shown: bool,
    /// Whether the user has overridden our `panic=-1`, so that a panic may never end by itself.
    panic_may_linger: bool,
    tail: Tail,
    copy_out: Receiver,
    /// Until the guest starts.
    pending_profile: Option<(Destination, profile::Run)>,
    recorder: Option<Recorder>,
    last_glances: Vec<Whereabouts>,
}

impl Run {
    /// Reads and checks everything that the run needs. An existing profile is not touched.
    pub fn prepare(options: &Options) -> Result<Self, Error> {
        let destination = options.recording.as_ref().map(|it| Destination::check(&it.path));
        let destination = destination.transpose()?;
        let Plan { job, image } = Plan::new(options)?;
        let venue = Venue::choose(options.accel, job.machine.protocol.is_linux())?;
        let copy_out = Receiver::new(&options.payload.copy_out).map_err(copy_out_error)?;

        let mut consoles: Vec<Box<dyn Write>> = Vec::new();
        match &options.console {
            Some(Console::Stderr) => consoles.push(Box::new(io::stderr())),
            _ if job.init == Init::Own => consoles.push(Box::new(io::stdout())),
            _ => {}
        }
        let console_is_shown = !consoles.is_empty();
        if let Some(Console::File(path)) = &options.console {
            let file = File::create(path).map_err(Error::file("write the console to", path))?;
            consoles.push(Box::new(file));
        }

        let header = header(options, &job, &image, venue.accel());
        let supervisor = Supervisor {
            remote: Remote::default(),
            image,
            init: job.init,
            accel: venue.accel(),
            timeout: options.timeout,
            consoles,
            console_is_shown,
            panic_may_linger: options.append.as_ref().is_some_and(|it| it.contains("panic=")),
            tail: Tail::default(),
            copy_out,
            pending_profile: destination.map(|it| (it, header)),
            recorder: None,
            last_glances: Vec::new(),
        };
        Ok(Self { job, venue, supervisor })
    }

    /// A handle for other threads.
    pub fn remote(&self) -> Remote {
        self.supervisor.remote.clone()
    }

    /// Whether the guest has a terminal of its own on the console, which edits lines itself.
    pub fn is_interactive(&self) -> bool {
        self.job.init == Init::Own && self.job.machine.protocol.is_linux()
    }

    /// Boots the guest, and returns when it has ended. What the guest prints goes to our own
    /// standard output and error.
    pub fn execute(self, watcher: &mut dyn Watcher) -> Result<Outcome, Error> {
        let Self { job, venue, mut supervisor } = self;
        venue.notice().iter().for_each(|text| watcher.notice(text));
        let (link, mut emulator) = venue.start(job)?;
        let remote = supervisor.remote.clone();
        remote.connect(link.try_clone().map_err(|it| Error::Engine(it.to_string()))?);
        let ending = supervisor.follow(link, emulator.as_mut(), watcher);
        remote.hang_up();
        drop(emulator);
        supervisor.conclude(ending, watcher)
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
        while let Ok(report) = link::receive(&mut link) {
            match report {
                Report::Started => self.start(watcher)?,
                Report::Notice(text) => watcher.notice(&text),
                Report::Console(bytes) => self.console(&bytes)?,
                Report::Output(stream, bytes) => self.output(stream, &bytes)?,
                Report::CopyOut(piece) => self.copy_out.feed(&piece).map_err(copy_out_error)?,
                Report::WantInput => self.remote.want_input(),
                Report::Batch(bytes) => self.record(decode(&bytes)?, watcher)?,
                Report::Glance(glance) => watcher.whereabouts(&self.locate(glance)?),
                Report::LastGlance(glance) => self.last_glances.push(self.locate(glance)?),
                Report::Ended(ending) => return ending.map(Some).map_err(Error::Engine),
            }
        }
        if self.remote.interruption().is_some() {
            return Ok(None);
        }
        Err(Error::Engine(match emulator {
            Some(emulator) => format!("the emulated host died: {}", emulator.diagnose()),
            None => "the machine's threads died".to_owned(),
        }))
    }

    fn start(&mut self, watcher: &mut dyn Watcher) -> Result<(), Error> {
        self.remote.set_started();
        if let Some(timeout) = self.timeout {
            let remote = self.remote.clone();
            thread::spawn(move || {
                thread::sleep(timeout);
                remote.interrupt(Interruption::Timeout);
            });
        }
        let Some((destination, run)) = self.pending_profile.take() else { return Ok(()) };
        self.recorder = Some(destination.create()?);
        let mut batch = Batch::default();
        batch.run = Some(run);
        self.record(batch, watcher)
    }

    fn locate(&self, glance: Glance) -> Result<Whereabouts, Error> {
        Ok(Whereabouts::new(glance.cpu, glance.snapshot, decode(&glance.batch)?, &self.image))
    }

    fn record(&mut self, mut batch: Batch, watcher: &mut dyn Watcher) -> Result<(), Error> {
        if let Some(recorder) = &mut self.recorder {
            recorder.record(&mut batch, &self.image)?;
            watcher.recorded(&batch);
        }
        Ok(())
    }

    fn console(&mut self, bytes: &[u8]) -> Result<(), Error> {
        self.tail.push(bytes);
        if self.panic_may_linger && self.tail.ends_a_panic() {
            self.remote.send(&Order::Stop);
        }
        let written = self.consoles.iter_mut().try_for_each(|to| write_through(to, bytes));
        written.map_err(|cause| Error::Engine(format!("cannot write the guest's console: {cause}")))
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) -> Result<(), Error> {
        let written = match stream {
            Stream::Stdout => write_through(&mut io::stdout(), bytes),
            Stream::Stderr => write_through(&mut io::stderr(), bytes),
        };
        match written {
            // The command gets SIGPIPE, as it would outside.
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.remote.send(&Order::Close(stream));
                Ok(())
            }
            other => other.map_err(|it| Error::Engine(format!("cannot pass output on: {it}"))),
        }
    }

    /// Closes the profile, however the run has ended.
    fn conclude(
        mut self,
        ending: Result<Option<Ending>, Error>,
        watcher: &mut dyn Watcher,
    ) -> Result<Outcome, Error> {
        let cpus = std::mem::take(&mut self.last_glances);
        let evidence = Evidence {
            init: self.init,
            accel: self.accel,
            image: &self.image,
            interruption: self.remote.interruption(),
            console: &self.tail,
            console_was_shown: self.console_is_shown,
        };
        let outcome = ending.map(|ending| match ending {
            Some(ending) => evidence.judge(&ending, cpus),
            None => Outcome::interrupted(evidence.interruption.unwrap_or(Interruption::Quit)),
        });
        let mut last = Batch::default();
        last.end = Some(match &outcome {
            Ok(outcome) => End::new(outcome.status, &outcome.reason),
            Err(error) => End::new(status::FAILURE, error.to_string()),
        });
        let closed = self.record(last, watcher);
        let outcome = outcome.and_then(|outcome| closed.map(|()| outcome))?;
        match self.copy_out.finish().map_err(copy_out_error) {
            Err(error) if outcome.is_orderly && outcome.status == 0 => return Err(error),
            // The command's own failure is the likely cause, and its status must not be hidden.
            Err(error) if outcome.is_orderly => watcher.notice(&error.to_string()),
            _ => {}
        }
        Ok(outcome)
    }
}

fn decode(batch: &[u8]) -> Result<Batch, Error> {
    Batch::from_bytes(batch).map_err(|it| Error::Engine(it.to_string()))
}

fn write_through(to: &mut dyn Write, bytes: &[u8]) -> io::Result<()> {
    to.write_all(bytes).and_then(|()| to.flush())
}

fn copy_out_error(error: impl std::fmt::Display) -> Error {
    Error::Refused(error.to_string())
}

fn header(options: &Options, job: &Job, image: &Image, accel: Accel) -> profile::Run {
    let mut run = profile::Run::default();
    run.set_accel(match accel {
        Accel::Kvm => profile::Accel::Kvm,
        Accel::Emulated => profile::Accel::Emulated,
    });
    run.cpus = job.machine.cpus.into();
    run.kernel.clone_from(&image.name);
    run.kernel_arguments.clone_from(&job.machine.arguments);
    run.command = options.payload.command.iter().map(|it| it.to_string_lossy().into()).collect();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    run.started_ns = now.as_nanos().try_into().unwrap_or_default();
    run.call_graph = job.sampling.as_ref().is_some_and(|it| it.call_graph);
    run.boot_only = job.init == Init::PowerOff;
    run
}
