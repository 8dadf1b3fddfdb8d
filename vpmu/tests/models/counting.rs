//! What every model must do, most of it something that a hypervisor once got wrong.

use tprof_vpmu::{Event, Refusal};

use crate::*;

/// Counter 0's event select and count, and the code for cycles.
fn first_counter(model: &str) -> (u32, u32, u64) {
    if model.starts_with("intel") { (0x186, 0xc1, 0x3c) } else { (0xc001_0000, 0xc001_0004, 0x76) }
}

fn meaning(model: &str, selector: u64) -> Event {
    let mut pmu = pmu(model);
    write(&mut pmu, &[(first_counter(model).0, selector | COUNT)]);
    events(&pmu)[0]
}

#[test]
fn a_preloaded_counter_interrupts_once_per_overflow() {
    for (model, ..) in MODELS {
        let (select, counter, cycles) = first_counter(model);
        let mut pmu = pmu(model);
        write(&mut pmu, &[(select, cycles | COUNT | INT)]);
        // No status is acknowledged: the next overflow must interrupt all the same.
        for _ in 0..3 {
            write(&mut pmu, &[(counter, 1000u64.wrapping_neg())]);
            pmu.advance(|_| 999);
            assert_eq!(pmu.running().next().unwrap().until_interrupt, Some(1), "{model}");
            assert!(!pmu.take_interrupt(), "{model}");
            pmu.advance(|_| 1);
            assert!(pmu.take_interrupt(), "{model}");
            pmu.advance(|_| 5);
            assert!(!pmu.take_interrupt(), "{model}");
            assert_eq!(pmu.read_counter(0), Some(5), "{model}");
        }
    }
}

#[test]
fn only_intel_masks_the_interrupt_on_delivery() {
    for (model, ..) in MODELS {
        assert_eq!(pmu(model).masks_on_delivery(), model.starts_with("intel"), "{model}");
    }
}

#[test]
fn every_counter_and_alias_reads_back_its_flipped_low_bits() {
    for (model, counters, _) in MODELS {
        let general = |first: u32, step: u32| (0..counters).map(move |n| (first + n * step, n));
        let fixed = (0..3).map(|n| (0x309 + n, 1 << 30 | n));
        let legacy = general(0xc001_0004, 1).take(4);
        let registers: Vec<_> = match model {
            "intel-v1" => general(0xc1, 1).collect(),
            "amd-10h" => legacy.collect(),
            _ if model.starts_with("amd") => legacy.chain(general(0xc001_0201, 2)).collect(),
            _ => general(0xc1, 1).chain(general(0x4c1, 1)).chain(fixed).collect(),
        };
        let mut pmu = pmu(model);
        for (msr, rdpmc) in registers {
            let flipped = pmu.read_msr(msr).unwrap() ^ 0xffff;
            write(&mut pmu, &[(msr, flipped)]);
            assert_eq!(pmu.read_msr(msr), Ok(flipped), "{model} {msr:#x}");
            assert_eq!(pmu.read_counter(rdpmc), Some(flipped), "{model} {msr:#x}");
        }
        assert_eq!(pmu.read_counter(counters), None, "{model}");
    }
}

#[test]
fn counts_add_up_across_a_stop() {
    for (model, ..) in MODELS {
        let (select, counter, cycles) = first_counter(model);
        let mut pmu = pmu(model);
        for (control, amount) in [(COUNT, 300), (USR | OS, 5000), (EN, 5000), (COUNT, 45)] {
            write(&mut pmu, &[(select, cycles | control)]);
            pmu.advance(|_| amount);
        }
        assert_eq!(pmu.read_msr(counter), Ok(345), "{model}");
    }
}

#[test]
fn codes_mean_what_their_own_vendor_says() {
    use Event::*;
    for (code, on_intel, on_amd) in [
        (0x003c, Some(Cycles), None),
        (0x0076, None, Some(Cycles)),
        (0x00c0, Some(Instructions), Some(Instructions)),
        (0x013c, Some(RefCycles), None),
        (0x00c2, None, Some(Branches)),
        (0x00c3, None, Some(BranchMisses)),
        (0x00c4, Some(Branches), Some(TakenBranches)),
        (0x00c5, Some(BranchMisses), None),
        (0x4f2e, Some(CacheReferences), None),
        (0x412e, Some(CacheMisses), None),
        (0x01a4, Some(Slots), None),
        (0xff60, None, None), // Zen's L2 requests
    ] {
        assert_eq!(meaning("intel-v5", code), on_intel.unwrap_or(Unknown(code)));
        assert_eq!(meaning("amd-17h", code), on_amd.unwrap_or(Unknown(code)));
    }
    assert_eq!(meaning("intel-v4", 0x01a4), Unknown(0x01a4));
}

#[test]
fn a_modified_event_is_named_but_never_counted_as_the_plain_one() {
    for (model, selector, name) in [
        ("intel", 0x0080_00c0, "instructions"),
        ("intel", 0x0004_00c0, "event 0xc0, unit mask 0x0, edge"),
        ("intel", 0x1080_00c0, "event 0xc0, unit mask 0x0, counter mask 16, inverted"),
        ("amd", 0x0176, "event 0x76, unit mask 0x1"),
        ("amd", 0x1_0000_00c0, "event 0x1c0, unit mask 0x0"),
    ] {
        assert_eq!(meaning(model, selector).to_string(), name);
    }
}

#[test]
fn a_model_answers_for_exactly_the_msrs_that_it_lists() {
    for (model, ..) in MODELS {
        let ranges = spec(model).msrs();
        assert!(ranges.len() <= 16, "KVM's MSR filter takes 16 ranges");
        let mut pmu = pmu(model);
        for msr in [0, 0xc000_0000, 0xc001_0000].into_iter().flat_map(|base| base..base + 0x800) {
            let listed = ranges.iter().any(|range| range.contains(&msr));
            assert_eq!(pmu.read_msr(msr) != Err(Refusal::NotMine), listed, "{model} {msr:#x}");
            assert_eq!(pmu.write_msr(msr, 0) != Err(Refusal::NotMine), listed, "{model} {msr:#x}");
        }
    }
}
