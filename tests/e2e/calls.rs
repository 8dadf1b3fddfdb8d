//! Exact profiles of a guest whose calls and instructions follow from arithmetic.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::support::{Needs, Report, Scratch, assert_has};
use crate::trials;

/// fib(10) is entered 2 F(11) - 1 times.
const FIB_CALLS: u64 = 2 * 89 - 1;
/// Twice 2,000 rounds of two instructions, and a return.
const SPIN: u64 = 2 * (2 * 2000 + 1);
/// The five instructions of `spin_twice`, and its callee's.
const SPIN_TWICE: u64 = 5 + SPIN;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Kvm;
        calls_and_instructions_equal_the_arithmetic,
        tail_calls_and_retpolines_enter_a_function,
        stepping_gives_the_same_profile_as_interpreting,
        a_profile_may_be_named_like_gprofs,
        gprof_and_callgrind_annotate_show_the_same_counts,
        the_gate_passes_the_same_guest_and_fails_one_that_does_more,
        within_keeps_to_a_function_and_its_callees,
        a_period_gives_exactly_its_share_of_samples,
    ]
}

fn recorded(words: &str) -> (Scratch, String) {
    let dir = Scratch::new();
    dir.bare_metal("recursive", "");
    let report = dir.run(&format!("--kernel recursive --exact {words}")).expect(0).stdout();
    (dir, report)
}

/// A function's calls, own instructions and total instructions.
fn cost(report: &Report, name: &str) -> [u64; 3] {
    let functions = report.0["functions"].as_array().unwrap();
    let function = functions.iter().find(|it| it["symbol"] == name).expect(name);
    ["calls", "own", "total"].map(|key| function[key].as_u64().unwrap())
}

fn count(dir: &Scratch, words: &str) -> Value {
    let words = format!("count --kernel recursive --exact --format json {words}");
    serde_json::from_str::<Value>(&dir.run(&words).expect(0).stdout()).unwrap()["events"].take()
}

/// The words of the line that ends with `last`.
fn line<'a>(text: &'a str, last: &str) -> Vec<&'a str> {
    let line = text.lines().find(|line| line.ends_with(last));
    line.unwrap_or_else(|| panic!("no {last:?} in:\n{text}")).split_whitespace().collect()
}

fn calls_and_instructions_equal_the_arithmetic() {
    let (dir, table) = recorded("-e calls");
    assert_has(&table, "instructions (exact)");
    let first = line(&table, "spin        recursive  kernel");
    assert_eq!([first[0], first[1], first[3]], ["2", "8,002", "8,002"]);

    let report = dir.report("");
    assert_eq!(cost(&report, "spin"), [2, SPIN, SPIN]);
    assert_eq!(cost(&report, "spin_twice"), [1, 5, SPIN_TWICE]);
    let [fib, even, odd, main] = ["fib", "is_even", "is_odd", "main"].map(|it| cost(&report, it));
    assert_eq!([fib[0], even[0], odd[0], main[0]], [FIB_CALLS, 6, 5, 1]);
    assert_eq!([fib[2], even[2]], [fib[1], even[1] + odd[1]]);
    assert_eq!(main[2], main[1] + SPIN_TWICE + fib[2] + even[2]);

    let tree = |words| dir.run(&format!("analyze {words}")).expect(0).stdout();
    assert_eq!(line(&tree("--callees main"), " fib")[0], format!("1+{}", FIB_CALLS - 1));
    let callers = tree("--callers is_even");
    assert_eq!([" main", " is_odd"].map(|it| line(&callers, it)[0]), ["1", "5"]);
}

fn tail_calls_and_retpolines_enter_a_function() {
    const ROUNDS: u64 = 7;
    let dir = Scratch::new();
    dir.bare_metal("recursive", &format!("-DDETOURS={ROUNDS}"));
    dir.run("--kernel recursive --exact -e calls").expect(0);
    let report = dir.report("");
    let calls = |name| cost(&report, name)[0];
    assert_eq!(cost(&report, "leaf"), [5 * ROUNDS; 3]);
    assert_eq!(["tail", "tail_if", "tail_indirect"].map(calls), [ROUNDS; 3]);
    assert_eq!(["detours", "detours.cold"].map(calls), [1, 0]);
    let thunks = ["__x86_indirect_thunk_rax", "srso_return_thunk", "srso_safe_ret"];
    assert_eq!(thunks.map(calls), [0; 3]);
    let callers = dir.run("analyze --callers leaf").expect(0).stdout();
    assert_eq!(line(&callers, " detours")[0], (5 * ROUNDS).to_string());

    // A round has five call instructions of its own, two in retpolines and five in return thunks.
    assert_eq!(count(&dir, "-e calls --within detours")[0]["count"], 1 + 12 * ROUNDS);
}

fn stepping_gives_the_same_profile_as_interpreting() {
    let mut dir = Scratch::new();
    dir.bare_metal("recursive", "-DDETOURS=7");
    for words in ["-e calls,taken-branches", "-e calls --within detours", "-e branches,=7"] {
        let [interpreted, stepped] = [false, true].map(|steps| {
            dir.steps = steps;
            dir.run(&format!("--kernel recursive --exact {words}")).expect(0);
            let rows = dir.report("--by address --limit 0").0["rows"].take();
            (rows, dir.run("analyze --format callgrind").expect(0).stdout())
        });
        assert_eq!(interpreted, stepped, "{words}");
    }
}

fn a_profile_may_be_named_like_gprofs() {
    for name in ["gmon.out", "boot.gmon"] {
        let (dir, _) = recorded(&format!("-e calls --within fib -o {name}"));
        assert_eq!(cost(&dir.report(name), "fib")[0], FIB_CALLS);
    }
}

fn gprof_and_callgrind_annotate_show_the_same_counts() {
    let (dir, _) = recorded("-e calls");
    check_gprof(&dir);
    check_callgrind_annotate(&dir);
}

fn check_gprof(dir: &Scratch) {
    dir.run("analyze -o gmon.out").expect(0);
    let flat = dir.sh("LC_ALL=C gprof -b -p recursive");
    assert_has(&flat, "Each sample counts as 1 instructions");
    assert_eq!(line(&flat, " spin")[2..4], [format!("{SPIN}.00").as_str(), "2"]);
    assert_eq!(line(&flat, " spin_twice")[2..4], ["5.00", "1"]);
    assert_eq!([" is_even", " is_odd"].map(|it| line(&flat, it)[3]), ["6", "5"]);
    assert_has(&dir.sh("LC_ALL=C gprof -b -q recursive"), &format!(" 1+{} ", FIB_CALLS - 1));
}

fn check_callgrind_annotate(dir: &Scratch) {
    dir.run("analyze -o callgrind.out").expect(0);
    let report = dir.report("");
    let [own, total, tree] = ["", "--inclusive=yes", "--tree=caller"]
        .map(|words| dir.callgrind_annotate(&format!("--auto=no {words} callgrind.out")));
    let figures = |text, last: &str| [0, 1].map(|at| number(line(text, last)[at]));
    assert_eq!(report.0["events"][1]["count"], figures(&own, "PROGRAM TOTALS")[0]);

    let functions = report.0["functions"].as_array().unwrap();
    assert_eq!(own.matches(" [recursive]\n").count(), functions.len());
    for name in functions.iter().map(|function| function["symbol"].as_str().unwrap()) {
        let last = format!(":{name} [recursive]");
        let [instructions, calls] = figures(&own, &last);
        assert_eq!([calls, instructions, figures(&total, &last)[0]], cost(&report, name), "{name}");
    }

    // A function's paragraph has a line for each caller, the costliest first, such as
    // `8,002 2 < FILE:NAME (2x) [OBJECT]`.
    let callers = |name: &str| {
        let is_wanted = |text: &&str| text.trim_end().ends_with(&format!(":{name} [recursive]"));
        let paragraph = tree.split("\n\n").find(is_wanted).unwrap();
        let calls = paragraph.lines().filter(|line| line.contains(" < "));
        calls
            .map(|line| line.rsplit_once(':').unwrap().1.replace(" [recursive]", ""))
            .collect::<Vec<_>>()
    };
    assert_eq!(callers("spin"), ["spin_twice (2x)"]);
    assert_eq!(callers("fib"), ["main (1x)".to_owned(), format!("fib ({}x)", FIB_CALLS - 1)]);
    assert_eq!(callers("is_even"), ["main (1x)", "is_odd (5x)"]);
    assert_eq!(figures(&tree, ":spin_twice (2x) [recursive]")[0], SPIN);
}

/// A figure of `callgrind_annotate`, which writes `.` for none.
fn number(word: &str) -> u64 {
    if word == "." { 0 } else { word.replace(',', "").parse().unwrap() }
}

fn the_gate_passes_the_same_guest_and_fails_one_that_does_more() {
    let (dir, _) = recorded("-e instructions -o old");
    let record = |file| dir.run(&format!("--kernel recursive --exact -e instructions -o {file}"));
    record("again").expect(0);
    dir.run("diff --fail-above 0 old again").expect(0).prints("PASS");

    // 27 more rounds in each of two spins are 108 instructions, of about 10,800.
    dir.bare_metal("recursive", "-DSPINS=2027");
    record("new").expect(0);
    dir.run("diff --fail-above 0.5 -o gate.md old new").expect(1).says("FAIL: `instructions`");
    let comment = dir.read("gate.md");
    let rows: Vec<_> = comment.lines().filter(|line| line.starts_with('|')).skip(2).collect();
    assert_eq!(rows, ["|  8,002 | 8,110 |   +108 |  +1.35% | `spin` | `recursive` | `kernel` |"]);
    dir.run("diff --fail-above 0.5 --format json old new").expect(1).prints(r#""passed":false"#);
    dir.run("diff --fail-above 1.5% old new").expect(0);
    dir.run("diff --fail-above 0 new old").expect(0);

    dir.sh("head -c -1 new >cut");
    dir.run("diff --fail-above 1.5 old cut").expect(125).says("cannot judge these profiles: new:");
}

fn within_keeps_to_a_function_and_its_callees() {
    let (dir, _) = recorded("-e calls --within spin_twice");
    let report = dir.report("");
    assert_eq!(cost(&report, "spin"), [2, SPIN, SPIN]);
    assert_eq!(cost(&report, "spin_twice"), [1, 5, SPIN_TWICE]);
    assert_eq!(cost(&report, "main"), [0, 0, SPIN_TWICE]);
    assert_eq!(report.samples_in("fib"), 0.0);

    assert_eq!(count(&dir, "-e instructions --within spin")[0]["count"], SPIN);
    assert_eq!(count(&dir, "-e calls --within fib")[0]["count"], FIB_CALLS);
}

fn a_period_gives_exactly_its_share_of_samples() {
    let (dir, table) = recorded("-e instructions,=1000");
    assert_has(&table, "instructions (exact, every 1,000 events)");
    let counted = &count(&dir, "-e instructions")[0];
    assert_eq!(counted["source"], "exact");
    let instructions = counted["count"].as_u64().unwrap();
    assert!(instructions > SPIN_TWICE + FIB_CALLS);

    let report = dir.report("");
    assert_eq!(report.source(), "exact");
    assert_eq!(report.0["events"][0]["count"], instructions);
    assert_eq!(report.0["samples"], instructions / 1000);
    // The first 8,000 instructions but a few are the two spins.
    assert_eq!(report.samples_in("spin"), 8.0);
}
