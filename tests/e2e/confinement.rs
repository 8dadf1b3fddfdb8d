//! The seccomp filters, and running as an ordinary user.
//!
//! Every other test runs under the filters too, and so shows that they allow enough.

use std::collections::BTreeMap;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::process::{Child, Command};
use std::time::Duration;
use std::{fs, thread};

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, geteuid, kill_process};
use tprof_emulated_host::{Arm64, Host};

use crate::support::{Arm, Needs, Scratch, assert_has, finish};
use crate::trials;

const NOBODY: u32 = 65534;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Kvm;
        every_thread_is_under_a_filter_unless_told_otherwise,
        a_forbidden_call_is_not_made_and_ends_the_run,
        a_host_without_seccomp_is_named,
        an_ordinary_user_gets_a_profile_and_the_cure_for_counters,
    ];
    tests.extend(trials![Needs::Nothing;
        the_engine_is_confined_on_the_emulated_host,
        the_engine_is_confined_on_the_arm64_host,
    ]);
    tests
}

/// A folder with the guest `says`, which prints a line and spins.
fn with_spinner() -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("says", r#"-DTEXT='"running\n"' -DEND='spin()'"#);
    dir
}

/// Returns once the guest has printed a line.
fn start(mut command: Command) -> Child {
    let mut child = command.spawn().unwrap();
    let output = child.stdout.as_mut().unwrap();
    if BufReader::new(output).read_line(&mut String::new()).unwrap() == 0 {
        panic!("{}", finish(child, b"").stderr);
    }
    child
}

fn end(child: Child) {
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    finish(child, b"").expect(128 + 15);
}

fn field<'a>(status: &'a str, name: &str) -> &'a str {
    status.lines().find_map(|line| line.strip_prefix(name)?.strip_prefix(":\t")).unwrap()
}

/// How many filters each thread has beyond those of this process, which may be in a container.
fn filters_by_thread(child: &Child) -> BTreeMap<(String, String), u32> {
    let count = |status: &str| field(status, "Seccomp_filters").parse::<u32>().unwrap();
    let ours = count(&fs::read_to_string("/proc/self/status").unwrap());
    let tasks = fs::read_dir(format!("/proc/{}/task", child.id())).unwrap();
    // A thread may end meanwhile.
    let statuses =
        tasks.filter_map(|task| fs::read_to_string(task.ok()?.path().join("status")).ok());
    let entry = |status: String| {
        assert!(count(&status) == 0 || field(&status, "Seccomp") == "2", "{status}");
        let key = (field(&status, "Name").to_owned(), field(&status, "Pid").to_owned());
        (key, count(&status) - ours)
    };
    statuses.map(entry).collect()
}

fn every_thread_is_under_a_filter_unless_told_otherwise() {
    let dir = with_spinner();
    let engines = ["engine", "orders", "drain", "vcpu0", "vcpu1"];
    for (words, of_process, of_engine) in
        [("monitor", 1, 2), ("count --repeat 2", 1, 2), ("monitor --no-seccomp", 0, 0)]
    {
        let child = start(dir.vmm(&format!("{words} --kernel says --cpus 2 --timeout 60"), &[]));
        let threads = filters_by_thread(&child);
        end(child);
        for name in engines {
            let is_as_expected =
                |(key, &count): (&(String, _), _)| key.0 == name && count == of_engine;
            assert!(threads.iter().any(is_as_expected), "{words}: {name} in {threads:?}");
        }
        let expected = of_process..=of_engine;
        assert!(threads.values().all(|count| expected.contains(count)), "{words}: {threads:?}");
    }
}

/// `tprof-vmm` with `tests/guests/linux/preload.c` loaded into it.
fn preloaded(dir: &Scratch, fault: &str, words: &str) -> Command {
    dir.program("preload", &format!("-shared -fPIC -D{fault}"));
    let mut command = dir.vmm(words, &[]);
    command.env("LD_PRELOAD", dir.path("preload"));
    command
}

fn a_forbidden_call_is_not_made_and_ends_the_run() {
    let dir = with_spinner();
    for (fault, message) in [
        ("SUPERVISOR_RUNS_A_PROGRAM", "thread reports made the forbidden system call execve"),
        ("VCPU_MAKES_A_FOLDER", "thread vcpu0 made the forbidden system call mkdirat"),
    ] {
        let child = preloaded(&dir, fault, "monitor --kernel says --timeout 60").spawn().unwrap();
        finish(child, b"").expect(125).says(message);
        assert!(!dir.path("escaped").exists());
    }
    assert!(dir.report("").samples_in("main") > 0.0);

    let words = "count --repeat 2 --kernel says --timeout 60";
    let child = preloaded(&dir, "SUPERVISOR_RUNS_A_PROGRAM", words).spawn().unwrap();
    finish(child, b"").expect(125).says("made the forbidden system call execve");
    assert!(!dir.path("escaped").exists());
}

fn a_host_without_seccomp_is_named() {
    let dir = Scratch::new();
    dir.bare_metal("endings", "-DEND=exit_with_42");
    let run = |words| finish(preloaded(&dir, "NO_SECCOMP", words).spawn().unwrap(), b"");
    let said = run("count --repeat 2 --kernel endings").expect(42).stderr;
    assert_eq!(said.matches("running unconfined").count(), 1, "{said}");
    assert_eq!(run("run --no-seccomp --kernel endings").expect(42).stderr, "");
    run("doctor").prints("no   seccomp");
}

/// Root becomes `nobody`, in the group of /dev/kvm. Where that group has no access, it inherits the
/// right to open any file, which gives none to count events.
fn as_ordinary_user(dir: &Scratch) -> Command {
    let program = env!("CARGO_BIN_EXE_tprof-vmm");
    if !geteuid().is_root() {
        return dir.command(program);
    }
    // The checkout may be in a private folder.
    fs::copy(program, dir.path("tprof-vmm")).unwrap();
    chown(dir.path("."), Some(NOBODY), None).unwrap();
    let kvm = fs::metadata("/dev/kvm").unwrap();
    let mut command = dir.command("setpriv");
    command.args([format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")]);
    match kvm.mode() & 0o060 {
        0o060 => command.arg(format!("--groups={}", kvm.gid())),
        _ => command.args([
            "--clear-groups",
            "--inh-caps=+dac_override",
            "--ambient-caps=+dac_override",
        ]),
    };
    command.arg("./tprof-vmm");
    command
}

fn an_ordinary_user_gets_a_profile_and_the_cure_for_counters() {
    let dir = with_spinner();
    let mut command = as_ordinary_user(&dir);
    command.args(["monitor", "--kernel", "says", "--timeout", "1"]);
    let finished = finish(command.spawn().unwrap(), b"").expect(124);
    assert_ne!(fs::metadata(dir.path("tprof.out")).unwrap().uid(), 0);
    let report = dir.report("");
    assert!(report.samples_in("main") > 0.0);

    // From 2 on, only root may count in kernel mode (perf_event_open(2)).
    let paranoid = fs::read_to_string("/proc/sys/kernel/perf_event_paranoid");
    if paranoid.is_ok_and(|level| level.trim().parse::<i32>().unwrap() >= 2) {
        finished.says("cycles comes from a timer").says("sudo sysctl kernel.perf_event_paranoid=1");
        assert_eq!(report.source(), "timer");
    }
}

/// Puts the program `census` into the emulated host, and its console into the file `serial`.
const QEMU_WITH_CENSUS: &str = r#"#!/bin/bash
for word; do
    case $flag in
    -initrd) cat census.cpio "$word" >initrd && word=initrd ;;
    -append) word=${word/rdinit=/rdinit=/census REAL_INIT=} ;;
    -serial) word=file:serial ;;
    esac
    words+=("$word") flag=$word
done
exec "$REAL_QEMU" "${words[@]}"
"#;

/// Checks both sides of a run on `host`, whose guest prints a line and does not end.
fn check_emulated_host(dir: &Scratch, host: &Host, words: &str) {
    dir.write("qemu", QEMU_WITH_CENSUS);
    fs::set_permissions(dir.path("qemu"), fs::Permissions::from_mode(0o755)).unwrap();
    dir.sh("echo census | busybox cpio -o -H newc >census.cpio");
    let mut command = dir.vmm(&format!("monitor --timeout 300 {words}"), &[]);
    command.env("TPROF_QEMU", dir.path("qemu")).env("REAL_QEMU", host.qemu());
    let mut child = start(command);
    let outside = filters_by_thread(&child);

    // The next census may have begun before the guest ran, but not the one after it.
    let taken = dir.read("serial").matches("census:").count();
    let inside = loop {
        let serial = dir.read("serial");
        match serial.split("census:").nth(taken + 2).and_then(|rest| rest.split_once(';')) {
            Some((threads, _)) => break threads.to_owned(),
            None => assert!(child.try_wait().unwrap().is_none(), "{serial}"),
        }
        thread::sleep(Duration::from_millis(20));
    };
    end(child);

    assert!(outside.values().all(|&count| count == 1), "{outside:?}");
    ["orders=2", "drain=2", "vcpu0=2"].iter().for_each(|thread| assert_has(&inside, thread));
    // KVM's own workers are listed too, and never run our code.
    let mut ours = inside.split_whitespace().filter(|thread| !thread.starts_with("kvm-"));
    assert!(ours.all(|thread| thread.ends_with("=2")), "{inside}");
}

fn the_engine_is_confined_on_the_emulated_host() {
    let dir = with_spinner();
    dir.program("census", "-static");
    check_emulated_host(&dir, &Host::find().unwrap(), "--accel emulated --kernel says");
}

fn the_engine_is_confined_on_the_arm64_host() {
    let dir = Scratch::new();
    dir.arm_program(Arm::Bits64, "census", "");
    dir.arm_bare_metal(Arm::Bits64, "spinning", "");
    check_emulated_host(&dir, &Host::find_arm64(Arm64::default()).unwrap(), "--kernel spinning");
}
