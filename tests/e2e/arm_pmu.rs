//! The PMU of Arm guests, passed through and emulated.

use libtest_mimic::Trial;

use crate::support::Arm::{self, Bits32, Bits64};
use crate::support::{Finished, Needs, Scratch, wants_full_matrix};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        the_hosts_pmu_keeps_its_cycle_counter_with_no_others,
        armv8_keeps_its_cycle_counter_with_no_others,
        armv8_counts_exactly,
        armv7_interrupts_and_heeds_conditions,
        a_host_without_a_pmu_boots,
        a_host_without_a_pmu_refuses_to_pass_it,
        perf_works_on_the_hosts_pmu,
        perf_and_kprobes_work_on_armv8_with_no_host_pmu,
    ];
    if wants_full_matrix() {
        tests.extend(trials![Needs::Nothing;
            the_hosts_pmu_counts_only_the_listed_events,
            armv8_counts_on_the_hosts_clock,
            what_cannot_be_given_is_refused,
            armmp_counts_on_the_hosts_pmu,
        ]);
    }
    tests
}

/// Runs `pmu_probe.c` on a variant of the emulated host.
fn probe(arm: Arm, host: &'static str, pmu: &str) -> Finished {
    let dir = Scratch::new().on_arm_host(host);
    dir.arm_bare_metal(arm, "pmu_probe", if pmu.contains("exact") { "-DPERIOD=200" } else { "" });
    dir.run(&format!("run --kernel pmu_probe --cpus 2 --timeout 200 --pmu {pmu}"))
}

/// Each vCPU has `counters`, and a cycle counter that interrupts. The guest gets its breakpoints.
#[track_caller]
fn works(run: Finished, counters: u8) -> Finished {
    let each = |run: Finished, cpu| {
        run.prints(&format!("{cpu} counters: {counters}\n{cpu} overflows: 5\n"))
    };
    ["first", "second"].into_iter().fold(run.expect(0), each).prints("breakpoints: 3\n")
}

/// The number that follows the first `label` in `text`.
#[track_caller]
fn number_after(text: &str, label: &str) -> f64 {
    let word = text.split_once(label).and_then(|(_, rest)| rest.split_whitespace().next());
    word.and_then(|it| it.parse().ok()).unwrap_or_else(|| panic!("no {label:?} in:\n{text}"))
}

fn the_hosts_pmu_keeps_its_cycle_counter_with_no_others() {
    works(probe(Bits64, "", "host,counters=0"), 0).prints("counter 0 is undefined");
}

fn armv8_keeps_its_cycle_counter_with_no_others() {
    works(probe(Bits64, "no-pmu", "armv8,counters=0 --pmu-check"), 0)
        .prints("version: 4\n")
        .prints("counter 0 is undefined")
        .prints("faults without PMUSERENR.EN: 1\nfaults with PMUSERENR.EN: 0\n")
        .says("5 overflow interrupts")
        .says("no-such-counter");
}

/// The write that starts the counter counts, and the one that stops it does not.
fn armv8_counts_exactly() {
    works(probe(Bits64, "", "armv8,counters=31,clock=exact"), 31).prints("instructions: 201\n");
}

fn armv8_counts_on_the_hosts_clock() {
    let text = works(probe(Bits64, "", "armv8,clock=host"), 6).stdout();
    assert!((200.0..220.0).contains(&number_after(&text, "instructions:")), "{text}");
}

fn armv7_interrupts_and_heeds_conditions() {
    works(probe(Bits32, "no-pmu", "armv7,counters=0"), 0)
        .prints("version: 2\n")
        .prints("counter 0 is undefined")
        .prints("conditional reads: 131\n");
}

fn the_hosts_pmu_counts_only_the_listed_events() {
    works(probe(Bits64, "", "host,counters=2,events=cycles"), 2).prints("instructions: 0\n");
    let text = works(probe(Bits64, "", "host,events=cycles+instructions"), 6).stdout();
    assert!(number_after(&text, "instructions:") >= 200.0, "{text}");
}

fn a_host_without_a_pmu_refuses_to_pass_it() {
    probe(Bits64, "no-pmu", "host").expect(125).says("no PMUv3 to pass through; use --pmu armv8");
}

fn a_host_without_a_pmu_boots() {
    probe(Bits64, "no-pmu", "none").expect(0).prints("version: 0\n");
}

fn what_cannot_be_given_is_refused() {
    probe(Bits64, "", "host,counters=7").expect(125).says("has 6 counters, not 7");
    probe(Bits64, "", "armv7").expect(125).says("--pmu armv8");
    probe(Bits32, "", "armv8").expect(125).says("--pmu armv7");
    Scratch::new().arm_linux(Bits32, "run --pmu armv7", "true").expect(125).says("compressed");
}

/// Has Debian's perf count and sample one command at once, after `prelude`.
///
/// As in [`perf_record`](crate::support::perf_record), perf is shown only the start of kallsyms.
fn perf_works(host: &'static str, pmu: &str, prelude: &str) -> Finished {
    const PERIOD: f64 = 5e6;
    let script = format!(
        "set -e; {prelude}
        ln -s /bin/sh dd
        echo 0 >/proc/sys/kernel/perf_cpu_time_max_percent
        head -n 2000 /proc/kallsyms >head; mount --bind head /proc/kallsyms
        perf record -o perf.data -B -N --no-bpf-event -e cycles -c {PERIOD} \
            perf stat -x' ' -o total -e cycles ./dd if=/dev/urandom of=/dev/null bs=1M count=16
        echo cycles: $(grep cycles total); dmesg"
    );
    let dir = Scratch::new().on_arm_host(host);
    let words = format!("run --pmu {pmu} --copy-in /usr/bin/perf --copy-out perf.data");
    let run = dir.arm_linux(Bits64, &words, &script).expect(0).prints("armv8_pmuv3");
    assert!(!run.stdout().contains("WARNING: CPU"), "{}", run.stdout());

    let commands = dir.sh("HOME=$PWD perf script -i perf.data -F comm </dev/null");
    let samples = commands.lines().filter(|it| it.trim() == "dd").count() as f64;
    let periods = number_after(&run.stdout(), "cycles:") / PERIOD;
    println!("{pmu}: perf record took {samples} samples in {periods:.1} periods");
    assert!(periods > 30.0 && (samples / periods - 1.0).abs() < 0.1);
    run
}

fn perf_and_kprobes_work_on_armv8_with_no_host_pmu() {
    let kprobe = "cd /sys/kernel/tracing
        echo p:synced ksys_sync >kprobe_events; echo 1 >events/kprobes/enable
        sync; sync; sync; echo $(cat kprobe_profile); cd - >/dev/null";
    perf_works("no-pmu", "armv8 --pmu-check=deny", kprobe).prints("synced 3 0\n");
}

fn perf_works_on_the_hosts_pmu() {
    perf_works("", "host", ":");
}

fn armmp_counts_on_the_hosts_pmu() {
    let dir = Scratch::new();
    dir.arm_program(Bits32, "counted", "");
    let text =
        dir.arm_linux(Bits32, "run --pmu host --copy-in counted", "./counted").expect(0).stdout();
    assert!((number_after(&text, "instructions:") / 20e6 - 1.0).abs() < 0.001, "{text}");
}
