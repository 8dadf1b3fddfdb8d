//! Probes, and the events that are built on them.

use std::fs::File;

use libtest_mimic::Trial;
use serde_json::Value;
use tprof_profile::Reader;

use crate::support::{Needs, Scratch, assert_has, kernel};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        every_entry_is_counted_with_its_stack_beside_other_events,
        callers_are_known_without_unwind_tables,
        symbols_start_and_stop_the_count,
        what_cannot_be_watched_is_refused_with_the_cure,
        linux_is_traced_on_two_vcpus,
    ]
}

fn with_guest(flags: &str) -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("probed", flags);
    dir
}

fn counts(dir: &Scratch, words: &str) -> Vec<u64> {
    let run = dir.run(&format!("count --kernel probed --format json {words}")).expect(0);
    let report: Value = serde_json::from_str(&run.stdout()).unwrap();
    report["events"].as_array().unwrap().iter().map(|it| it["count"].as_u64().unwrap()).collect()
}

fn assert_callers_of_leaf(dir: &Scratch) {
    let folded = dir.run("analyze --format folded -e probe:Leaf").expect(0).stdout();
    for (caller, calls) in [("main", 5), ("left", 300), ("right", 100), ("end", 7)] {
        assert_has(&folded, &format!("{caller}_[k];Leaf_[k] {calls}\n"));
    }
}

fn every_entry_is_counted_with_its_stack_beside_other_events() {
    let dir = with_guest("");
    let events = "-e probe:Leaf,probe:Leaf:u,probe:left,probe:unused";
    assert_eq!(counts(&dir, events), [412, 0, 1, 0]);

    dir.run("monitor --kernel probed -e probe:Leaf,cycles").expect(0);
    assert_callers_of_leaf(&dir);
    assert_eq!(dir.report("").source(), "software");
    assert!(dir.report("-e cycles").samples_in("begin") > 0.0);

    dir.run("monitor --kernel probed -e probe:Leaf,=100").expect(0);
    assert_eq!(dir.report("").samples_in("Leaf"), 4.0);
}

fn callers_are_known_without_unwind_tables() {
    let dir = with_guest("-fno-asynchronous-unwind-tables");
    dir.run("monitor --kernel probed -e probe:Leaf").expect(0);
    assert_callers_of_leaf(&dir);
}

fn symbols_start_and_stop_the_count() {
    let dir = with_guest("");
    for (window, expected) in [
        ("--start-on symbol:begin --stop-on symbol:end", 400),
        ("--start-on symbol:right", 107),
        ("--stop-on symbol:left", 5),
        ("--start-on symbol:Leaf --stop-on symbol:begin", 5),
    ] {
        assert_eq!(counts(&dir, &format!("-e probe:Leaf {window}")), [expected], "{window}");
    }
}

fn what_cannot_be_watched_is_refused_with_the_cure() {
    let dir = with_guest("");
    for (words, cure) in [
        ("-e probe:leaf", "did you mean \"Leaf\"?"),
        ("-e probe:entries", "no function \"entries\""),
        ("--start-on symbol:begun", "did you mean \"begin\"?"),
        ("-e faults", "not Linux"),
        ("-e calls", "add --exact"),
        ("--exact -e exits", "add instructions"),
    ] {
        dir.run(&format!("monitor --kernel probed {words}")).expect(125).says(cure);
    }
}

fn linux_is_traced_on_two_vcpus() {
    let dir = Scratch::new();
    dir.program("traced", "");
    let words = "monitor --cpus 2 --timeout 300 -e probe:__x64_sys_getppid,faults,cs,migrations";
    let run = dir.run_with(words, &["--kernel", &kernel("6.12-cloud"), "--", "./traced"]).expect(0);
    assert_eq!(dir.report("").number("lost"), 0.0);

    let asked = dir.report("-e probe:__x64_sys_getppid --by cpu");
    assert_eq!([0, 1].map(|cpu| asked.samples(|row| row["cpu"] == cpu)), [300.0, 700.0]);
    let stacks = dir.run("analyze --format folded -e probe:__x64_sys_getppid").expect(0).stdout();
    assert!(stacks.lines().all(|it| it.contains(";main;") && it.contains(";do_syscall_64_[k];")));

    assert_eq!(dir.report("-e faults").samples_in("touch"), 50.0);
    let mut reader = Reader::new(File::open(dir.path("tprof.out")).unwrap()).unwrap();
    let batches = std::iter::from_fn(|| reader.next_batch().unwrap());
    let addresses =
        batches.flat_map(|batch| batch.samples).filter_map(|sample| sample.data_address);
    let touched: Vec<_> = addresses.filter(|address| address >> 24 == 0x70).collect();
    assert_eq!(touched, Vec::from_iter((0..50).map(|page| 0x7000_0008 + page * 4096)));

    let of_task = |event: &str, name: &str| {
        dir.report(&format!("-e {event} --by comm")).samples(|row| row["comm"] == name)
    };
    assert_eq!(of_task("migrations", "hopper"), 10.0);
    let most: f64 = run.stdout().trim().parse().unwrap();
    assert!((5.0..=most).contains(&of_task("cs", "sleeper")));
}
