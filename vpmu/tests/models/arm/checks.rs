use tprof_vpmu::Entry;

use super::*;

const CLEAN: [&str; 0] = [];

fn after(model: &str, writes: &[(Operands, u64)]) -> Vec<&'static str> {
    let mut pmu = checked(model);
    for &(operands, value) in writes {
        // A write that is UNDEFINED is judged too.
        pmu.write_register(register(operands), value, false).ok();
    }
    verdict(pmu)
}

#[test]
fn a_counter_past_n_is_reported_however_it_is_reached() {
    for (model, writes) in [
        ("armv8,counters=0", &[(pmevtyper(0), CPU_CYCLES)][..]),
        ("armv7,counters=0", &[(PMXEVCNTR, 0)]),
        ("armv8,counters=2", &[(PMSELR, 2), (PMXEVTYPER, 0)]),
        ("armv8,counters=0", &[(PMCNTENSET, CYCLE | 1)]),
        ("armv8,counters=1", &[(PMINTENSET, 2)]),
    ] {
        assert_eq!(after(model, writes), ["no-such-counter"], "{writes:x?}");
    }
    let probes = [(PMCNTENSET, ALL), (PMCNTENCLR, 1), (PMOVSCLR, ALL), (PMSELR, 5)];
    assert_eq!(after("armv8,counters=0", &probes), CLEAN);
}

#[test]
fn a_finding_names_the_register_and_arms_rule() {
    let mut pmu = checked("armv8,counters=0");
    assert_eq!(try_read(&mut pmu, PMXEVCNTR), Err(Undefined));
    let Some(Entry::Finding(finding)) = pmu.take_entry().and_then(|_| pmu.take_entry()) else {
        panic!("nothing was found")
    };
    assert_eq!(finding.to_string(), "PMXEVCNTR_EL0 was used for event counter 0, but PMCR.N is 0");
    assert!(spec("armv8").checks().any(|it| it == (finding.check(), finding.rule())));
    assert!(finding.rule().contains("Arm ARM"));
}

#[test]
fn each_reset_value_that_is_relied_on_is_reported() {
    let setup = [(PMCCNTR, 0), (PMCCFILTR, 0), (PMOVSCLR, CYCLE)];
    let start = [(PMINTENSET, CYCLE), (PMCNTENSET, CYCLE), (PMCR, E)];
    assert_eq!(after("armv8", &[setup, start].concat()), CLEAN);
    for omitted in 0..setup.len() {
        let mut writes = [setup, start].concat();
        writes.remove(omitted);
        assert_eq!(after("armv8", &writes), ["uninitialised-state"]);
    }
    assert_eq!(after("armv8", &[(PMCCFILTR, 0), (PMCNTENSET, CYCLE), (PMCR, E | C)]), CLEAN);
}

#[test]
fn values_that_do_not_fit_are_reported() {
    assert_eq!(after("armv8", &[(PMCR, 1 << 7)]), ["reserved-bits"]);
    assert_eq!(after("armv7", &[(PMCR, LC)]), ["reserved-bits"]);
    assert_eq!(after("armv7", &[(PMXEVTYPER, 0x111)]), ["reserved-bits"]);
    assert_eq!(after("armv8", &[(pmevcntr(0), 5_u64.wrapping_neg() << 32)]), ["truncated-reload"]);
    assert_eq!(after("armv8", &[(pmevcntr(0), 5_u64.wrapping_neg()), (PMCCNTR, 5 << 32)]), CLEAN);
}

#[test]
fn a_common_event_must_be_in_pmceid() {
    for (event, is_listed) in [(CPU_CYCLES, true), (0xc0, true), (8, false), (0x4004, false)] {
        let mut pmu = checked("armv8");
        pmu.limit_events(|event| event == Event::Cycles);
        sample(&mut pmu, 0, event, 10);
        assert_eq!(verdict(pmu), Vec::from_iter((!is_listed).then_some("event-not-enumerated")));
    }
}

#[test]
fn a_handler_that_only_reloads_is_reported() {
    let mut pmu = checked("armv8");
    sample(&mut pmu, 0, CPU_CYCLES, 10);
    pmu.advance(|_| 10);
    assert_eq!(verdict(pmu.clone()), CLEAN);
    write(&mut pmu, &[(pmevcntr(0), minus(10))]);
    assert_eq!(verdict(pmu.clone()), ["unacknowledged-overflow"]);

    let mut late = pmu.clone();
    write(&mut late, &[(PMOVSCLR, 1)]);
    assert_eq!(verdict(late), CLEAN);
    write(&mut pmu, &[(pmevcntr(0), minus(10)); 2]);
    assert_eq!(findings(&mut pmu), ["unacknowledged-overflow"]);
}

#[test]
fn a_handler_that_leaves_anothers_flag_is_reported() {
    for (cleared, expected) in [(1, &["unacknowledged-overflow"][..]), (ALL, &[])] {
        let mut pmu = checked("armv8,quirk=foreign-overflow");
        sample(&mut pmu, 0, CPU_CYCLES, 5000);
        for _ in 0..7000 {
            pmu.advance(|_| 1);
            if pmu.interrupt_level() {
                let flags = read(&mut pmu, PMOVSCLR);
                write(&mut pmu, &[(PMOVSCLR, flags & cleared)]);
            }
        }
        assert_eq!(findings(&mut pmu), expected);
    }
}

#[test]
fn disturbing_someone_elses_cycle_counter_is_reported() {
    let model = "armv8,quirk=firmware-counter";
    for write in [
        (PMCR, LC),
        (PMCR, E),
        (PMCR, E | LC | C),
        (PMCNTENCLR, ALL),
        (PMCCNTR, 0),
        (PMCCFILTR, NOT_EL0),
    ] {
        assert_eq!(after(model, &[write]), ["foreign-counter-disabled"], "{write:x?}");
    }
    assert_eq!(after(model, &[(PMCR, E | LC | P), (PMCNTENCLR, !CYCLE), (PMOVSCLR, ALL)]), CLEAN);
    let event_counter = after("armv8,quirk=foreign-overflow", &[(PMCR, E | LC | P)]);
    assert_eq!(event_counter, ["foreign-counter-disabled"]);
}
