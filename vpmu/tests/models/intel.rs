use tprof_vpmu::Event::{Cycles, Instructions, RefCycles, Slots};
use tprof_vpmu::Refusal::Fault;

use crate::*;

const DEBUGCTL: u32 = 0x1d9;
const FIXED_CTRL: u32 = 0x38d;
const STATUS: u32 = 0x38e;
const CTRL: u32 = 0x38f;
const RESET: u32 = 0x390;
const SET: u32 = 0x391;
const IN_USE: u32 = 0x392;
const CTR_FRZ: u64 = 1 << 59;

#[test]
fn registers_appear_with_their_version() {
    let v2 = [0x309, 0x30b, 0x345, FIXED_CTRL, STATUS, CTRL, RESET, 0x4c1].map(|msr| (msr, 2));
    let others = [(0xc1, 1), (0x186, 1), (DEBUGCTL, 1), (SET, 4), (IN_USE, 4), (0x30c, 5)];
    let never = [0x329, 0x3f1, 0x600].map(|msr| (msr, 6));
    for version in 1..=5 {
        let mut pmu = pmu(&format!("intel-v{version}"));
        for &(msr, since) in v2.iter().chain(&others).chain(&never) {
            let expected = (version < since).then_some(Fault);
            assert_eq!(pmu.read_msr(msr).err(), expected, "v{version} {msr:#x}");
        }
    }
}

#[test]
fn exactly_the_reserved_bits_fault() {
    for (model, msr, writable) in [
        ("intel-v1", 0x186, 0xffdf_ffff),
        ("intel-v3", 0x186, 0xffff_ffff),
        ("intel-v1", DEBUGCTL, 0x43),
        ("intel-v2", DEBUGCTL, 0x5843),
        ("intel-v2", FIXED_CTRL, 0xbbb),
        ("intel-v5", FIXED_CTRL, 0xffff),
        ("intel-v2", CTRL, 0x7_0000_0003),
        ("intel-v5,counters=3", CTRL, 0xf_0000_0007),
        ("intel-v2", RESET, 0xc000_0007_0000_0003),
        ("intel-v4", RESET, 0xfc00_0007_0000_000f),
        ("intel-v4", SET, 0x7c00_0007_0000_000f),
        ("intel-v2", 0x4c1, 0xff_ffff_ffff),
        ("intel-v4,width=33", 0x309, 0x1_ffff_ffff),
        ("intel-v4", 0xc1, u64::MAX),
        ("intel-v4", STATUS, 0),
        ("intel-v4", IN_USE, 0),
        ("intel-v4", 0x345, 0),
    ] {
        let mut pmu = pmu(model);
        let bits = (0..64).map(|bit| 1 << bit);
        let accepted: u64 = bits.filter(|&bit| pmu.write_msr(msr, bit).is_ok()).sum();
        assert_eq!(accepted, writable, "{model} {msr:#x}");
    }
}

#[test]
fn the_legacy_write_extends_bit_31_and_the_alias_does_not() {
    let mut pmu = pmu("intel");
    assert_ne!(pmu.read_msr(0x345).unwrap() & 1 << 13, 0, "FW_WRITE");
    write(&mut pmu, &[(0xc1, 0x8000_0000), (0xc2, 0xffff_7fff_ffff), (0x4c3, 0x8000_0000)]);
    let counts = [0, 1, 2].map(|n| pmu.read_counter(n).unwrap());
    assert_eq!(counts, [0xffff_8000_0000, 0x7fff_ffff, 0x8000_0000]);
}

#[test]
fn fixed_counters_start_globally_disabled_and_have_their_own_events() {
    let mut pmu = pmu("intel-v5");
    assert_eq!(pmu.read_msr(CTRL), Ok(0xff));
    write(&mut pmu, &[(FIXED_CTRL, 0x3321)]);
    assert_eq!(events(&pmu), []);
    write(&mut pmu, &[(CTRL, 0xf << 32)]);
    assert_eq!(events(&pmu), [Instructions, Cycles, RefCycles, Slots]);
}

/// Counter 0 overflows with an interrupt while counter 1 runs beside it.
fn frozen(model: &str) -> Pmu {
    let mut pmu = pmu(model);
    write(&mut pmu, &[(DEBUGCTL, 1 << 12), (0xc1, 10u64.wrapping_neg())]);
    write(&mut pmu, &[(0x186, 0x3c | COUNT | INT), (0x187, 0xc0 | COUNT)]);
    pmu.advance(|_| 12);
    pmu.advance(|_| 100);
    assert!(pmu.take_interrupt());
    assert_eq!([0, 1].map(|n| pmu.read_counter(n)), [Some(2), Some(12)]);
    pmu
}

#[test]
fn the_legacy_freeze_clears_global_control() {
    let mut pmu = frozen("intel-v3");
    assert_eq!([CTRL, STATUS].map(|msr| pmu.read_msr(msr)), [Ok(0), Ok(1)]);
    write(&mut pmu, &[(CTRL, 3)]);
    assert_eq!(events(&pmu), [Cycles, Instructions]);
}

#[test]
fn the_streamlined_freeze_is_a_status_bit() {
    let mut pmu = frozen("intel-v4");
    assert_eq!([CTRL, STATUS].map(|msr| pmu.read_msr(msr)), [Ok(0xf), Ok(CTR_FRZ | 1)]);
    write(&mut pmu, &[(RESET, CTR_FRZ)]);
    assert_eq!(events(&pmu), [Cycles, Instructions]);
}

#[test]
fn in_use_shows_programmed_counters_whether_or_not_they_run() {
    let mut pmu = pmu("intel-v4");
    write(&mut pmu, &[(0x186, EN), (0x188, 0x3c), (FIXED_CTRL, 0x020)]);
    assert_eq!(pmu.read_msr(IN_USE), Ok(1 << 33 | 1 << 2));
    write(&mut pmu, &[(FIXED_CTRL, 0x800)]);
    assert_eq!(pmu.read_msr(IN_USE), Ok(1 << 63 | 1 << 2));
}

#[test]
fn a_fast_rdpmc_reads_the_low_half_where_the_model_has_it() {
    let low_half = Some(0x2345_6789);
    for (text, expected) in
        [("intel", None), ("intel,rdpmc=fast", low_half), ("intel,cpu=15-4", low_half)]
    {
        let mut pmu = pmu(text);
        write(&mut pmu, &[(0x4c2, 0x1_2345_6789), (0x309, 0x1_2345_6789)]);
        assert_eq!([0x8000_0001, 0xc000_0000].map(|ecx| pmu.rdpmc(ecx)), [expected; 2], "{text}");
        assert_eq!([1, 0x8000_0004].map(|ecx| pmu.rdpmc(ecx)), [Some(0x1_2345_6789), None]);
    }
}
