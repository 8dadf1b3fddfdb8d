//! Profiles of Arm guests, from the PMU of an arm64 host.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::stacks::Stacks;
use crate::support::{Arm, Needs, ROOT, Scratch, assert_has, kernel_folder, wants_full_matrix};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        a_known_loop_is_counted_in_each_mode,
        more_events_than_counters_take_turns,
        several_events_are_sampled_with_stacks,
        linux_has_names_stacks_and_tasks,
        only_cycles_are_counted_under_a_linux_with_no_event_counters,
    ];
    if wants_full_matrix() {
        tests.extend(trials![Needs::Nothing;
            calls_are_exact_within_a_function,
            a_host_without_a_pmu_uses_the_timer,
            the_shortest_period_is_throttled,
            linux_on_32_bits_is_profiled_by_name,
            linux_is_traced_under_page_table_isolation,
        ]);
    }
    tests
}

/// The instructions in the loops of one round of `known_work`.
const ROUND: f64 = 400_000.0;

fn known_work(flags: &str) -> Scratch {
    let dir = Scratch::new();
    dir.arm_bare_metal(Arm::Bits64, "known_work", flags);
    dir
}

fn count(dir: &Scratch, events: &str) -> Vec<Value> {
    let run = dir.run(&format!("count --kernel known_work --format json -e {events}")).expect(0);
    let report: Value = serde_json::from_str(&run.stdout()).unwrap();
    report["events"].as_array().unwrap().clone()
}

#[track_caller]
fn assert_near(found: f64, expected: f64, percent: f64) {
    println!("{found} for {expected}");
    assert!((found - expected).abs() <= expected * percent / 100.0, "{found} for {expected}");
}

fn a_known_loop_is_counted_in_each_mode() {
    let dir = known_work("-DROUNDS=400");
    let events = count(&dir, "instructions,INST_RETIRED:k,r08:u,cycles");
    for (event, rounds) in events.iter().zip([500.0, 400.0, 100.0]) {
        assert_near(event["count"].as_f64().unwrap(), rounds * ROUND, 0.1);
    }
    assert!(events.iter().all(|it| it["source"] == "hardware" && it["multiplexed"].is_null()));
    for (event, why) in [("llc-misses", "belongs to Intel"), ("ExRetBrn", "belongs to AMD")] {
        dir.run(&format!("count --kernel known_work -e {event}")).expect(125).says(why);
    }
}

/// Seven is one too many for the six counters of QEMU and of most cores.
fn more_events_than_counters_take_turns() {
    let events = count(&known_work("-DROUNDS=800"), &["instructions"; 7].join(","));
    assert_eq!(events.len(), 7);
    for event in &events {
        assert_near(event["count"].as_f64().unwrap(), 1000.0 * ROUND, 5.0);
    }
}

fn several_events_are_sampled_with_stacks() {
    let flags = "-fno-asynchronous-unwind-tables -fno-unwind-tables -momit-leaf-frame-pointer";
    let dir = known_work(&format!("-DROUNDS=1600 {flags} -mbranch-protection=pac-ret"));
    let events = "-e instructions,=1000000 -e cycles:k,=1000000 -e r08:u,=400000";
    dir.run(&format!("monitor --kernel known_work {events}")).expect(0);
    let report = dir.report("-e instructions");
    assert_eq!(report.source(), "hardware");
    // Some 800 samples, so four sigma are 8% of this share, and 4% of their number.
    let periods = report.periods(|_| true);
    assert_near(report.periods_in("heavy") / periods, 0.75, 9.0);
    assert_near(periods, 2000.0 * ROUND / 1e6, 5.0);
    Stacks::of(&dir, "-e instructions").assert_path(&["_start", ";main", ";one_round", ";heavy"]);
    for (event, mode) in [("cycles:k", "kernel"), ("r08:u", "user")] {
        let report = dir.report(&format!("-e {event}"));
        assert!(report.samples(|_| true) > 100.0);
        assert_near(report.samples(|row| row["mode"] == mode), report.samples(|_| true), 3.0);
    }
}

fn calls_are_exact_within_a_function() {
    let dir = known_work("-DROUNDS=3 -DUNIT=10");
    let events = "-e calls,conditional-branches,probe:light";
    dir.run(&format!("monitor --kernel known_work --exact --within one_round {events}")).expect(0);
    let folded = |event| dir.run(&format!("analyze --format folded -e {event}")).expect(0);
    folded("calls").prints("main_[k];one_round_[k];heavy_[k] 3\n");
    folded("probe:light").prints("main_[k];one_round_[k];light_[k] 3\n");
    let report = dir.report("-e conditional-branches");
    assert_eq!([report.samples_in("heavy"), report.samples(|_| true)], [90.0, 120.0]);
}

fn a_host_without_a_pmu_uses_the_timer() {
    let dir = known_work("-DROUNDS=800").on_arm_host("no-pmu");
    dir.run("monitor --kernel known_work").expect(0);
    let report = dir.report("");
    assert_eq!((report.source(), report.top_symbol()), ("timer", "heavy"));
}

fn the_shortest_period_is_throttled() {
    let dir = known_work("-DROUNDS=100");
    dir.run("monitor --kernel known_work -e cycles,=1 -e instructions,=1").expect(0);
    let report = dir.report("-e instructions");
    assert_near(report.periods(|_| true), 125.0 * ROUND, 5.0);
}

fn assert_the_kernel_is_named(dir: &Scratch) {
    let report = dir.report("");
    let all = report.samples(|row| row["mode"] == "kernel");
    let unknown = report.samples(|row| row["mode"] == "kernel" && row["symbol"] == "[unknown]");
    println!("{unknown} of {all} kernel samples have no name");
    assert_eq!(report.source(), "hardware");
    assert!(all > 200.0 && unknown <= 0.005 * all, "{:#}", report.0);
}

fn linux_has_names_stacks_and_tasks() {
    let dir = Scratch::new();
    dir.arm_program(Arm::Bits64, "handled", "-mbranch-protection=standard");
    let modules = kernel_folder("6.12-cloud-arm64").join("modules/kernel").display().to_string();
    dir.sh(&format!("find '{modules}' -name raid6_pq.ko.xz -exec xz -dc {{}} + >raid6_pq.ko"));
    // With FEAT_MOPS a newer kernel clears a page in three instructions, too few to be sampled.
    let words = "monitor --cpus 2 --append arm64.nomops --copy-in handled --copy-in raid6_pq.ko";
    let script = "set -e; taskset 2 dd if=/dev/zero of=/dev/null bs=4k count=20000 &
        taskset 1 ./handled; wait; insmod raid6_pq.ko";
    dir.arm_linux(Arm::Bits64, words, script).expect(0);

    assert_the_kernel_is_named(&dir);
    let report = dir.report("--by cpu,comm,symbol,object");
    let (all, cut) = (report.number("kernel_stacks"), report.number("kernel_stacks_cut"));
    println!("{cut} of {all} kernel stacks are cut");
    assert!(cut <= 0.01 * all);
    for (cpu, comm) in [(0, "handled"), (1, "dd")] {
        assert!(report.samples(|row| row["cpu"] == cpu && row["comm"] == comm) > 10.0, "{comm}");
    }
    let stacks = Stacks::of(&dir, "");
    stacks.assert_path(&["dd;", ";el0t_64_sync_[k]", ";vfs_read_[k]", ";read_zero_[k]"]);
    stacks.assert_path(&["handled;_start;", ";main;", "raise;", ";handler;in_handler"]);
    stacks.assert_path(&["handled;_start;", ";main;watch_clock;", ";__kernel_clock_gettime"]);
    stacks.assert_path(&["insmod;", "do_init_module", "raid6_neon"]);
    dir.run("annotate in_handler").expect(0).prints("nop");
    dir.run("annotate __arch_clear_user").expect(0).prints("xzr");
}

fn linux_is_traced_under_page_table_isolation() {
    let dir = Scratch::new();
    dir.arm_program(Arm::Bits64, "traced", "");
    dir.arm_program(Arm::Bits64, "bpf", "");
    let events = "-e probe:__arm64_sys_getppid,faults,cs,migrations,cycles";
    let words = format!("monitor --cpus 2 --append kpti=1 --copy-in traced --copy-in bpf {events}");
    let run =
        dir.arm_linux(Arm::Bits64, &words, "./traced; ./bpf; dmesg | grep KPTI >&2").expect(0);
    assert_has(&run.stderr, "KPTI");

    let asked = dir.report("-e probe:__arm64_sys_getppid --comm traced --by cpu");
    assert_eq!([0, 1].map(|cpu| asked.samples(|row| row["cpu"] == cpu)), [300.0, 700.0]);
    let stacks = Stacks::of(&dir, "-e probe:__arm64_sys_getppid");
    stacks.assert_path(&[";main;", ";invoke_syscall", ";__arm64_sys_getppid"]);
    assert_eq!(dir.report("-e faults").samples_in("touch"), 50.0);
    let of_task = |event: &str, name: &str| {
        dir.report(&format!("-e {event} --by comm")).samples(|row| row["comm"] == name)
    };
    assert_eq!(of_task("migrations", "hopper"), 10.0);
    let most: f64 = run.stdout().trim().parse().unwrap();
    assert!((5.0..=most).contains(&of_task("cs", "sleeper")));
    Stacks::of(&dir, "-e cycles").assert_path(&["bpf;", ";main;", "__sys_bpf", "_count_down_[k]"]);
}

fn linux_on_32_bits_is_profiled_by_name() {
    let dir = Scratch::new();
    let script = "dd if=/dev/zero of=/dev/null bs=4k count=30000";
    dir.arm_linux(Arm::Bits32, "monitor -F 4000", script).expect(0);
    assert_the_kernel_is_named(&dir);
    let report = dir.report("");
    assert_eq!(report.top_symbol(), "arm_clear_user");
    assert_eq!(report.number("kernel_stacks_cut"), report.number("kernel_stacks"));
}

/// The guest is a host with PMCR.N=0, in which the tests of our perf events run.
fn only_cycles_are_counted_under_a_linux_with_no_event_counters() {
    let dir = Scratch::new();
    let build = "test --locked -p tprof-sys -p tprof-machine -p tprof-sampler -p tprof-runner \
                 --lib --no-run";
    let built = dir.sh(&format!("'{ROOT}/tools/cross' {build} --message-format json"));
    let tests = built.lines().filter_map(|line| serde_json::from_str(line).ok());
    let mut tests = tests.filter(|it: &Value| it["target"]["name"] == "tprof_sys");
    let tests = tests.find_map(|it| it["executable"].as_str().map(str::to_owned)).unwrap();
    std::fs::copy(tests, dir.path("tests")).unwrap();
    let words = "run --pmu host,counters=0 --copy-in tests";
    let script = "PMCR_N=0 ./tests --ignored --test-threads 1 perf::tests";
    let run = dir.arm_linux(Arm::Bits64, words, script);
    run.expect(0).prints("4 passed");
}
