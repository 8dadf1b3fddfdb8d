//! Linux's own drivers, and Debian's own perf, on the emulated PMUs.

use libtest_mimic::Trial;

use crate::support::{Needs, Scratch, assert_has, trial};

/// A model, and what Linux's log says of it.
const DRIVERS: [(&str, &str, u32, u32); 10] = [
    ("intel-v1", "generic architected perfmon v1", 1, 2),
    ("intel-v2", "generic architected perfmon", 2, 2),
    ("intel-v3", "generic architected perfmon", 3, 4),
    ("intel-v4", "generic architected perfmon", 4, 4),
    ("intel-v5", "generic architected perfmon", 5, 8),
    ("amd-10h", "AMD PMU driver", 0, 4),
    ("amd-15h", "Fam15h core perfctr", 0, 6),
    ("amd-17h", "Fam17h+ core perfctr", 0, 6),
    ("amd-19h", "Fam17h+ core perfctr", 0, 6),
    ("amd-zen4", "Fam17h+ core perfctr", 2, 6),
];

/// Linux throttles an event whose interrupts are slow. It then stops, while others count on.
const UNTHROTTLED: &str = "echo 0 > /proc/sys/kernel/perf_cpu_time_max_percent";

pub fn tests() -> Vec<Trial> {
    let mut tests = Vec::new();
    let mut add = |name: String, test: Box<dyn Fn() + Send>| {
        tests.push(trial(module_path!(), &name, Needs::Nothing, test));
    };
    for (kernel, model) in [("6.1-cloud", "intel"), ("6.12-cloud", "amd")] {
        add(format!("perf_works::{kernel}::{model}"), Box::new(move || perf_works(kernel, model)));
    }
    for (kernel, model) in [("6.12-cloud", "intel"), ("6.1-cloud", "amd")] {
        let test = move || the_nmi_watchdog_runs(kernel, model);
        add(format!("the_nmi_watchdog_runs::{kernel}::{model}"), Box::new(test));
    }
    for kernel in ["6.1-cloud", "6.12-cloud"] {
        for driver in DRIVERS {
            let test = move || the_right_driver_loads_and_counts(kernel, driver);
            add(
                format!("the_right_driver_loads_and_counts::{kernel}::{}", driver.0),
                Box::new(test),
            );
        }
    }
    tests
}

/// The number that follows the first `label` in `text`.
#[track_caller]
fn number_after(text: &str, label: &str) -> f64 {
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|it| it.parse().ok()).unwrap_or_else(|| panic!("no {label:?} in:\n{text}"))
}

#[track_caller]
fn assert_clean(log: &str) {
    for complaint in
        ["unchecked MSR", "Broken PMU", "NMI received for unknown", "WARNING: CPU", "LOCKUP"]
    {
        assert!(!log.contains(complaint), "{complaint:?} is in:\n{log}");
    }
}

fn the_right_driver_loads_and_counts(kernel: &str, driver: (&str, &str, u32, u32)) {
    let (model, name, version, counters) = driver;
    let dir = Scratch::new();
    dir.program("cycles", "-static");
    let words =
        format!("run --cpus 2 --pmu {model},clock=time --copy-in cycles --copy-in /bin/busybox");
    let run = dir
        .linux(kernel, &words, &format!("set -e; {UNTHROTTLED}; ./cycles self; busybox dmesg"))
        .expect(0);
    let text = run.prints(name).prints("rdpmc is right").says("vCPU 1: ").stdout();
    assert_eq!(number_after(&text, "... version:"), f64::from(version));
    assert_eq!(number_after(&text, "... generic registers:"), f64::from(counters));
    let (samples, periods) = (number_after(&text, "samples"), number_after(&text, "periods"));
    assert!(periods > 20.0 && (samples / periods - 1.0).abs() < 0.1, "{samples} of {periods}");
    assert_clean(&text);
}

/// The fields of `event`'s line in the output of `perf stat -x,`.
fn stat<'a>(csv: &'a str, event: &'a str) -> impl Iterator<Item = (f64, f64)> + 'a {
    let lines = csv.lines().map(|line| line.split(',').collect::<Vec<_>>());
    lines
        .filter(move |it| it.get(2) == Some(&event))
        .map(|it| (it[0].parse().unwrap(), it[4].parse().unwrap()))
}

fn perf_works(kernel: &str, model: &str) {
    const PERIOD: f64 = 10e6;
    let dir = Scratch::new();
    dir.program("cycles", "-static");
    let twelve = ["cycles"; 12].join(",");
    let script = format!(
        "set -e; busybox mkdir out
        {UNTHROTTLED}
        perf stat -x, -o out/user -e cycles:u,cycles:k ./cycles user
        perf stat -x, -o out/kernel -e cycles:u,cycles:k ./cycles kernel
        perf stat -x, -o out/many -e {twelve} ./cycles user
        perf record -o perf.data -B -N --no-bpf-event -e cycles -c {PERIOD} perf stat -x, -o out/total -e cycles \
            dd if=/dev/zero of=/dev/null bs=1M count=3000
        perf report -i perf.data --stdio -n --sort comm,sym > out/report
        busybox dmesg"
    );
    let words = format!(
        "monitor -F 300 --cpus 2 --pmu {model},clock=time --copy-out out --copy-in cycles \
         --copy-in /usr/bin/perf --copy-in /usr/bin/dd --copy-in /bin/busybox"
    );
    assert_clean(&dir.linux(kernel, &words, &script).expect(0).stdout());

    let [in_loop, in_calls] = ["user", "kernel"].map(|file| {
        let csv = dir.read(&format!("out/{file}"));
        let count = |event| stat(&csv, event).next().unwrap().0;
        100.0 * count("cycles:u") / (count("cycles:u") + count("cycles:k"))
    });
    println!("{model}: user mode has {in_loop:.1}% of a loop and {in_calls:.1}% of system calls");
    // On a busy machine the guest's timer tick, which follows the wall clock, takes much of a loop.
    assert!(in_loop > 35.0 && in_calls < 20.0);

    let csv = dir.read("out/many");
    let many: Vec<_> = stat(&csv, "cycles").collect();
    assert_eq!(many.len(), 12);
    assert!(many.iter().all(|&(count, percent)| count > 0.0 && percent < 90.0), "{csv}");

    let report = dir.read("out/report");
    let rows = report.lines().filter(|line| line.contains("% ") && !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|line| line.split_whitespace().collect()).collect();
    let rows: Vec<_> = rows.into_iter().filter(|row| row[2] == "dd").collect();
    let samples: f64 = rows.iter().map(|row| row[1].parse::<f64>().unwrap()).sum();
    let periods = stat(&dir.read("out/total"), "cycles").next().unwrap().0 / PERIOD;
    println!("{model}: perf record took {samples} samples in {periods:.0} periods");
    assert!((samples / periods - 1.0).abs() < 0.1);
    // We see the time that an MSR exit takes, which the guest's clock leaves out on purpose.
    let ours = dir.report("-k --comm dd");
    let top = ours.rows().iter().find(|row| row["symbol"] != "native_write_msr").unwrap();
    assert_eq!(top["symbol"], rows[0][4]);
    // The guest's overflow handler is profiled like any other code.
    dir.run("analyze --format folded").expect(0).prints(";perf_event_nmi_handler_[k];");
}

fn the_nmi_watchdog_runs(kernel: &str, model: &str) {
    let dir = Scratch::new();
    dir.program("cycles", "-static");
    let words = format!(
        "run --cpus 2 --pmu {model},clock=time --append nmi_watchdog=1 --append watchdog_thresh=2 \
         --copy-in cycles --copy-in /bin/busybox"
    );
    let script =
        "nmis() { busybox awk -v label=$1 '/NMI:/ { print label, $2 + $3 }' /proc/interrupts; }
        nmis before:; for _ in 1 2 3; do ./cycles user; done; nmis after:; busybox dmesg";
    let text = dir.linux(kernel, &words, script).expect(0).stdout();
    assert_has(&text, "NMI watchdog: Enabled");
    assert!(number_after(&text, "after:") > number_after(&text, "before:"));
    assert_clean(&text);
}
