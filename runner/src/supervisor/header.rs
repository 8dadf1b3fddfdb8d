//! The profile's record of what was run.

use std::time::SystemTime;

use tprof_introspect::Arch;
use tprof_profile as profile;

use crate::image::Image;
use crate::link::{Init, Job};
use crate::{Accel, Options};

pub(crate) fn header(options: &Options, job: &Job, image: &Image, accel: Accel) -> profile::Run {
    let mut run = profile::Run::default();
    run.set_accel(match accel {
        Accel::Kvm => profile::Accel::Kvm,
        Accel::Emulated => profile::Accel::Emulated,
    });
    run.set_arch(match image.kernel.arch() {
        Arch::Arm64 => profile::Arch::Arm64,
        Arch::Arm => profile::Arch::Arm,
        _ => profile::Arch::X86_64,
    });
    run.cpus = job.machine.cpus.into();
    run.kernel.clone_from(&image.name);
    run.kernel_release = image.kernel.version().unwrap_or_default().to_owned();
    run.kernel_build_id = image.kernel.build_id().to_vec();
    run.kernel_is_elf32 = job.machine.kernel.starts_with(b"\x7fELF\x01");
    run.kernel_arguments.clone_from(&job.machine.arguments);
    run.command = options.payload.command.iter().map(|it| it.to_string_lossy().into()).collect();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    run.started_ns = now.as_nanos().try_into().unwrap_or_default();
    run.call_graph = job.sampling.as_ref().is_some_and(|it| it.call_graph);
    let is_whole =
        options.recording.as_ref().is_some_and(|it| it.start_on.is_none() && it.stop_on.is_none());
    run.boot_only = job.init == Init::PowerOff && is_whole;
    run
}
