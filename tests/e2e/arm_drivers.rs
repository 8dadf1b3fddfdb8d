//! The example Arm driver of `guest-images/drivers`, and the runtime beneath it.
//!
//! Each run boots the emulated host. So quirks are tried together, and the tests that take them and
//! the checks one by one are part of the full matrix.

use libtest_mimic::Trial;
use tprof_vpmu::{Check, Quirk, Spec};

use crate::drivers::{Bug, Driver, Outcome};
use crate::support::{Arm, Needs, ROOT, Scratch, assert_has, trial, wants_full_matrix};
use crate::trials;

const CYCLE_COUNTER: u32 = 1 << 31;
/// Six event counters are the models' default, and what the emulated host has.
const ALL: u32 = CYCLE_COUNTER | 0x3f;

/// Makes a period last two million cycles, for the clocks that do not step.
const LONG_TURNS: u64 = 1_000_000;

const fn bug(check: Check, pmu: &'static str, right: &'static str, wrong: &'static str) -> Bug {
    Bug { check, pmu, file: "arm/arm.c", right, wrong }
}

/// The bug of docs/guides/testing-a-driver.md.
const ASSUMES_A_COUNTER: Bug = bug(
    Check::NoSuchCounter,
    "armv8,counters=0",
    "first_counters(count)",
    "first_counters(count) | 1",
);

static BUGS: [Bug; 9] = [
    bug(Check::NoSuchCounter, "armv8,counters=1", "first_counters(count)", "first_counters(2)"),
    bug(
        Check::UnacknowledgedOverflow,
        "armv8,quirk=foreign-overflow",
        "write_register(PMOVSCLR, flags);",
        // The storm would never end, so in time it clears the other's flag after all.
        "static int seen; write_register(PMOVSCLR, ++seen < 150 ? flags & ours : flags);",
    ),
    bug(Check::ReservedBits, "armv8", "(PMCR, PMCR_E)", "(PMCR, PMCR_E | 1 << 8)"),
    bug(Check::EventNotEnumerated, "armv8,quirk=hidden-events", "!is_listed(codes[event])", "0"),
    bug(Check::TruncatedReload, "armv8", "INT32_MAX", "1ll << 40"),
    bug(
        Check::UninitialisedState,
        "armv8,quirk=junk-at-reset",
        "write_register(PMCNTENCLR, present);",
        "",
    ),
    bug(
        Check::UninitialisedState,
        "armv8,counters=0",
        "write_register(PMXEVTYPER,",
        "if (!is_cycle_counter) write_register(PMXEVTYPER,",
    ),
    bug(
        Check::ForeignCounterDisabled,
        "armv8,quirk=firmware-counter",
        "(PMCNTENCLR, set)",
        "(PMCNTENCLR, set | 1u << CYCLE_COUNTER)",
    ),
    bug(
        Check::ForeignCounterDisabled,
        "armv8,quirk=firmware-counter",
        "write_register(PMINTENCLR, 1u << n);",
        "write_register(PMINTENCLR, 1u << n); write_register(PMCR, 0);",
    ),
];

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        the_driver_survives_quirks_together,
        the_cycle_counter_alone_is_enough,
        a_32_bit_driver_gets_overflow_interrupts,
        a_driver_that_assumes_a_counter_is_caught,
        the_driver_works_on_the_hosts_cycle_counter,
    ];
    if !wants_full_matrix() {
        return tests;
    }
    tests.extend(trials![Needs::Nothing;
        every_arm_check_has_a_broken_driver,
        the_driver_works_on_the_hosts_event_counters,
        the_runtime_works_at_each_width_with_each_gic,
    ]);
    for (arm, model) in [(Arm::Bits64, "armv8"), (Arm::Bits32, "armv7")] {
        let spec: Spec = model.parse().unwrap();
        for quirk in Quirk::all().filter(|&quirk| spec.can_have(quirk)) {
            let name = format!("the_driver_survives::{model}::{quirk}");
            let test = move || the_driver_survives(arm, model, quirk);
            tests.push(trial(module_path!(), &name, Needs::Nothing, test));
        }
    }
    for (number, bug) in BUGS.iter().enumerate() {
        let name = format!("a_broken_driver_trips_one_check::{number}_{}", bug.check);
        tests.push(trial(module_path!(), &name, Needs::Nothing, move || trips_its_check(bug)));
    }
    tests
}

fn driver(dir: Scratch, arm: Arm, flags: &str, bug: Option<&Bug>) -> Driver {
    let (compiler, bits) = match arm {
        Arm::Bits64 => ("aarch64-linux-gnu-gcc", 64),
        Arm::Bits32 => ("arm-linux-gnueabihf-gcc", 32),
    };
    let command = format!(
        "ln -s '{ROOT}/guest-images/bare/arm' B
        {compiler} @B/flags{bits} -I B -T B/link.ld {flags} B/entry{bits}.S B/runtime.c \
            main.c core.c arm/arm.c -o driver"
    );
    Driver::build(dir, &command, bug)
}

fn run_long(host: &'static str, arm: Arm, pmu: &str) -> Outcome {
    let flags = format!("-Werror -DTURNS={LONG_TURNS}");
    driver(Scratch::new().on_arm_host(host), arm, &flags, None).run(pmu)
}

/// The verdict says that every period had its interrupt. The sampled loop lasts eight periods.
#[track_caller]
fn assert_samples(it: &Outcome, free: u32) {
    it.assert_verdict(0, "works");
    assert_has(&it.all, &format!("counters: free={free:#x}\n"));
    assert!(it.get("sample cycles:", "samples") >= 2, "{}", it.all);
}

fn the_driver_survives_quirks_together() {
    let it = driver(Scratch::new(), Arm::Bits64, "-Werror", None).run(
        "armv8,clock=exact,quirk=junk-at-reset,quirk=firmware-counter,quirk=foreign-overflow,\
         quirk=merged-overflows,quirk=hidden-events,skid=7",
    );
    it.assert_works(0x1f);
    it.assert_counts("branches", 1);
    assert!(it.get("interrupts:", "all") < it.samples(), "{}", it.all);
    assert_has(&it.all, "count instructions: the CPU lacks this event");
}

fn the_cycle_counter_alone_is_enough() {
    let it = run_long("", Arm::Bits64, "armv8,counters=0,quirk=junk-at-reset");
    assert_samples(&it, CYCLE_COUNTER);
}

fn a_32_bit_driver_gets_overflow_interrupts() {
    let it = run_long("no-pmu", Arm::Bits32, "armv7,counters=1,quirk=junk-at-reset");
    assert_samples(&it, CYCLE_COUNTER | 1);
    assert!(it.get("sample cycles: counter=31", "samples") >= 2, "{}", it.all);
}

fn a_driver_that_assumes_a_counter_is_caught() {
    trips_its_check(&ASSUMES_A_COUNTER);
}

fn the_driver_works_on_the_hosts_cycle_counter() {
    assert_samples(&run_long("", Arm::Bits64, "host,counters=0"), CYCLE_COUNTER);
}

fn the_driver_works_on_the_hosts_event_counters() {
    for arm in [Arm::Bits64, Arm::Bits32] {
        let it = run_long("", arm, "host,counters=2");
        assert_samples(&it, CYCLE_COUNTER | 0x3);
        let [events, overhead] =
            ["events", "overhead"].map(|key| it.get("count instructions:", key));
        assert!((events - overhead).abs_diff(2 * LONG_TURNS) < LONG_TURNS / 500, "{}", it.all);
    }
}

fn the_driver_survives(arm: Arm, model: &str, quirk: Quirk) {
    let it = run_long("", arm, &format!("{model},quirk={quirk}"));
    let works = |free| assert_samples(&it, free);
    match quirk {
        Quirk::JunkAtReset | Quirk::MergedOverflows => works(ALL),
        Quirk::FirmwareCounter => works(ALL & !CYCLE_COUNTER),
        Quirk::ForeignOverflow => works(ALL & !(1 << 5)),
        Quirk::NoCounters => works(CYCLE_COUNTER),
        Quirk::OneCounter => works(CYCLE_COUNTER | 1),
        Quirk::HiddenEvents => {
            works(ALL);
            assert_has(&it.all, "count instructions: the CPU lacks this event");
        }
        Quirk::NoInterrupts => it.assert_verdict(1, "unusable: overflows go without an interrupt"),
        Quirk::StuckCounters => it.assert_verdict(1, "unusable: no event counts"),
        Quirk::FaultingRegisters => it.assert_verdict(1, "unusable: its registers fault"),
        _ => panic!("nothing is expected of {quirk}"),
    }
}

fn every_arm_check_has_a_broken_driver() {
    for (check, _) in "armv8".parse::<Spec>().unwrap().checks() {
        assert!(BUGS.iter().any(|bug| bug.check == check), "{check}");
    }
}

fn trips_its_check(bug: &Bug) {
    let broken = driver(Scratch::new(), Arm::Bits64, &format!("-DTURNS={LONG_TURNS}"), Some(bug));
    broken.run(bug.pmu).assert_trips(bug.check);
}

fn the_runtime_works_at_each_width_with_each_gic() {
    for (arm, el0) in [(Arm::Bits64, "el0 mode=0\nlevel=1\n"), (Arm::Bits32, "")] {
        for host in ["", "gicv2"] {
            let dir = Scratch::new().on_arm_host(host);
            dir.arm_bare_metal(arm, "runtime_tour", "-Werror");
            let run = dir.run("run --timeout 60 --cpus 2 --kernel runtime_tour").expect(42);
            let rest = "quotient=1000000000\nremainder=7\n0xd00dfeed\n";
            assert_eq!(run.stdout(), format!("skipped=2\ncalls=1\nsecond=1\n{el0}{rest}"));
        }
    }
}
