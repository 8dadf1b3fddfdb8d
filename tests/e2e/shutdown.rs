//! What becomes of a guest's writes and copies when the run is ended from outside.

use std::io::{BufRead, BufReader};

use libtest_mimic::Trial;
use rustix::process::{self, Pid, Signal};

use crate::support::{Finished, Needs, Scratch, finish, kernel};
use crate::trials;

const SBIN: &str = "PATH=$PATH:/usr/sbin:/sbin";
const KERNEL: &str = "6.12-cloud";
const ON_DISK: &str = "run --timeout 300 --disk disk,rw --append root=/dev/vda --append rw";
/// Leaves a write in the page cache, and never ends.
const WRITE: &str = "echo written >/var/file; echo done; while :; do busybox sleep 1; done";

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        pass_on_syncs_and_copies_out_although_the_command_ignores_sigterm,
        fail_on_copies_out_what_the_command_writes_as_it_is_terminated,
        ctrl_c_syncs,
        pass_on_syncs_a_quiet_guest_with_its_own_init,
        a_guest_that_cannot_be_made_to_sync_fails_the_run,
    ]
}

/// A folder with `disk`, a root whose own init runs `script`.
fn with_disk(script: &str) -> Scratch {
    let dir = Scratch::new();
    dir.write("tree/sbin/init", format!("#!/bin/sh\nPATH=/bin\n{script}\n"));
    dir.sh(&format!(
        "{SBIN}; cd tree; mkdir bin dev proc var; cp /bin/busybox bin; ln -s busybox bin/sh
        chmod +x sbin/init; mke2fs -q -t ext4 -d . ../disk 32M"
    ));
    dir
}

fn assert_written(dir: &Scratch) {
    assert_eq!(dir.sh(&format!("{SBIN}; debugfs -R 'cat /var/file' disk")), "written\n");
}

fn run_own_init(dir: &Scratch, words: &str) -> Finished {
    dir.run_with(&format!("{ON_DISK} --pass-on ^done {words} --kernel"), &[&kernel(KERNEL)])
}

fn pass_on_syncs_and_copies_out_although_the_command_ignores_sigterm() {
    let dir = with_disk("");
    let words = format!("{ON_DISK} --pass-on ^done --copy-out /var/file --kernel");
    let script = format!("trap '' TERM; {WRITE}");
    dir.run_with(&words, &[&kernel(KERNEL), "--", "sh", "-c", &script]).expect(0);
    assert_written(&dir);
    assert_eq!(dir.read("file"), "written\n");
}

fn fail_on_copies_out_what_the_command_writes_as_it_is_terminated() {
    let dir = Scratch::new();
    dir.write("log", "old\n");
    let script = "trap 'echo new >log; exit' TERM; echo FAIL; busybox sleep 999 & wait";
    let words = "run --fail-on ^FAIL --copy-in /bin/busybox --copy-out log";
    dir.linux(KERNEL, words, script).expect(123).says("a line matched --fail-on: FAIL");
    assert_eq!(dir.read("log"), "new\n");
}

fn ctrl_c_syncs() {
    let dir = with_disk("");
    let rest = ["--kernel", &kernel(KERNEL), "--", "sh", "-c", WRITE];
    let mut child = dir.vmm(ON_DISK, &rest).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    process::kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    finish(child, b"").expect(130).says("stopped by SIGINT\n");
    assert_written(&dir);
}

fn pass_on_syncs_a_quiet_guest_with_its_own_init() {
    let dir = with_disk(WRITE);
    run_own_init(&dir, "--append quiet").expect(0);
    assert_written(&dir);
}

fn a_guest_that_cannot_be_made_to_sync_fails_the_run() {
    // Of the SysRq keys, this allows only those that set the console's level.
    let script =
        format!("busybox mount -t proc proc /proc; echo 2 >/proc/sys/kernel/sysrq; {WRITE}");
    run_own_init(&with_disk(&script), "").expect(125).says("so disk may lack its last writes");
}
