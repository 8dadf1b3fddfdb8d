//! The user's files and streams: nothing in them is lost, whatever state they come in.

use std::io::{self, Read, Write};
use std::os::fd::AsFd;
use std::thread;
use std::time::Duration;

use libtest_mimic::Trial;
use rustix::io::ioctl_fionbio;

use crate::support::{Finished, Needs, ROOT, Scratch, assert_has, finish, kernel};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        an_output_that_is_another_of_the_runs_files_is_refused,
        a_report_replaces_a_file_only_whole_and_keeps_its_mode,
        reports_wait_for_a_non_blocking_output,
        a_linux_command_copies_its_folder_back_around_the_runs_results,
    ];
    tests.extend(trials![Needs::Kvm;
        a_profile_is_private_and_counts_keep_their_files_mode,
        a_console_file_shares_standard_error_and_outlives_a_refusal,
        a_guests_non_blocking_streams_are_byte_exact,
        an_input_that_cannot_be_read_fails_the_run,
        blocked_signals_do_not_stop_the_samples,
        a_small_max_size_is_named_as_the_cause,
    ]);
    tests
}

/// Runs `script` with our binary as `$VMM`.
fn shell(dir: &Scratch, script: &str) -> Finished {
    let mut command = dir.command("sh");
    command.args(["-c", script]).env("VMM", env!("CARGO_BIN_EXE_tprof-vmm"));
    finish(command.spawn().unwrap(), b"")
}

fn with_profile() -> Scratch {
    let dir = Scratch::new();
    dir.sh(&format!("cp '{ROOT}/tests/profiles/sampled.tprof' tprof.out"));
    dir
}

fn with_guest(function: &str) -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("endings", &format!("-DEND={function}"));
    dir
}

fn an_output_that_is_another_of_the_runs_files_is_refused() {
    let dir = with_profile();
    dir.sh("echo precious >in; ln in hard; ln -s in soft; ln -s new dangling; ln -s . here
        echo last >p; echo older >p.old; mkdir build; cp /bin/sh build/vmlinux
        echo 'ffffffff81000000 T _text' >build/System.map");
    let state = || dir.sh("ls -AliR --full-time");
    let before = state();
    let refuse = |words: &str, what| {
        let run = shell(&dir, &format!("$VMM {words}")).expect(125).says(what);
        assert_eq!(run.stderr.lines().count(), 1, "{words}");
    };
    let inputs = ["--kernel", "--initrd", "--disk", "--boot-module", "--symbols", "--copy-in"];
    for input in inputs.map(|it| format!("{it} in")).into_iter().chain(["-- ./in".into()]) {
        for output in
            ["-o in", "--console hard", "--pmu-trace soft", "count -o here/in --format csv"]
        {
            refuse(&format!("{output} {input}"), "is an input");
        }
    }
    for words in [
        "-o p --kernel p.old",
        "--kernel in --disk hard,rw",
        "--kernel in --copy-out result:hard -- true",
        "--kernel in >>soft",
        "--console in <hard",
        "--symbols build --console build/vmlinux",
        "--symbols build -o build/System.map",
        "analyze --format json -o here/tprof.out",
        "analyze --format json --symbols build -o build/vmlinux",
        "analyze >>tprof.out",
        "diff tprof.out in --format csv -o soft",
    ] {
        refuse(words, "is an input");
    }
    for words in [
        "-o new --console here/new",
        "--console dangling --pmu-trace new",
        "-o p --console p.old",
        "-o p >>p.old",
        "-o in >>hard",
        "--console soft --disk in,rw",
        "--console new --copy-out new -- true",
        "count -o new.txt --console new.txt",
    ] {
        refuse(words, "is written twice");
    }
    assert_eq!(state(), before);
}

fn a_report_replaces_a_file_only_whole_and_keeps_its_mode() {
    let dir = with_profile();
    for (words, file) in [
        ("analyze -o f.svg", "f.svg"),
        ("diff tprof.out tprof.out -o f.json", "f.json"),
        ("man .", "tprof-vmm-monitor.1"),
    ] {
        dir.sh(&format!("printf old >{file}; chmod 600 {file}"));
        let names = dir.sh("ls -A");
        shell(&dir, &format!("prlimit --fsize=100 $VMM {words}")).expect(125).says("too large");
        assert_eq!((dir.read(file), dir.sh("ls -A")), ("old".into(), names));
        dir.run(words).expect(0);
        assert!(dir.read(file).len() > 100);
        assert_eq!(dir.sh(&format!("stat -c %a {file}")), "600\n");
    }
    shell(&dir, "echo first >log; $VMM analyze --format csv -o /dev/stdout >>log").expect(0);
    let csv = dir.run("analyze --format csv").stdout();
    assert_eq!(dir.read("log"), format!("first\n{csv}"));
}

fn a_profile_is_private_and_counts_keep_their_files_mode() {
    let dir = with_guest("exit_with_42");
    dir.sh("printf old | tee tprof.out >c.json; chmod 644 tprof.out; chmod 640 c.json");
    shell(&dir, "umask 0; $VMM --kernel endings").expect(42);
    let count = "$VMM count --kernel endings -o c.json";
    for interval in ["", "-i 0.1"] {
        shell(&dir, &format!("prlimit --fsize=20 {count} {interval}"))
            .expect(125)
            .says("too large");
        assert_eq!(dir.read("c.json"), "old");
    }
    shell(&dir, count).expect(42);
    assert_has(&dir.read("c.json"), "exits");
    assert_eq!(dir.sh("stat -c %a tprof.out c.json"), "600\n640\n");
}

fn a_console_file_shares_standard_error_and_outlives_a_refusal() {
    let dir = with_guest("exit_with_42");
    shell(&dir, "echo first >log; $VMM monitor --kernel endings --console log 2>>log").expect(42);
    let log = dir.read("log");
    assert!(log.starts_with("first\n") && log.contains("last words\n"), "{log}");
    dir.run("--kernel endings --console log --pmu intel --pmu-trace missing/trace").expect(125);
    assert_eq!(dir.read("log"), log);
    dir.run("run --kernel endings --console log --pmu intel --pmu-trace tprof.out").expect(42);
    assert_eq!([dir.read("log"), dir.read("tprof.out")], ["last words\n", ""]);
}

/// A non-blocking pipe with no room left, and the number of bytes in it.
fn full_pipe() -> (io::PipeReader, io::PipeWriter, usize) {
    let (reader, mut writer) = io::pipe().unwrap();
    ioctl_fionbio(writer.as_fd(), true).unwrap();
    let filled = std::iter::from_fn(|| writer.write(&[0; 4096]).ok()).sum();
    (reader, writer, filled)
}

/// Reads what follows the first `filled` bytes, once the writer has had time to find no room.
fn drain_late(mut reader: io::PipeReader, filled: usize) -> String {
    thread::sleep(Duration::from_millis(500));
    let mut bytes = Vec::new();
    reader.read_to_end(&mut bytes).unwrap();
    String::from_utf8(bytes.split_off(filled)).unwrap()
}

fn reports_wait_for_a_non_blocking_output() {
    let dir = with_profile();
    let commands = [
        "analyze",
        "analyze --format svg",
        "diff tprof.out tprof.out",
        "list --pmu intel",
        "completions bash",
        "--help",
        "--no-such-flag",
        "analyze missing",
    ];
    thread::scope(|scope| {
        for words in commands {
            let dir = &dir;
            scope.spawn(move || {
                let expected = dir.run(words);
                let (reader, writer, filled) = full_pipe();
                let mut command = dir.vmm(words, &[]);
                let child = command.stdout(writer.try_clone().unwrap()).stderr(writer).spawn();
                drop(command);
                assert_eq!(drain_late(reader, filled), expected.stdout() + &expected.stderr);
                assert_eq!(finish(child.unwrap(), b"").status, expected.status, "{words}");
            });
        }
    });
}

fn a_guests_non_blocking_streams_are_byte_exact() {
    let dir = with_guest("shout");
    let (output, writer, filled) = full_pipe();
    let (reader, mut input) = io::pipe().unwrap();
    ioctl_fionbio(reader.as_fd(), true).unwrap();
    let words = "run --kernel endings --timeout 60";
    let child = dir.vmm(words, &[]).stdin(reader).stdout(writer).spawn().unwrap();
    let text = "the quick brown fox ".repeat(100);
    let shouted = thread::scope(|scope| {
        scope.spawn(|| {
            for piece in [&text, &text, "."] {
                thread::sleep(Duration::from_millis(400));
                input.write_all(piece.as_bytes()).unwrap();
            }
        });
        drain_late(output, filled)
    });
    finish(child, b"").expect(0);
    assert_eq!(shouted, format!("last words\n{}.", text.repeat(2).to_uppercase()));
}

fn an_input_that_cannot_be_read_fails_the_run() {
    shell(&Scratch::new(), "$VMM run <.").expect(125).says("cannot read standard input");
}

fn blocked_signals_do_not_stop_the_samples() {
    let dir = Scratch::new();
    shell(&dir, "timeout -s KILL 100 env --block-signal $VMM monitor").expect(0);
    assert_eq!(dir.report("").top_symbol(), "verify_checksum");
}

fn a_small_max_size_is_named_as_the_cause() {
    let dir = Scratch::new();
    for run in [dir.run("--max-size 1K"), dir.run("analyze")] {
        let report = run.expect(0).prints("--max-size").stdout();
        assert!(!report.contains("raise -F"), "{report}");
    }
}

/// Our parent also ignores SIGCHLD, and a `tee` writes to the folder behind our back.
fn a_linux_command_copies_its_folder_back_around_the_runs_results() {
    let dir = Scratch::new();
    dir.sh("echo last >tprof.out; echo older >tprof.out.old; echo stale | tee log teed >console
        truncate -s 1M disk; echo old >private; chmod 600 private");
    let guest = "echo kept >/dev/vda; echo new >private; chmod 644 private; echo out; echo err >&2";
    let script = format!(
        "(env --ignore-signal=CHLD $VMM monitor --kernel '{}' --timeout 300 --disk disk,rw \
         --console console --copy-in . --copy-out . -- sh -c '{guest}' 2>log; echo $?) | tee -a teed",
        kernel("6.12-cloud")
    );
    assert_eq!(shell(&dir, &script).stdout(), "out\n0\n", "{}", dir.read("log"));
    assert!(dir.report("").0["complete"] == true);
    assert_eq!([dir.read("tprof.out.old"), dir.read("teed")], ["last\n", "stale\nout\n0\n"]);
    assert!(dir.read("disk").starts_with("kept\n"));
    assert_has(&dir.read("console"), "Linux version");
    assert_has(&dir.read("log"), "err\n");
    assert_has(&dir.read("log"), "samples are in tprof.out");
    assert_eq!(dir.sh("cat private; stat -c %a private"), "new\n600\n");
}
