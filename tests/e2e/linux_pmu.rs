//! Linux's own drivers, and Debian's own perf, on the emulated PMUs.

use std::collections::BTreeMap;

use libtest_mimic::Trial;

use crate::support::{Needs, Scratch, assert_has, perf_record, trial, wants_full_matrix};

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

/// The models on which the NMI watchdog runs as well.
const WATCHED: [&str; 2] = ["intel-v4", "amd-17h"];

/// Spins until the watchdog has interrupted, for nine seconds at most.
const AWAIT_WATCHDOG: &str = "nmis() { busybox awk '/NMI:/ { print $2 + $3 }' /proc/interrupts; }
    before=$(nmis); for _ in 1 2 3; do ./cycles user; [ $(nmis) = $before ] || break; done
    echo before: $before after: $(nmis)";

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
    // The kernels take turns, in such a way that each has the models that `perf_works` denied it.
    for (turn, kernel) in ["6.1-cloud", "6.12-cloud"].into_iter().enumerate() {
        for (index, driver) in DRIVERS.into_iter().enumerate() {
            let is_amd = driver.0.starts_with("amd");
            if (index + usize::from(is_amd)) % 2 == turn || wants_full_matrix() {
                let test = move || the_right_driver_loads_and_counts(kernel, driver);
                let name = format!("the_right_driver_loads_and_counts::{kernel}::{}", driver.0);
                add(name, Box::new(test));
            }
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
    let is_watched = WATCHED.contains(&model);
    let (append, wait) = match is_watched {
        true => ("--append nmi_watchdog=1 --append watchdog_thresh=2", AWAIT_WATCHDOG),
        false => ("", ""),
    };
    // On the emulated host a second vCPU makes a boot half as long again.
    let cpus = if is_watched || wants_full_matrix() { 2 } else { 1 };
    let words = format!(
        "run --cpus {cpus} --pmu {model},clock=time --pmu-check=deny {append} \
         --copy-in cycles --copy-in /bin/busybox"
    );
    let script = format!("set -e; {wait}\n{UNTHROTTLED}; ./cycles self; busybox dmesg");
    let run = dir.linux(kernel, &words, &script).expect(0);
    let text =
        run.prints(name).prints("rdpmc is right").says(&format!("vCPU {}: ", cpus - 1)).stdout();
    assert_eq!(number_after(&text, "... version:"), f64::from(version));
    // Newer kernels say "counters".
    let text = text.replace("generic registers:", "generic counters:");
    assert_eq!(number_after(&text, "... generic counters:"), f64::from(counters));
    let (samples, periods) = (number_after(&text, "samples"), number_after(&text, "periods"));
    assert!(periods > 20.0 && (samples / periods - 1.0).abs() < 0.1, "{samples} of {periods}");
    if is_watched {
        assert_has(&text, "NMI watchdog: Enabled");
        assert!(number_after(&text, "after:") > number_after(&text, "before:"));
    }
    assert_clean(&text);
}

/// The fields of `event`'s line in the output of `perf stat -x,`.
fn stat<'a>(csv: &'a str, event: &'a str) -> impl Iterator<Item = (f64, f64)> + 'a {
    let lines = csv.lines().map(|line| line.split(',').collect::<Vec<_>>());
    lines
        .filter(move |it| it.get(2) == Some(&event))
        .map(|it| (it[0].parse().unwrap(), it[4].parse().unwrap()))
}

/// Our share for each kernel function of `dd`, over the time that the guest's own profiler can see.
/// It cannot sample its NMI handler, and its clock stands still while its driver exits to the PMU.
fn shares_outside_the_pmu_driver(dir: &Scratch) -> BTreeMap<String, f64> {
    let is_driver = |frame: &str| frame.contains("exc_nmi") || frame.starts_with("x86_pmu_");
    let folded = dir.run("analyze --format folded -k --comm dd").expect(0).stdout();
    let mut weights = BTreeMap::<String, f64>::new();
    for (stack, weight) in folded.lines().filter_map(|line| line.rsplit_once(' ')) {
        if !stack.split(';').any(is_driver) {
            let function = stack.rsplit(';').next().unwrap().trim_end_matches("_[k]");
            *weights.entry(function.into()).or_default() += weight.parse::<f64>().unwrap();
        }
    }
    let total: f64 = weights.values().sum();
    weights.into_iter().map(|(function, weight)| (function, weight / total)).collect()
}

fn perf_works(kernel: &str, model: &str) {
    const PERIOD: f64 = 10e6;
    let dir = Scratch::new();
    dir.program("cycles", "-static");
    let twelve = ["cycles"; 12].join(",");
    // Making random bytes has one hottest function. Making zeros has two that are level in 6.12.
    let (record, options) = perf_record(&format!(
        "-e cycles -c {PERIOD} perf stat -x, -o out/total -e cycles \
         dd if=/dev/urandom of=/dev/null bs=1M count=50"
    ));
    let script = format!(
        "set -e; busybox mkdir out
        {UNTHROTTLED}
        perf stat -x, -o out/user -e cycles:u,cycles:k ./cycles user
        perf stat -x, -o out/kernel -e cycles:u,cycles:k ./cycles kernel
        perf stat -x, -o out/many -e {twelve} ./cycles user
        {record}
        busybox dmesg"
    );
    let words = format!(
        "monitor -F 300 --cpus 2 --pmu {model},clock=time --pmu-check=deny --copy-out out \
         --copy-in cycles --copy-in /usr/bin/dd {options}"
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

    let report = dir.guests_perf("report --stdio -n --sort comm,sym");
    let rows = report.lines().filter(|line| line.contains("% ") && !line.starts_with('#'));
    let rows: Vec<Vec<_>> = rows.map(|line| line.split_whitespace().collect()).collect();
    let rows: Vec<_> = rows.into_iter().filter(|row| row[2] == "dd").collect();
    let samples: f64 = rows.iter().map(|row| row[1].parse::<f64>().unwrap()).sum();
    let periods = stat(&dir.read("out/total"), "cycles").next().unwrap().0 / PERIOD;
    println!("{model}: perf record took {samples} samples in {periods:.0} periods");
    assert!((samples / periods - 1.0).abs() < 0.1);
    let shares = shares_outside_the_pmu_driver(&dir);
    for row in &rows[..3] {
        let (function, theirs) = (row[4], row[1].parse::<f64>().unwrap() / samples);
        let ours = shares.get(function).unwrap_or_else(|| panic!("no {function} in {shares:?}"));
        println!("{model}: {function} has {theirs:.3} for perf and {ours:.3} for us");
        // Each side has some hundreds of samples: allow four standard errors, and 10 points at least.
        let error = (2.0 * theirs * (1.0 - theirs) / samples).sqrt();
        assert!((ours - theirs).abs() < 4.0 * error.max(0.025));
    }
    // The guest's overflow handler is profiled like any other code.
    dir.run("analyze --format folded").expect(0).prints(";perf_event_nmi_handler_[k];");
}
