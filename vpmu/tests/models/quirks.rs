use tprof_vpmu::{Quirk, Refusal};

use crate::hosts::{kaby_lake, query};
use crate::*;

fn leaves(text: &str) -> Vec<tprof_vpmu::cpuid::Leaf> {
    let mut leaves = kaby_lake();
    spec(text).edit_cpuid(&mut leaves, |_| true);
    leaves
}

/// Advances as a timed VMM does, straight to the next interrupt, and returns the amount.
fn advance_to_interrupt(pmu: &mut Pmu) -> u64 {
    let amount = pmu.running().filter_map(|running| running.until_interrupt).min().unwrap();
    pmu.advance(|_| amount);
    amount
}

#[test]
fn a_model_takes_exactly_the_quirks_that_it_can_have() {
    for (model, ..) in MODELS {
        for quirk in Quirk::all() {
            let text = format!("{model},quirk={quirk},seed=5");
            match text.parse::<Spec>() {
                Ok(parsed) => assert_eq!(parsed.to_string(), text),
                Err(error) => assert!(error.to_string().contains(quirk.name()), "{error}"),
            }
            assert_eq!(spec(model).can_have(quirk), text.parse::<Spec>().is_ok(), "{text}");
        }
    }
}

#[test]
fn junk_depends_on_the_seed_and_the_cpu_and_runs_nothing() {
    for (model, ..) in MODELS {
        let junk = |seed, cpu| {
            let mut pmu =
                Pmu::for_cpu(&spec(&format!("{model},quirk=junk-at-reset,seed={seed}")), cpu);
            assert!(!pmu.is_counting());
            let (select, count) = registers(&pmu, 0);
            [select, count].map(|msr| pmu.read_msr(msr).unwrap())
        };
        assert_eq!(junk(1, 0), junk(1, 0));
        assert_ne!(junk(1, 0), junk(2, 0));
        assert_ne!(junk(1, 0), junk(1, 1));
    }
}

#[test]
fn firmware_leaves_counter_0_counting_cycles() {
    for (model, ..) in MODELS {
        let mut pmu = pmu(&format!("{model},quirk=firmware-counter,quirk=junk-at-reset"));
        let before = pmu.read_counter(0).unwrap();
        assert_eq!(until_interrupt(&mut pmu), None);
        assert_eq!(
            (events(&pmu), pmu.read_counter(0)),
            (vec![Event::Cycles], Some(before + MAX_INSTRUCTIONS))
        );
    }
}

#[test]
fn a_foreign_counter_interrupts_soon_after_the_drivers() {
    let mut pmu = pmu("intel,quirk=foreign-overflow");
    sample(&mut pmu, 0, 5000);
    assert_eq!(until_interrupt(&mut pmu), Some(5000));
    write(&mut pmu, &[(0x390, 1)]);
    assert!((100..1000).contains(&advance_to_interrupt(&mut pmu)));
    assert_eq!((pmu.take_interrupt(), pmu.read_msr(0x38e)), (true, Ok(1 << 3)));
}

#[test]
fn an_overflow_waits_for_a_second_but_not_for_ever() {
    let start = |second| {
        let mut pmu = pmu("intel,quirk=merged-overflows");
        sample(&mut pmu, 0, 100);
        sample(&mut pmu, 1, second);
        pmu
    };
    let mut pmu = start(150);
    assert_eq!((until_interrupt(&mut pmu), pmu.read_msr(0x38e)), (Some(150), Ok(0b11)));

    let mut pmu = start(1 << 30);
    assert_eq!((advance_to_interrupt(&mut pmu), pmu.take_interrupt()), (100, false));
    assert_eq!((advance_to_interrupt(&mut pmu), pmu.take_interrupt()), (100_000, true));

    let mut pmu = start(1 << 30);
    advance_to_interrupt(&mut pmu);
    write(&mut pmu, &[(0x38f, 0)]);
    assert!(pmu.take_interrupt());
}

#[test]
fn a_late_nmi_follows_the_reload() {
    let mut pmu = pmu("amd,quirk=late-nmi");
    sample(&mut pmu, 0, 100);
    assert_eq!(until_interrupt(&mut pmu), Some(100));
    sample(&mut pmu, 0, 100);
    assert!(pmu.take_interrupt());
    assert_eq!(until_interrupt(&mut pmu), Some(100));
}

#[test]
fn cpuid_and_the_registers_agree_on_fewer_and_narrower_counters() {
    assert_eq!(query(&leaves("intel,quirk=no-counters"), 0xa), [0x0730_0004, 0, 0, 0x600]);
    assert_eq!(query(&leaves("intel,quirk=one-counter"), 0xa), [0x0730_0104, 0, 0, 0x603]);
    assert_eq!(query(&leaves("intel,quirk=narrow-counters"), 0xa), [0x0720_0404, 0, 0, 0x403]);
    assert_eq!(query(&leaves("amd-zen4,quirk=no-counters"), 0x8000_0022)[1], 0);
    assert_eq!([0, 1 << 30].map(|n| pmu("intel,quirk=no-counters").rdpmc(n)), [None, None]);
    assert_eq!([0, 1].map(|n| pmu("amd-zen4,quirk=one-counter").rdpmc(n)), [Some(0), None]);
    assert_eq!(pmu("intel,quirk=narrow-counters").write_msr(0x4c1, 1 << 32), Err(Refusal::Fault));
}

#[test]
fn hidden_events_are_those_that_do_not_count() {
    for seed in 0..20 {
        let text = format!("intel,quirk=hidden-events,seed={seed}");
        let hidden = query(&leaves(&text), 0xa)[1];
        assert_eq!(hidden & 0b11, 0b10);
        for (bit, code) in [0x3c, 0xc0, 0x13c, 0x4f2e, 0x412e, 0xc4, 0xc5].into_iter().enumerate() {
            let mut pmu = Pmu::for_cpu(&spec(&text), 3);
            write(&mut pmu, &[(0x186, COUNT | code)]);
            assert_eq!(pmu.is_counting(), hidden >> bit & 1 == 0);
        }
    }
}

#[test]
fn a_short_cpuid_has_no_pmu_behind_it() {
    let leaves = leaves("intel,quirk=short-cpuid");
    assert_eq!(query(&leaves, 0)[0], 7);
    assert!(leaves.iter().all(|leaf| leaf.function != 0xa));
    assert_eq!(pmu("intel,quirk=short-cpuid").read_msr(0x38f), Err(Refusal::Fault));
}

#[test]
fn a_broken_pmu_is_advertised_like_a_sound_one() {
    for (model, ..) in MODELS {
        let [mut stuck, mut silent, mut faulting] =
            ["stuck-counters", "no-interrupts", "faulting-registers"].map(|quirk| {
                let text = format!("{model},quirk={quirk}");
                assert_eq!(leaves(&text), leaves(model));
                pmu(&text)
            });
        for (pmu, count) in [(&mut stuck, 0), (&mut silent, MAX_INSTRUCTIONS - 10)] {
            sample(pmu, 0, 10);
            assert_eq!((until_interrupt(pmu), pmu.rdpmc(0)), (None, Some(count)), "{model}");
        }
        let (select, count) = registers(&faulting, 0);
        assert_eq!(faulting.read_msr(select), Err(Refusal::Fault));
        assert_eq!((faulting.write_msr(count, 0), faulting.rdpmc(0)), (Err(Refusal::Fault), None));
    }
}
