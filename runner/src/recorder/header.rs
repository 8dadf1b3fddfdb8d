//! The part of a profile's header that every source of samples shares.

use std::time::SystemTime;

use tprof_introspect::Arch;
use tprof_profile as profile;

use crate::image::Image;

/// Describes the kernel of `image`, for a run that starts now. The caller adds the rest.
pub(crate) fn header(image: &Image) -> profile::Run {
    let mut run = profile::Run::default();
    run.set_arch(match image.kernel.arch() {
        Arch::Arm64 => profile::Arch::Arm64,
        Arch::Arm => profile::Arch::Arm,
        Arch::X86 => profile::Arch::X86_64,
    });
    run.kernel.clone_from(&image.name);
    run.kernel_release = image.kernel.version().unwrap_or_default().to_owned();
    run.kernel_build_id = image.kernel.build_id().to_vec();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    run.started_ns = now.as_nanos().try_into().unwrap_or_default();
    run
}
