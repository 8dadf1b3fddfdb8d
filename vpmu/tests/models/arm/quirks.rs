use super::*;

#[test]
fn junk_follows_the_seed_and_runs_nothing() {
    let junk = |seed| {
        let mut pmu = pmu(&format!("armv8,quirk=junk-at-reset,seed={seed}"));
        assert!(!pmu.is_counting() && !pmu.interrupt_level());
        [PMCNTENSET, PMINTENSET, PMOVSSET, PMCCNTR, pmevtyper(5)].map(|it| read(&mut pmu, it))
    };
    assert_eq!(junk(1), junk(1));
    assert_ne!(junk(1), junk(2));
    assert!((0..5).all(|register| (0..4).any(|seed| junk(seed)[register] != 0)));
}

#[test]
fn firmware_leaves_only_the_cycle_counter_running() {
    let mut pmu = pmu("armv8,quirk=firmware-counter,quirk=junk-at-reset");
    assert_eq!((events(&pmu), read(&mut pmu, PMCNTENSET)), (vec![Event::Cycles], CYCLE));
    assert_eq!(until_interrupt(&mut pmu), None);
}

#[test]
fn a_foreign_overflow_follows_the_drivers() {
    let mut pmu = pmu("armv7,quirk=foreign-overflow");
    sample(&mut pmu, 0, CPU_CYCLES, 5000);
    pmu.advance(|_| 5000);
    write(&mut pmu, &[(PMOVSCLR, 1)]);
    assert!((100..1000).contains(&until_interrupt(&mut pmu).unwrap()));
    assert_eq!(read(&mut pmu, PMOVSCLR), 1 << 5);
}

#[test]
fn merged_overflows_raise_the_level_together() {
    let mut pmu = pmu("armv8,quirk=merged-overflows");
    sample(&mut pmu, 0, CPU_CYCLES, 100);
    sample(&mut pmu, 31, 0, 300);
    assert_eq!(until_interrupt(&mut pmu), Some(300));
    assert_eq!(read(&mut pmu, PMOVSCLR), CYCLE | 1);
}

#[test]
fn quirks_take_counters_and_events_away() {
    for (model, n) in [("armv8,quirk=no-counters", 0), ("armv7,quirk=one-counter", 1)] {
        assert_eq!(read(&mut pmu(model), PMCR), n << 11);
    }
    let mut pmu = pmu("armv8,quirk=hidden-events");
    assert_eq!(read(&mut pmu, PMCEID0) & (1 << INST_RETIRED | 1 << CPU_CYCLES), 1 << CPU_CYCLES);
    sample(&mut pmu, 0, INST_RETIRED, 10);
    assert_eq!(until_interrupt(&mut pmu), None);
}

#[test]
fn broken_pmus_never_interrupt() {
    for (quirk, count, flags) in [("stuck-counters", 0, 0), ("no-interrupts", 9990, 1)] {
        let mut pmu = checked(&format!("armv8,quirk={quirk}"));
        sample(&mut pmu, 0, CPU_CYCLES, 10);
        assert_eq!(until_interrupt(&mut pmu), None);
        assert_eq!([pmevcntr(0), PMOVSCLR].map(|it| read(&mut pmu, it)), [count, flags]);
    }
    let mut pmu = checked("armv8,quirk=faulting-registers");
    assert_eq!(try_read(&mut pmu, PMCR), Err(Undefined));
    assert!(verdict(pmu).is_empty());
}
