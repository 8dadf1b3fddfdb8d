//! Chooses where the engine runs, and starts it there.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;

use tprof_emulated_host::{Arm64, Emulator, FindError, Host, Launch};
use tprof_machine::{Config, Protocol};
use tprof_profile::limits;
use tprof_vpmu::Choice;

use crate::arm_build::{ArmBuild, stale_warning};
use crate::host::{why_no_pmu_model, why_not_kvm, why_too_slow};
use crate::link::{self, Job};
use crate::{Accel, Error, Stage, Update, Watcher, engine};

/// QEMU leaves wrong flags when a SETcc to memory meets a nested page fault, so an x86 guest's RAM
/// is mapped before it runs. That takes time in proportion, and reaches no RAM above 4 GiB.
const MAX_PREMAPPED: u64 = 3 << 30;
const BPF_MEMORY: u64 = 512 << 20;

fn host_for(guest: Protocol) -> Result<Host, FindError> {
    if !guest.is_arm() {
        return Host::find();
    }
    let mut variant = Arm64::from_environment()?;
    variant.nvhe |= guest.is_armv7();
    Host::find_arm64(variant)
}

pub(crate) enum Backend {
    /// A thread of this process, on this machine's KVM.
    Native,
    Emulated {
        host: Box<Host>,
        /// The engine's build, if this program cannot run on that host.
        engine: Option<Vec<u8>>,
        why: Option<String>,
    },
}

impl Backend {
    pub(crate) fn choose(wanted: Option<Accel>, machine: &Config) -> Result<Self, Error> {
        let guest = machine.protocol;
        let is_foreign = !guest.is_native();
        let why = match wanted {
            Some(Accel::Kvm) if is_foreign => {
                let refusal = "this x86 machine's KVM cannot run an Arm guest; leave --accel out";
                return Err(Error::Refused(refusal.to_owned()));
            }
            Some(Accel::Kvm) => {
                let refuse = |error| Error::Refused(format!("{error}; try --accel emulated"));
                return tprof_machine::check_kvm().map(|()| Self::Native).map_err(refuse);
            }
            Some(Accel::Emulated) => None,
            None if is_foreign => Some("the guest is for Arm".to_owned()),
            None => match why_not_kvm(guest.os())
                .or_else(|| why_no_pmu_model(&machine.pmu))
                .or_else(|| why_too_slow(guest, &machine.pmu))
            {
                None => return Ok(Self::Native),
                why => why,
            },
        };
        match host_for(guest) {
            Ok(host) => {
                let engine = is_foreign.then(ArmBuild::find).transpose()?.map(|it| it.engine);
                Ok(Self::Emulated { host: Box::new(host), engine, why })
            }
            Err(error) => {
                let why = why.map(|why| format!("{why}, and ")).unwrap_or_default();
                let cure = error.cure();
                Err(Error::Refused(format!("{why}there is no emulated host: {error} ({cure})")))
            }
        }
    }

    pub(crate) fn accel(&self) -> Accel {
        match self {
            Self::Native => Accel::Kvm,
            Self::Emulated { .. } => Accel::Emulated,
        }
    }

    /// Tells the user that the emulated host is being started, if it is.
    pub(crate) fn announce(&self, watcher: &mut dyn Watcher) {
        let Self::Emulated { why, engine, .. } = self else { return };
        let why = why.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        watcher.notice(&format!("using the emulated host{why}"));
        if let Some(warning) = engine.as_deref().and_then(stale_warning) {
            watcher.notice(&warning);
        }
        watcher.update(Update::Stage(Stage::StartingHost));
    }

    /// Returns the link to the engine, and the emulator, which must outlive the link. From here on
    /// the process may be confined.
    pub(crate) fn start(self, mut job: Job) -> Result<(UnixStream, Option<Emulator>), Error> {
        let failed =
            |cause: &dyn std::fmt::Display| Error::Engine(format!("cannot start: {cause}"));
        let Self::Emulated { host, engine, .. } = self else {
            let (ours, theirs) = UnixStream::pair().map_err(|it| failed(&it))?;
            job.confinement.confine_process(None, job.uses_bpf())?;
            let serve = move || engine::serve(job, File::from(OwnedFd::from(theirs)), None);
            thread::Builder::new().name("engine".into()).spawn(serve).map_err(|it| failed(&it))?;
            return Ok((ours, None));
        };
        // The vCPUs run on QEMU's threads, so QEMU is pinned instead. It emulates no
        // more CPUs than it has cores.
        let cores = std::mem::take(&mut job.machine.pin);
        if !cores.is_empty() {
            tprof_sys::pin(&cores).map_err(|it| failed(&it))?;
        }
        let (machine, confinement) = (&job.machine, job.confinement);
        // BPF's samples are unwound beside the vCPUs, and wait in rings of the host's kernel.
        let (more_cpus, more_memory) =
            if job.uses_bpf() { (1, BPF_MEMORY) } else { (0, exact_memory(&job)) };
        let mut launch =
            Launch::new(u32::from(machine.cpus) + more_cpus, machine.memory + more_memory);
        if !machine.protocol.is_arm() && machine.memory <= MAX_PREMAPPED {
            launch.guest_ram = machine.memory;
        }
        launch.disks = link::disks::to_files(&machine.disks).map_err(|it| failed(&it))?;
        launch.payload = link::payload::pack(job).map_err(|it| failed(&it))?;
        launch.program = engine;
        let (emulator, link) = host.start(launch).map_err(|it| failed(&it))?;
        confinement.confine_process(Some(emulator.id()), false)?;
        Ok((link, Some(emulator)))
    }
}

/// What exact counting may take: the decoded code and the tables of each vCPU, and for a profile
/// the most stacks that a file may hold, twice over while their table grows.
fn exact_memory(job: &Job) -> u64 {
    const PER_VCPU: u64 = 96 << 20;
    const PER_STACK: u64 = 80;
    let stacks = match &job.sampling {
        Some(settings) if settings.exact && !settings.counts_only => limits::STACKS as u64,
        Some(settings) if settings.exact => 0,
        _ if matches!(job.machine.pmu, Choice::Model(_)) => 0,
        _ => return 0,
    };
    PER_VCPU * u64::from(job.machine.cpus) + PER_STACK * stacks
}
