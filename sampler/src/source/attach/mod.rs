//! Samples a guest from outside its vCPUs' threads, with a thread of ours for each. Another process
//! runs it, unless it is an [`OwnVm`].
//!
//! ```text
//! perf event -> BPF program -> copies -+
//! timer -> ptrace -> paused vCPU ------+-> VcpuRecorder -> capture -> ring
//! ```
//!
//! The guest's memory is only ever read, and whatever we hold in the host's kernel goes with our
//! descriptors. So the VM runs on as before, however we end.

mod bpf;
mod error;
mod events;
mod off_cpu;
mod own;
mod programs;
#[cfg_attr(target_arch = "aarch64", path = "ptrace/absent.rs")]
mod ptrace;
mod ram;
mod state;
mod target;
mod time_split;
mod vcpu_recorder;
mod vm;
#[cfg(target_arch = "x86_64")]
mod wait;
#[cfg(target_arch = "x86_64")]
mod x86_kernel;

use std::sync::atomic::{AtomicU8, Ordering::Relaxed};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use tprof_introspect::Arch;
use tprof_introspect::paging::AddressSpace;
use tprof_introspect::user::Program;

pub use self::bpf::SearchTables;
pub use self::error::AttachError;
pub use self::own::OwnVm;
use self::programs::ProgramLoader;
use self::ram::{OwnRam, Ram};
use self::target::{Access, Found};
pub use self::target::{Method, Target};
use self::vcpu_recorder::VcpuRecorder;
pub use self::vm::Vm;
use super::off_cpu::OffCpuSettings;
use crate::capture::{Architecture, Description, Guest};
use crate::drain::{Collector, Output};
use crate::event_source::EventSource;
use crate::settings::Settings;

#[cfg(target_arch = "x86_64")]
type Host = crate::capture::X86_64;
#[cfg(target_arch = "aarch64")]
type Host = crate::capture::Arm64;
type Paging = <Host as Architecture>::Paging;
type Register = <Host as Architecture>::Register;
type Registers = <Host as Architecture>::Registers;
const ARCH: Arch = if cfg!(target_arch = "x86_64") { Arch::X86 } else { Arch::Arm64 };

const PANICKED: &str = "a thread has panicked";
/// A vCPU whose thread has gone never follows the switch.
const LONGEST_SWITCH: Duration = Duration::from_secs(2);
/// How often the VM as a whole is looked at.
const WATCH_PERIOD: Duration = Duration::from_millis(500);

/// What [`AttachedSampler::run`] gives its caller, in order.
pub enum AttachedOutput {
    /// A batch or a notice.
    Drained(Output),
    /// A file from the guest's memory, which names frames of later batches.
    Program(Box<Program>),
}

/// Why sampling has ended.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Detachment {
    /// [`AttachedSampler::stop`] was called.
    Stopped,
    /// The VMM has exited, or has ended all its vCPUs.
    VmEnded,
    /// The kernel that we have read no longer runs.
    Restarted,
    /// RAM is no longer where it was.
    MemoryMoved,
    /// A sample could not be taken, for this reason.
    Failed(String),
}

/// What the threads of all vCPUs share.
struct Shared {
    collector: Collector,
    call_graph: bool,
    off_cpu: OffCpuSettings,
    vm: Vm,
    process: tprof_sys::Process,
    found: Found,
    /// Present if the guest is this process's own.
    own_ram: Option<Box<OwnRam>>,
    /// The KASLR slide.
    bias: u64,
    programs: ProgramLoader,
    /// How many vCPUs are paused by their VMM.
    paused: AtomicU8,
    /// For how many sampling is on.
    vcpus_on: AtomicU8,
    ending: OnceLock<Detachment>,
}

/// One vCPU's source of samples.
enum Source {
    Bpf(Box<bpf::Source>),
    Ptrace(ptrace::Source),
}

/// Samples a [`Target`]. It starts switched off.
pub struct AttachedSampler {
    shared: Shared,
    sources: parking_lot::Mutex<Vec<Source>>,
    notices: Vec<String>,
    watcher: OnceLock<thread::Thread>,
    /// The threads that follow the switch.
    recorders: OnceLock<Vec<thread::Thread>>,
}

impl AttachedSampler {
    /// Opens all that sampling needs.
    pub fn new(
        target: Target,
        settings: &Settings,
        description: Description,
        tables: &SearchTables,
    ) -> Result<Self, AttachError> {
        let (mut guest, mut settings) = (Guest::new(description), settings.clone());
        settings.adapt_to(&guest.os)?;
        guest.programs.make_room();
        let events = events::choose(&settings, target.method())?;
        Self::open((target, None), &settings, events, guest.into(), tables)
    }

    fn open(
        (target, own_ram): (Target, Option<Box<OwnRam>>),
        settings: &Settings,
        (sources, mut notices): (Vec<EventSource>, Vec<String>),
        guest: Arc<Guest>,
        tables: &SearchTables,
    ) -> Result<Self, AttachError> {
        let Target { vm, process, found, access, .. } = target;
        let ram = Ram::new(&process, &found.slots, own_ram.as_deref());
        let memory = AddressSpace::new(&ram, found.paging);
        let around = found.in_kernel.iter().find_map(|&it| guest.bias_around(&memory, it));
        let bias = around.or(guest.known_bias()).ok_or(AttachError::Ended)?;
        if guest.os.is_linux() && guest.os.layout().and_then(|it| it.task_fields()).is_none() {
            notices.push("this kernel does not name its variables, so tasks are unknown; give its vmlinux or System.map with --symbols".to_owned());
        }
        if found.vcpus.len() < vm.cpus() {
            notices.push(format!(
                "only {} of the VM's {} vCPUs run, and are sampled",
                found.vcpus.len(),
                vm.cpus()
            ));
        }
        let cpus = found.vcpus.len().try_into().map_err(|_| AttachError::TooManyVcpus(vm.pid))?;
        let shared = Shared {
            collector: Collector::new(sources, guest, cpus),
            call_graph: settings.call_graph && !settings.counts_only,
            off_cpu: OffCpuSettings::of(settings),
            programs: ProgramLoader::default(),
            paused: AtomicU8::new(0),
            vcpus_on: AtomicU8::new(0),
            own_ram,
            ending: OnceLock::new(),
            vm,
            process,
            found,
            bias,
        };
        let sources = match access {
            Access::Bpf(access) => {
                let sources = access.start(&shared, tables)?;
                sources.into_iter().map(|it| Source::Bpf(it.into())).collect()
            }
            Access::Ptrace(access) => {
                access.start(&shared).into_iter().map(Source::Ptrace).collect::<Vec<_>>()
            }
        };
        let (watcher, recorders) = Default::default();
        Ok(Self { shared, sources: sources.into(), notices, watcher, recorders })
    }

    /// Starts or stops sampling.
    pub fn switch(&self, on: bool) {
        self.shared.collector.switch(on, || ());
        self.recorders.get().into_iter().flatten().for_each(thread::Thread::unpark);
    }

    /// Returns once every vCPU has followed the last [`Self::switch`].
    pub fn wait_for_switch(&self) {
        let (Shared { collector, vcpus_on, found, .. }, began) = (&self.shared, Instant::now());
        let wanted = || if collector.is_on() { found.vcpus.len() } else { 0 };
        while usize::from(vcpus_on.load(Relaxed)) != wanted()
            && !self.shared.is_over()
            && began.elapsed() < LONGEST_SWITCH
        {
            thread::sleep(Duration::from_micros(200));
        }
    }

    /// Makes [`Self::run`] return.
    pub fn stop(&self) {
        self.shared.end(Detachment::Stopped);
        self.watcher.get().inspect(|it| it.unpark());
    }

    /// Samples until it is stopped, or the VM is no longer the one that was opened.
    pub fn run(&self, emit: &(dyn Fn(AttachedOutput) + Sync)) -> Detachment {
        let (shared, (done, is_done)) = (&self.shared, mpsc::channel::<()>());
        let notice = |text: String| emit(AttachedOutput::Drained(Output::Notice(text)));
        self.notices.iter().cloned().for_each(notice);
        let watcher = self.watcher.get_or_init(thread::current);
        thread::scope(|scope| {
            let drain = scope.spawn(move || {
                let _guard = EndOnPanic(shared);
                shared.collector.drain(
                    &is_done,
                    |_| Vec::new(),
                    |it| emit(AttachedOutput::Drained(it)),
                );
            });
            let sample = |(index, source)| {
                scope.spawn(move || {
                    let _guard = EndOnPanic(shared);
                    match (VcpuRecorder::new(shared, index, emit), source) {
                        (Ok(recorder), Source::Bpf(source)) => source.run(recorder),
                        (Ok(recorder), Source::Ptrace(source)) => source.run(recorder),
                        (Err(error), _) => shared.end(Detachment::Failed(error.to_string())),
                    }
                    watcher.unpark();
                })
            };
            let mut vcpus: Vec<_> =
                (0..=u8::MAX).zip(std::mem::take(&mut *self.sources.lock())).map(sample).collect();
            _ = self.recorders.set(vcpus.iter().map(|it| it.thread().clone()).collect());
            vcpus.push(scope.spawn(move || {
                let _guard = EndOnPanic(shared);
                off_cpu::run(shared, emit);
            }));
            let ending = match shared.own_ram {
                // Its owner knows what becomes of it.
                Some(_) => shared.ending.wait().clone(),
                None => shared.watch(notice),
            };
            self.switch(false);
            vcpus.iter().for_each(|it| it.thread().unpark());
            let has_panicked = vcpus.into_iter().flat_map(|it| it.join().err()).count() > 0;
            drop(done);
            drain.thread().unpark();
            if drain.join().is_err() || has_panicked {
                Detachment::Failed(PANICKED.into())
            } else {
                ending
            }
        })
    }
}

/// Ends the sampling if its thread panics.
struct EndOnPanic<'a>(&'a Shared);

impl Drop for EndOnPanic<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.end(Detachment::Failed(PANICKED.into()));
        }
    }
}

impl Shared {
    /// The first reason stands.
    fn end(&self, why: Detachment) {
        _ = self.ending.set(why);
    }

    /// A view of the guest's RAM, for one thread.
    fn ram(&self) -> Ram<'_> {
        Ram::new(&self.process, &self.found.slots, self.own_ram.as_deref())
    }

    fn is_over(&self) -> bool {
        self.ending.get().is_some()
    }

    /// Tells of what happens to the VM, until sampling is to end.
    fn watch(&self, notice: impl Fn(String)) -> Detachment {
        let (mut cpus, mut was_paused) = (self.vm.cpus(), false);
        loop {
            thread::park_timeout(WATCH_PERIOD);
            let is_gone = || {
                self.process.has_ended()
                    || self.found.vcpus.iter().all(|it| it.thread.state().is_none())
            };
            let mappings = self.process.mappings().unwrap_or_default();
            if is_gone() || mappings.is_empty() {
                self.end(Detachment::VmEnded);
            } else if !self.found.slots.iter().all(|it| it.is_in(&mappings)) {
                self.end(Detachment::MemoryMoved);
            }
            if let Some(ending) = self.ending.get() {
                return ending.clone();
            }
            let now = Vm::of_process(self.vm.pid).map_or(cpus, |it| it.cpus());
            if now > std::mem::replace(&mut cpus, now) {
                notice(
                    "the VM has gained a vCPU, which is not sampled; attach again for that"
                        .to_owned(),
                );
            }
            let is_paused = usize::from(self.paused.load(Relaxed)) == self.found.vcpus.len();
            if is_paused != std::mem::replace(&mut was_paused, is_paused) {
                notice(format!("the VM {}", if is_paused { "is paused" } else { "runs again" }));
            }
        }
    }
}
