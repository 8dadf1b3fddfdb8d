use super::*;

fn distances(pmu: &Pmu) -> Vec<Option<u64>> {
    pmu.running().map(|it| it.until_interrupt).collect()
}

#[test]
fn with_no_event_counters_the_cycle_counter_counts_and_interrupts() {
    for model in ["armv8,counters=0", "armv7,counters=0"] {
        let mut pmu = pmu(model);
        assert_eq!(read(&mut pmu, PMCR) >> 11 & 31, 0);
        assert_eq!(try_read(&mut pmu, PMXEVCNTR), Err(Undefined));
        for _ in 0..3 {
            sample(&mut pmu, 31, 0, 500);
            assert_eq!(until_interrupt(&mut pmu), Some(500));
            assert_eq!(read(&mut pmu, PMOVSCLR), CYCLE);
        }
    }
}

#[test]
fn the_interrupt_is_a_level() {
    let mut pmu = pmu("armv8");
    for (operands, value, level) in [
        (PMOVSSET, 0b11, false),
        (PMINTENSET, 0b11, false),
        (PMCR, E, true),
        (PMOVSCLR, 0b01, true),
        (PMINTENCLR, 0b10, false),
        (PMINTENSET, 0b10, true),
        (PMCR, 0, false),
        (PMCR, E | P | C, true),
        (PMOVSCLR, 0b10, false),
    ] {
        write(&mut pmu, &[(operands, value)]);
        assert_eq!((pmu.interrupt_level(), pmu.take_interrupt()), (level, false));
    }
}

#[test]
fn the_cycle_counter_overflows_where_lc_says() {
    for (control, flags, distance) in [(E, CYCLE, 10), (E | LC, 0, u64::MAX - minus(10) + 1)] {
        let mut pmu = pmu("armv8");
        sample(&mut pmu, 31, 0, 10);
        write(&mut pmu, &[(PMCR, control)]);
        assert_eq!(distances(&pmu), [Some(distance)]);
        pmu.advance(|_| 15);
        assert_eq!([PMCCNTR, PMOVSCLR].map(|it| read(&mut pmu, it)), [(1 << 32) + 5, flags]);
    }
}

#[test]
fn the_divider_counts_every_64th_cycle_unless_lc_is_set() {
    let mut pmu = pmu("armv8");
    sample(&mut pmu, 31, 0, 10);
    write(&mut pmu, &[(PMCR, E | D)]);
    pmu.advance(|_| 70);
    assert_eq!(distances(&pmu), [Some(570)]);
    assert_eq!(until_interrupt(&mut pmu), Some(570));
    write(&mut pmu, &[(PMCR, E | D | LC | C)]);
    pmu.advance(|_| 70);
    assert_eq!(read(&mut pmu, PMCCNTR), 70);
}

#[test]
fn counts_survive_a_stop() {
    let mut pmu = pmu("armv8");
    write(&mut pmu, &[(pmevtyper(2), INST_RETIRED), (PMCNTENSET, 4)]);
    for change in [(PMCR, E), (PMCR, 0), (PMCR, E), (PMCNTENCLR, 4), (PMCNTENSET, 4)] {
        write(&mut pmu, &[change]);
        pmu.advance(|_| 100);
    }
    assert_eq!(read(&mut pmu, pmevcntr(2)), 300);
}

#[test]
fn filters_choose_the_exception_levels() {
    let (nsk, nsu) = (1 << 29, 1 << 28);
    for (filter, user, kernel) in [
        (0, true, true),
        (NOT_EL0, false, true),
        (NOT_EL1, true, false),
        (NOT_EL1 | nsk | nsu, false, true),
    ] {
        let mut pmu = pmu("armv8");
        sample(&mut pmu, 0, filter | INST_RETIRED, 100);
        assert!(pmu.running().map(|it| (it.user, it.kernel)).eq([(user, kernel)]));
        [true, false, false].into_iter().for_each(|user| pmu.retire(user, |_| true));
        assert_eq!(
            read(&mut pmu, pmevcntr(0)),
            minus(100 - u64::from(user) - 2 * u64::from(kernel))
        );
    }
}

#[test]
fn software_increments_count_on_their_own_event_and_level() {
    let mut pmu = pmu("armv8");
    for (counter, event) in [(0, 0), (1, NOT_EL1), (2, INST_RETIRED), (3, 0)] {
        sample(&mut pmu, counter, event, 2);
    }
    assert_eq!(events(&pmu), [Event::Instructions]);
    write(&mut pmu, &[(PMSWINC, 0b0111), (PMSWINC, 0b1111)]);
    let counts = [0, 1, 2, 3].map(|n| read(&mut pmu, pmevcntr(n)));
    assert_eq!((counts, pmu.interrupt_level()), ([0, minus(2), minus(2), minus(1)], true));
}

#[test]
fn a_chained_pair_is_one_counter_of_64_bits() {
    let mut pmu = pmu("armv8");
    sample(&mut pmu, 2, CPU_CYCLES, 7);
    sample(&mut pmu, 3, CHAIN, 4);
    write(&mut pmu, &[(PMINTENCLR, 1 << 2)]);
    let period = (3 << 32) + 7;
    assert_eq!(distances(&pmu), [Some(period)]);
    pmu.advance(|_| period - 1);
    assert_eq!([2, 3].map(|n| read(&mut pmu, pmevcntr(n))), [ALL, ALL]);
    assert!(!pmu.interrupt_level());
    assert_eq!(until_interrupt(&mut pmu), Some(1));
}

#[test]
fn another_familys_code_is_no_known_event() {
    for (model, code) in [("armv8", 0x3c), ("armv8", 0xc0), ("armv8", 0x411), ("armv7", 0x21)] {
        let mut pmu = pmu(model);
        sample(&mut pmu, 0, code.into(), 1);
        assert_eq!(events(&pmu), [Event::Arm(code)]);
    }
}

#[test]
fn skid_delays_the_level_but_not_the_flag() {
    let mut pmu = pmu("armv8,clock=exact,skid=5");
    sample(&mut pmu, 31, 0, 10);
    assert_eq!(until_interrupt(&mut pmu), Some(15));

    sample(&mut pmu, 31, 0, 10);
    (0..10).for_each(|_| pmu.retire(false, |_| true));
    assert_eq!((read(&mut pmu, PMOVSCLR), pmu.interrupt_level()), (CYCLE, false));
    write(&mut pmu, &[(PMOVSCLR, CYCLE)]);
    assert_eq!(until_interrupt(&mut pmu), None);
}

#[test]
fn long_counters_overflow_at_32_bits_or_with_lp_at_64() {
    const LP: u64 = 1 << 7;
    const PMMIR: Operands = (0, 9, 14, 6);
    let mut long = checked("armv8,width=64");
    assert_eq!((spec("armv8,width=64").id_field(), try_read(&mut long, PMMIR)), (6, Ok(0)));
    write(&mut long, &[(pmevtyper(1), CHAIN), (pmevcntr(1), 0), (PMCNTENSET, 2)]);
    sample(&mut long, 0, INST_RETIRED, 10);
    assert_eq!(until_interrupt(&mut long), Some(10));
    assert_eq!([0, 1].map(|n| read(&mut long, pmevcntr(n))), [1 << 32, 1]);

    write(&mut long, &[(PMOVSCLR, 1), (PMCR, E | LP), (pmevcntr(0), (2 << 32) - 10)]);
    assert_eq!(until_interrupt(&mut long), None);
    write(&mut long, &[(pmevcntr(0), 10_u64.wrapping_neg())]);
    assert_eq!(until_interrupt(&mut long), Some(10));
    assert_eq!([0, 1].map(|n| read(&mut long, pmevcntr(n))), [0, 1], "nothing chains with LP");
    write(&mut long, &[(PMOVSCLR, 1)]);
    assert_eq!(verdict(long), [""; 0]);

    let mut short = pmu("armv8");
    write(&mut short, &[(PMCR, LP)]);
    assert_eq!((read(&mut short, PMCR) & LP, try_read(&mut short, PMMIR)), (0, Err(Undefined)));
}
