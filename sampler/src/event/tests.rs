use super::*;

const SKYLAKE: Cpu = Cpu::Intel { slots: false };
const ZEN3: Cpu = Cpu::Amd { family: 0x19 };
const ZEN5: Cpu = Cpu::Amd { family: 0x1a };

fn n(value: u64) -> NonZeroU64 {
    value.try_into().unwrap()
}

fn one(text: &str) -> Event {
    Event::parse_list(text).unwrap().remove(0)
}

fn on(cpu: Cpu, name: &str) -> Result<Counter, String> {
    let found = resolve::resolve(name, &name.to_ascii_lowercase(), cpu);
    found.map(|(_, counter)| counter).map_err(|error| error.to_string())
}

#[test]
fn a_comma_gives_a_period_or_the_next_event() {
    let events = Event::parse_list("cycles:uk,=200,Instructions:k,1000,cpu-clock:u").unwrap();
    let read: Vec<_> = events.iter().map(|it| (it.to_string(), it.period)).collect();
    let expected = [
        ("cycles".to_owned(), Period::Fixed(n(200))),
        ("instructions:k".to_owned(), Period::Scaled(n(1000))),
        ("cpu-clock:u".to_owned(), Period::Scaled(n(1))),
    ];
    assert_eq!(read, expected);
}

#[test]
fn bad_options_are_refused_by_name() {
    for text in ["cycles:", "cycles:x", "cycles:u:k", "cycles::u", "r01c4:p", "kvm:"] {
        assert_eq!(Event::parse_list(text), Err(EventError::Modes(text.into())));
    }
    for text in ["cycles,=0", "cycles,0", "cycles,", "cycles,=", "cycles,1,2", "=5", ""] {
        assert_eq!(Event::parse_list(text), Err(EventError::Period(text.into())));
    }
    assert_eq!(Event::parse_list("kvm:exits:k"), Err(EventError::Modeless("kvm:exits:k".into())));
}

#[test]
fn a_misspelt_name_gets_the_nearest() {
    for (text, nearest) in [("cylces", "cycles"), ("l1-dcache-lods", "L1-dcache-loads")] {
        let error = Event::parse_list(text).unwrap_err().to_string();
        assert!(
            error.starts_with(&format!("unknown event {text:?}; did you mean {nearest:?}?")),
            "{error}"
        );
    }
}

#[test]
fn a_probe_or_a_statistic_is_not_taken_for_a_tracepoint() {
    assert_eq!(one("probe:probe_irq_on").probed(), "probe_irq_on");
    assert_eq!(one("kvm:exits").measure, Measure::Statistic);
}

#[test]
fn odd_text_is_refused() {
    let long = "x".repeat(100_000);
    for text in
        ["r", "r+1", "r10000000000000000", ":u", "l1d-", "l1é", "a\0b", "major-faults", &long]
    {
        assert!(Event::parse_list(text).is_err(), "{text}");
    }
}

#[test]
fn only_a_last_mode_is_split_off() {
    let event = one("CPU_CLK_UNHALTED:THREAD_P:K");
    assert_eq!(
        (event.name.as_str(), event.user, event.kernel),
        ("cpu_clk_unhalted:thread_p", false, true)
    );
    let event = one("kvm:halt_exits");
    assert_eq!((event.name.as_str(), event.measure), ("kvm:halt_exits", Measure::Statistic));
}

#[test]
fn a_probes_symbol_keeps_its_case() {
    for (text, symbol) in [("Probe:DoIt:k,=5", "DoIt"), ("probe:k", "k"), ("probe:a::b", "a::b")] {
        assert_eq!(one(text).probed(), symbol);
    }
    assert!(Event::parse_list("probe:").is_err());
}

#[test]
fn time_can_stand_in_for_every_vendors_cycles() {
    for name in ["CPU-Cycles", "unhalted-core-cycles", "lsnothaltedcyc", "CPU_CYCLES"] {
        assert_eq!(one(name).measure, Measure::Cycles, "{name}");
    }
    assert_eq!(one("ref-cycles").measure, Measure::Occurrences);
}

/// The numbers are those of perf_event_open(2).
#[test]
fn generic_names_have_perfs_numbers() {
    for (name, kind, config) in [
        ("ExRetInstr", 0, 1),
        ("branch-instructions", 0, 4),
        ("branch-misses", 0, 5),
        ("bus-cycles", 0, 6),
        ("idle-cycles-backend", 0, 8),
        ("ref-cycles", 0, 9),
        ("L1-dcache-load-misses", 3, 0x1_0000),
        ("l1i-speculative-read", 3, 0x201),
        ("LLC-miss-stores", 3, 0x1_0102),
        ("dTLB-prefetches", 3, 0x203),
        ("branch-loads", 3, 5),
        ("R01C4", 4, 0x1c4),
    ] {
        assert_eq!(one(name).counter, Counter::new(kind, config), "{name}");
    }
    assert!(Event::parse_list("iTLB-stores").is_err());
}

#[test]
fn a_vendors_name_has_a_code_only_on_its_own_cpus() {
    assert_eq!(on(SKYLAKE, "llc-misses"), Ok(Counter::raw(0x412e)));
    assert_eq!(on(Cpu::Intel { slots: true }, "topdown-slots"), Ok(Counter::raw(0x01a4)));
    assert_eq!(on(ZEN3, "ExRetBrnTkn"), Ok(Counter::raw(0xc4)));
    assert_eq!(on(ZEN5, "ExRetBrnIndMisp"), Ok(Counter::raw(0xca)));
    assert_eq!(on(Cpu::Arm, "BR_MIS_PRED"), Ok(Counter::raw(0x10)));
    for (cpu, name, owner) in [
        (ZEN3, "llc-misses", "Intel"),
        (ZEN3, "l1cache-miss", "AMD family 10h"),
        (SKYLAKE, "topdown-slots", "Intel from Ice Lake on"),
        (SKYLAKE, "ExRetBrnTkn", "AMD"),
        (Cpu::Other, "BR_MIS_PRED", "Arm"),
    ] {
        assert!(on(cpu, name).unwrap_err().contains(&format!("belongs to {owner}")), "{name}");
    }
}

#[test]
fn a_name_must_be_one_of_the_guests_architecture() {
    let fit = |name, arch| {
        let mut event = one(name);
        event.adapt_to(arch).map(|()| event.counter).map_err(|error| error.to_string())
    };
    for (name, code) in [("stall_slot:k", 0x3f), ("EXC_RETURN", 0x0a), ("r4006", 0x4006)] {
        assert_eq!(fit(name, Arch::Arm64), Ok(Counter::raw(code)));
    }
    assert_eq!(fit("CPU_CYCLES", Arch::Arm), Ok(Counter::CYCLES));
    assert!(fit("probe:DoIt", Arch::Arm64).is_ok());
    if cfg!(target_arch = "x86_64") {
        assert!(fit("BR_MIS_PRED", Arch::X86).unwrap_err().contains("belongs to Arm"));
        assert!(one("BR_MIS_PRED").source().is_err());
        for &(name, ..) in tprof::rows(Cpu::of_host()) {
            assert!(fit(name, Arch::Arm64).unwrap_err().contains("belongs to"), "{name}");
        }
    }
}
