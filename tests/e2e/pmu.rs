//! The PMU, as small guests see it. The checks themselves are the steps in `tests/guests/pmu/`.

use std::fs;

use libtest_mimic::Trial;

use crate::support::{Finished, Needs, ROOT, Scratch, assert_has, finish, kernel, kernel_folder};
use crate::trials;

pub const INTEL: &[&str] = &["intel-v1", "intel-v2", "intel-v3", "intel-v4", "intel-v5"];
pub const AMD: &[&str] = &["amd-10h", "amd-15h", "amd-17h", "amd-19h", "amd-zen4"];
const ONE_OF_EACH: &[&str] = &["intel-v4", "amd-17h"];

pub fn tests() -> Vec<Trial> {
    let on_kvm = trials![Needs::Kvm;
        cpuid_describes_the_model_and_its_options,
        counters_hold_what_is_written,
        reserved_bits_fault,
        registers_that_a_model_lacks_fault,
        fixed_counters_that_cpuid_leaves_out_fault,
        the_other_vendors_registers_fault,
        cycles_follow_the_tsc_and_add_up_across_a_stop,
        halted_time_does_not_count,
        leaf_0xa_lists_exactly_the_events_that_count,
        an_event_that_cannot_be_counted_reads_0_with_one_warning,
        another_vendors_event_code_is_not_mapped,
        each_overflow_interrupts_once,
        only_intel_masks_lvtpc_on_delivery,
        an_overflow_that_is_masked_delivers_nothing,
        interrupts_come_when_due,
        a_one_shot_timer_fires_once_among_overflows,
        masking_lvtpc_loses_no_tick_of_the_pit,
        masking_lvtpc_loses_no_ipi_in_xapic_mode,
        masking_lvtpc_loses_no_ipi_in_x2apic_mode,
        rdpmc_works_in_ring_0,
        rdpmc_needs_no_symbols,
        rdpmc_needs_no_idt,
        real_faults_reach_the_guest,
        one_vcpu_faults_while_another_uses_rdpmc,
        state_is_per_vcpu,
        the_summary_counts_accesses_and_interrupts,
        the_guests_overflow_handler_can_be_profiled,
    ];
    let anywhere = trials![Needs::Nothing;
        rdpmc_works_in_both_rings_on_the_emulated_host,
        overflows_interrupt_on_the_emulated_host,
        a_host_whose_kvm_answers_rdpmc_is_found_out,
        faults_and_rdpmc_do_not_mix_on_the_emulated_host,
        masking_lvtpc_loses_no_ipi_on_the_emulated_host,
        a_host_with_no_pmu_refuses_what_needs_one,
    ];
    let with_pmu = trials![Needs::Pmu;
        the_hosts_pmu_counts_and_interrupts,
        the_hosts_counters_can_be_limited,
        the_hosts_events_can_be_limited,
        the_host_clock_counts_instructions,
    ];
    [on_kvm, anywhere, with_pmu].into_iter().flatten().collect()
}

/// A guest that runs some of the steps of one file.
pub struct Guest {
    dir: Scratch,
    words: String,
}

impl Guest {
    pub fn new(file: &str, steps: &str) -> Self {
        Self::with_flags(file, steps, "")
    }

    fn with_flags(file: &str, steps: &str, flags: &str) -> Self {
        let dir = Scratch::new();
        let steps = steps.split_whitespace().collect::<Vec<_>>().join(",");
        let flags = format!("{flags} -DSTEPS={steps} '{ROOT}/tests/guests/pmu/driver.c'");
        fs::create_dir(dir.path("pmu")).unwrap();
        dir.bare_metal(&format!("pmu/{file}"), &flags);
        let cpus = if file == "two_cpus" { "--cpus 2" } else { "" };
        Self { dir, words: format!("--kernel pmu/{file} {cpus} --timeout 120") }
    }

    /// Adds flags to each run.
    pub fn with(mut self, words: &str) -> Self {
        self.words += &format!(" {words}");
        self
    }

    /// Makes exact counting single-step every instruction.
    pub fn stepped(mut self) -> Self {
        self.dir.steps = true;
        self
    }

    pub fn emulated(self) -> Self {
        self.with("--accel emulated")
    }

    pub fn run(&self, command: &str, pmu: &str) -> Finished {
        self.dir.run(&format!("{command} {} --pmu {pmu}", self.words))
    }

    #[track_caller]
    pub fn passes_with(&self, pmu: &str) -> Finished {
        let run = self.run("run", pmu);
        assert_eq!(run.status, Some(0), "--pmu {pmu}\n{}{}", run.stdout(), run.stderr);
        run
    }

    /// Names the clock, since the default depends on the host.
    #[track_caller]
    fn passes(&self, model: &str) -> Finished {
        self.passes_with(&format!("{model},clock=time"))
    }

    #[track_caller]
    fn passes_on(&self, models: &[&str]) {
        for model in models {
            self.passes(model);
        }
    }

    #[track_caller]
    fn passes_on_every_model(&self) {
        self.passes_on(INTEL);
        self.passes_on(AMD);
    }
}

/// `steps`, for each way in which LVTPC can deliver.
fn by_every_route(steps: &str) -> String {
    ["xapic nmi", "fixed_vector", "x2apic nmi", "fixed_vector"]
        .map(|route| format!("{route} {steps}"))
        .join(" ")
}

fn cpuid_describes_the_model_and_its_options() {
    let guest = Guest::new("registers", "describe");
    for (version, model) in (1..).zip(INTEL) {
        guest.passes(model).prints(&format!("Intel version {version},"));
    }
    for (model, description) in [
        ("amd-10h", "AMD version 1, 4 counters of 48 bits, family 0x10,"),
        ("amd-15h", "AMD version 1, 6 counters of 48 bits, family 0x15,"),
        ("amd-17h", "AMD version 1, 6 counters of 48 bits, family 0x17,"),
        ("amd-19h", "AMD version 1, 6 counters of 48 bits, family 0x19,"),
        ("amd-zen4", "AMD version 2, 6 counters of 48 bits, family 0x19,"),
        ("amd-zen4,counters=3", "AMD version 2, 3 counters"),
        ("intel-v3,counters=3,width=36,cpu=6-42", "3 counters of 36 bits, family 0x6, model 42\n"),
    ] {
        guest.passes(model).prints(description);
    }
}

fn counters_hold_what_is_written() {
    let steps = "counters_hold_what_is_written only_intels_legacy_write_extends_the_sign";
    let guest = Guest::new("registers", steps);
    guest.passes_on_every_model();
    guest.passes_on(&["intel-v4,counters=8,width=32", "intel-v2,counters=1,width=40"]);
}

fn reserved_bits_fault() {
    let guest = Guest::new("registers", "intels_reserved_bits_fault");
    guest.passes_on(INTEL);
    guest.passes("intel-v4,counters=2,width=40");
}

fn registers_that_a_model_lacks_fault() {
    let guest = Guest::new("registers", "missing_registers_fault");
    guest.passes_on_every_model();
    guest.passes_on(&["intel-v4,counters=1", "amd-zen4,counters=4"]);
}

fn fixed_counters_that_cpuid_leaves_out_fault() {
    // Version 5 also leaves out those that the clock cannot feed. They exist, as the manual says.
    Guest::new("registers", "only_listed_fixed_counters_exist").passes_on(&INTEL[..4]);
}

fn the_other_vendors_registers_fault() {
    Guest::new("registers", "the_other_vendors_registers_fault").passes_on(ONE_OF_EACH);
}

fn cycles_follow_the_tsc_and_add_up_across_a_stop() {
    let steps = "cycles_follow_the_tsc counts_add_up_across_a_stop ring_0_is_not_user_time \
                 fixed_counters_count_both_kinds_of_cycle";
    Guest::new("counting", steps).passes_on_every_model();
}

fn halted_time_does_not_count() {
    Guest::new("counting", "x2apic halted_time_does_not_count").passes_on(ONE_OF_EACH);
}

fn leaf_0xa_lists_exactly_the_events_that_count() {
    Guest::new("counting", "leaf_0xa_lists_the_events_that_count").passes_on(INTEL);
}

#[track_caller]
fn only_warning(run: &Finished) -> &str {
    let warnings: Vec<_> = run.stderr.lines().filter(|line| line.contains("reads 0")).collect();
    assert_eq!(warnings.len(), 1, "{}", run.stderr);
    warnings[0]
}

fn an_event_that_cannot_be_counted_reads_0_with_one_warning() {
    let guest = Guest::new("counting", "instructions_read_0 cycles_count instructions_read_0");
    for model in [INTEL, AMD].concat() {
        assert_has(only_warning(&guest.passes(model)), "instructions");
    }
}

fn another_vendors_event_code_is_not_mapped() {
    let guest = Guest::new("counting", "the_other_vendors_cycles_read_0");
    for (models, name) in [(INTEL, "event 0x76"), (AMD, "event 0x3c")] {
        for model in models {
            assert_has(only_warning(&guest.passes(model)), name);
        }
    }
}

fn each_overflow_interrupts_once() {
    let guest = Guest::new("overflow", &by_every_route("each_overflow_interrupts_once"));
    guest.passes_on_every_model();
    guest.passes("intel-v2,width=32");
}

fn only_intel_masks_lvtpc_on_delivery() {
    Guest::new("overflow", &by_every_route("only_intel_masks_on_delivery")).passes_on_every_model();
}

fn an_overflow_that_is_masked_delivers_nothing() {
    let steps = "a_masked_lvtpc_delivers_nothing a_counter_without_int_delivers_nothing";
    Guest::new("overflow", &by_every_route(steps)).passes_on_every_model();
}

fn interrupts_come_when_due() {
    Guest::new("overflow", "x2apic interrupts_come_when_due").passes_on(ONE_OF_EACH);
}

fn a_one_shot_timer_fires_once_among_overflows() {
    for mode in ["xapic", "x2apic"] {
        Guest::new("overflow", &format!("{mode} a_one_shot_timer_fires_once")).passes("intel-v4");
    }
}

fn masking_lvtpc_loses_no_tick_of_the_pit() {
    Guest::new("overflow", "xapic nmi the_pit_ticks_once").passes("intel-v4");
}

fn loses_no_ipi(mode: &str) {
    for delivery in ["nmi", "fixed_vector"] {
        let steps = format!("{mode} {delivery} no_ipi_is_lost_or_doubled");
        Guest::new("two_cpus", &steps).passes("intel-v4");
    }
}

fn masking_lvtpc_loses_no_ipi_in_xapic_mode() {
    loses_no_ipi("xapic");
}

fn masking_lvtpc_loses_no_ipi_in_x2apic_mode() {
    loses_no_ipi("x2apic");
}

const RDPMC_READS: &str = "rdpmc_reads_every_counter rdpmc_follows_a_running_counter \
                           rdpmc_changes_only_its_results rdpmc_works_in_code_written_later";
const RDPMC_FAULTS: &str = "a_bad_index_faults other_faults_reach_the_handler";

fn rdpmc_works_in_ring_0() {
    Guest::new("rdpmc", RDPMC_READS).passes_on_every_model();
}

fn rdpmc_needs_no_symbols() {
    Guest::with_flags("rdpmc", RDPMC_READS, "-s").passes_on(ONE_OF_EACH);
}

fn rdpmc_needs_no_idt() {
    let steps = format!("{RDPMC_READS} catch_faults {RDPMC_READS} {RDPMC_FAULTS}");
    Guest::with_flags("rdpmc", &steps, "-DNO_IDT").passes_on(ONE_OF_EACH);
}

fn real_faults_reach_the_guest() {
    Guest::new("rdpmc", RDPMC_FAULTS).passes_on_every_model();
}

fn one_vcpu_faults_while_another_uses_rdpmc() {
    Guest::new("two_cpus", "x2apic faults_and_rdpmc_do_not_mix").passes_on(ONE_OF_EACH);
}

fn state_is_per_vcpu() {
    Guest::new("two_cpus", "x2apic state_is_per_vcpu").passes_on_every_model();
}

fn the_summary_counts_accesses_and_interrupts() {
    let guest = Guest::new("two_cpus", "x2apic state_is_per_vcpu");
    for model in ["intel-v1", "amd-17h"] {
        guest
            .passes(model)
            .says("vCPU 0: 3 PMU register accesses, 0 overflow interrupts")
            .says("vCPU 1: 10 PMU register accesses, 3 overflow interrupts");
    }
}

fn the_guests_overflow_handler_can_be_profiled() {
    let guest = Guest::new("overflow", "x2apic spend_most_time_in_the_handler");
    for model in ONE_OF_EACH {
        guest.run("monitor", &format!("{model},clock=time")).expect(0);
        let report = guest.dir.report("");
        // It spins for 2 ms in every 3, less whatever a busy host takes from it.
        let share = report.samples_in("slow_overflow_handler") / report.number("samples");
        assert!(share > 0.25, "{model}: {:#}", report.0);
    }
}

/// Ring 3 is tested only here: some KVMs cannot return to it as the hardware does.
fn rdpmc_works_in_both_rings_on_the_emulated_host() {
    let steps = format!("{RDPMC_READS} catch_faults {RDPMC_READS} {RDPMC_FAULTS} ring_3_needs_pce");
    Guest::with_flags("rdpmc", &steps, "-DNO_IDT").emulated().passes("intel-v4");
}

/// Debian's 6.1 is such a host, unless it has taken KVM's fix by now.
fn a_host_whose_kvm_answers_rdpmc_is_found_out() {
    let Guest { dir, words } = Guest::new("rdpmc", RDPMC_READS);
    let old = kernel_folder("6.1-cloud");
    dir.sh(&format!(
        "mkdir -p tprof-vmm/kernels; ln -s '{0}' tprof-vmm/kernels/6.12-cloud
         ln -s '{0}/../../qemu' tprof-vmm/qemu",
        old.display()
    ));
    let run = |words: &str| {
        let mut command = dir.vmm(&format!("run --accel emulated --pmu amd {words}"), &[]);
        finish(command.env("XDG_CACHE_HOME", dir.path("")).spawn().unwrap(), b"")
    };
    let bare_metal = run(&words);
    let is_told = bare_metal.stderr.contains("answers RDPMC");
    assert_eq!(bare_metal.status != Some(0), is_told, "{}", bare_metal.stderr);
    if is_told {
        run(&format!("--kernel {}", kernel("6.12-cloud"))).expect(125).says("answers RDPMC");
    }
}

fn overflows_interrupt_on_the_emulated_host() {
    let steps = by_every_route(
        "each_overflow_interrupts_once only_intel_masks_on_delivery a_masked_lvtpc_delivers_nothing",
    );
    let steps = format!("xapic a_one_shot_timer_fires_once {steps}");
    Guest::new("overflow", &steps).emulated().passes_on(&["intel-v4", "amd-zen4"]);
}

fn faults_and_rdpmc_do_not_mix_on_the_emulated_host() {
    Guest::new("two_cpus", "x2apic faults_and_rdpmc_do_not_mix").emulated().passes("amd-17h");
}

fn masking_lvtpc_loses_no_ipi_on_the_emulated_host() {
    Guest::new("two_cpus", "xapic no_ipi_is_lost_or_doubled").emulated().passes("intel-v4");
}

fn a_host_with_no_pmu_refuses_what_needs_one() {
    let guest = Guest::new("registers", "describe").emulated();
    guest.run("run", "host").expect(125).says("no PMU").says("use an emulated model");
    guest.run("run", "intel-v4,clock=host").expect(125).says("host PMU").says("use clock=time");
}

fn the_hosts_pmu_counts_and_interrupts() {
    Guest::new("counting", "cycles_count instructions_are_counted").passes_with("host");
    Guest::new("overflow", "x2apic each_overflow_interrupts_once").passes_with("host");
}

fn the_hosts_counters_can_be_limited() {
    // Without PerfMonV2, AMD's CPUID can only say four or six.
    let is_intel = fs::read_to_string("/proc/cpuinfo").unwrap().contains("GenuineIntel");
    let counters = if is_intel { 2 } else { 4 };
    Guest::new("registers", "describe")
        .passes_with(&format!("host,counters={counters}"))
        .prints(&format!(" {counters} counters"));
}

fn the_hosts_events_can_be_limited() {
    Guest::new("counting", "cycles_count instructions_read_0").passes_with("host,events=cycles");
}

fn the_host_clock_counts_instructions() {
    let guest = Guest::new("counting", "cycles_count instructions_are_counted");
    for model in ONE_OF_EACH {
        guest.passes_with(&format!("{model},clock=host"));
    }
}
