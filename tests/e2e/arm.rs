//! Arm guests: the machine, stepping and probes.

use libtest_mimic::Trial;

use crate::support::{Arm, Finished, Needs, Scratch, wants_full_matrix};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    trials![Needs::Nothing;
        the_exact_clock_counts_what_the_assembly_says,
        calls_and_probes_count_exactly_on_two_vcpus,
        a_guest_that_cannot_go_on_ends_the_run,
    ]
}

fn the_exact_clock_counts_what_the_assembly_says() {
    let dir = Scratch::new();
    dir.arm_bare_metal(Arm::Bits64, "stepped", "");
    dir.run("run --kernel stepped --pmu armv8,clock=exact --timeout 200").expect(0);
}

fn run_called(dir: &Scratch, ending: &str, words: &str) -> Finished {
    dir.arm_bare_metal(Arm::Bits64, "called", &format!("-DENDING={ending}"));
    dir.run(&format!("{words} --kernel called --cpus 2 --timeout 200"))
}

fn calls_and_probes_count_exactly_on_two_vcpus() {
    let dir = Scratch::new();
    let words = "monitor --exact --within fib -e calls -e probe:probed";
    run_called(&dir, "with_status", words).expect(42).prints("55");
    // fib(n) makes 2 fib(n + 1) - 1 calls.
    assert_eq!(dir.report("-e calls").samples_in("fib"), 177.0);
    let probes = dir.report("-e probe:probed --by cpu");
    assert_eq!([0, 1].map(|cpu| probes.samples(|row| row["cpu"] == cpu)), [30.0, 70.0]);
}

fn a_guest_that_cannot_go_on_ends_the_run() {
    let dir = Scratch::new();
    run_called(&dir, "halting", "run").expect(123).says("halted").says("halting+");
    if wants_full_matrix() {
        run_called(&dir, "without_vectors", "run").expect(123).says("jumped out of RAM");
        run_called(&dir, "powering_off", "run").expect(0);
    }
}
