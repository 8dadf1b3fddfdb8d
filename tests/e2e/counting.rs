//! `count`, the software events, and the ways to start and stop sampling.

use std::io::{BufRead, BufReader};
use std::process::Child;
use std::time::Duration;
use std::{fs, thread};

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process};
use serde_json::Value;

use crate::support::{Needs, Scratch, assert_has, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let anywhere = trials![Needs::Nothing;
        exits_are_counted_exactly_in_every_run_and_format,
        exits_are_sampled_with_their_reason_and_stack,
        intervals_add_up_to_the_total,
        wall_clock_shows_a_halted_vcpu,
        sampling_starts_and_stops_on_a_line_or_a_time,
        a_profile_keeps_to_its_size,
        signals_show_the_counters_and_switch_sampling,
    ];
    let on_kvm = trials![Needs::Kvm; vcpus_keep_to_their_cores];
    let with_perf = trials![Needs::PerfEvents; a_group_of_counters_counts_the_same_stretch];
    [anywhere, on_kvm, with_perf].into_iter().flatten().collect()
}

fn with_guest(flags: &str) -> Scratch {
    let dir = Scratch::new();
    dir.bare_metal("exits", flags);
    dir
}

fn count(dir: &Scratch, words: &str) -> Value {
    serde_json::from_str(&dir.run(&format!("count --format json {words}")).expect(0).stdout())
        .unwrap()
}

fn exits_are_counted_exactly_in_every_run_and_format() {
    let dir = with_guest("");
    // A thousand reads, and the write to the exit port.
    let report = count(&dir, "--kernel exits --cpus 2 -e exits,exits:u --repeat 3");
    let [all, user] = [0, 1].map(|index| &report["events"][index]);
    assert_eq!([&all["min"], &all["count"], &all["max"], &user["count"]], [1001, 1001, 1001, 0]);
    assert_eq!(all["per_cpu"], serde_json::json!([1001, 0]));
    assert_eq!(report["runs"].as_array().unwrap().len(), 3);

    dir.run("count --kernel exits --cpus 2 --repeat 2")
        .expect(0)
        .prints("1,001")
        .prints("vCPU 1")
        .prints("spread");
    dir.run("count --kernel exits -e exits -o counts.csv").expect(0);
    assert_has(&dir.read("counts.csv"), ",exits,software,exits,,1001,\n");
    dir.run("count --kernel missing -o counts.csv").expect(125);
    assert_has(&dir.read("counts.csv"), "1001");

    let report = count(&dir, "--kernel exits -e kvm:io_exits --accel emulated");
    assert_eq!(report["events"][0]["count"], 1001);
    dir.run("count --kernel exits -e kvm:no_such_thing").expect(125).says("halt_exits");
    dir.run("monitor --kernel exits -e kvm:exits").expect(125).says("use tprof-vmm count");
}

fn exits_are_sampled_with_their_reason_and_stack() {
    let dir = with_guest("");
    dir.run("monitor --kernel exits -e exits").expect(0);
    dir.run("analyze --format folded")
        .expect(0)
        .prints("main_[k];poll_port_[k];[exit: in 0x300]_[k] 1000\n");
    dir.run("monitor --kernel exits -e exits,=10").expect(0);
    assert_eq!(dir.report("").samples_in("[exit: in 0x300]"), 100.0);
}

fn intervals_add_up_to_the_total() {
    let report = count(&Scratch::new(), "-i 0.3 -e cycles");
    let intervals = report["intervals"].as_array().unwrap();
    let sum: u64 = intervals.iter().map(|it| it["events"][0]["count"].as_u64().unwrap()).sum();
    assert!(intervals.len() >= 3 && sum > 0);
    assert_eq!(report["events"][0]["count"], sum);
}

fn a_group_of_counters_counts_the_same_stretch() {
    let report = count(&Scratch::new(), "-e cpu-clock,cpu-clock,wall-clock");
    let [first, second, wall] =
        [0, 1, 2].map(|index| report["events"][index]["count"].as_f64().unwrap());
    assert_eq!(report["events"][0]["source"], "software");
    assert!((second / first - 1.0).abs() < 0.05 && first < 1.05 * wall, "{report:#}");
}

fn wall_clock_shows_a_halted_vcpu() {
    let dir = Scratch::new();
    dir.bare_metal("timed", "-DPERIOD_US=20000 -DSECONDS=2 -DIDLE");
    dir.run("monitor --kernel timed -e wall-clock").expect(0);
    let report = dir.report("");
    assert_eq!((report.top_symbol(), report.number("idle")), ("main", 0.0));
    assert!(report.samples_in("main") > 0.7 * report.number("samples"));
}

fn sampling_starts_and_stops_on_a_line_or_a_time() {
    let dir = with_guest("-DPHASES");
    dir.run("monitor --kernel exits --start-on console:^begin --stop-on console:^end$").expect(0);
    let report = dir.report("");
    assert_eq!((report.top_symbol(), report.samples_in("set_up")), ("work", 0.0));
    assert!(report.samples_in("tear_down") < report.samples_in("work") / 2.0);

    dir.run("monitor --kernel exits --start-on 1.1 --stop-on 1.7").expect(0);
    assert_eq!(dir.report("").top_symbol(), "work");
    assert!(dir.report("").number("duration_ns") < 1.5e9);

    dir.run("--kernel exits --start-on console:never --timeout 0.3")
        .expect(124)
        .says("no line matched");
    dir.run("--kernel exits --start-on 100 --timeout 0.3").expect(124).says("ended before");
    for when in
        ["--start-on soon", "--start-on console:(", "--start-on 2 --stop-on 1", "--stop-on boot"]
    {
        dir.run(when).expect(125).says("-on");
    }
}

fn a_profile_keeps_to_its_size() {
    let dir = Scratch::new();
    let mut child = spinning(&dir, "monitor --max-size 12K -F 2000");
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().contains("--max-size")));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    lines.for_each(drop);
    finish(child, b"").expect(128 + 15);
    assert!(fs::metadata(dir.path("tprof.out")).unwrap().len() <= 12 << 10);
    assert_eq!(dir.report("").0["complete"], true);
    assert!(dir.report("").number("samples") > 0.0);
    dir.run("analyze").expect(0).prints("stopped early");
}

fn spinning(dir: &Scratch, words: &str) -> Child {
    dir.bare_metal("endings", "-DEND=spin_for_good");
    let mut child =
        dir.vmm(&format!("{words} --kernel endings --timeout 100"), &[]).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    child
}

fn signals_show_the_counters_and_switch_sampling() {
    let dir = Scratch::new();
    let mut child = spinning(&dir, "monitor");
    let (pid, mut lines) =
        (Pid::from_child(&child), BufReader::new(child.stderr.take().unwrap()).lines());
    let mut signal = |signal, answer: &str| {
        kill_process(pid, signal).unwrap();
        assert!(lines.any(|line| line.unwrap().contains(answer)), "no {answer:?}");
    };
    let samples_soon = || {
        thread::sleep(Duration::from_millis(700));
        dir.report("").number("samples")
    };
    for _ in 0..2 {
        signal(Signal::USR2, "sampling is off");
        let stopped = samples_soon();
        assert_eq!(samples_soon(), stopped);
        signal(Signal::USR2, "sampling is on");
        assert!(samples_soon() > stopped);
    }
    signal(Signal::USR1, "cycles");
    signal(Signal::TERM, "SIGTERM");
    lines.for_each(drop);
    finish(child, b"").expect(128 + 15);
}

fn vcpus_keep_to_their_cores() {
    let dir = Scratch::new();
    let allowed = rustix::thread::sched_getaffinity(None).unwrap();
    let core = (0..1024).rfind(|&core| allowed.is_set(core)).unwrap();
    let child = spinning(&dir, &format!("run --pin {core}"));
    let status =
        dir.sh(&format!("cat $(grep -l 'Name:.vcpu0' /proc/{}/task/*/status)", child.id()));
    kill_process(Pid::from_child(&child), Signal::TERM).unwrap();
    finish(child, b"").expect(128 + 15);
    assert_has(&status, &format!("Cpus_allowed_list:\t{core}\n"));
    dir.run("run --pin 1023").expect(125).says("core 1023");
}
