//! Counting one instruction at a time.

use crate::*;

#[test]
fn a_counter_preloaded_with_minus_n_interrupts_after_n_and_the_skid() {
    for (model, ..) in MODELS {
        for skid in [0, 1, 7] {
            let mut pmu = pmu(&format!("{model},clock=exact,skid={skid}"));
            assert!(!pmu.is_counting());
            sample(&mut pmu, 0, 100);
            assert_eq!(until_interrupt(&mut pmu), Some(100 + skid), "{model}");
            assert_eq!(pmu.read_counter(0), Some(skid));
        }
    }
}

#[test]
fn an_interrupt_goes_on_skidding_after_its_counter_stops() {
    let mut pmu = pmu("intel,clock=exact,skid=3");
    sample(&mut pmu, 0, 1);
    pmu.retire(false, |_| true);
    write(&mut pmu, &[(0x186, 0)]);
    assert!(pmu.is_counting());
    assert_eq!(until_interrupt(&mut pmu), Some(3));
    assert!(!pmu.is_counting());
}

#[test]
fn an_instruction_counts_only_in_its_ring_and_for_its_events() {
    let mut pmu = pmu("intel");
    write(&mut pmu, &[(0x186, EN | USR | 0xc0), (0x187, EN | OS | 0xc0), (0x188, COUNT | 0x02c4)]);
    pmu.retire(true, |event| event == Event::Instructions);
    pmu.retire(true, |_| true);
    pmu.retire(false, |event| event == Event::Instructions);
    assert_eq!([0, 1, 2].map(|n| pmu.read_counter(n).unwrap()), [2, 1, 1]);
}

/// The codes are those of Linux's `tools/perf/pmu-events`.
#[test]
fn a_kind_of_branch_has_its_familys_code() {
    for (model, code, name) in [
        ("intel-v2", 0x01c4, "event 0xc4, unit mask 0x1"),
        ("intel-v3", 0x01c4, "conditional-branches"),
        ("intel-v4", 0x02c4, "calls"),
        ("intel-v4", 0x08c4, "returns"),
        ("intel-v4", 0x20c4, "taken-branches"),
        ("intel-v5", 0x01c4, "taken-conditional-branches"),
        ("intel-v5", 0x11c4, "conditional-branches"),
        ("amd-15h", 0xd1, "event 0xd1, unit mask 0x0"),
        ("amd-17h", 0xd1, "conditional-branches"),
        ("amd-zen4", 0xc4, "taken-branches"),
        ("amd-zen4", 0xc8, "returns"),
    ] {
        let mut pmu = pmu(model);
        let (select, _) = registers(&pmu, 0);
        write(&mut pmu, &[(select, COUNT | code)]);
        assert_eq!(events(&pmu)[0].to_string(), name, "{model}");
    }
}
