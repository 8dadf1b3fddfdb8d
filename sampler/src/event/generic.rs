//! Names that mean the same on every CPU: perf's generic events, and our software ones.

use perf_event_open_sys::bindings::*;
use tprof_sys::Counter;

use super::{Meaning, Measure, Retired, Trace};

/// An event, under all of its names. The first is the one that lists show.
pub(super) struct Generic {
    pub names: &'static [&'static str],
    pub meaning: Meaning,
    pub about: &'static str,
}

const fn hardware(names: &'static [&str], config: u32, about: &'static str) -> Generic {
    Generic { names, meaning: (Measure::Occurrences, Counter::hardware(config)), about }
}

const fn software(names: &'static [&str], measure: Measure, about: &'static str) -> Generic {
    Generic { names, meaning: (measure, Counter::CPU_CLOCK), about }
}

pub(super) const CYCLES: Meaning = (Measure::Cycles, Counter::CYCLES);
pub(super) const INSTRUCTIONS: Counter = Counter::hardware(PERF_COUNT_HW_INSTRUCTIONS);
pub(super) const BRANCHES: Counter = Counter::hardware(PERF_COUNT_HW_BRANCH_INSTRUCTIONS);

/// Every PMU counts cycles and instructions alike, so each vendor's names for them work anywhere.
pub(super) const HARDWARE: &[Generic] = &[
    Generic {
        names: &[
            "cycles",
            "cpu-cycles",
            "unhalted-core-cycles",
            "UNHALTED_CORE_CYCLES",
            "CPU_CLK_UNHALTED",
            "CPU_CLK_UNHALTED.CORE",
            "CPU_CLK_UNHALTED.CORE_P",
            "CPU_CLK_UNHALTED.THREAD",
            "CPU_CLK_UNHALTED.THREAD_P",
            "LsNotHaltedCyc",
            "ls_not_halted_cyc",
            "CuCpuClkNotHalted",
            "CYCLES_NOT_IN_HALT",
            "CPU_CYCLES",
        ],
        meaning: CYCLES,
        about: "Core cycles, while not halted",
    },
    hardware(
        &[
            "instructions",
            "instruction-retired",
            "INST_RETIRED",
            "INST_RETIRED.ANY",
            "INST_RETIRED.ANY_P",
            "ExRetInstr",
            "ex_ret_instr",
            "ins-retired",
            "RETIRED_INSTRUCTIONS",
        ],
        PERF_COUNT_HW_INSTRUCTIONS,
        "Instructions retired",
    ),
    hardware(
        &["branches", "branch-instructions"],
        PERF_COUNT_HW_BRANCH_INSTRUCTIONS,
        "Branches retired",
    ),
    hardware(&["branch-misses"], PERF_COUNT_HW_BRANCH_MISSES, "Mispredicted branches"),
    hardware(
        &["cache-references"],
        PERF_COUNT_HW_CACHE_REFERENCES,
        "Accesses to a cache of the host's choice",
    ),
    hardware(&["cache-misses"], PERF_COUNT_HW_CACHE_MISSES, "Misses in that cache"),
    hardware(
        &["ref-cycles", "CPU_CLK_UNHALTED.REF_TSC"],
        PERF_COUNT_HW_REF_CPU_CYCLES,
        "Cycles at a constant rate",
    ),
    hardware(&["bus-cycles"], PERF_COUNT_HW_BUS_CYCLES, "Cycles of the bus clock"),
    hardware(
        &["stalled-cycles-frontend", "idle-cycles-frontend"],
        PERF_COUNT_HW_STALLED_CYCLES_FRONTEND,
        "Cycles with nothing to issue",
    ),
    hardware(
        &["stalled-cycles-backend", "idle-cycles-backend"],
        PERF_COUNT_HW_STALLED_CYCLES_BACKEND,
        "Cycles with no room to issue",
    ),
];

pub(super) const SOFTWARE: &[Generic] = &[
    software(&["cpu-clock", "task-clock"], Measure::Time, "Nanoseconds of running"),
    software(&["wall-clock"], Measure::WallClock, "Nanoseconds, whether running or halted"),
    software(
        &[tprof_profile::OFF_CPU],
        Measure::OffCpu,
        "Nanoseconds for which Linux's tasks wait",
    ),
    software(&["exits"], Measure::Exits, "Exits to the VMM, with their reasons"),
    software(
        &["page-faults", "faults"],
        Measure::Probe(Trace::PageFault),
        "Linux's page faults, with their addresses",
    ),
    software(
        &["context-switches", "cs"],
        Measure::Probe(Trace::ContextSwitch),
        "Linux's switches between tasks",
    ),
    software(
        &["cpu-migrations", "migrations"],
        Measure::Probe(Trace::Migration),
        "Linux's moves of a task to another vCPU",
    ),
    software(
        &["conditional-branches"],
        Measure::Stepped(Retired::Conditional),
        "Conditional branches, with --exact",
    ),
    software(&["taken-branches"], Measure::Stepped(Retired::Taken), "Taken branches, with --exact"),
    software(&["calls"], Measure::Stepped(Retired::Call), "Calls by callee, with --exact"),
    software(&["returns"], Measure::Stepped(Retired::Return), "Returns, with --exact"),
];

fn all() -> impl Iterator<Item = &'static Generic> {
    HARDWARE.iter().chain(SOFTWARE)
}

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    all().flat_map(|event| event.names).copied()
}

pub(super) fn find(name: &str) -> Option<Meaning> {
    let is_named = |it: &&Generic| it.names.iter().any(|known| known.eq_ignore_ascii_case(name));
    all().find(is_named).map(|event| event.meaning)
}
