//! Records a guest that another VMM runs. There is no engine: the sampler's threads are our own.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use tprof_files::{FileSet, Usage};
use tprof_introspect::image::{Kernel, file};
use tprof_machine::{Filter, check_violations};
use tprof_profile::{Batch, End};
use tprof_sampler::{
    AttachedOutput, AttachedSampler, Detachment, Method, Output, SearchTables, Target, Vm,
};

use crate::image::Image;
use crate::link::window::{Window, WindowEvent};
use crate::link::{self, Order};
use crate::plan::MAX_FILE;
use crate::recorder::{self, Recorder, old_name};
use crate::supervisor::StartStopTriggers;
use crate::{
    Confinement, Error, Interruption, Outcome, Recording, RunHandle, Stage, Update, Watcher, When,
    status,
};

const SIGINT: u8 = 2;

/// What to record of which VM.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct AttachOptions {
    /// A pid, or a guest's name.
    pub vm: String,
    /// The profile to take.
    pub recording: Recording,
    /// The best that is permitted, if left out.
    pub method: Option<Method>,
    /// Whether time in the host gets the host's stack, above the guest's.
    pub host_stacks: bool,
    /// See [`SearchTables::new`].
    pub checks_search: bool,
    /// Files and folders with more names.
    pub symbols: Vec<PathBuf>,
    /// For how long to stay attached.
    pub duration: Option<Duration>,
    /// Anything but [`Confinement::Off`] confines the process for good.
    pub confinement: Confinement,
    /// A file that the caller writes its own report to. It must be in place by the first batch.
    pub report: Option<PathBuf>,
}

impl AttachOptions {
    /// Records `vm` until it ends.
    pub fn new(vm: String, recording: Recording) -> Self {
        let (method, host_stacks, checks_search, symbols, duration, confinement, report) =
            Default::default();
        Self {
            vm,
            recording,
            method,
            host_stacks,
            checks_search,
            symbols,
            duration,
            confinement,
            report,
        }
    }

    /// Every file that these options name.
    pub fn files(&self) -> FileSet {
        let (mut files, profile) = (FileSet::default(), self.recording.path.as_deref());
        files
            .add(Usage::Input, "--symbols", &self.symbols)
            .add(Usage::Output, "-o", profile)
            .add(Usage::Output, "the last profile's new name", profile.and_then(old_name))
            .add(Usage::Report, "-o", &self.report);
        files
    }
}

/// A VM that has been found and read, and is ready to be sampled.
pub struct Attachment {
    options: AttachOptions,
    sampler: AttachedSampler,
    image: Image,
    recorder: Recorder,
    header: tprof_profile::Run,
    /// The threads that samples pause.
    traced: Vec<u32>,
    notice: Option<String>,
    handle: RunHandle,
}

/// What the recording thread waits for.
enum Message {
    Output(AttachedOutput),
    CountersWanted,
    Ended(Detachment),
}

/// Ends the stream of orders, which stops the sampler.
struct HangUp<'a>(&'a UnixStream);

impl Drop for HangUp<'_> {
    fn drop(&mut self) {
        _ = self.0.shutdown(Shutdown::Both);
    }
}

impl Attachment {
    /// An existing profile is not touched.
    pub fn prepare(options: &AttachOptions) -> Result<Self, Error> {
        let Recording { settings, start_on, stop_on, .. } = &options.recording;
        if [start_on, stop_on].into_iter().flatten().any(|it| !matches!(it, When::After(_))) {
            return Err(Error::Refused(
                "for a running VM, --start-on and --stop-on take only seconds".into(),
            ));
        }
        options.files().check().map_err(|clash| Error::Refused(clash.to_string()))?;
        let recorder = Recorder::new(&options.recording)?;
        let target = Target::open(Vm::find(&options.vm)?, options.method, options.host_stacks)?;
        let image = find_kernel(&target, &options.symbols)?;

        let (mut header, Vm { pid, program, name, .. }) = (recorder::header(&image), &target.vm);
        let (threads, by_ptrace) = (target.threads(), target.method() == Method::Ptrace);
        header.cpus = threads.len().try_into().unwrap_or_default();
        header.call_graph = settings.call_graph && !settings.counts_only;
        header.vm = name
            .as_ref()
            .map_or(format!("{program}, pid {pid}"), |it| format!("{it} ({program}, pid {pid})"));
        header.set_method(if by_ptrace {
            tprof_profile::Method::Ptrace
        } else {
            tprof_profile::Method::Bpf
        });
        let notice = target.why_not_bpf.as_ref().map(|why| format!("using ptrace: {why}"));
        let tables = SearchTables::new(&image.kernel, &image.symbols, options.checks_search);
        let sampler = AttachedSampler::new(target, settings, image.describe(), &tables)?;
        let (options, traced) = (options.clone(), if by_ptrace { threads } else { Vec::new() });
        Ok(Self {
            options,
            sampler,
            image,
            recorder,
            header,
            traced,
            notice,
            handle: RunHandle::default(),
        })
    }

    /// A handle for other threads.
    pub fn handle(&self) -> RunHandle {
        self.handle.clone()
    }

    /// Samples until the duration is over, an interruption comes, or the VM ends.
    pub fn execute(mut self, watcher: &mut dyn Watcher) -> Result<Outcome, Error> {
        let outcome = self.begin(watcher).and_then(|orders| {
            let ending = self.sample(&orders, watcher);
            self.finish(ending, watcher)
        });
        self.handle.set_over();
        outcome
    }

    /// Creates the profile, and returns the stream of the handle's orders.
    fn begin(&mut self, watcher: &mut dyn Watcher) -> Result<UnixStream, Error> {
        self.notice.iter().for_each(|text| watcher.notice(text));
        let (link, orders) = UnixStream::pair().map_err(|it| Error::Engine(it.to_string()))?;
        self.handle.connect(link);
        self.handle.set_started();
        self.recorder.begin(self.header.clone(), watcher)?;
        if self.options.confinement != Confinement::Off {
            Filter::Attached { threads: self.traced.clone().leak() }.apply()?;
        }
        if let Some(duration) = self.options.duration {
            self.handle.set_timeout(duration, Duration::ZERO);
        }
        watcher.update(Update::Stage(Stage::Running));
        Ok(orders)
    }

    fn sample(
        &mut self,
        orders: &UnixStream,
        watcher: &mut dyn Watcher,
    ) -> Result<Detachment, Error> {
        let Self { options, sampler, image, recorder, handle, .. } = self;
        let (sampler, Recording { start_on, stop_on, .. }) = (&*sampler, &options.recording);
        let mut window = Window::new(start_on.as_ref(), stop_on.as_ref(), false);
        sampler.switch(window.apply(WindowEvent::GuestStarted));
        StartStopTriggers::new(start_on.clone(), stop_on.clone()).start_timers(handle);
        // If the recorder falls behind, the rings fill and samples are counted as lost.
        let (sender, messages) = mpsc::sync_channel(16);
        let send = |message| _ = sender.send(message);
        thread::scope(|scope| {
            scope.spawn(|| send(Message::Ended(sampler.run(&|it| send(Message::Output(it))))));
            scope.spawn(|| {
                loop {
                    match link::receive(orders) {
                        Ok(Order::Window(event)) => sampler.switch(window.apply(event)),
                        Ok(Order::Counters) => _ = sender.try_send(Message::CountersWanted),
                        Ok(Order::Stop) | Err(_) => break sampler.stop(),
                        Ok(_) => {}
                    }
                }
            });
            // Also if this thread panics, the others must end.
            let (_hang_up, mut failure) = (HangUp(orders), None);
            let ending = messages.into_iter().find_map(|message| {
                match message {
                    Message::Ended(ending) => return Some(ending),
                    Message::CountersWanted => watcher.update(Update::CountersWanted),
                    Message::Output(AttachedOutput::Program(program)) => {
                        image.add_program(*program)
                    }
                    Message::Output(AttachedOutput::Drained(Output::Notice(text))) => {
                        watcher.notice(&text)
                    }
                    Message::Output(AttachedOutput::Drained(Output::Batch(batch)))
                        if failure.is_none() =>
                    {
                        failure = recorder
                            .record(*batch, image, watcher)
                            .inspect_err(|_| sampler.stop())
                            .err();
                    }
                    Message::Output(_) => {}
                }
                None
            });
            failure.map_or(Ok(ending.unwrap_or(Detachment::Stopped)), Err)
        })
    }

    fn finish(
        &mut self,
        ending: Result<Detachment, Error>,
        watcher: &mut dyn Watcher,
    ) -> Result<Outcome, Error> {
        let outcome = ending.and_then(|ending| {
            if self.recorder.downloads().is_some_and(|it| it.finish(&self.handle, watcher)) {
                self.recorder.record(Batch::default(), &self.image, watcher)?;
            }
            check_violations()?;
            let reason = match (ending, self.handle.interruption()) {
                (Detachment::Failed(why), _) => return Err(Error::Engine(why)),
                (Detachment::VmEnded, _) => "the VM has ended",
                (Detachment::Restarted, _) => "the guest's kernel has shut down or restarted",
                (Detachment::MemoryMoved, _) => "the VM has given up or moved some of its RAM",
                // Ctrl-C is the usual way to end.
                (_, Some(why @ Interruption::Signal(number))) if number != SIGINT => {
                    return Ok(Outcome::interrupted(why));
                }
                (Detachment::Stopped, _) => return Ok(Outcome::orderly(0, "detached")),
            };
            watcher.notice(reason);
            Ok(Outcome::orderly(0, reason))
        });
        let end = match &outcome {
            Ok(outcome) => End::new(outcome.status, &outcome.reason),
            Err(error) => End::new(status::FAILURE, error.to_string()),
        };
        let last = self.recorder.finish(end, Vec::new());
        if let Ok(Some(batch)) = &last {
            watcher.update(Update::Recorded(batch));
        }
        outcome.and_then(|outcome| last.map(|_| outcome))
    }
}

/// The Linux in the guest's memory, or else the file of `symbols` that it runs.
fn find_kernel(target: &Target, symbols: &[PathBuf]) -> Result<Image, Error> {
    let path = PathBuf::from(format!("/proc/{}/vmlinux", target.vm.pid));
    let in_memory = match target.read_kernel() {
        Ok(Some(kernel)) => Image::new(&path, kernel, symbols),
        Ok(None) => Err(Error::Refused(
            "the VM runs no Linux with kallsyms, nor a kernel of --symbols; if it is booting, try \
             again, and else give its ELF file with --symbols"
                .into(),
        )),
        Err(error) => Err(Error::Refused(format!("cannot read the guest's kernel: {error}"))),
    };
    in_memory.or_else(|error| {
        let runs = |path: &Path| {
            let kernel = Kernel::parse(&file::read(path, MAX_FILE).ok()?).ok()?.relocatable(true);
            target.runs(&kernel).then(|| Image::new(path, kernel, symbols))
        };
        symbols.iter().find_map(|it| runs(it)).unwrap_or(Err(error))
    })
}
