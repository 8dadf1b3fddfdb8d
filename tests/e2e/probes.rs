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
        awkward_functions_run_and_are_counted,
        awkward_functions_run_on_the_emulated_host,
        a_breakpoint_that_the_guest_overwrites_makes_the_count_partial,
        annotate_shows_the_guests_instruction_under_a_breakpoint,
        only_a_guest_that_may_get_breakpoints_loses_cpu_features,
        linux_is_traced_on_two_vcpus,
        linux_is_probed_from_its_first_function,
        linux_can_trace_a_function_that_is_probed,
    ]
}

fn with_guest(flags: &str) -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("probed", flags);
    dir
}

fn counts(dir: &Scratch, words: &str) -> Vec<u64> {
    let run = dir.run(&format!("count --kernel probed --format json {words}")).expect(0);
    totals(&run.stdout()).into_iter().map(|(count, _)| count).collect()
}

/// Each event's count, and whether it is partial.
fn totals(json: &str) -> Vec<(u64, bool)> {
    let report: Value = serde_json::from_str(json).unwrap();
    let total = |it: &Value| (it["count"].as_u64().unwrap(), it["partial"].as_bool().unwrap());
    report["events"].as_array().unwrap().iter().map(total).collect()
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

fn with_awkward_guest() -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("entered", "");
    dir
}

/// The probes are set while the guest is interrupted behind the first byte of `waits`.
fn count_awkward_functions(accel: &str) {
    let names = "waits port_40 port_41 port_61 port_21 port_f4 port_7e narrows uses_a_port";
    let events: String = names.split(' ').map(|name| format!(" -e probe:{name}")).collect();
    let words = "count --kernel entered --start-on symbol:begin --timeout 120 --format json";
    let run = with_awkward_guest().run(&format!("{words} {accel} {events}")).expect(0);
    assert_eq!(totals(&run.stdout()), [(3, false); 9]);
}

fn awkward_functions_run_and_are_counted() {
    count_awkward_functions("");
}

fn awkward_functions_run_on_the_emulated_host() {
    count_awkward_functions("--accel emulated");
}

/// The emulated host offers nested virtualization, which stands here for all that is hidden.
fn only_a_guest_that_may_get_breakpoints_loses_cpu_features() {
    let dir = Scratch::new();
    dir.bare_metal("nesting", "");
    for (words, can_nest) in [
        ("monitor", true),
        ("count -e probe:main", false),
        ("count --exact -e instructions", false),
        ("run --pmu amd", false),
    ] {
        dir.run(&format!("{words} --kernel nesting --accel emulated")).expect(can_nest.into());
    }
}

fn a_breakpoint_that_the_guest_overwrites_makes_the_count_partial() {
    let dir = with_awkward_guest();
    let words = "--kernel entered -e probe:rewritten,probe:narrows";
    let run = dir.run(&format!("count {words}")).expect(0);
    let table = run.says("probe:rewritten may have missed entries: the guest wrote over").stdout();
    let is_marked = |name| table.lines().any(|it| it.starts_with(name) && it.contains("partial"));
    assert_eq!(["probe:rewritten", "probe:narrows"].map(is_marked), [true, false], "{table}");

    dir.run(&format!("monitor {words}")).expect(0);
    dir.run("analyze -e probe:rewritten").expect(0).prints("; partial");
    assert_eq!([0, 1].map(|n| dir.report("").0["events"][n]["partial"] == true), [true, false]);
}

fn annotate_shows_the_guests_instruction_under_a_breakpoint() {
    let dir = with_awkward_guest();
    for (words, function, instruction) in [
        ("-e probe:port_7e", "port_7e", "0x0 mov 0x4(%rsi),%edi"),
        ("--exact --within port_61", "port_61", "0x0 push $0x61"),
        ("--pmu intel --exact --start-on symbol:rewritten", "on_fault", "0x0 add $0x8,%rsp"),
    ] {
        dir.run(&format!("monitor --kernel entered {words}")).expect(0);
        let listing = dir.run(&format!("annotate {function}")).expect(0).stdout();
        assert_has(&listing.split_whitespace().collect::<Vec<_>>().join(" "), instruction);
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

/// `start_kernel` calls `init_cgroup_root` once, through `cgroup_init_early`, long before
/// `ftrace_init`. `psi_show` and `native_sched_clock` start with static branches; the first is
/// behind ftrace's call, and Linux flips the second as it boots.
fn linux_is_probed_from_its_first_function() {
    let words = "count -o counts.json --start-on symbol:cgroup_init_early \
        --exact --within init_cgroup_root \
        -e probe:init_cgroup_root,probe:psi_show,probe:native_sched_clock,instructions";
    let dir = Scratch::new();
    let run = dir.linux("6.12-cloud", words, ":").expect(0);
    let run = run.says("probe:psi_show may have missed entries: the guest ran before");
    run.says("probe:native_sched_clock may have missed entries: the guest patched");
    let totals = totals(&dir.read("counts.json"));
    assert!(
        matches!(totals[..], [(1, false), (0, true), (_, true), (1.., false), _]),
        "{totals:?}"
    );
}

/// The kprobe in `getpgid` is on its third instruction, after `endbr64` and ftrace's call.
fn linux_can_trace_a_function_that_is_probed() {
    let dir = Scratch::new();
    dir.program("sessions", "");
    let script = r#"T=/sys/kernel/tracing
        work() { echo working >&2; ./sessions $1; read line </proc/pressure/cpu; }
        seen() { echo "$1: $(busybox grep -c "$1" $T/trace)" >&2; }
        work 10
        echo __x64_sys_getsid psi_show >$T/set_ftrace_filter; echo function >$T/current_tracer
        work 20
        seen __x64_sys_getsid; seen psi_show
        echo nop >$T/current_tracer
        echo 'r:returned __x64_sys_getsid' >>$T/kprobe_events
        echo 'p:inside __x64_sys_getpgid+9' >>$T/kprobe_events
        echo 1 >$T/events/kprobes/enable
        work 30
        seen returned; seen inside
        echo "tainted: $(busybox cat /proc/sys/kernel/tainted)" >&2"#;
    let words = "count -o counts.json --cpus 2 --copy-in sessions --copy-in /bin/busybox \
        -e probe:__x64_sys_getsid,probe:psi_show,probe:__x64_sys_getpgid";
    let run = dir.linux("6.12-cloud", words, script).expect(0);
    for line in ["__x64_sys_getsid: 20", "psi_show: 1", "returned: 30", "inside: 30", "tainted: 0"]
    {
        assert_has(&run.stderr, &format!("{line}\n"));
    }
    run.says("probe:psi_show may have missed entries: the guest patched");
    let totals = totals(&dir.read("counts.json"));
    assert!(matches!(totals[..], [(60, false), (3, true), (30..=60, true)]), "{totals:?}");
}
