//! The profile's header for a guest that we boot.

use tprof_profile as profile;

use crate::image::Image;
use crate::link::{Init, Job};
use crate::{Accel, Options, recorder};

pub(crate) fn header(options: &Options, job: &Job, image: &Image, accel: Accel) -> profile::Run {
    let mut run = recorder::header(image);
    run.set_accel(match accel {
        Accel::Kvm => profile::Accel::Kvm,
        Accel::Emulated => profile::Accel::Emulated,
    });
    run.cpus = job.machine.cpus.into();
    run.kernel_is_elf32 = job.machine.kernel.starts_with(b"\x7fELF\x01");
    run.kernel_arguments.clone_from(&job.machine.arguments);
    run.command = options.payload.command.iter().map(|it| it.to_string_lossy().into()).collect();
    run.call_graph = job.sampling.as_ref().is_some_and(|it| it.call_graph);
    if job.uses_bpf() {
        run.set_method(profile::Method::Bpf);
    }
    let is_whole =
        options.recording.as_ref().is_some_and(|it| it.start_on.is_none() && it.stop_on.is_none());
    run.boot_only = job.init == Init::PowerOff && is_whole;
    run
}
