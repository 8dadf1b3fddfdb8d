//! The emulated x86 host computes right, and offers what its QEMU can emulate.

use std::thread;
use std::time::{SystemTime, UNIX_EPOCH};

use libtest_mimic::Trial;
use rustix::thread::{CpuSet, sched_getaffinity};
use tprof_emulated_host::Host;

use crate::support::{Finished, Needs, Scratch, finish, kernel, kernel_folder};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        a_guest_gets_the_right_flags,
        vcpus_that_load_their_x87_state_leave_each_other_alone,
        the_host_has_avx_and_a_cpu_for_each_vcpu_that_has_a_core,
        an_old_qemu_gets_one_cpu_and_hides_what_it_gets_wrong,
        a_second_run_restores_the_host_and_has_the_right_time,
        an_unpacked_kernel_gets_five_paging_levels_where_the_cpu_has_them,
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

fn vcpus_that_load_their_x87_state_leave_each_other_alone() {
    let dir = Scratch::new();
    dir.program("fpu_loads", "");
    dir.linux("6.12-cloud", "run --accel emulated --cpus 2 --copy-in fpu_loads", "./fpu_loads")
        .expect(0);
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
    let used = thread::available_parallelism().unwrap().get().min(3);
    assert_eq!(cpus, if used > 1 { used + 1 } else { 1 });

    let allowed = sched_getaffinity(None).unwrap();
    let core = (0..CpuSet::MAX_CPU).find(|&core| allowed.is_set(core)).unwrap();
    assert_eq!(features("", &format!("--cpus 2 --pin {core}")).1, 1);
}

fn an_old_qemu_gets_one_cpu_and_hides_what_it_gets_wrong() {
    let (run, cpus) = features("7.2.0", "--cpus 2");
    run.prints("features:.");
    assert_eq!(cpus, 1);
}

/// Runs `script` in Linux, with a cache of `dir`'s own, and the real QEMU behind `dir`'s `qemu`.
fn with_own_cache(dir: &Scratch, script: &str) -> Finished {
    let kernels = kernel_folder("").display().to_string();
    dir.sh(&format!("chmod +x qemu; mkdir -p tprof-vmm; ln -sfT '{kernels}' tprof-vmm/kernels"));
    let rest = ["--kernel", &kernel("6.12-cloud"), "--", "sh", "-c", script];
    let mut command = dir.vmm("-q --accel emulated --timeout 300", &rest);
    command.env("XDG_CACHE_HOME", dir.path("")).env("TPROF_QEMU", dir.path("qemu"));
    command.env("REAL_QEMU", Host::find().unwrap().qemu());
    finish(command.spawn().unwrap(), b"")
}

fn a_second_run_restores_the_host_and_has_the_right_time() {
    let dir = Scratch::new();
    dir.write("qemu", "#!/bin/sh\necho \"$*\" >arguments\nexec \"$REAL_QEMU\" \"$@\"\n");
    let now = || SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs();
    let is_restored = || {
        let (before, run) = (now(), with_own_cache(&dir, "date +%s").expect(0));
        // The guest's clock chip has only whole seconds.
        let time: u64 = run.stdout().trim().parse().unwrap();
        assert!((before - 1..=now() + 1).contains(&time), "{time} for {before}");
        dir.read("arguments").contains("-incoming")
    };
    assert!(!is_restored());
    // A host that went on from its snapshot's time would be behind by more than its boot takes.
    thread::sleep(std::time::Duration::from_secs(5));
    assert!(is_restored());

    dir.sh("truncate -s 1M tprof-vmm/snapshots/*");
    with_own_cache(&dir, "true").expect(125).says("the emulated host died");
    assert!(!is_restored());
}

fn an_unpacked_kernel_gets_five_paging_levels_where_the_cpu_has_them() {
    let dir = Scratch::new();
    dir.write("qemu", "#!/bin/bash\nexec \"$REAL_QEMU\" \"${@/#EPYC/EPYC,+la57}\"\n");
    // Linux hides the flag unless it has been started with five levels.
    with_own_cache(&dir, "grep -w la57 /proc/cpuinfo").expect(0);
}
