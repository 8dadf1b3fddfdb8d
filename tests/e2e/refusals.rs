//! Bad input gets one line, before any boot, and costs nothing.

use std::fs;

use libtest_mimic::Trial;

use crate::support::{Needs, Scratch, assert_has, finish, kernel};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        bad_input_is_refused_in_one_line_and_the_profile_stays,
        a_run_that_the_engine_refuses_leaves_the_profile,
        a_command_that_cannot_run_has_the_shells_status,
        wrong_arguments_are_status_125,
        doctor_names_each_lack_with_its_cure,
        the_self_test_passes_and_fails_on_a_host_that_dies,
    ]
}

fn with_kernel() -> Scratch {
    let dir = Scratch::new();
    std::os::unix::fs::symlink(kernel("6.1-cloud"), dir.path("bzImage")).unwrap();
    dir
}

fn bad_input_is_refused_in_one_line_and_the_profile_stays() {
    let dir = with_kernel();
    dir.write("empty", "");
    dir.write("notes", "This is not a kernel.\n".repeat(100));
    dir.write("cut", &fs::read(dir.path("bzImage")).unwrap()[..3 << 20]);
    dir.write(
        "System.map",
        "ffffffffffffffff B The real System.map is in the linux-image-<version>-dbg package\n",
    );
    dir.write("tprof.out", "earlier");
    for (words, cause) in [
        ("--kernel missing", "No such file"),
        ("--kernel empty", "empty"),
        ("--kernel cut", "truncated"),
        ("--kernel notes", "not a kernel"),
        ("--kernel /bin/sh", "program"),
        ("--kernel .", "directory"),
        ("--kernel bzImage --memory 32M", "at least --memory"),
        ("--kernel bzImage --initrd missing", "initrd"),
        ("--kernel bzImage --symbols System.map", "placeholder"),
        ("--kernel bzImage --copy-in missing -- true", "missing"),
        ("--kernel bzImage --env A=1", "for a command"),
        ("--profile cylces", "did you mean \"cycles\""),
        ("-e cycles:", "cycles:"),
        ("-e cycles:x", "cycles:x"),
        ("-e cycles,=0", "cycles,=0"),
        ("-o missing/profile", "cannot write the profile"),
        ("-o .", "directory"),
        ("-o profile.json", "tprof-vmm analyze -o profile.json"),
        ("-- true", "needs a Linux kernel"),
        ("--initrd notes", "needs a Linux kernel"),
        ("--boot multiboot", "multiboot"),
        ("--kernel bzImage --boot-module notes", "Multiboot or PVH"),
        ("--pmu-trace log", "needs an emulated PMU"),
        ("--pmu host --pmu-check", "needs an emulated PMU"),
        ("--pmu intel --pmu-trace missing/log", "cannot write the PMU trace"),
        ("--within main", "add --exact"),
        ("--start-on symbol:mian", "did you mean \"main\""),
        ("--start-on symbol:main --stop-on symbol:main", "one function"),
    ] {
        let run = dir.run(words).expect(125).says(cause);
        assert_eq!((run.stderr.lines().count(), run.stdout().as_str()), (1, ""), "{words}");
        assert_eq!(dir.read("tprof.out"), "earlier");
        assert!(!dir.path("tprof.out.old").exists());
    }
}

fn a_run_that_the_engine_refuses_leaves_the_profile() {
    let dir = Scratch::new();
    dir.write("tprof.out", "earlier");
    dir.run("-e kvm:exits").expect(125);
    assert_eq!(dir.read("tprof.out"), "earlier");
    assert!(!dir.path("tprof.out.old").exists());
}

fn a_command_that_cannot_run_has_the_shells_status() {
    let dir = with_kernel();
    dir.write("data", "no program");
    dir.run("--kernel bzImage -- no-such-program").expect(127).says("no-such-program");
    dir.run("--kernel bzImage -- ./data").expect(126).says("data");
}

fn wrong_arguments_are_status_125() {
    let dir = Scratch::new();
    for words in ["--no-such-flag", "--cpus 0", "--memory lots", "--timeout 0", "-F 0", "analyze"] {
        dir.run(words).expect(125);
    }
    for words in ["--pass-on (", "--fail-on=", "--pmu-check=no", "--boot x", "--stop-on symbol:"] {
        dir.run(words).expect(125).says("invalid value");
    }
    dir.run("--help").expect(0).prints("Examples");
}

fn the_self_test_passes_and_fails_on_a_host_that_dies() {
    let dir = Scratch::new();
    let report =
        dir.run("doctor --self-test").expect(0).prints("2003 instructions for 2003").stdout();
    for check in ["known shares", "exact counts", "overflow interrupts", "flat profiles"] {
        let passes = |line: &str| line.starts_with("pass") && line.contains(check);
        assert!(report.lines().any(passes), "{report}");
    }
    assert_has(&report, dir.sh("uname -r").trim());

    dir.write("qemu", "#!/bin/sh\necho 'QEMU emulator version 10.0.0'\n");
    dir.sh("chmod +x qemu");
    if tprof_runner::why_not_kvm(tprof_runner::OsKind::Linux).is_some() {
        let mut broken = dir.vmm("doctor --self-test", &[]);
        let child = broken.env("TPROF_QEMU", dir.path("qemu")).spawn().unwrap();
        finish(child, b"").expect(125).prints("FAIL  emulated  exact counts");
    }
}

fn doctor_names_each_lack_with_its_cure() {
    let dir = with_kernel();
    dir.run("doctor").expect(0).prints("yes  emulated host");
    let nowhere = [("PATH", "/none"), ("XDG_CACHE_HOME", "/none")];
    let without_qemu = |words| finish(dir.vmm(words, &[]).envs(nowhere).spawn().unwrap(), b"");
    without_qemu("doctor").prints("no   emulated host").prints("qemu-system-x86");
    without_qemu("--accel emulated").expect(125).says("qemu-system-x86");
}
