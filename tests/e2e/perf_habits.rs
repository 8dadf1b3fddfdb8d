//! What a user of perf types.

use libtest_mimic::Trial;

use crate::support::{Needs, Scratch, assert_has, kernel};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        record_and_report_take_perfs_flags,
        stat_repeats_and_prints_intervals,
        only_perfs_names_take_a_command_without_dashes,
        a_tracepoint_is_told_what_to_use_and_a_typo_only_what_is_near,
    ]
}

fn record_and_report_take_perfs_flags() {
    let dir = Scratch::new();
    dir.run("record -ag --call-graph dwarf,16384 --event task-clock -c 2000000 -o a.out").expect(0);
    assert_eq!(dir.report("-i a.out").0["events"][0]["period"], 2_000_000);
    for (theirs, ours) in [
        ("report -i a.out --stdio --no-children -n", "analyze a.out"),
        ("report --input a.out --sort dso,sym,cpu", "analyze --by object,symbol,cpu a.out"),
        ("report -i a.out -s dso", "analyze --by object a.out"),
        ("report -s a.out", "analyze -s a.out"),
        ("annotate --stdio -i a.out verify_checksum", "annotate verify_checksum a.out"),
    ] {
        assert_eq!(dir.run(theirs).expect(0).stdout(), dir.run(ours).expect(0).stdout());
    }
    for words in ["report -i a.out a.out", "record -c 1000 -F 99", "report --sort sym --by cpu"] {
        dir.run(words).expect(125).says("cannot be used with");
    }
    for (words, advice) in [
        ("record -p 1", "report -p"),
        ("report -g", "--callers"),
        ("stat -x, true", "--format csv"),
        ("stat -d true", "cache events"),
    ] {
        dir.run(words).expect(125).says(advice);
    }
}

fn stat_repeats_and_prints_intervals() {
    let dir = Scratch::new();
    dir.bare_metal("exits", "");
    let table = dir.run("stat -a --kernel exits -e exits -r 2").expect(0).stdout();
    assert_has(&table, "the median of 2 runs");
    // The demo guest runs for two seconds.
    let json = dir.run("stat -I 300 --format json").expect(0).stdout();
    let report: serde_json::Value = serde_json::from_str(&json).unwrap();
    assert!(report["intervals"].as_array().unwrap().len() >= 3, "{json}");
    dir.run("stat -I 99").expect(125).says("at least");
}

fn only_perfs_names_take_a_command_without_dashes() {
    let (dir, kernel) = (Scratch::new(), kernel("6.1-cloud"));
    for name in ["record", "stat"] {
        dir.run_with(name, &["--kernel", &kernel, "no-such", "--flag"]).expect(127).says("no-such");
        dir.run_with(name, &["--kernel", &kernel, "--", "no-such"]).expect(127);
    }
    dir.run("monitor no-such").expect(125).says("unexpected argument");
}

fn a_tracepoint_is_told_what_to_use_and_a_typo_only_what_is_near() {
    let dir = Scratch::new();
    for (event, advice) in [
        ("sched:sched_switch", "use -e context-switches"),
        ("syscalls:sys_enter_read", "use -e probe:__x64_sys_read"),
        ("kvm:kvm_exit", "use -e exits"),
        ("xfs:xfs_log_force", "use -e probe:FUNCTION"),
        ("kmem:kmalloc", "is a tracepoint"),
        ("cache-miss", "did you mean \"cache-misses\""),
        ("context", "did you mean \"context-switches\""),
        ("bananas", "\"bananas\"; `tprof-vmm list` has the names"),
    ] {
        dir.run(&format!("record -e {event}")).expect(125).says(advice);
    }
}
