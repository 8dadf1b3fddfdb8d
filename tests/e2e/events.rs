//! Event names, and `list`. libpfm4 is made to encode for CPUs that this machine need not have.

use libtest_mimic::Trial;

use crate::support::{Finished, Needs, Scratch, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        model_names_have_the_manuals_codes,
        a_models_own_name_for_cycles_is_cycles,
        a_wrong_unit_mask_or_mode_is_refused,
        another_vendors_name_is_refused_with_its_owner,
        an_unknown_cpu_keeps_the_generic_names,
        list_shows_the_default_and_each_kind_of_event,
        list_describes_a_model,
    ];
    tests.extend(trials![Needs::Kvm; list_shows_kvms_statistics]);
    tests
}

fn list_as(cpu: &str, words: &str) -> Finished {
    let dir = Scratch::new();
    let mut command = dir.vmm(&format!("list {words}"), &[]);
    finish(command.env("LIBPFM_FORCE_PMU", cpu).spawn().unwrap(), b"")
}

fn code(cpu: &str, name: &str) -> String {
    list_as(cpu, name).expect(0).stdout().split_whitespace().nth(1).unwrap().to_owned()
}

/// The codes are those of Intel's event lists, and of AMD's BKDGs and PPRs. AMD keeps bits 11:8 of
/// an event select in bits 35:32. To libpfm4, Kaby Lake and Comet Lake are `skl`.
fn model_names_have_the_manuals_codes() {
    for (cpu, name, expected) in [
        ("skl", "BR_INST_RETIRED:NEAR_CALL", "r02c4"),
        ("skl", "mem_load_retired.l3_miss:k,=1000", "r20d1"),
        ("skl", "skl::UOPS_ISSUED:ANY:c=1:i", "r180010e"),
        ("skl", "OFFCORE_RESPONSE_0:DMND_DATA_RD:ANY_RESPONSE", "r01b7,config1=0x10001"),
        ("skx", "L2_LINES_IN.ALL", "r1ff1"),
        ("slm", "BR_INST_RETIRED.JCC", "r7ec4"),
        ("slm", "icache.misses", "r0280"),
        ("glm", "MEM_UOPS_RETIRED.ALL_LOADS", "r81d0"),
        ("amd64_fam10h_barcelona", "DATA_CACHE_MISSES", "r0041"),
        ("amd64_fam15h_interlagos", "retired_uops", "r00c1"),
        ("amd64_fam17h_zen1", "RETIRED_NEAR_RETURNS", "r00c8"),
        ("amd64_fam17h_zen2", "RETIRED_FUSED_INSTRUCTIONS", "r1000000d0"),
        ("amd64_fam19h_zen3", "ls_dispatch.store_dispatch", "r0229"),
        ("amd64_fam19h_zen4", "RETIRED_CPUID_INSTRUCTIONS", "r0027"),
    ] {
        assert_eq!(code(cpu, name), expected, "{name} on {cpu}");
    }
}

fn a_models_own_name_for_cycles_is_cycles() {
    for (cpu, name) in [
        ("skl", "skl::UNHALTED_CORE_CYCLES"),
        ("glm", "CPU_CLK_UNHALTED.CORE_P"),
        ("amd64_fam19h_zen3", "CYCLES_NOT_IN_HALT:c=0"),
    ] {
        assert_eq!(code(cpu, name), "type=0,config=0x0", "{name} on {cpu}");
    }
}

fn a_wrong_unit_mask_or_mode_is_refused() {
    list_as("skl", "MEM_LOAD_RETIRED").expect(125).says("unit masks are L1_HIT");
    list_as("skl", "MEM_LOAD_RETIRED.L9_HIT").expect(125).says("MEM_LOAD_RETIRED.L9_HIT");
    let slots = list_as("spr", "TOPDOWN.BACKEND_BOUND_SLOTS");
    assert!(slots.status == Some(125) || slots.stdout().contains("r02a4"), "{}", slots.stdout());
    list_as("skl", "UOPS_ISSUED:u:ANY").expect(125).says("at the end");
    list_as("skl", "br_inst_retyred.near_call").expect(125).says("\"BR_INST_RETIRED.NEAR_CALL\"");
}

fn another_vendors_name_is_refused_with_its_owner() {
    let is_intel = std::fs::read_to_string("/proc/cpuinfo").unwrap().contains("GenuineIntel");
    let (names, owner) = match is_intel {
        true => (["ExRetBrn", "RETIRED_NEAR_RETURNS", "amd64_k7::RETIRED_UOPS"], "belongs to AMD"),
        false => (["llc-misses", "br_inst_retired.near_call", "skl::ARITH"], "belongs to Intel"),
    };
    let dir = Scratch::new();
    dir.run(&format!("-e {}", names[0])).expect(125).says(names[0]).says(owner);
    // Only a libpfm4 that knows this CPU can say that a name is not this CPU's.
    let known = dir.run("list").expect(0).stdout().contains("from libpfm4");
    for name in &names[1..] {
        let why = if known { owner } else { "does not know this CPU" };
        dir.run(&format!("-e {name}")).expect(125).says(name).says(why);
    }
}

fn an_unknown_cpu_keeps_the_generic_names() {
    assert_eq!(code("no-such-cpu", "dTLB-load-misses"), "type=3,config=0x10003");
    list_as("no-such-cpu", "ARITH").expect(125).says("libpfm4");
}

fn list_shows_the_default_and_each_kind_of_event() {
    let run = list_as("skl", "").expect(0).prints("Default event: cycles");
    let run =
        run.prints("L1-dcache-load-misses").prints("Intel Skylake").prints("MEM_LOAD_RETIRED.");
    let source = if tprof_sampler::check_host_pmu().is_ok() { "hardware" } else { "timer" };
    let text = run.stdout();
    for row in [["cycles", source], ["wall-clock", "timer"], ["exits", "software"]] {
        assert!(text.lines().any(|line| line.split_whitespace().take(2).eq(row)), "{text}");
    }
}

fn list_shows_kvms_statistics() {
    let dir = Scratch::new();
    dir.run("list").expect(0).prints("kvm:halt_exits");
    dir.run("list kvm:exits").expect(0).prints("software");
    dir.run("list kvm:nothing").expect(0).prints("no such statistic");
}

fn list_describes_a_model() {
    let dir = Scratch::new();
    dir.run("list --pmu intel-v2,clock=time")
        .expect(0)
        .prints("2 general and 3 fixed counters, 40 bits")
        .prints("cycles            r003c  1      counts")
        .prints("cache-misses      r412e  -      reads 0");
    let text = dir.run("list --pmu amd branches").expect(0).prints("r00c2").stdout();
    assert!(!text.contains("r0076"));
    dir.run("list --pmu amd slots").expect(125).says("no event \"slots\"");
    dir.run("list --pmu intle").expect(125).says("did you mean");
}
