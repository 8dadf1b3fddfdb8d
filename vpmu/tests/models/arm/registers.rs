use std::collections::HashSet;
use std::iter;

use tprof_vpmu::{Entry, Family, Refusal};

use super::*;

#[test]
fn every_register_has_one_encoding_and_one_index() {
    let mut names = HashSet::new();
    for bits in 0..=u16::MAX {
        let field = |shift: u16, width: u16| u8::try_from((bits >> shift) % (1 << width)).unwrap();
        let (crn, crm, op2) = (field(7, 4), field(3, 4), field(0, 3));
        if let Some(register) = Register::from_a64(field(14, 2), field(11, 3), crn, crm, op2) {
            assert!(register.index() < 126 && names.insert(register.name()));
            assert_eq!(Register::from_index(register.index()), Some(register));
            assert_eq!(Register::from_a32(0, crn, crm, op2), Some(register));
        }
    }
    // 16 with CRn 9, a count and a type for 31 counters, and PMCCFILTR.
    assert_eq!(names.len(), 16 + 2 * 31 + 1);
    assert_eq!((0..=255).filter_map(Register::from_index).count(), names.len());
    let names = [PMINTENCLR, pmevcntr(30), pmevtyper(9), PMCCFILTR].map(|it| register(it).name());
    assert_eq!(names, ["PMINTENCLR_EL1", "PMEVCNTR30_EL0", "PMEVTYPER9_EL0", "PMCCFILTR_EL0"]);
}

#[test]
fn a_model_says_what_it_is() {
    for (text, family, id) in [("armv8", Family::Armv8, 4), ("armv7", Family::Armv7, 2)] {
        let spec = spec(text);
        let inventory = spec.inventory();
        assert_eq!((spec.family(), spec.id_field(), spec.msrs()), (family, id, vec![]));
        assert_eq!((inventory.general, inventory.width), (6, 32));
        assert_eq!(inventory.fixed, [Event::Cycles]);
        assert_eq!(pmu(text).read_msr(0x38f), Err(Refusal::NotMine));
    }
    assert_eq!(try_read(&mut pmu("intel"), PMCR), Err(Undefined));
}

#[test]
fn exactly_the_counters_below_n_exist_and_hold_what_is_written() {
    for n in 0..=31 {
        let mut pmu = pmu(&format!("armv8,counters={n}"));
        write(&mut pmu, &[(PMCR, ALL & !E), (PMCNTENSET, u64::MAX)]);
        assert_eq!(read(&mut pmu, PMCR), u64::from(n) << 11 | 0x78);
        assert_eq!(read(&mut pmu, PMCNTENCLR), CYCLE | ((1 << n) - 1));
        for counter in 0..31 {
            let value = 0x1234_ffff ^ u64::from(counter);
            let written = pmu.write_register(register(pmevcntr(counter)), value, false);
            write(&mut pmu, &[(PMSELR, counter.into())]);
            assert_eq!(written.is_ok(), counter < n);
            assert_eq!(try_read(&mut pmu, PMXEVCNTR), written.map(|()| value));
            assert_eq!(try_read(&mut pmu, PMXEVTYPER), written.map(|()| 0));
        }
    }
}

#[test]
fn selecting_31_reaches_the_cycle_filter_but_no_count() {
    let mut pmu = pmu("armv8,counters=31");
    write(&mut pmu, &[(PMSELR, 31), (PMXEVTYPER, NOT_EL0 | CPU_CYCLES)]);
    assert_eq!(read(&mut pmu, PMCCFILTR), NOT_EL0);
    assert_eq!(try_read(&mut pmu, PMXEVCNTR), Err(Undefined));
}

#[test]
fn armv7_lacks_what_came_with_pmuv3() {
    let mut pmu = pmu("armv7");
    for direct in [pmevcntr(0), pmevtyper(0), PMCCFILTR] {
        assert_eq!(try_read(&mut pmu, direct), Err(Undefined));
    }
    write(&mut pmu, &[(PMCR, LC), (PMUSERENR, 0xf), (PMCCNTR, u64::MAX), (PMXEVTYPER, 0x4011)]);
    let values = [PMCR, PMUSERENR, PMCCNTR, PMXEVTYPER].map(|it| read(&mut pmu, it));
    assert_eq!(values, [6 << 11, 1, ALL, 0x11]);
    assert_eq!(read(&mut pmu, PMCEID0) >> CHAIN & 1, 0);
}

#[test]
fn pmuserenr_decides_what_el0_may_do() {
    let (en, sw, cr, er) = (1, 2, 4, 8);
    // A register, and the bits of which any lets EL0 read it and write it.
    for (operands, reads, writes) in [
        (PMCR, en, en),
        (PMOVSCLR, en, en),
        (PMCEID0, en, 0),
        (PMSWINC, 0, en | sw),
        (PMSELR, en | er, en | er),
        (PMCCNTR, en | cr, en),
        (PMXEVCNTR, en | er, en),
        (pmevcntr(1), en | er, en),
        (pmevtyper(1), en, en),
        (PMINTENSET, 0, 0),
    ] {
        for enabled in 0..16 {
            let (mut pmu, register) = (pmu("armv8"), register(operands));
            write(&mut pmu, &[(PMUSERENR, enabled)]);
            assert_eq!(pmu.read_register(register, true).is_ok(), enabled & reads != 0);
            assert_eq!(pmu.write_register(register, 0, true).is_ok(), enabled & writes != 0);
            assert_eq!(pmu.read_register(super::register(PMUSERENR), true), Ok(enabled));
            assert_eq!(pmu.write_register(super::register(PMUSERENR), 1, true), Err(Undefined));
        }
    }
}

#[test]
fn pmceid_lists_only_what_can_be_counted() {
    let mut pmu = pmu("armv8");
    pmu.limit_events(|event| event == Event::Cycles);
    assert_eq!([PMCEID0, PMCEID1].map(|it| read(&mut pmu, it)), [0x4002_0001, 0]);
    pmu.limit_events(|event| matches!(event, Event::Instructions | Event::Branches));
    assert_eq!([PMCEID0, PMCEID1].map(|it| read(&mut pmu, it)), [0x4000_0101, 2]);
}

#[test]
fn the_trace_is_in_the_manuals_words() {
    let spec = spec("armv7,counters=1");
    let mut pmu = journalled(&spec);
    sample(&mut pmu, 0, NOT_EL0 | INST_RETIRED, 16);
    pmu.advance(|_| 16);
    write(&mut pmu, &[(PMOVSCLR, CYCLE | 1)]);
    assert_eq!(try_read(&mut pmu, PMSWINC), Err(Undefined));
    let lines = iter::from_fn(|| pmu.take_entry()).map(|entry| match entry {
        Entry::Activity(activity) => spec.describe(&activity).to_string(),
        other => panic!("{other:?}"),
    });
    let expected = [
        "write PMSELR = 0x0",
        "write PMXEVTYPER = 0x40000008 event=instructions u=1",
        "write PMXEVCNTR = 0xfffffff0 until_overflow=16",
        "write PMOVSR = 0x1 counters=0",
        "write PMINTENSET = 0x1 counters=0",
        "write PMCNTENSET = 0x1 counters=0",
        "read PMCR = 0x800 n=1",
        "write PMCR = 0x801 e=1 n=1",
        "overflow counter 0",
        "interrupt",
        "write PMOVSR = 0x80000001 counters=0 cycle=1",
        "interrupt-cleared",
        "read PMSWINC (faulted)",
    ];
    assert_eq!(lines.collect::<Vec<_>>(), expected);
}
