//! AMD's core performance counters (APM volume 2, "Performance Monitoring Counters").
//!
//! Every CPU has four legacy counters. PerfCtrExtCore brings six at new addresses, of which the
//! first four are the legacy ones. Until PerfMonV2 adds global control and status, nothing records
//! an overflow: a driver sees that the counter's top bit has cleared.

mod controls;
pub(crate) mod registers;

pub(crate) use controls::Controls;
pub(crate) use registers::MSRS;

use crate::Event;
use crate::cpuid::{self, Leaf};
use crate::event::{Codes, join};

pub(crate) const LEGACY_COUNTERS: u8 = 4;
pub(crate) const EXTENDED_COUNTERS: u8 = 6;
pub(crate) const WIDTH: u8 = 48;

/// The events whose codes and meanings are the same from family 10h on. The core counters cannot
/// see the last-level cache, so no cache event is among them.
pub(crate) const EVENTS: [(u64, Event); 9] = [
    (0x76, Event::Cycles),
    (0xc0, Event::Instructions),
    (0xc2, Event::Branches),
    (0xc3, Event::BranchMisses),
    (0xc4, Event::TakenBranches),
    (0xc8, Event::Returns),
    (0xc6, Event::FarBranches),
    (0x27, Event::Cpuids),
    (0x26, Event::CacheFlushes),
];

/// Zen gives 0xd1 to conditional branches. No family has an event for calls.
const ZEN_EVENTS: [(u64, Event); 10] = join(&[&EVENTS, &[(0xd1, Event::ConditionalBranches)]]);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Generation {
    /// The legacy counters only.
    K10,
    /// Adds PerfCtrExtCore.
    Bulldozer,
    /// Adds the Merge event.
    Zen,
    /// Adds PerfMonV2.
    Zen4,
}

impl Generation {
    pub(crate) fn codes(self) -> &'static Codes {
        if self >= Self::Zen { &ZEN_EVENTS } else { &EVENTS }
    }

    pub(crate) fn has_perfmon_v2(self) -> bool {
        self >= Self::Zen4
    }

    /// Without PerfMonV2, PerfCtrExtCore promises all six counters.
    fn has_extended(self, counters: u8) -> bool {
        self.has_perfmon_v2() || counters == EXTENDED_COUNTERS
    }
}

pub(crate) fn advertise(leaves: &mut Vec<Leaf>, generation: Generation, counters: u8) {
    if generation.has_extended(counters) {
        cpuid::entry(leaves, cpuid::EXT_FEATURES).ecx |= cpuid::PERF_CTR_EXT_CORE;
    }
    if generation.has_perfmon_v2() {
        let leaf = cpuid::entry(leaves, cpuid::EXT_PERFMON);
        leaf.eax = cpuid::PERFMON_V2;
        leaf.ebx = counters.into();
    }
}
