//! Verdicts from the console, and the PMU's trace.

use libtest_mimic::Trial;
use serde_json::{Value, json};

use crate::support::{Needs, Scratch, assert_has};
use crate::trials;

const TRACED: &str = "run --kernel traced --pmu intel-v2,clock=time --timeout 120";

pub fn tests() -> Vec<Trial> {
    trials![Needs::Kvm;
        the_first_matching_line_ends_the_run,
        a_last_line_needs_no_newline,
        a_pass_that_never_comes_is_a_failure,
        the_text_trace_has_what_the_guest_did,
        the_json_trace_loses_nothing,
        a_guests_names_stay_text_in_the_trace,
        a_finding_is_told_once_and_fails_only_with_deny,
        deny_fails_a_guest_that_never_uses_the_pmu,
        a_function_that_is_never_reached_is_named,
    ]
}

/// A guest that prints `text`, a C string's contents, and then does `end`.
fn says(text: &str, end: &str) -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("says", &format!("'-DTEXT=\"{text}\"' '-DEND={end}'"));
    dir
}

fn traced(rounds: u32, makes_a_mistake: bool, status: u8) -> Scratch {
    let (dir, mistake) = (Scratch::new(), u8::from(makes_a_mistake));
    dir.bare_metal("traced", &format!("-DROUNDS={rounds} -DMISTAKE={mistake} -DSTATUS={status}"));
    dir
}

fn the_first_matching_line_ends_the_run() {
    let dir = says(r"start\r\ndone:\0331failed\r\nbye\r\n", "spin()");
    let run = |words| dir.run(&format!("run --kernel says --timeout 120 {words}"));
    assert_eq!(run("--pass-on ^start$ --fail-on failed").expect(0).prints("start").stderr, "");
    run("--pass-on never --pass-on ^bye$").expect(0);
    run("--pass-on ^done --fail-on failed$").expect(123).says(r"--fail-on: done:\u{1b}1failed");
    run("--fail-on ^done --pass-on bye").expect(123);
}

fn a_last_line_needs_no_newline() {
    for end in ["spin()", "halt()", "exit_guest(3)"] {
        says(r"login:", end).run("run --kernel says --timeout 120 --pass-on ^login:$").expect(0);
    }
    says("FAIL", "exit_guest(0)").run("run --kernel says --fail-on FAIL").expect(123);
}

fn a_pass_that_never_comes_is_a_failure() {
    for (end, timeout, status) in [("exit_guest(0)", 120.0, 123), ("spin()", 0.2, 124)] {
        let words = format!("run --kernel says --pass-on ^PASS$ --timeout {timeout}");
        says(r"NO PASS\n", end).run(&words).expect(status).says("no line matched --pass-on");
    }
    says(r"fine\n", "exit_guest(7)").run("run --kernel says --fail-on FAIL").expect(7);
}

fn the_text_trace_has_what_the_guest_did() {
    let dir = traced(0, false, 0);
    dir.run(&format!("{TRACED} --pmu-trace log")).expect(0);
    let listing = dir.sh("objdump -d --disassemble=write_register traced | grep -w wrmsr");
    let address = listing.trim().split(':').next().unwrap();
    let log = dir.read("log");
    let mut lines = log.lines();
    for parts in [
        ["IA32_PMC0", "0xfffe7960", "write_register+", address],
        ["IA32_PERFEVTSEL0", "0x52003c", "write_register+", address],
        ["overflow", "vCPU 0", "", ""],
        ["interrupt", "vCPU 0", "", ""],
        ["IA32_PERF_GLOBAL_STATUS", "0x1", "on_overflow+", "read"],
    ] {
        assert!(lines.any(|line| parts.iter().all(|it| line.contains(it))), "{parts:?}\n{log}");
    }
    let to_stderr = dir.run(&format!("{TRACED} --pmu-trace -")).expect(0).says("IA32_PMC0");
    assert_eq!(to_stderr.stdout(), "");
    dir.run(&format!("{TRACED} --pmu-trace /dev/full")).expect(125).says("No space");
}

fn json_lines(dir: &Scratch, name: &str) -> Vec<Value> {
    dir.read(name).lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn the_json_trace_loses_nothing() {
    let dir = traced(1000, false, 0);
    dir.run(&format!("{TRACED} --pmu-trace log.jsonl")).expect(0);
    let lines = json_lines(&dir, "log.jsonl");
    assert!(lines.is_sorted_by_key(|line| line["time_ns"].as_u64().unwrap()));
    let writes = lines.iter().filter(|it| it["kind"] == "write" && it["register"] == "IA32_PMC0");
    let seen: Vec<_> = writes.map(|it| json!([it["cpu"], it["symbol"], it["value"]])).collect();
    let values = [100_000u32.wrapping_neg()].into_iter().chain(0..1000);
    let expected = values.map(|value| json!([0, "write_register", format!("{value:#x}")]));
    assert_eq!(seen, expected.collect::<Vec<_>>());
    for kind in ["overflow", "interrupt"] {
        assert_eq!(lines.iter().filter(|line| line["kind"] == kind).count(), 1, "{kind}");
    }
}

fn a_guests_names_stay_text_in_the_trace() {
    let (dir, name) = (traced(0, true, 0), "a\x1b[2J\"\u{9b}b");
    dir.sh(&format!("objcopy --redefine-sym 'write_register={name}' traced"));
    let shown = dir.run(&format!("{TRACED} --pmu-trace - --pmu-check")).expect(0).says("[2J");
    assert!(!shown.stderr.contains(['\x1b', '\u{9b}']), "{:?}", shown.stderr);
    dir.run(&format!("{TRACED} --pmu-trace log.json")).expect(0);
    assert!(json_lines(&dir, "log.json").iter().any(|line| line["symbol"] == name));
}

fn a_finding_is_told_once_and_fails_only_with_deny() {
    let run = |dir: &Scratch, flag| dir.run(&format!("{TRACED} {flag}"));
    run(&traced(0, false, 0), "--pmu-check=deny").expect(0).says("no findings");
    run(&traced(0, true, 5), "--pmu-check=deny").expect(5).says("1 finding");
    let dir = traced(0, true, 0);
    run(&dir, "--pmu-check=deny").expect(123).says("1 finding");
    let warned = run(&dir, "--pmu-check --pmu-trace log.json").expect(0).stderr;
    assert_eq!(warned.matches("pmu-check: reserved-bits: ").count(), 1, "{warned}");
    for part in ["on vCPU 0 in write_register+", ", from set_reserved_bit+", "rule: "] {
        assert_has(&warned, part);
    }
    assert!(json_lines(&dir, "log.json").iter().any(|line| line["check"] == "reserved-bits"));
}

fn deny_fails_a_guest_that_never_uses_the_pmu() {
    let dir = says(r"PASS\n", "exit_guest(0)");
    for (flags, status) in [("=warn", 0), ("=deny", 123), ("=deny --pass-on PASS", 123)] {
        let run = dir.run(&format!("run --kernel says --pmu amd --pmu-check{flags}"));
        run.expect(status).says("never used the PMU");
    }
}

fn a_function_that_is_never_reached_is_named() {
    let dir = says("", "exit_guest(0)");
    let run = dir.run("monitor --kernel says --start-on symbol:main --stop-on symbol:spin");
    let told = run.expect(0).says("--stop-on: the guest never reached spin").stderr;
    assert!(!told.contains("--start-on"), "{told}");
}
