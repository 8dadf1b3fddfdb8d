//! Matches the built-in init and the PMU model to the guest's architecture.

use tprof_emulated_host::cache_folder;
use tprof_guest_images::target::{HOST_ARCH, Target};
use tprof_introspect::Arch;
use tprof_machine::Protocol;
use tprof_vpmu::{Choice, Family};

use crate::Error;
use crate::arm_build::ArmBuild;

/// Refuses a guest that no host here can run, and a PMU model that its CPU cannot have.
pub(crate) fn check(guest: Protocol, pmu: &Choice) -> Result<(), Error> {
    if !guest.is_native() && !guest.is_arm() {
        let refusal = "an x86 guest needs an x86 machine; name an Arm kernel with --kernel";
        return Err(Error::Refused(refusal.to_owned()));
    }
    let Choice::Model(spec) = pmu else { return Ok(()) };
    let (arch, family) = (guest.arch(), spec.family());
    let (fits, model) = match arch {
        Arch::Arm64 => (family == Family::Armv8, "armv8"),
        Arch::Arm => (family == Family::Armv7, "armv7"),
        Arch::X86 => (matches!(family, Family::Intel | Family::Amd), "intel or --pmu amd"),
    };
    let refusal = || format!("the guest is for {arch}, and {spec} is not; try --pmu {model}");
    if fits { Ok(()) } else { Err(Error::Refused(refusal())) }
}

/// The built-in init, and where the guest's programs come from.
pub(crate) fn target(guest: Protocol) -> Result<Target, Error> {
    let (init, root) = match guest.arch() {
        HOST_ARCH => return Ok(Target::native()),
        Arch::Arm => ("init-arm", "armhf"),
        _ => ("init-arm64", "arm64"),
    };
    let root = cache_folder().map(|cache| cache.join("roots").join(root)).filter(|it| it.is_dir());
    Ok(Target::new(guest.arch(), ArmBuild::find()?.read(init)?, root))
}
