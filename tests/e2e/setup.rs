//! `tools/setup`, with the real apt on a made-up machine: its own sources, installed packages and
//! cache, and a `dpkg` that only notes what it is asked to do.

use libtest_mimic::Trial;

use crate::support::{Finished, Needs, ROOT, Scratch, assert_has, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        the_backport_is_unpacked_where_the_release_has_an_old_qemu,
        the_newest_qemu_is_used_unless_one_is_named,
        qemu_is_unpacked_where_installing_it_would_remove_a_package,
        the_releases_qemu_is_installed_if_it_is_new_or_there_is_no_other,
        no_other_package_costs_a_removal_either,
    ]
}

const EMULATORS: [&str; 2] = ["qemu-system-x86_64", "qemu-system-aarch64"];

/// A machine with no QEMU: see `tests/made-up-debian` for the arguments.
fn machine(arguments: &str) -> Scratch {
    let dir = Scratch::new();
    dir.sh(&format!("'{ROOT}/tests/made-up-debian' {arguments}"));
    dir
}

fn on(machine: &Scratch, program: &str, argument: &str) -> Finished {
    let mut command = machine.command(program);
    for (name, path) in [("PATH", "bin"), ("APT_CONFIG", "apt.conf"), ("XDG_CACHE_HOME", "cache")] {
        command.env(name, machine.path(path));
    }
    finish(command.env_remove("TPROF_QEMU").arg(argument).spawn().unwrap(), b"")
}

fn set_up(machine: &Scratch) -> Finished {
    on(machine, machine.path("tools/setup").to_str().unwrap(), "--arm")
}

fn doctor(machine: &Scratch) -> Finished {
    on(machine, env!("CARGO_BIN_EXE_tprof-vmm"), "doctor")
}

/// Checks that the set-up puts this version in the cache, and leaves the system alone.
fn assert_unpacks(dir: &Scratch, version: &str) {
    set_up(dir).expect(0);
    assert_eq!(dir.read("dpkg.log"), "");
    for program in EMULATORS {
        let launcher = format!("cache/tprof-vmm/qemu/{program}/{program}");
        assert_has(
            &dir.sh(&format!("{launcher} -version")),
            &format!("{version} with its library"),
        );
        doctor(dir).prints(&launcher);
    }
    assert_eq!(set_up(dir).expect(0).stderr, "");
}

fn the_backport_is_unpacked_where_the_release_has_an_old_qemu() {
    assert_unpacks(&machine("7.2 10.0"), "10.0.0");
}

fn qemu_is_unpacked_where_installing_it_would_remove_a_package() {
    assert_unpacks(&machine("8.2 10.0 qemu-utils"), "8.2.0");
}

fn the_newest_qemu_is_used_unless_one_is_named() {
    let dir = machine("7.2 10.0");
    let put_on_path = |version: &str| {
        let script = format!("#!/bin/sh\necho QEMU emulator version {version}\n");
        dir.write("bin/qemu-system-x86_64", script);
        dir.sh("chmod +x bin/qemu-system-x86_64");
    };
    let on_path = dir.path("bin/qemu-system-x86_64").display().to_string();
    put_on_path("7.2.0");
    assert_unpacks(&dir, "10.0.0");

    let with_named = |program: &str| {
        let mut doctor = dir.vmm("doctor", &[]);
        finish(doctor.env("TPROF_QEMU", program).spawn().unwrap(), b"")
    };
    let found = with_named(&on_path).stdout();
    assert_eq!(found.matches(&on_path).count(), 1, "it is not for arm64:\n{found}");
    with_named("/bin/true").prints("no   emulated host  TPROF_QEMU names /bin/true");

    put_on_path("11.1.0");
    doctor(&dir).prints(&on_path);
}

fn the_releases_qemu_is_installed_if_it_is_new_or_there_is_no_other() {
    for versions in ["8.2 10.0", "6.2 7.2"] {
        let dir = machine(versions);
        set_up(&dir).expect(0);
        assert_has(&dir.read("dpkg.log"), "--unpack");
        assert!(!dir.path("cache/tprof-vmm/qemu").exists());
    }
}

fn no_other_package_costs_a_removal_either() {
    let dir = machine("7.2 10.0 rival-of-zstd");
    dir.sh("rm bin/zstd");
    set_up(&dir).expect(1).says("only by removing or downgrading a package: zstd");
    assert_eq!(dir.read("dpkg.log"), "");
}
