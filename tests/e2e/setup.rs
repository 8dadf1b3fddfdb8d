//! `tools/setup`, with the real apt on a made-up machine: its own sources, installed packages and
//! cache, and a `dpkg` that only notes what it is asked to do.

use libtest_mimic::Trial;

use crate::support::{Finished, Needs, ROOT, Scratch, assert_has, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        qemu_is_unpacked_where_installing_it_would_remove_a_package,
        qemu_is_installed_where_that_removes_nothing,
        no_other_package_costs_a_removal_either,
    ]
}

/// A machine with no QEMU, and with the packages `installed`: see `tests/made-up-debian`.
fn machine(installed: &str) -> Scratch {
    let dir = Scratch::new();
    dir.sh(&format!("'{ROOT}/tests/made-up-debian' {installed}"));
    dir
}

fn on(machine: &Scratch, program: &str, argument: &str) -> Finished {
    let mut command = machine.command(program);
    for (name, path) in [("PATH", "bin"), ("APT_CONFIG", "apt.conf"), ("XDG_CACHE_HOME", "cache")] {
        command.env(name, machine.path(path));
    }
    finish(command.arg(argument).spawn().unwrap(), b"")
}

fn set_up(machine: &Scratch) -> Finished {
    on(machine, machine.path("tools/setup").to_str().unwrap(), "--arm")
}

fn qemu_is_unpacked_where_installing_it_would_remove_a_package() {
    let dir = machine("qemu-utils");
    set_up(&dir).expect(0);
    assert_eq!(dir.read("dpkg.log"), "");
    for program in ["qemu-system-x86_64", "qemu-system-aarch64"] {
        let launcher = format!("cache/tprof-vmm/qemu/{program}/{program}");
        assert_eq!(dir.sh(&format!("{launcher} -version")), "10.0 with its library\n");
        on(&dir, env!("CARGO_BIN_EXE_tprof-vmm"), "doctor").prints(&launcher);
    }
    assert_eq!(set_up(&dir).expect(0).stderr, "");
}

fn qemu_is_installed_where_that_removes_nothing() {
    let dir = machine("");
    set_up(&dir).expect(0);
    assert_has(&dir.read("dpkg.log"), "--unpack");
    assert!(!dir.path("cache/tprof-vmm/qemu").exists());
}

fn no_other_package_costs_a_removal_either() {
    let dir = machine("rival-of-zstd");
    dir.sh("rm bin/zstd");
    set_up(&dir).expect(1).says("only by removing or downgrading a package: zstd");
    assert_eq!(dir.read("dpkg.log"), "");
}
