//! Builds a machine, and runs it once.

use std::sync::{Arc, RwLock, mpsc};
use std::{io, panic, thread};

use kvm_bindings::KVM_CAP_HALT_POLL;
use kvm_ioctls::VcpuFd;
use tprof_sys::{CoreKind, Kick, pin};
use tprof_vpmu::Choice;

use crate::arch::{Devices, pmu::EmulatedPmu};
use crate::control::Shared;
use crate::error::Doing;
use crate::pmu::{Emulation, PmuUsage};
use crate::sys::ioctl::Vm;
use crate::vcpu::Vcpu;
use crate::{
    Client, Config, Cpu, DiskFailure, Error, Filter, Handle, Observer, Ram, Snapshot, Stop, arch,
    event_loop,
};

/// Says why this machine's KVM cannot be used, if it cannot.
pub fn check_kvm() -> Result<(), Error> {
    arch::open_kvm().map(drop)
}

impl Config {
    /// Finds what would keep this kernel from loading, without needing KVM. A kernel of another
    /// architecture passes: only a build for that one can tell.
    pub fn check(&self) -> Result<(), Error> {
        if !self.protocol.is_native() {
            return Ok(());
        }
        arch::load(&Ram::new(self.memory)?, self).map(drop)
    }
}

/// A guest that is ready for its first instruction.
pub struct Machine {
    vm: Arc<Vm>,
    emulation: Option<Emulation>,
    vcpus: Vec<VcpuFd>,
    shared: Arc<Shared>,
    clock_hz: u64,
    cores: Vec<usize>,
    confine: bool,
    interprets: bool,
    /// What the user must know of the PMU.
    notice: Option<String>,
}

/// How a run ended.
#[derive(Debug)]
pub struct Ending {
    /// The reason.
    pub stop: Stop,
    /// Where each vCPU was.
    pub cpus: Vec<Snapshot>,
    /// What each vCPU did with an emulated PMU. Empty if there was none.
    pub pmu: Vec<PmuUsage>,
    /// An access to a disk that the host refused. The machine stops at the first.
    pub disk_failure: Option<DiskFailure>,
}

impl Machine {
    /// Creates the VM and loads its kernel.
    pub fn new(config: &Config) -> Result<Self, Error> {
        Self::with_ram(config, Ram::new(config.memory)?)
    }

    /// The same in `ram`, which must be unused and of the size that `config` gives.
    pub fn with_ram(config: &Config, ram: Ram) -> Result<Self, Error> {
        Kick::install().doing("install signal handlers")?;
        CoreKind::prefer(&config.pin).doing("pin the vCPUs")?;
        let kvm = arch::open_kvm()?;
        let entry = arch::load(&ram, config)?;
        let emulation = match &config.pmu {
            Choice::Model(spec) => Some(Emulation::new(spec, config.journal)?),
            _ => None,
        };
        let (vm, vcpus) = arch::create(&kvm, ram, config, emulation.as_ref(), &entry)?;
        // A vCPU that polls for its wake-up would burn host time that the guest spends idle.
        vm.enable_if_present(KVM_CAP_HALT_POLL, 0).doing("turn halt polling off")?;
        let vm = Arc::new(vm);
        let devices = Devices::new(&vm, config)?;
        let clock_hz = arch::clock_hz(&vcpus[0])?;
        let shared = Arc::new(Shared::new(devices, config.cpus)?);
        let notice = match config.pmu {
            Choice::Host(_) if config.protocol.is_arm() => {
                CoreKind::of_host().map(|it| it.notice())
            }
            _ => emulation.as_ref().and_then(Emulation::notice),
        };
        let (cores, confine) = (config.pin.clone(), config.confine);
        let interprets = config.interprets && !matches!(config.pmu, Choice::Host(_));
        Ok(Self { vm, emulation, vcpus, shared, clock_hz, cores, confine, interprets, notice })
    }

    /// Maps the guest's RAM now, so that it takes no nested page fault as it runs. That RAM must
    /// come from [`Ram::populated`].
    #[cfg(target_arch = "x86_64")]
    pub fn premap_ram(mut self) -> Result<Self, Error> {
        arch::premap_ram(self.vm.ram(), &mut self.vcpus[0]).map(|()| self)
    }

    /// A way to reach the machine while it runs.
    pub fn handle(&self) -> Handle {
        Handle(Arc::clone(&self.shared))
    }

    /// The guest's RAM.
    pub fn ram(&self) -> &Ram {
        self.vm.ram()
    }

    /// The nominal rate of the vCPUs' clock.
    pub fn clock_hz(&self) -> u64 {
        self.clock_hz
    }

    /// Runs the guest until it stops. `observe` is called on each vCPU's thread with its index.
    pub fn run<O: Observer>(
        self,
        client: &dyn Client,
        observe: impl Fn(u8, &Cpu) -> io::Result<O> + Sync,
    ) -> Result<Ending, Error> {
        let (shared, vm, observe) = (&*self.shared, &*self.vm, &observe);
        let (emulation, clock_hz, cores) = (self.emulation.as_ref(), self.clock_hz, &self.cores);
        let interprets = self.interprets;
        if let Some(text) = &self.notice {
            client.notice(text);
        }
        let confine = |filter: Filter| if self.confine { filter.apply() } else { Ok(()) };
        // No vCPU enters the guest until every thread is confined.
        let gate = &RwLock::new(());
        let ends: Result<(Vec<_>, Vec<_>), Error> = thread::scope(|scope| {
            let mut closed = Some(gate.write());
            let (setting_up, all_set_up) = mpsc::channel::<()>();
            let _stop = StopOnDrop(shared);
            let mut workers = Vec::new();
            for (index, queues) in shared.devices.queues.iter().enumerate() {
                for _ in 0..queues.workers() {
                    let setting_up = setting_up.clone();
                    let work = move || {
                        let _stop = StopOnDrop(shared);
                        confine(Filter::Disk)?;
                        drop(setting_up);
                        serve_disk(shared, index);
                        Ok::<_, Error>(())
                    };
                    let thread = thread::Builder::new().name(format!("disk{index}"));
                    workers.push(thread.spawn_scoped(scope, work).doing("start a disk's thread")?);
                }
            }
            let spawn = move |(index, fd)| {
                let setting_up = setting_up.clone();
                thread::Builder::new().name(format!("vcpu{index}")).spawn_scoped(scope, move || {
                    let _stop = StopOnDrop(shared);
                    let pmu =
                        emulation.map(|it| EmulatedPmu::new(it, index, clock_hz)).transpose()?;
                    let vcpu = Vcpu::new(index, fd, pmu, interprets, vm, shared, client);
                    let observer = observe(index, &vcpu.cpu).doing("watch a vCPU")?;
                    // Last, because keeping to one kind of core sets the affinity too.
                    if let Some(&core) = cores.iter().cycle().nth(usize::from(index)) {
                        pin(&[core]).doing("pin a vCPU")?;
                    }
                    confine(Filter::Vcpu { opens_counters: emulation.is_some() })?;
                    drop(setting_up);
                    drop(gate.read());
                    vcpu.run(observer)
                })
            };
            let threads: io::Result<Vec<_>> = (0..=u8::MAX).zip(self.vcpus).map(spawn).collect();
            let threads = threads.doing("start a vCPU's thread")?;
            event_loop::run(shared, client, || {
                confine(Filter::Devices)?;
                let _ = all_set_up.recv();
                closed = None;
                Ok(())
            })?;
            workers.into_iter().try_for_each(join)?;
            threads.into_iter().map(join).collect()
        });
        shared.devices.console.flush(client);
        let (cpus, pmu) = ends?;
        let stop = shared.why_stopped().unwrap_or(Stop::Asked);
        let disk_failure = DiskFailure::among(&shared.devices.disks);
        Ok(Ending { stop, cpus, pmu: pmu.into_iter().flatten().collect(), disk_failure })
    }
}

fn serve_disk(shared: &Shared, index: usize) {
    let devices = &shared.devices;
    devices.queues[index].work(|| match DiskFailure::among(&devices.disks) {
        Some(_) => shared.stop(Stop::Asked),
        None => devices.raise(index),
    });
}

fn join<T>(thread: thread::ScopedJoinHandle<'_, T>) -> T {
    thread.join().unwrap_or_else(|panic| panic::resume_unwind(panic))
}

/// However one of the machine's threads ends, the others must not run on.
struct StopOnDrop<'a>(&'a Shared);

impl Drop for StopOnDrop<'_> {
    fn drop(&mut self) {
        self.0.stop(Stop::Asked);
    }
}
