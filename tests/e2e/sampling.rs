//! What the sampler measures, on guests whose behaviour is known.
//!
//! A share that is measured with n samples is off by at most 50/sqrt(n) points (one sigma). The
//! rates here give enough samples for 3 points to be over four sigma, on a busy machine too.

use std::io::{BufRead, BufReader};
use std::{fs, thread, time::Duration};

use libtest_mimic::Trial;
use rustix::process::{Pid, Signal, kill_process};
use rustix::thread::{CpuSet, sched_getaffinity};
use serde_json::Value;
use tprof_profile::Source;
use tprof_runner::{Interruption, Options, Recording, Run, RunHandle, Update, Watcher};
use tprof_sampler::{Event, Settings};
use tprof_sys::Counter;

use crate::support::{Needs, Scratch, assert_has, finish};
use crate::trials;

const DEMO_SHARES: [(&str, f64); 4] = [
    ("verify_checksum", 50.0),
    ("lookup_route", 30.0),
    ("parse_headers", 15.0),
    ("update_counters", 5.0),
];

pub fn tests() -> Vec<Trial> {
    let anywhere = trials![Needs::Nothing;
        a_period_of_one_is_throttled_and_the_guest_goes_on,
        ctrl_c_keeps_the_profile_and_prints_the_report,
        the_last_profile_is_kept_as_old,
        symbols_can_be_added_later_and_never_mislead,
        the_emulated_host_says_so_and_uses_the_timer,
        the_hosts_ring_gives_the_same_shares,
        a_flat_profile_of_linux_has_the_right_modes,
    ];
    let on_kvm = trials![Needs::Kvm;
        shares_are_right_with_interrupts_off,
        work_that_repeats_at_the_period_gets_its_true_share,
        a_halted_vcpu_is_idle_not_hot,
        modes_are_filtered,
        waiting_for_a_core_is_not_charged_to_the_guest,
        a_flat_profile_too_fast_for_the_ring_stops_the_guest_and_says_so,
    ];
    let with_perf = trials![Needs::PerfEvents;
        a_perf_event_measures_the_same_shares,
        a_counter_that_never_fires_gives_way_to_the_timer,
    ];
    let with_pmu = trials![Needs::Pmu; cycles_come_from_the_hosts_pmu];
    [anywhere, on_kvm, with_perf, with_pmu].into_iter().flatten().collect()
}

fn shares_are_right_with_interrupts_off() {
    let dir = Scratch::new();
    dir.run("--profile cycles -F 6000").expect(0).prints("verify_checksum");
    let report = dir.report("");
    report.assert_shares(&DEMO_SHARES);
    assert_eq!(report.number("lost"), 0.0);
}

fn a_perf_event_measures_the_same_shares() {
    let dir = Scratch::new();
    dir.run("monitor -e cpu-clock -F 6000").expect(0);
    let report = dir.report("");
    assert_eq!(report.source(), "software");
    report.assert_shares(&DEMO_SHARES);
}

fn cycles_come_from_the_hosts_pmu() {
    let dir = Scratch::new();
    dir.run("monitor -F 6000").expect(0);
    let report = dir.report("");
    assert_eq!(report.source(), "hardware");
    report.assert_shares(&DEMO_SHARES);
}

fn a_counter_that_never_fires_gives_way_to_the_timer() {
    #[derive(Default)]
    struct Log {
        handle: RunHandle,
        notices: String,
        sources: Vec<Source>,
        samples: usize,
    }
    impl Watcher for Log {
        fn update(&mut self, update: Update<'_>) {
            if let Update::Notice(text) = update {
                self.notices += text;
            }
            let Update::Recorded(batch) = update else { return };
            self.sources.extend(batch.events.iter().map(|event| event.source()));
            let before = self.samples;
            self.samples += batch.samples.len();
            if before <= 100 && self.samples > 100 {
                self.handle.interrupt(Interruption::Quit);
            }
        }
    }

    let dir = Scratch::new();
    dir.bare_metal("endings", "-DEND=spin_for_good");
    let mut events = Event::parse_list("cycles").unwrap();
    // PERF_TYPE_SOFTWARE, PERF_COUNT_SW_DUMMY: it opens, and counts nothing.
    events[0].counter = Counter::new(1, 9);
    let mut options = Options::default();
    (options.kernel, options.timeout) = (Some(dir.path("endings")), Some(Duration::from_secs(100)));
    let recording = options.recording.insert(Recording::new(Settings::new(events, 997).unwrap()));
    recording.path = Some(dir.path("tprof.out"));
    let run = Run::prepare(&options).unwrap();
    let mut log = Log { handle: run.handle(), ..Log::default() };
    assert_eq!(run.execute(&mut log).unwrap().status, 0);
    assert_has(&log.notices, "never fires; using a timer");
    assert_eq!(log.sources.last(), Some(&Source::Timer));
    assert!(log.samples > 100, "{}", log.samples);
    assert_eq!(dir.report("").source(), "timer");
}

fn work_that_repeats_at_the_period_gets_its_true_share() {
    let dir = Scratch::new();
    dir.bare_metal("timed", "-DPERIOD_US=1000 -DSECONDS=8");
    dir.run("monitor --kernel timed -e cpu-clock,=1000000 -e cycles -F 1000").expect(0);
    let report = dir.report("");
    let (first, second) = (report.periods_in("first_part"), report.periods_in("second_part"));
    let share = 100.0 * first / (first + second);
    // In step, one part would get nearly all. A guest that waits for a core blurs its own shares.
    assert!((share - 30.0).abs() < 8.0, "{share}");
}

fn a_halted_vcpu_is_idle_not_hot() {
    let dir = Scratch::new();
    dir.bare_metal("timed", "-DPERIOD_US=20000 -DSECONDS=3 -DIDLE");
    dir.run("monitor --kernel timed").expect(0);
    let report = dir.report("");
    // A guest that never halted would give 997 samples a second.
    let of_busy = report.number("samples") / (report.number("duration_ns") * 997e-9);
    assert!((0.02..0.15).contains(&of_busy), "{of_busy}");
    // Which part is ahead depends on how soon the woken vCPU gets a core.
    let at_work = report.samples_in("first_part") + report.samples_in("second_part");
    assert!(at_work > 0.75 * report.number("samples"), "{:#}", report.0);
    assert!(report.number("idle_ns") > 0.7 * report.number("duration_ns"));
}

fn waiting_for_a_core_is_not_charged_to_the_guest() {
    const CPUS: f64 = 16.0;
    let allowed = sched_getaffinity(None).unwrap();
    let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core)).take(2);
    let cores = cores.map(|core| core.to_string()).collect::<Vec<_>>().join(",");
    let dir = Scratch::new();
    dir.bare_metal("crowd", &format!("-DCPUS={CPUS} -DRUN_MS=1500"));
    let vmm = env!("CARGO_BIN_EXE_tprof-vmm");
    let times = dir.sh(&format!(
        "'{vmm}' monitor --kernel crowd --cpus {CPUS} --pin {cores} -e cycles,=1000000 >&2; times"
    ));
    // The last line is the user and the system time of the shell's children, each as XmY.Zs.
    let parts = times.lines().last().unwrap().split(['m', 's', ' ']).flat_map(str::parse::<f64>);
    let cpu_ns: f64 = parts.zip([60e9, 1e9, 60e9, 1e9]).map(|(part, unit)| part * unit).sum();

    let report = dir.report("");
    let [running, idle, in_vmm, waiting, sampling, duration] =
        ["running_ns", "idle_ns", "vmm_ns", "waiting_ns", "sampling_ns", "duration_ns"]
            .map(|it| report.number(it));
    let holds = |what: &str, ratio: f64, bounds: std::ops::Range<f64>| {
        assert!(bounds.contains(&ratio), "{what}: {ratio}\n{times}{:#}", report.0);
    };
    // With a PMU the period is in cycles, and only the split of the time can be checked.
    if report.source() == "timer" {
        // Charging the waits would give 8 or more. Starting and ending the process is not sampled.
        holds("sampled", report.periods(|_| true) * 1e6 / cpu_ns, 0.5..1.25);
        holds("running", running / cpu_ns, 0.5..1.25);
    }
    holds("all", (running + idle + in_vmm + waiting + sampling) / (CPUS * duration), 0.75..1.02);
    holds("waiting", waiting / (CPUS * duration), 0.5..1.0);
    assert_eq!(report.number("lost"), 0.0);
}

fn a_flat_profile_too_fast_for_the_ring_stops_the_guest_and_says_so() {
    let dir = Scratch::new();
    dir.run("monitor --call-graph flat -e cpu-clock,=40000 --timeout 0.5")
        .expect(124)
        .says("each sample of cpu-clock stops the guest");
    assert!(dir.report("").samples_in("verify_checksum") > 0.0);
}

fn modes_are_filtered() {
    let dir = Scratch::new();
    dir.run("monitor -e cycles:u,cycles:k --timeout 0.5").expect(124);
    let report = dir.report("");
    assert_eq!(report.samples(|row| row["event"] == "cycles:u"), 0.0);
    assert!(report.samples(|row| row["event"] == "cycles:k") > 50.0);
}

fn a_period_of_one_is_throttled_and_the_guest_goes_on() {
    for event in ["cycles,=1", "cycles:uk,=200", "cpu-clock,=1"] {
        let dir = Scratch::new();
        dir.run(&format!("-e {event} --timeout 100")).expect(0).prints("throttled");
        let report = dir.report("");
        assert!(report.number("throttled") > report.number("samples"), "{event}");
        assert!(report.samples_in("update_counters") > 0.0, "{event}");
    }
}

fn ctrl_c_keeps_the_profile_and_prints_the_report() {
    let dir = Scratch::new();
    dir.bare_metal("endings", "-DEND=spin_for_good");
    let mut child = dir.vmm("--kernel endings", &[]).spawn().unwrap();
    BufReader::new(child.stdout.as_mut().unwrap()).read_line(&mut String::new()).unwrap();
    while dir.report("").samples_in("spin_for_good") == 0.0 {
        thread::sleep(Duration::from_millis(50));
    }
    kill_process(Pid::from_child(&child), Signal::INT).unwrap();
    finish(child, b"").expect(130).says("SIGINT").prints("spin_for_good");
    assert_eq!(dir.report("").0["complete"], true);
}

fn the_last_profile_is_kept_as_old() {
    let dir = Scratch::new();
    dir.write("tprof.out", "earlier");
    dir.run("monitor --timeout 0.3").expect(124);
    assert_eq!(dir.read("tprof.out.old"), "earlier");
    assert_eq!(dir.report("").0["complete"], true);
}

fn symbols_can_be_added_later_and_never_mislead() {
    let dir = Scratch::new();
    dir.bare_metal("endings", "-DEND=spin_for_good");
    dir.bare_metal("timed", "-DPERIOD_US=1000 -DSECONDS=1");
    dir.sh("strip endings -o stripped; nm endings > nm.txt; sed 's/$/\\r/' nm.txt > crlf.txt");
    dir.sh("sed 's/^[0-9a-f]*/0000000000000000/' nm.txt > zeros.txt; : > empty.txt");
    dir.run("--kernel stripped --timeout 0.5").expect(124).prints("[unknown]").prints("--symbols");
    for file in ["endings", "nm.txt", "crlf.txt"] {
        assert_eq!(dir.report(&format!("--symbols {file}")).top_symbol(), "spin_for_good");
    }
    for file in ["timed", "zeros.txt", "empty.txt", "stripped"] {
        dir.run(&format!("analyze --symbols {file}")).expect(125).says(file);
    }

    // Names that are given while recording stay in the profile.
    dir.run("monitor --kernel stripped --symbols nm.txt --timeout 0.5").expect(124);
    fs::remove_file(dir.path("stripped")).unwrap();
    assert_eq!(dir.report("").top_symbol(), "spin_for_good");
}

fn the_hosts_ring_gives_the_same_shares() {
    let dir = Scratch::new();
    dir.run("monitor --accel emulated --call-graph flat -F 2000")
        .expect(0)
        .says("cycles comes from the host's cpu-clock");
    let report = dir.report("");
    assert_eq!((report.source(), report.number("lost")), ("software", 0.0));
    // An emulated CPU is slow to print and uneven in its speed, so the bounds are wide.
    let total: f64 = DEMO_SHARES.iter().map(|(symbol, _)| report.periods_in(symbol)).sum();
    for (symbol, expected) in DEMO_SHARES {
        let share = 100.0 * report.periods_in(symbol) / total;
        assert!(share > 0.0 && (share - expected).abs() < 8.0, "{symbol}\n{:#}", report.0);
    }
}

/// Linux has the upper half of the address space, and its programs the lower.
fn a_flat_profile_of_linux_has_the_right_modes() {
    let dir = Scratch::new();
    dir.program("cycles", "");
    let words = "monitor --call-graph flat --copy-in cycles";
    dir.linux("6.12-cloud", words, "./cycles user & ./cycles kernel; wait").expect(0);
    let report = dir.report("--by address,symbol");
    let is_upper = |row: &Value| row["address"].as_str().unwrap().starts_with("0xffff");
    for (mode, belongs_above) in [("kernel", true), ("user", false)] {
        let all = report.samples(|row| row["mode"] == mode);
        let wrong = report.samples(|row| row["mode"] == mode && is_upper(row) != belongs_above);
        assert!(
            all > 100.0 && wrong == 0.0,
            "{wrong} of {all} in {mode} mode are in the other half"
        );
    }
    // Only samples that stop the guest have a task.
    assert_eq!(dir.report("--by comm").samples(|row| row["comm"] == "cycles"), 0.0);
}

fn the_emulated_host_says_so_and_uses_the_timer() {
    let dir = Scratch::new();
    dir.run("--accel emulated").expect(0).prints("emulated").prints("cycles (timer");
    let report = dir.report("");
    assert_eq!((report.source(), &report.0["accel"]), ("timer", &"emulated".into()));
    // On a busy machine the emulated console can take longer than any of the guest's functions.
    let hottest = report.rows().iter().find(|row| row["mode"] != "vmm").unwrap();
    assert_eq!(hottest["symbol"], "verify_checksum");
    dir.run("--accel emulated -e instructions").expect(125).says("cannot sample instructions");
}
