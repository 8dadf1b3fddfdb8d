//! The example drivers of `guest-images/drivers`, against every quirk and every check.

use libtest_mimic::Trial;
use tprof_vpmu::{Check, Quirk, Spec, Vendor};

use crate::support::{Finished, Needs, ROOT, Scratch, assert_has, trial};
use crate::trials;

/// Each model, with its general counters.
const MODELS: [(&str, u32); 10] = [
    ("intel-v1", 2),
    ("intel-v2", 2),
    ("intel-v3", 4),
    ("intel-v4", 4),
    ("intel-v5", 8),
    ("amd-10h", 4),
    ("amd-15h", 6),
    ("amd-17h", 6),
    ("amd-19h", 6),
    ("amd-zen4", 6),
];

/// As in `main.c`: the turns of two instructions that are counted, and those that are sampled.
const TURNS: u64 = 500;
const SAMPLED_TURNS: u64 = 8 * TURNS;

/// More instructions than any way into the handler and out of it, or to `stop` from `start`.
const OVERHEAD: u64 = 200;

/// One replacement in one file of the example, and the PMU on which it shows.
pub struct Bug {
    pub check: Check,
    pub pmu: &'static str,
    pub file: &'static str,
    pub right: &'static str,
    pub wrong: &'static str,
}

const BUGS: [Bug; 12] = [
    Bug {
        check: Check::EarlyReload,
        pmu: "intel",
        file: "core.c",
        right: "interrupts.stray +=",
        wrong: "FOR_EACH_COUNTER(n, opened & ~overflowed) backend->write(n, -counters[n].period); \
                interrupts.stray +=",
    },
    Bug {
        check: Check::UnacknowledgedOverflow,
        pmu: "intel,counters=1",
        file: "intel.c",
        right: "wrmsr(IA32_PERF_GLOBAL_OVF_CTRL, overflowed);",
        wrong: "",
    },
    Bug {
        check: Check::UnacknowledgedOverflow,
        pmu: "amd-zen4,counters=1",
        file: "amd.c",
        right: "wrmsr(PERF_GLOBAL_STATUS_CLR, overflowed);",
        wrong: "",
    },
    Bug {
        check: Check::LvtpcLeftMasked,
        pmu: "intel",
        file: "intel.c",
        right: "unmask_lvtpc();",
        wrong: "",
    },
    // The bug of docs/guides/testing-a-driver.md.
    Bug {
        check: Check::LvtpcLeftMasked,
        pmu: "intel,quirk=foreign-overflow",
        file: "intel.c",
        right: "unmask_lvtpc();",
        wrong: "if (rdmsr(IA32_PERF_GLOBAL_STATUS) & ours) unmask_lvtpc();",
    },
    Bug {
        check: Check::NoSuchCounter,
        pmu: "amd-10h",
        file: "amd.c",
        right: "cpuid(FEATURES_LEAF, 0).ecx & PERF_CTR_EXT_CORE",
        wrong: "true",
    },
    Bug {
        check: Check::ReservedBits,
        pmu: "amd-zen4",
        file: "amd.c",
        right: "rdmsr(PERF_GLOBAL_CTL) | 1u << n",
        wrong: "~0ull",
    },
    Bug {
        check: Check::EventNotEnumerated,
        pmu: "intel,quirk=hidden-events",
        file: "intel.c",
        right: "missing_events = leaf.ebx;",
        wrong: "",
    },
    Bug {
        check: Check::TruncatedReload,
        pmu: "intel",
        file: "intel.c",
        right: "INT32_MAX",
        wrong: "1ll << 40",
    },
    Bug {
        check: Check::UninitialisedState,
        pmu: "amd,quirk=junk-at-reset",
        file: "amd.c",
        right: "codes[event] |",
        wrong: "codes[event] | SELECT_ENABLE |",
    },
    Bug {
        check: Check::ForeignCounterDisabled,
        pmu: "intel,quirk=firmware-counter",
        file: "intel.c",
        right: "rdmsr(IA32_PERF_GLOBAL_CTRL) & ~(uint64_t)set",
        wrong: "0",
    },
    Bug {
        check: Check::ForeignCounterDisabled,
        pmu: "amd,quirk=firmware-counter",
        file: "amd.c",
        right: "rdmsr(select_msr(n)) & SELECT_ENABLE",
        wrong: "false",
    },
];

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Kvm;
        each_check_is_tripped_alone_by_a_broken_driver,
        the_drivers_survive_quirks_together,
        the_drivers_work_on_the_time_clock,
    ];
    for (model, counters) in MODELS {
        let name = format!("the_driver_survives_each_quirk::{model}");
        let test = move || the_driver_survives_each_quirk(model, counters);
        tests.push(trial(module_path!(), &name, Needs::Kvm, test));
    }
    tests
}

/// A copy of the example, built.
pub struct Driver(Scratch);

impl Driver {
    fn new(flags: &str, bug: Option<&Bug>) -> Self {
        let command = format!(
            "B='{ROOT}/guest-images/bare'
            cc @\"$B/flags\" -I \"$B\" -T \"$B/link.ld\" {flags} \"$B/entry.S\" \"$B/runtime.c\" \
                main.c core.c x86.c intel.c amd.c -o driver"
        );
        Self::build(Scratch::new(), &command, bug)
    }

    /// Copies the example into `dir`, and runs there the `command` that makes `driver`.
    pub fn build(dir: Scratch, command: &str, bug: Option<&Bug>) -> Self {
        dir.sh(&format!("cp -R '{ROOT}/guest-images/drivers/.' ."));
        if let Some(bug) = bug {
            let source = dir.read(bug.file);
            assert_eq!(source.matches(bug.right).count(), 1, "{}", bug.right);
            dir.write(bug.file, source.replace(bug.right, bug.wrong));
        }
        dir.sh(command);
        Self(dir)
    }

    pub fn run(&self, pmu: &str) -> Outcome {
        let check = if pmu.starts_with("host") { "" } else { "--pmu-check=deny" };
        let words = format!("run --timeout 300 --kernel driver --pmu {pmu} {check}");
        let run = self.0.run(&words);
        Outcome { all: format!("--pmu {pmu}\n{}{}", run.stdout(), run.stderr), run }
    }
}

pub struct Outcome {
    run: Finished,
    /// Everything that was said, to search and to show.
    pub all: String,
}

impl Outcome {
    fn lines(&self, start: &str) -> impl Iterator<Item = &str> {
        self.all.lines().filter(move |line| line.starts_with(start))
    }

    /// The value of `key` in the first line that begins with `start`.
    #[track_caller]
    pub fn get(&self, start: &str, key: &str) -> u64 {
        let value = self.lines(start).next().and_then(|line| field(line, key));
        value.unwrap_or_else(|| panic!("no {key} in {start:?}: {}", self.all))
    }

    fn findings(&self) -> Vec<Check> {
        Check::all().filter(|check| self.all.contains(&format!("pmu-check: {check}:"))).collect()
    }

    #[track_caller]
    pub fn assert_verdict(&self, status: i32, verdict: &str) {
        assert_has(&self.all, &format!("verdict: {verdict}\n"));
        assert_eq!((self.run.status, self.findings()), (Some(status), vec![]), "{}", self.all);
    }

    #[track_caller]
    pub fn assert_counts(&self, event: &str, per_turn: u64) {
        let line = format!("count {event}:");
        let events = self.get(&line, "events") - self.get(&line, "overhead");
        assert_eq!(events, per_turn * TURNS, "{}", self.all);
    }

    /// The driver works, on the counters of `free`, and no cycle or period goes astray.
    #[track_caller]
    pub fn assert_works(&self, free: u32) {
        self.assert_verdict(0, "works");
        assert_has(&self.all, &format!("counters: free={free:#x}\n"));
        self.assert_counts("cycles", 2);
        let most = 2 * SAMPLED_TURNS + OVERHEAD * (self.get("interrupts:", "all") + 1);
        assert_eq!(self.lines("sample cycles:").count(), free.count_ones().min(2) as usize);
        for line in self.lines("sample cycles:") {
            let [period, events, samples, missed] =
                ["period", "events", "samples", "missed"].map(|key| field(line, key).unwrap());
            assert!((2 * SAMPLED_TURNS..most).contains(&events), "{}", self.all);
            assert!(samples > 0 && samples + missed == events / period, "{}", self.all);
        }
    }

    /// The checker found this, and nothing else.
    #[track_caller]
    pub fn assert_trips(&self, check: Check) {
        // A guest that has failed of itself keeps its own status.
        let status = if self.all.contains("verdict: works") {
            123
        } else if self.all.contains("unhandled vector") {
            99
        } else {
            1
        };
        assert_eq!((self.run.status, self.findings()), (Some(status), vec![check]), "{}", self.all);
    }

    pub fn samples(&self) -> u64 {
        self.lines("sample ").filter_map(|line| field(line, "samples")).sum()
    }
}

fn field(line: &str, key: &str) -> Option<u64> {
    line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok())
}

fn the_driver_survives_each_quirk(model: &str, counters: u32) {
    let driver = Driver::new("-Werror", None);
    let all = (1 << counters) - 1;
    let plain = driver.run(&format!("{model},clock=exact"));
    plain.assert_works(all);
    plain.assert_counts("instructions", 2);
    plain.assert_counts("branches", 1);

    let spec: Spec = model.parse().unwrap();
    for quirk in Quirk::all().filter(|&quirk| spec.can_have(quirk)) {
        let it = driver.run(&format!("{model},clock=exact,quirk={quirk}"));
        match quirk {
            Quirk::JunkAtReset | Quirk::NarrowCounters => {
                assert_eq!(it.run.stdout(), plain.run.stdout(), "{quirk}");
                it.assert_works(all);
            }
            Quirk::FirmwareCounter => it.assert_works(all & !1),
            Quirk::OneCounter => it.assert_works(1),
            Quirk::ForeignOverflow | Quirk::LateNmi => {
                it.assert_works(if quirk == Quirk::LateNmi { all } else { all >> 1 });
                assert!(it.get("interrupts:", "stray") > 0, "{}", it.all);
            }
            Quirk::MergedOverflows => {
                it.assert_works(all);
                assert!(it.get("interrupts:", "all") < it.samples(), "{}", it.all);
            }
            Quirk::HiddenEvents => {
                it.assert_works(all);
                assert_has(&it.all, "count instructions: the CPU lacks this event");
            }
            Quirk::NoInterrupts => {
                it.assert_verdict(1, "unusable: overflows go without an interrupt");
                it.assert_counts("instructions", 2);
            }
            Quirk::StuckCounters => {
                it.assert_verdict(1, "unusable: no event counts");
                assert_has(&it.all, "count cycles: the counter does not hold what is written");
            }
            Quirk::FaultingRegisters => it.assert_verdict(1, "unusable: its registers fault"),
            Quirk::NoCounters | Quirk::ShortCpuid => {
                let lack = if quirk == Quirk::NoCounters {
                    "shows no counters"
                } else {
                    "has no leaf 0xA"
                };
                it.assert_verdict(1, &format!("unusable: CPUID {lack}"));
                assert_has(&it.all, "never used the PMU");
            }
            _ => panic!("nothing is expected of {quirk}"),
        }
    }
}

fn the_drivers_survive_quirks_together() {
    let driver = Driver::new("", None);
    let shared = "quirk=junk-at-reset,quirk=firmware-counter,quirk=foreign-overflow,\
                  quirk=merged-overflows,skid=7";
    for (model, free) in [("intel-v1,counters=4", 0x6), ("intel", 0x6), ("amd-zen4", 0x1e)] {
        let own = match model.parse::<Spec>().unwrap().vendor() {
            Vendor::Intel => "narrow-counters",
            _ => "late-nmi",
        };
        for seed in 1..=4 {
            let pmu = format!("{model},clock=exact,{shared},quirk={own},seed={seed}");
            driver.run(&pmu).assert_works(free);
        }
    }
}

fn the_drivers_work_on_the_time_clock() {
    let driver = Driver::new("-DTURNS=20000", None);
    for pmu in ["intel,quirk=foreign-overflow", "amd,quirk=late-nmi"] {
        let it = driver.run(&format!("{pmu},clock=time"));
        it.assert_verdict(0, "works");
        assert!(it.samples() > 0 && !it.all.contains("count branches: turns"), "{}", it.all);
    }
}

fn each_check_is_tripped_alone_by_a_broken_driver() {
    assert!(Check::all().all(|check| BUGS.iter().any(|bug| bug.check == check)));
    for bug in &BUGS {
        let it = Driver::new("", Some(bug)).run(&format!("{},clock=exact", bug.pmu));
        it.assert_trips(bug.check);
    }
}
