use crate::*;

/// The names of the checks that `driver` trips.
fn tripped(text: &str, driver: impl FnOnce(&mut Pmu)) -> Vec<&'static str> {
    let mut pmu = journalled(&spec(text));
    driver(&mut pmu);
    pmu.finish();
    findings(&mut pmu)
}

fn interrupt(pmu: &mut Pmu, delivered: bool) {
    until_interrupt(pmu).unwrap();
    pmu.note_delivery(delivered);
}

const NONE: [&str; 0] = [];

#[test]
fn an_overflow_must_be_acknowledged() {
    let forgetful = |rounds| {
        move |pmu: &mut Pmu| {
            for _ in 0..rounds {
                sample(pmu, 0, 10);
                interrupt(pmu, true);
            }
        }
    };
    let after = |access: fn(&mut Pmu), rounds| {
        move |pmu: &mut Pmu| {
            access(pmu);
            forgetful(rounds)(pmu);
        }
    };
    let enables = |pmu: &mut Pmu| write(pmu, &[(0x38f, 1)]);
    let mut pmu = journalled(&spec("intel"));
    after(enables, 3)(&mut pmu);
    assert_eq!(findings(&mut pmu), ["unacknowledged-overflow"]);
    let found = ["unacknowledged-overflow"];
    assert_eq!(tripped("intel", after(enables, 2)), found);
    assert_eq!(tripped("intel", after(enables, 1)), NONE, "the run ended inside the handler");
    assert_eq!(tripped("intel", after(|pmu| _ = pmu.read_msr(0x38e), 9)), found);
    assert_eq!(tripped("amd-zen4", after(|pmu| write(pmu, &[(0xc000_0301, 1)]), 9)), found);
    for model in ["intel-v1", "intel-v5", "amd-zen4"] {
        assert_eq!(tripped(model, forgetful(9)), NONE, "a driver from before the global registers");
    }
}

#[test]
fn a_handler_must_reload_only_what_has_overflowed() {
    let driver = |between_interrupts: fn(&mut Pmu), in_handler: fn(&mut Pmu)| {
        move |pmu: &mut Pmu| {
            sample(pmu, 0, 100);
            sample(pmu, 1, 1000);
            for _ in 0..5 {
                pmu.retire_many(false, |_| 50);
                between_interrupts(pmu);
                interrupt(pmu, true);
                pmu.retire_many(false, |_| 5);
                sample(pmu, 0, 100);
                in_handler(pmu);
            }
        }
    };
    let reload = |pmu: &mut Pmu| sample(pmu, 1, 1000);
    let restart = |pmu: &mut Pmu| {
        write(pmu, &[(registers(pmu, 1).0, 0)]);
        sample(pmu, 1, 1000);
    };
    for model in ["intel", "amd"] {
        assert_eq!(tripped(model, driver(|_| (), reload)), ["early-reload"]);
        assert_eq!(tripped(model, driver(|_| (), |_| ())), NONE);
        assert_eq!(tripped(model, driver(reload, |_| ())), NONE, "a watchdog is put off");
        assert_eq!(tripped(model, driver(|_| (), restart)), NONE, "the counter is given away");
    }
}

#[test]
fn lvtpc_must_be_unmasked() {
    let found = tripped("intel", |pmu| {
        sample(pmu, 0, 10);
        interrupt(pmu, true);
        write(pmu, &[(0x390, 1)]);
        sample(pmu, 0, 10);
        interrupt(pmu, false);
        write(pmu, &[(0x186, 0), (0xc1, 0), (0x390, 1)]);
    });
    assert_eq!(found, ["lvtpc-left-masked"]);
}

#[test]
fn an_interrupt_may_be_lost_inside_the_handler_or_after_stopping() {
    let inside = |pmu: &mut Pmu| {
        sample(pmu, 0, 10);
        sample(pmu, 1, 12);
        interrupt(pmu, true);
        interrupt(pmu, false);
    };
    assert_eq!(tripped("intel", inside), NONE);
    let after = |pmu: &mut Pmu| {
        sample(pmu, 0, 1);
        pmu.retire(false, |_| true);
        write(pmu, &[(0x38f, 0)]);
        interrupt(pmu, false);
    };
    assert_eq!(tripped("intel,clock=exact,skid=5", after), NONE);
}

#[test]
fn a_wrong_write_trips_its_own_check_alone_and_once() {
    let period = |n: u64| n.wrapping_neg() & ((1 << 48) - 1);
    let cases: [(&str, &[_], &[&str]); _] = [
        ("intel", &[(0xc5, 0), (0x18a, COUNT | 0x3c)], &["no-such-counter"]),
        ("intel", &[(0x30c, 0)], &["no-such-counter"]),
        ("intel", &[(0xc001_0000, 0)], &["no-such-counter"]),
        ("amd-10h", &[(0xc001_0200, 0)], &["no-such-counter"]),
        ("intel,quirk=short-cpuid", &[(0xc1, 0)], &["no-such-counter"]),
        ("intel,quirk=faulting-registers", &[(0xc1, 0), (0x186, COUNT | 0x3c)], &[]),
        ("intel", &[(0x3f1, 0), (0x600, 0)], &[]),
        ("intel", &[(0x186, 1 << 32), (0x38f, 0x10)], &["reserved-bits"]),
        ("intel", &[(0x4c1, u64::MAX), (0x186, COUNT | 0x3c)], &["reserved-bits"]),
        ("amd", &[(0xc001_0200, 1 << 21)], &["reserved-bits"]),
        ("amd-zen4", &[(0xc001_0201, u64::MAX), (0xc000_0302, u64::MAX)], &[]),
        (
            "intel,quirk=hidden-events",
            &[(0xc1, 0), (0x186, COUNT | 0xc0)],
            &["event-not-enumerated"],
        ),
        ("intel,quirk=hidden-events", &[(0x309, 0), (0x38d, 3), (0x38f, 1 << 32)], &[]),
        ("intel", &[(0xc1, period((1 << 31) + 1))], &["truncated-reload"]),
        ("intel", &[(0xc1, period(1 << 31)), (0xc1, 0xffff_fff0), (0x4c1, period(1 << 40))], &[]),
        ("intel", &[(0x186, COUNT | 0x3c)], &["uninitialised-state"]),
        ("intel", &[(0x38d, 3), (0x309, 0), (0x38f, 1 << 32)], &[]),
        ("amd", &[(0xc001_0200, COUNT | 0x76)], &["uninitialised-state"]),
        ("intel,quirk=firmware-counter", &[(0x38f, 0)], &["foreign-counter-disabled"]),
        ("intel,quirk=firmware-counter", &[(0x38f, 1), (0x390, 1)], &[]),
        ("amd,quirk=foreign-overflow", &[(0xc001_020a, 0)], &["foreign-counter-disabled"]),
    ];
    for (text, writes, expected) in cases {
        let driver =
            |pmu: &mut Pmu| writes.iter().for_each(|&(msr, value)| _ = pmu.write_msr(msr, value));
        assert_eq!(tripped(text, driver), expected, "{text}: {writes:x?}");
    }
    assert_eq!(tripped("amd", |pmu| _ = pmu.rdpmc(6)), ["no-such-counter"]);
}

#[test]
fn an_event_that_the_clock_cannot_count_is_not_enumerated() {
    let found = tripped("intel", |pmu| {
        pmu.limit_events(|event| event == Event::Cycles);
        sample(pmu, 0, 10);
    });
    assert_eq!(found, ["event-not-enumerated"]);
}

#[test]
fn the_trace_is_decoded() {
    let spec = spec("intel");
    let mut pmu = journalled(&spec);
    sample(&mut pmu, 1, 10);
    interrupt(&mut pmu, true);
    _ = (
        pmu.read_msr(0x38e),
        pmu.rdpmc(1 << 30),
        pmu.write_msr(0x38d, 0xb0),
        pmu.read_msr(0xc001_0203),
    );
    let lines = iter::from_fn(|| pmu.take_entry()).map(|entry| match entry {
        Entry::Activity(activity) => spec.describe(&activity).to_string(),
        Entry::Finding(finding) => finding.to_string(),
        _ => unreachable!(),
    });
    let expected = [
        "write IA32_PMC1 = 0xfffffffffffffff6 until_overflow=10",
        "write IA32_PERFEVTSEL1 = 0x5300c0 event=instructions select=0xc0 usr=1 os=1 int=1 en=1",
        "overflow counter 1",
        "interrupt",
        "read IA32_PERF_GLOBAL_STATUS = 0x2 counters=1",
        "rdpmc fixed counter 0 = 0x0",
        "write IA32_FIXED_CTR_CTRL = 0xb0 fixed1=os,usr,pmi",
        "read PERF_CTR1 (faulted)",
        "PERF_CTR1 was accessed, but this CPU does not have it",
    ];
    assert_eq!(lines.collect::<Vec<_>>(), expected);
}
