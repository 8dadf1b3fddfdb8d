//! `tprof-vmm doctor`: what this machine can do, and how to get what it lacks.

mod facts;
mod self_test;

use std::io::Write;
use std::path::Path;

use tprof_emulated_host::{Arm64, FindError, Host};
use tprof_runner::{ArmBuildError, OsKind, find_arm_build, status, why_not_kvm};

use crate::terminal;

/// What there is, or else what is lacking and the cure.
type Finding = Result<String, (String, String)>;

fn describe(host: Result<Host, FindError>) -> Finding {
    let host = host.map_err(|error| (error.to_string(), error.cure()))?;
    let (qemu, kernel) = (host.qemu().display(), host.kernel().display());
    Ok(format!("{qemu} ({}) with {kernel}", host.version()))
}

/// Prints the findings. It fails only if no Linux guest can be run at all, or a self-test fails.
pub fn run(wants_self_test: bool) -> anyhow::Result<u8> {
    let kvm = why_not_kvm(OsKind::Bare).map_or(Ok("/dev/kvm works".to_owned()), |why| {
        let cure = match Path::new("/dev/kvm").exists() {
            true => "sudo usermod -aG kvm $USER, then log in again",
            false if cfg!(target_arch = "aarch64") => "boot a kernel that has KVM, at EL2",
            false => "sudo modprobe kvm_intel || sudo modprobe kvm_amd",
        };
        Err((why, cure.to_owned()))
    });
    let linux = kvm.clone().and_then(|_| {
        let cure = "turn on (nested) virtualization, or use the emulated host";
        let works = "it has hardware virtualization";
        why_not_kvm(OsKind::Linux).map_or(Ok(works.to_owned()), |why| Err((why, cure.to_owned())))
    });
    let emulated = describe(Host::find());
    let arm_host = describe(Arm64::from_environment().and_then(Host::find_arm64));
    let arm_build = find_arm_build().map(|folder| folder.display().to_string());
    let arm_build = arm_build.map_err(|error| (error.to_string(), ArmBuildError::CURE.to_owned()));
    let pmu = match tprof_sampler::check_host_pmu() {
        Ok(()) => Ok("cycles come from a hardware counter".to_owned()),
        Err(why) => Err((
            format!("cycles come from a timer, because {why}"),
            "none is needed to find hot code; other events need a host with a PMU".to_owned(),
        )),
    };
    let seccomp = tprof_machine::check_seccomp().map(|()| "runs are confined".to_owned());
    let cure = "use a kernel with CONFIG_SECCOMP_FILTER, in a container that allows seccomp(2)";
    let seccomp = seccomp.map_err(|why| (why.to_string(), cure.to_owned()));
    let runs_linux = linux.is_ok() || emulated.is_ok();
    let (has_kvm, needs_emulation) = (kvm.is_ok(), linux.is_err() && emulated.is_ok());

    let mut out = Vec::new();
    let findings = [
        ("KVM", kvm),
        ("Linux on KVM", linux),
        ("emulated host", emulated),
        ("arm64 host", arm_host),
        ("aarch64 build", arm_build),
        ("host PMU", pmu),
        ("seccomp", seccomp),
    ];
    for (what, finding) in findings {
        match finding {
            Ok(detail) => writeln!(out, "yes  {what:<14} {detail}")?,
            Err((why, cure)) => writeln!(out, "no   {what:<14} {why}\n{:19} cure: {cure}", "")?,
        }
    }
    terminal::print(&out)?;
    if wants_self_test {
        terminal::print(facts::describe().as_bytes())?;
    }
    let passes = !wants_self_test || self_test::run(has_kvm, needs_emulation)?;
    Ok(if runs_linux && passes { 0 } else { status::FAILURE })
}
