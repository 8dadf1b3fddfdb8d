//! The exact clock. The counts and their arithmetic are in `tests/guests/pmu/exact.c`.

use libtest_mimic::Trial;
use serde_json::Value;

use crate::pmu::{AMD, Guest, INTEL};
use crate::support::{Needs, Scratch, kernel};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let on_kvm = trials![Needs::Kvm;
        a_known_loop_counts_exactly_on_every_model_in_20_runs,
        kinds_of_branch_and_of_instruction_are_told_apart,
        reference_cycles_keep_to_the_tsc,
        awkward_instructions_count_once,
        a_fault_counts_only_its_handler,
        ticks_neither_starve_the_guest_nor_are_lost,
        writes_to_the_deadline_and_the_icr_count_once,
        an_overflow_interrupts_at_its_instruction_or_skid_later,
        an_unstepped_vcpu_gets_past_the_traps,
        kvm_leaves_its_records_alone_between_steps,
        writes_to_code_and_page_tables_take_effect,
        two_vcpus_share_memory_and_overflow_exactly,
        what_cannot_be_stepped_is_refused,
    ];
    let anywhere = trials![Needs::Nothing;
        the_emulated_host_counts_exactly_in_both_rings,
        the_emulated_host_counts_exactly_on_every_model,
        linux_counts_a_user_loop_the_same_each_time,
        linux_reads_its_steal_time_while_stepped,
        a_commands_own_count_is_the_same_in_each_run,
        a_whole_pipeline_is_profiled_with_the_rest_apart,
    ];
    on_kvm.into_iter().chain(anywhere).collect()
}

const OVERFLOWS: &str = "xapic nmi interrupts_after_exactly_n fixed_vector \
    interrupts_after_exactly_n x2apic interrupts_after_exactly_n nmi interrupts_after_exactly_n";

/// Both with the interpreter and with single steps alone.
#[track_caller]
fn passes(guest: Guest, models: &[&str]) {
    passes_as_it_is(&guest, models);
    passes_as_it_is(&guest.stepped(), models);
}

#[track_caller]
fn passes_as_it_is(guest: &Guest, models: &[&str]) {
    for model in models {
        guest.passes_with(&format!("{model},clock=exact"));
    }
}

fn a_known_loop_counts_exactly_on_every_model_in_20_runs() {
    passes(Guest::new("exact", "known_loop"), &[INTEL, AMD, INTEL, AMD].concat());
}

fn kinds_of_branch_and_of_instruction_are_told_apart() {
    passes(Guest::new("exact", "kinds_of_branch kinds_of_instruction"), &["intel", "amd"]);
}

fn reference_cycles_keep_to_the_tsc() {
    passes(Guest::new("exact", "x2apic reference_cycles_keep_to_the_tsc"), &["intel"]);
}

fn awkward_instructions_count_once() {
    passes(Guest::new("exact", "awkward_instructions"), &["intel", "amd"]);
}

fn a_fault_counts_only_its_handler() {
    passes(Guest::new("exact", "faults_count_only_their_handler"), &["intel", "amd"]);
}

fn ticks_neither_starve_the_guest_nor_are_lost() {
    passes(Guest::new("exact", "x2apic ticks_wait_for_a_halt a_spin_gets_its_tick"), &["intel"]);
}

fn writes_to_the_deadline_and_the_icr_count_once() {
    passes(Guest::new("exact", "x2apic deadlines_and_ipis"), &["intel", "amd"]);
}

fn an_overflow_interrupts_at_its_instruction_or_skid_later() {
    passes(Guest::new("exact", OVERFLOWS), &[INTEL, AMD].concat());
    passes(
        Guest::new("exact", "x2apic nmi interrupts_seven_late"),
        &["intel,skid=7", "amd,skid=7"],
    );
}

fn an_unstepped_vcpu_gets_past_the_traps() {
    passes(Guest::new("exact", "xapic beside_another_vcpu").with("--cpus 2"), &["amd"]);
}

fn kvm_leaves_its_records_alone_between_steps() {
    let steps = "x2apic kvms_records_can_be_read a_long_stretch_is_reported_as_a_delay";
    passes(Guest::new("exact", steps), &["intel"]);
}

fn writes_to_code_and_page_tables_take_effect() {
    let steps =
        "rewritten_code_runs_as_it_now_is ring3_sees_a_page_table_that_was_written_while_counting";
    passes(Guest::new("exact", steps), &["amd"]);
}

fn two_vcpus_share_memory_and_overflow_exactly() {
    let steps = "x2apic nmi two_vcpus_add_atomically_and_each_overflows_at_its_instruction";
    passes(Guest::new("exact", steps).with("--cpus 2"), &["intel", "amd"]);
}

fn what_cannot_be_stepped_is_refused() {
    let run = |steps| Guest::new("exact", steps).run("run", "intel,clock=exact").expect(125);
    run("sets_its_own_trap_flag").says("cannot single-step").says("sets the trap flag itself");
    if !tprof_machine::has_hardware_virtualization() {
        run("goes_to_ring3").says("use --accel emulated");
    }
}

fn the_emulated_host_counts_exactly_in_both_rings() {
    let steps = format!(
        "known_loop kinds_of_branch awkward_instructions faults_count_only_their_handler \
         {OVERFLOWS} ticks_wait_for_a_halt deadlines_and_ipis rings_are_told_apart \
         kinds_of_instruction reference_cycles_keep_to_the_tsc \
         kvms_records_can_be_read vectors_pass_between_the_interpreter_and_the_cpu"
    );
    passes(Guest::new("exact", &steps).emulated(), &["intel"]);
}

/// Each model takes a boot of the host, so all but one wait for the full matrix.
fn the_emulated_host_counts_exactly_on_every_model() {
    let steps = ["known_loop"; 20].join(" ");
    let models = [&AMD[4..], &AMD[..4], INTEL].concat();
    let count = if crate::support::wants_full_matrix() { models.len() } else { 1 };
    passes_as_it_is(&Guest::new("exact", &steps).emulated(), &models[..count]);
}

fn linux_counts_a_user_loop_the_same_each_time() {
    let dir = Scratch::new();
    dir.program("exact", "-Wl,-z,now");
    let words = "run --pmu intel,clock=exact --pmu-check=deny --timeout 300 --kernel";
    let output = dir.run_with(words, &[&kernel("6.12-cloud"), "--", "./exact"]).expect(0).stdout();
    let counts: Vec<u64> = output.lines().map(|line| line.parse().unwrap()).collect();
    assert_eq!(counts, [counts[0]; 3]);
    // The rest is the way out of one ioctl and into the next.
    assert!((10_000..10_100).contains(&counts[0]), "{counts:?}");
}

/// Each tick reads the steal time, so the command only has to last for a few.
fn linux_reads_its_steal_time_while_stepped() {
    let dir = Scratch::new();
    let script = "i=0; while [ $i -lt 20000 ]; do i=$((i + 1)); done";
    dir.linux("6.12-cloud", "--exact -e calls --within kvm_steal_clock", script).expect(0);
    let report = dir.report("");
    let mut functions = report.0["functions"].as_array().unwrap().iter();
    let function = functions.find(|it| it["symbol"] == "kvm_steal_clock").unwrap();
    let [calls, own] = ["calls", "own"].map(|key| function[key].as_u64().unwrap());
    assert!(own < 30 * calls, "it has under 30 instructions, so its loop must have run again");
    let listing = dir.run("annotate kvm_steal_clock").expect(0).stdout();
    assert!(listing.contains("cmp") && !listing.contains(" out "), "{listing}");
}

fn a_commands_own_count_is_the_same_in_each_run() {
    let dir = Scratch::new();
    dir.program("system_calls", "-static");
    let count = || {
        let words =
            "count --exact -e instructions:k -o counts.json --format json --timeout 300 --kernel";
        dir.run_with(words, &[&kernel("6.12-cloud"), "--", "./system_calls", "100000"]).expect(0);
        let report: Value = serde_json::from_str(&dir.read("counts.json")).unwrap();
        let events = report["events"].as_array().unwrap();
        let names = ["instructions:k", "instructions/interrupts:k", "instructions/other-tasks:k"];
        assert_eq!(events.iter().map(|it| &it["name"]).collect::<Vec<_>>(), names);
        assert!(events.iter().all(|it| it["count"].as_u64() > Some(0)), "{events:?}");
        events[0]["count"].as_f64().unwrap()
    };
    let (first, second) = (count(), count());
    // The way into the kernel and out again alone has over 50 instructions.
    assert!(first > 50.0 * 100_000.0 && (first / second - 1.0).abs() < 0.001, "{first}, {second}");
}

fn a_whole_pipeline_is_profiled_with_the_rest_apart() {
    let dir = Scratch::new();
    let script = "seq 3000 | gzip | gunzip | sha256sum";
    let run = dir
        .linux("6.12-cloud", "monitor --cpus 2 --exact -e calls --call-graph none", script)
        .expect(0);
    assert!(!run.stderr.contains("stall") && !run.stderr.contains("lockup"), "{}", run.stderr);
    run.prints(&dir.sh(script));

    let own = dir.report("-e instructions --by symbol,comm");
    for comm in ["seq", "gzip", "sha256sum"] {
        assert!(own.samples(|row| row["comm"] == comm) > 100_000.0, "{comm}");
    }
    assert_eq!(own.samples(|_| true), own.0["events"][0]["count"].as_f64().unwrap());
    let [interrupts, others] = ["interrupts", "other-tasks"]
        .map(|apart| dir.report(&format!("-e instructions/{apart} --by symbol,comm")));
    for (report, has_ticks, has_idle) in
        [(own, false, false), (interrupts, true, false), (others, false, true)]
    {
        assert_eq!(report.samples_in("hrtimer_interrupt") > 0.0, has_ticks);
        assert_eq!(report.samples_in("do_idle") > 0.0, has_idle);
    }
}
