use tprof_vpmu::Event::{Cycles, Unknown};
use tprof_vpmu::Refusal::Fault;

use crate::*;

#[test]
fn registers_appear_with_their_generation() {
    for (model, present) in [
        ("amd-10h", [true, false, false, false]),
        ("amd-17h,counters=4", [true, false, false, false]),
        ("amd-15h", [true, true, true, false]),
        ("amd-19h", [true, true, true, false]),
        ("amd-zen4", [true, true, true, true]),
        ("amd-zen4,counters=2", [false, true, false, true]),
    ] {
        let mut pmu = pmu(model);
        let errors =
            [0xc001_0007, 0xc001_0200, 0xc001_020b, 0xc000_0301].map(|m| pmu.read_msr(m).err());
        assert_eq!(errors, present.map(|present| (!present).then_some(Fault)), "{model}");
    }
}

#[test]
fn reserved_bits_are_dropped() {
    let mut pmu = pmu("amd-zen4");
    assert_eq!(pmu.read_msr(0xc000_0301), Ok(0x3f));
    for (written, read, expected) in [
        (0xc001_0202, 0xc001_0001, 0x30f_ffd7_ffff),
        (0xc001_0005, 0xc001_0203, 0xffff_ffff_ffff),
        (0xc000_0301, 0xc000_0301, 0x3f),
        (0xc000_0300, 0xc000_0300, 0),
        (0xc000_0303, 0xc000_0300, 0x3f),
        (0xc000_0302, 0xc000_0300, 0),
    ] {
        write(&mut pmu, &[(written, u64::MAX)]);
        assert_eq!(pmu.read_msr(read), Ok(expected), "{written:#x}");
    }
}

#[test]
fn only_a_guest_only_counter_stands_still() {
    let mut pmu = pmu("amd");
    for (host_guest, running) in [(0b00, 1), (0b01, 0), (0b10, 1), (0b11, 1)] {
        write(&mut pmu, &[(0xc001_0200, 0x76 | COUNT | host_guest << 40)]);
        assert_eq!(events(&pmu), vec![Cycles; running]);
    }
}

#[test]
fn merge_is_not_an_event_from_family_17h_on() {
    const MERGE: u64 = 0xf_0000_00ff;
    for (model, expected) in [("amd-15h", vec![Unknown(MERGE)]), ("amd-17h", vec![])] {
        let mut pmu = pmu(model);
        write(&mut pmu, &[(0xc001_0202, MERGE | COUNT)]);
        assert_eq!(events(&pmu), expected);
    }
}
