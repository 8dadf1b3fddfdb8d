//! Where KVM comes from, and starting the engine there.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::thread;

use tprof_emulated_host::{Arm64, Emulator, Host, Lack, Launch};
use tprof_machine::{Config, Protocol, kvm_answers_rdpmc};
use tprof_vpmu::Choice;

use crate::link::Job;
use crate::plan::arm_build::ArmBuild;
use crate::plan::disk;
use crate::{Error, engine};

/// A source of KVM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accel {
    /// This machine's.
    Kvm,
    /// That of a Linux which runs on QEMU's emulated CPU.
    Emulated,
}

/// Says why this machine's KVM is not fit for a guest, if it is not.
pub fn why_not_kvm(guest_is_linux: bool) -> Option<String> {
    match tprof_machine::check_kvm() {
        Err(error) => Some(error.to_string()),
        Ok(()) if guest_is_linux && !tprof_machine::has_hardware_virtualization() => {
            Some("this CPU shows neither vmx nor svm, so its KVM cannot run Linux".to_owned())
        }
        Ok(()) => None,
    }
}

/// Says why this machine's KVM would give wrong counts with `pmu`, if it would.
pub(crate) fn why_no_model(pmu: &Choice) -> Option<String> {
    let why = "this kernel's KVM answers RDPMC with 0, in place of a PMU model";
    (matches!(pmu, Choice::Model(_)) && kvm_answers_rdpmc()).then(|| why.to_owned())
}

fn host_for(guest: Protocol) -> Result<Host, Lack> {
    if !guest.is_arm() {
        return Host::find();
    }
    let mut variant = Arm64::from_environment()?;
    variant.nvhe |= guest.is_armv7();
    Host::find_arm64(variant)
}

/// The place where the engine will run.
pub(crate) enum Venue {
    Here,
    Emulated {
        host: Box<Host>,
        /// The engine's build, if this program cannot run on that host.
        engine: Option<Vec<u8>>,
        why: Option<String>,
    },
}

impl Venue {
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
                return tprof_machine::check_kvm().map(|()| Self::Here).map_err(refuse);
            }
            Some(Accel::Emulated) => None,
            None if is_foreign => Some("the guest is for Arm".to_owned()),
            None => match why_not_kvm(guest.is_linux()).or_else(|| why_no_model(&machine.pmu)) {
                None => return Ok(Self::Here),
                why => why,
            },
        };
        match host_for(guest) {
            Ok(host) => {
                let engine = is_foreign.then(ArmBuild::find).transpose()?.map(|it| it.engine);
                Ok(Self::Emulated { host: Box::new(host), engine, why })
            }
            Err(lack) => {
                let why = why.map(|why| format!("{why}, and ")).unwrap_or_default();
                let cure = lack.cure();
                Err(Error::Refused(format!("{why}there is no emulated host: {lack} ({cure})")))
            }
        }
    }

    pub(crate) fn accel(&self) -> Accel {
        match self {
            Self::Here => Accel::Kvm,
            Self::Emulated { .. } => Accel::Emulated,
        }
    }

    /// What the user must know about this choice.
    pub(crate) fn notice(&self) -> Option<String> {
        let Self::Emulated { why, .. } = self else { return None };
        let why = why.as_ref().map(|why| format!(": {why}")).unwrap_or_default();
        Some(format!("using the emulated host{why}"))
    }

    /// Returns the link to the engine, and the emulator that must be kept for as long. From
    /// here on the process may be confined.
    pub(crate) fn start(self, mut job: Job) -> Result<(UnixStream, Option<Emulator>), Error> {
        let failed =
            |cause: &dyn std::fmt::Display| Error::Engine(format!("cannot start: {cause}"));
        let Self::Emulated { host, engine, .. } = self else {
            let (ours, theirs) = UnixStream::pair().map_err(|it| failed(&it))?;
            job.confinement.confine_process(None)?;
            let serve = move || engine::serve(job, File::from(OwnedFd::from(theirs)));
            thread::Builder::new().name("engine".into()).spawn(serve).map_err(|it| failed(&it))?;
            return Ok((ours, None));
        };
        // The vCPUs run on QEMU's threads, so it is QEMU that keeps to the cores. It emulates no
        // more CPUs than it has cores.
        let cores = std::mem::take(&mut job.machine.pin);
        if !cores.is_empty() {
            tprof_sys::pin(&cores).map_err(|it| failed(&it))?;
        }
        let disks = &job.machine.disks;
        let has_scratch: Vec<_> = disks.iter().map(|disk| disk.scratch.is_some()).collect();
        let payload = postcard::to_stdvec(&(&job, has_scratch)).map_err(|it| failed(&it))?;
        // The job is there twice while it is decoded.
        let memory = job.machine.memory + 2 * payload.len() as u64;
        let mut launch = Launch::new(job.machine.cpus.into(), memory);
        (launch.program, launch.payload) = (engine, payload);
        launch.disks = disk::take_apart(disks).map_err(|it| failed(&it))?;
        let (emulator, link) = host.start(&launch).map_err(|it| failed(&it))?;
        job.confinement.confine_process(Some(emulator.id()))?;
        Ok((link, Some(emulator)))
    }
}
