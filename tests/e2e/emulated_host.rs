//! The emulated x86 host computes right, and offers what its QEMU can emulate.

use std::thread;

use libtest_mimic::Trial;
use rustix::thread::{CpuSet, sched_getaffinity};
use tprof_emulated_host::Host;

use crate::support::{Finished, Needs, Scratch, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        a_guest_gets_the_right_flags,
        the_host_has_avx_and_a_cpu_for_each_vcpu_that_has_a_core,
        an_old_qemu_gets_one_cpu_and_hides_what_it_gets_wrong,
    ]
}

/// The real QEMU, which may give another version, and which notes how many CPUs it is to have.
const WRAPPER: &str = r#"#!/bin/bash
[[ $VERSION && ${!#} == -version ]] && exec echo "QEMU emulator version $VERSION"
[[ $* =~ -smp\ ([0-9]+) ]] && echo -n "${BASH_REMATCH[1]}" >cpus
exec "$REAL_QEMU" "$@"
"#;

fn a_guest_gets_the_right_flags() {
    let dir = Scratch::new();
    dir.bare_metal("flags", "");
    dir.run("run --accel emulated --kernel flags").expect(0).prints(" checked");
}

/// Runs the guest `features`, and returns also how many CPUs the host had.
fn features(version: &str, words: &str) -> (Finished, usize) {
    let dir = Scratch::new();
    dir.bare_metal("features", "");
    dir.write("qemu", WRAPPER);
    dir.sh("chmod +x qemu");
    let mut command = dir.vmm(&format!("run --accel emulated --kernel features {words}"), &[]);
    command.env("TPROF_QEMU", dir.path("qemu")).env("VERSION", version);
    command.env("REAL_QEMU", Host::find().unwrap().qemu());
    (finish(command.spawn().unwrap(), b"").expect(0), dir.read("cpus").parse().unwrap())
}

fn the_host_has_avx_and_a_cpu_for_each_vcpu_that_has_a_core() {
    let (run, cpus) = features("", "--cpus 3");
    run.prints("features: cx16 avx.");
    assert_eq!(cpus, thread::available_parallelism().unwrap().get().min(3));

    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).find(|&core| allowed.is_set(core)).unwrap();
    assert_eq!(features("", &format!("--cpus 2 --pin {core}")).1, 1);
}

fn an_old_qemu_gets_one_cpu_and_hides_what_it_gets_wrong() {
    let (run, cpus) = features("7.2.0", "--cpus 2");
    run.prints("features:.");
    assert_eq!(cpus, 1);
}
