//! Runs that are ended from outside, runs that meet each other, and odd paths.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::process::{Child, Command};
use std::thread;
use std::time::{Duration, Instant};

use libtest_mimic::Trial;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{self, Pid, PidfdFlags, Signal};

use crate::support::{Arm, Finished, Needs, Scratch, assert_has, finish, kernel, kernel_folder};
use crate::top::Session;
use crate::trials;

const PROGRAM: &str = env!("CARGO_BIN_EXE_tprof-vmm");
/// Only a failing test waits this long.
const PATIENCE: Duration = Duration::from_secs(150);
const GUEST: &str = "--kernel endings --timeout 170";
const NO_SPACE: &str = "No space left on device (os error 28); make room";

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Kvm;
        a_killed_run_leaves_a_profile_that_every_report_calls_cut_short,
        a_full_disk_ends_the_run_and_keeps_the_samples,
        a_profile_that_outgrows_its_room_stays_readable,
        a_profile_that_cannot_be_begun_displaces_none,
        a_closed_pipe_is_named_and_spares_the_console_file,
        sigterm_and_sighup_close_the_profile,
        nohup_is_obeyed,
        a_terminal_that_goes_away_counts_as_sighup,
        runs_in_one_folder_each_keep_their_profile,
    ];
    tests.extend(trials![Needs::Nothing;
        a_killed_run_leaves_no_emulator_no_file_and_no_lock,
        the_emulated_hosts_death_keeps_the_samples,
        top_is_restored_when_the_emulated_host_dies,
        an_interactive_console_is_restored_however_the_run_ends,
        a_stale_arm_build_is_pointed_out_with_the_cure,
        odd_paths_reach_linux,
    ]);
    tests
}

/// A folder with the guest `endings`, which ends up in `function`.
fn with_guest(function: &str) -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("endings", &format!("-DEND={function}"));
    dir
}

fn start(dir: &Scratch, words: &str) -> Child {
    dir.vmm(&format!("{words} {GUEST}"), &[]).spawn().unwrap()
}

/// `tprof-vmm` with `words`, as started by the command `wrapper`.
fn under(dir: &Scratch, wrapper: &str, words: &str) -> Command {
    let mut command = dir.command("env");
    command.args(wrapper.split_whitespace()).arg(PROGRAM).args(words.split_whitespace());
    command
}

fn run(command: &mut Command) -> Finished {
    finish(command.spawn().unwrap(), b"")
}

#[track_caller]
fn wait_for<T>(mut look: impl FnMut() -> Option<T>) -> T {
    let start = Instant::now();
    loop {
        if let Some(found) = look() {
            return found;
        }
        assert!(start.elapsed() < PATIENCE, "it never came");
        thread::sleep(Duration::from_millis(10));
    }
}

/// Waits until the profile `name` has more than `count` samples, and says how many.
fn wait_for_samples(dir: &Scratch, name: &str, count: f64) -> f64 {
    wait_for(|| dir.path(name).exists().then_some(()));
    wait_for(|| Some(dir.report(name).number("samples")).filter(|&now| now > count))
}

fn signal(child: &Child, signal: Signal) {
    process::kill_process(Pid::from_child(child), signal).unwrap();
}

/// Waits until `parent` has started its emulator, and returns a pidfd for that.
fn emulator_of(parent: &Child) -> OwnedFd {
    let is_emulator = |pid: &i32| {
        let read = |name| fs::read_to_string(format!("/proc/{pid}/{name}")).unwrap_or_default();
        read("status").contains(&format!("\nPPid:\t{}\n", parent.id()))
            && read("cmdline").contains("-nodefaults")
    };
    let pid = wait_for(|| {
        let names = fs::read_dir("/proc").unwrap().flatten().map(|entry| entry.file_name());
        names.filter_map(|name| name.to_str()?.parse().ok()).find(is_emulator)
    });
    process::pidfd_open(Pid::from_raw(pid).unwrap(), PidfdFlags::empty()).unwrap()
}

/// Checks that the profile `name` is whole, has samples, and gives `reason` for its end.
#[track_caller]
fn assert_closed(dir: &Scratch, name: &str, reason: &str) {
    let report = dir.report(name);
    assert!(report.0["complete"] == true && report.number("samples") > 0.0, "{:#}", report.0);
    dir.run(&format!("analyze {name}")).expect(0).prints(reason);
}

fn a_killed_run_leaves_a_profile_that_every_report_calls_cut_short() {
    let dir = with_guest("spin_for_good");
    let mut child = start(&dir, "monitor");
    wait_for_samples(&dir, "tprof.out", 0.0);
    // The file grows by less than a quarter of a second at a time. A busy machine can stretch any
    // one step, or make us miss it, so we wait to see a short one.
    let mut seen = dir.report("").number("duration_ns");
    wait_for(|| {
        let before = std::mem::replace(&mut seen, dir.report("").number("duration_ns"));
        (1.0..250e6).contains(&(seen - before)).then_some(())
    });
    child.kill().unwrap();
    child.wait().unwrap();

    let report = dir.report("");
    assert!(report.0["complete"] == false && report.number("duration_ns") >= seen);
    assert_eq!(report.top_symbol(), "spin_for_good");
    let exports =
        "a.json a.csv a.folded a.svg a.pb.gz a.json.gz a.data a.gmon a.callgrind".split(' ');
    let others = [
        "analyze",
        "analyze --callers spin_for_good",
        "annotate spin_for_good",
        "diff tprof.out tprof.out",
        "diff tprof.out tprof.out --format csv",
    ];
    for words in exports.map(|file| format!("analyze -o {file}")).chain(others.map(String::from)) {
        let report = dir.run(&words).expect(0);
        assert!((report.stdout() + &report.stderr).contains("cut short"), "{words}");
    }
}

fn a_killed_run_leaves_no_emulator_no_file_and_no_lock() {
    let dir = with_guest("spin_for_good");
    dir.sh("mkdir tmp; truncate -s 1M kept thrown");
    let words = format!("monitor --accel emulated --disk kept,rw --disk thrown {GUEST}");
    let mut child = dir.vmm(&words, &[]).env("TMPDIR", dir.path("tmp")).spawn().unwrap();
    let samples = wait_for_samples(&dir, "tprof.out", 0.0);
    for disk in ["kept", "kept,rw", "thrown,rw"] {
        dir.run(&format!("monitor --disk {disk} {GUEST}")).expect(125).says("is in use");
    }
    let emulator = emulator_of(&child);
    child.kill().unwrap();
    child.wait().unwrap();

    let patience = Timespec::try_from(PATIENCE).unwrap();
    assert_eq!(poll(&mut [PollFd::new(&emulator, PollFlags::IN)], Some(&patience)), Ok(1));
    assert_eq!(dir.sh("ls -A | xargs; ls -A tmp"), "endings kept thrown tmp tprof.out\n");
    let report = dir.report("");
    assert!(report.0["complete"] == false && report.number("samples") >= samples);
    for name in ["kept", "thrown", "tprof.out"] {
        File::open(dir.path(name)).unwrap().try_lock().unwrap();
    }
}

fn a_full_disk_ends_the_run_and_keeps_the_samples() {
    let dir = with_guest("flood");
    let full = || File::create("/dev/full").unwrap();
    // This is many milliseconds of the guest's, but may be less than the time between two batches.
    let mut limited = under(&dir, "prlimit --fsize=40000", &format!("monitor -F 100 {GUEST}"));
    let ended = run(limited.stdout(File::create(dir.path("log")).unwrap())).expect(125);
    ended.says("standard output: File too large").says("the samples so far are in tprof.out");
    assert_closed(&dir, "tprof.out", "File too large");

    let ended = dir.run(&format!("monitor --console /dev/full {GUEST}")).expect(125);
    ended.says("console to /dev/full").says(NO_SPACE);
    dir.run(&format!("monitor -o /dev/full {GUEST}")).expect(125).says(NO_SPACE);
    for words in ["top --kernel endings", "analyze", "analyze --format pprof", "--help"] {
        run(dir.vmm(words, &[]).stdout(full())).expect(125).says("No space left");
    }
}

fn a_profile_that_outgrows_its_room_stays_readable() {
    let dir = with_guest("spin_for_good");
    dir.write("tprof.out", "earlier");
    let ended = run(&mut under(&dir, "prlimit --fsize=8000", &format!("monitor {GUEST}")));
    ended.expect(125).says("cannot write the profile tprof.out: File too large");
    let report = dir.report("");
    assert!(report.0["complete"] == false && report.samples_in("spin_for_good") > 0.0);
    assert_eq!(dir.read("tprof.out.old"), "earlier");
}

fn a_profile_that_cannot_be_begun_displaces_none() {
    let dir = with_guest("spin_for_good");
    dir.sh("printf last >tprof.out; printf older >tprof.out.old");
    let ended = run(&mut under(&dir, "prlimit --fsize=20", &format!("monitor {GUEST}")));
    ended.expect(125).says("File too large");
    assert_eq!(
        dir.sh("ls -A | xargs; cat tprof.out*"),
        "endings tprof.out tprof.out.old\nlastolder"
    );
}

fn a_closed_pipe_is_named_and_spares_the_console_file() {
    let dir = with_guest("flood");
    let closed = || io::pipe().unwrap().1;
    for words in ["monitor", "top", "count -i 0.1 --console /dev/null"] {
        let ended = run(dir.vmm(&format!("{words} {GUEST}"), &[]).stdout(closed()));
        ended.expect(0).says("the output's pipe was closed");
    }
    let words = format!("run --console log --pass-on more {GUEST}");
    run(dir.vmm(&words, &[]).stdout(closed())).expect(0);
    assert_has(&dir.read("log"), "last words\nmore and more\n");
}

fn sigterm_and_sighup_close_the_profile() {
    let dir = with_guest("spin_for_good");
    for (sent, status, name) in [(Signal::TERM, 143, "SIGTERM"), (Signal::HUP, 129, "SIGHUP")] {
        let words = format!("-o {name} {GUEST}");
        let child = under(&dir, "--default-signal=HUP", &words).spawn().unwrap();
        wait_for_samples(&dir, name, 0.0);
        signal(&child, sent);
        finish(child, b"").expect(status).says(name).prints("spin_for_good");
        assert_closed(&dir, name, &format!("stopped by {name}"));
    }
}

fn nohup_is_obeyed() {
    let dir = with_guest("shout");
    let child = under(&dir, "nohup", &format!("monitor {GUEST}")).spawn().unwrap();
    let samples = wait_for_samples(&dir, "tprof.out", 0.0);
    signal(&child, Signal::HUP);
    wait_for_samples(&dir, "tprof.out", samples);
    finish(child, b"still here.").expect(0).prints("STILL HERE.");
}

fn a_terminal_that_goes_away_counts_as_sighup() {
    // One guest meets the dead terminal itself, and the other leaves that to the report.
    for function in ["flood", "spin_for_good"] {
        let dir = with_guest(function);
        let mut session = Session::start(dir.vmm(GUEST, &[]));
        session.wait_for(|it| it.contains(" samples"));
        assert_eq!(session.hang_up(), Some(129));
        assert_closed(&dir, "tprof.out", "stopped by SIGHUP");

        let mut top = Session::start(dir.vmm(&format!("top -i 0.1 {GUEST}"), &[]));
        top.wait_for(|it| it.contains("share"));
        assert_eq!(top.hang_up(), Some(129));
    }
}

fn the_emulated_hosts_death_keeps_the_samples() {
    let dir = with_guest("spin_for_good");
    let child = start(&dir, "monitor --accel emulated");
    wait_for_samples(&dir, "tprof.out", 0.0);
    process::pidfd_send_signal(emulator_of(&child), Signal::KILL).unwrap();
    let death = "the emulated host died: QEMU ended (signal: 9";
    finish(child, b"").expect(125).says(death).says("the samples so far are in tprof.out");
    assert_closed(&dir, "tprof.out", death);
}

fn top_is_restored_when_the_emulated_host_dies() {
    let dir = with_guest("spin_for_good");
    let mut top = Session::start(dir.vmm(&format!("top --accel emulated {GUEST}"), &[]));
    top.wait_for(|it| it.contains("q quit"));
    process::pidfd_send_signal(emulator_of(&top.child), Signal::KILL).unwrap();
    assert_has(&top.expect(125), "the emulated host died");
}

fn an_interactive_console_is_restored_however_the_run_ends() {
    let dir = Scratch::new();
    dir.write("initrd", "never reached");
    let words = "run --accel emulated --initrd initrd --timeout 170 --kernel";
    for (sent, status, reason) in [(Some(Signal::TERM), 143, "SIGTERM"), (None, 125, "host died")] {
        let mut console = Session::start(dir.vmm(words, &[&kernel("6.1-cloud")]));
        let emulator = emulator_of(&console.child);
        assert!(console.has_new_modes());
        match sent {
            Some(sent) => signal(&console.child, sent),
            None => process::pidfd_send_signal(emulator, Signal::KILL).unwrap(),
        }
        assert_has(&console.expect(status), reason);
    }
}

fn runs_in_one_folder_each_keep_their_profile() {
    let dir = with_guest("shout");
    dir.write("tprof.out", "earlier");
    let mut first = start(&dir, "monitor");
    first.stdout.as_mut().unwrap().read_exact(&mut [0]).unwrap();
    let second = start(&dir, "monitor --cpus 2");
    wait_for_samples(&dir, "tprof.out.2", 0.0);
    finish(second, b".").expect(0).says("another run").says("samples are in tprof.out.2\n");
    wait_for_samples(&dir, "tprof.out", 0.0);
    finish(first, b".").expect(0).says("samples are in tprof.out\n");
    assert_closed(&dir, "tprof.out", "on 1 vCPU");
    assert_closed(&dir, "tprof.out.2", "on 2 vCPUs");
    assert_eq!(dir.read("tprof.out.old"), "earlier");
}

fn a_stale_arm_build_is_pointed_out_with_the_cure() {
    let dir = Scratch::new();
    dir.arm_bare_metal(Arm::Bits64, "runtime_tour", "");
    // An engine that is no program stops each run before it has cost a boot.
    let marks = "grep -aoE '\\((link|source) of tprof-vmm [^)]*\\)'";
    dir.sh(&format!(
        "cp '{PROGRAM}' .; mkdir tprof-vmm-arm; {marks} '{PROGRAM}'-arm/engine >tprof-vmm-arm/engine"
    ));
    let run_copy = || run(dir.command(dir.path("tprof-vmm")).args(["--kernel", "runtime_tour"]));
    let fresh = run_copy().expect(125).says("cannot start");
    assert!(!fresh.stderr.contains("other source"), "the Arm build is stale; run tools/build-arm");
    dir.sh("sed -i 's/source of tprof-vmm /&0/' tprof-vmm-arm/engine");
    run_copy().says("is of other source than this program").says("tools/setup --arm");
}

/// Every path that the user gives or has is made of what parts paths or options elsewhere.
fn odd_paths_reach_linux() {
    let odd = OsStr::from_bytes(b" a,b:c \xc3\xa9\xff");
    // Puts `odd` for each %.
    let fill = |text: &str| text.split('%').map(OsString::from).collect::<Vec<_>>().join(odd);
    let dir = Scratch::new();
    let prepare = r#"o=$1; mkdir "$o"; cd "$o"; mkdir "bin$o" "tmp$o" "in$o" "home$o" "home$o/.cache"
        cp "$2" "bin$o"; cp "$3/vmlinuz" "kernel$o"; ln -s "$3/modules" "modules$o"
        ln -s "$3/../.." "home$o/.cache/tprof-vmm"; cp /bin/sh "sh$o"; cp /bin/sh "symbols$o"
        truncate -s 1M "thrown$o" "kept$o"; echo folder >"in$o/file$o"; echo initrd >"packed$o"
        echo "packed$o" | cpio --quiet -o -H newc >"initrd$o""#;
    let mut shell = dir.command("sh");
    run(shell.args(["-ec", prepare, "sh"]).arg(odd).arg(PROGRAM).arg(kernel_folder("6.12-cloud")))
        .expect(0);

    let words = "monitor --accel emulated --timeout 300 --pmu intel \
        --kernel kernel% --initrd initrd% -o profile% --disk thrown% --disk kept%,rw \
        --modules modules% --symbols symbols% --console console% --pmu-trace trace% \
        --copy-in in% --copy-in in%/file%:/moved% --copy-out out:out% -- ./sh% -ec";
    let script = r#"read a <"in%/file%"; read b <"/moved%"; read c <"/packed%"; echo $a $b $c >out
        echo lost >/dev/vda; echo kept >/dev/vdb; pwd"#;
    let here = fs::canonicalize(dir.path("").join(odd)).unwrap();
    let at = |name| here.join(fill(name));
    let mut vmm = dir.command(at("bin%/tprof-vmm"));
    vmm.args(words.split_whitespace().chain([script]).map(fill)).current_dir(&here);
    vmm.env("TMPDIR", at("tmp%")).env("HOME", at("home%")).env_remove("XDG_CACHE_HOME");
    assert_eq!(run(&mut vmm).expect(0).bytes, [here.as_os_str().as_bytes(), b"\n"].concat());

    let read = |name| String::from_utf8_lossy(&fs::read(at(name)).unwrap()).into_owned();
    assert_eq!(read("out%"), "folder folder initrd\n");
    assert!(read("thrown%").starts_with('\0') && read("kept%").starts_with("kept\n"));
    assert_has(&read("console%"), "Linux version");
    assert_has(&read("trace%"), "vCPU 0");
    run(dir.vmm("analyze -o", &[]).arg(at("report%.json")).arg(at("profile%"))).expect(0);
    assert_has(&read("report%.json"), "vmlinux");
}
