//! Intel's architectural performance monitoring (SDM volume 3B, the section of that name).
//!
//! Each version adds to the one before:
//!
//! 1. General counters, each with an event-select register.
//! 2. Fixed counters, and global control, status and reset. An interrupt can freeze the counters.
//! 3. The AnyThread bits.
//! 4. Status-set and in-use registers. Freezing sets a status bit and leaves global control alone.
//! 5. CPUID lists the fixed counters one by one, and the slots event joins.

mod controls;
mod leaf;
pub(crate) mod registers;

use std::ops::RangeInclusive;

pub(crate) use controls::Controls;
pub(crate) use leaf::{PerfmonEax, advertise, hidden_events};
pub(crate) use registers::MSRS;

use crate::Event;
use crate::event::{Codes, join};

/// The architecture sets addresses aside for this many general counters.
pub(crate) const MAX_GENERAL: u8 = 8;
const MAX_FIXED: u8 = 4;

/// A legacy write sets 32 bits, and drivers compute `1 << width` in 64.
pub(crate) const WIDTHS: RangeInclusive<u8> = 32..=63;

/// "Pre-defined Architectural Performance Events", in the order of their bits in CPUID.0AH:EBX.
pub(crate) const EVENTS: [(u64, Event); 8] = [
    (0x003c, Event::Cycles),
    (0x00c0, Event::Instructions),
    (0x013c, Event::RefCycles),
    (0x4f2e, Event::CacheReferences),
    (0x412e, Event::CacheMisses),
    (0x00c4, Event::Branches),
    (0x00c5, Event::BranchMisses),
    (0x01a4, Event::Slots),
];

/// The unit masks of BR_INST_RETIRED are not architectural. These hold from Sandy Bridge on, but
/// for the one of conditional branches, which Ice Lake changed.
const fn branch_kinds(conditional: u64) -> [(u64, Event); 6] {
    [
        (conditional, Event::ConditionalBranches),
        (0x20c4, Event::TakenBranches),
        (0x02c4, Event::Calls),
        (0x08c4, Event::Returns),
        (0x10c4, Event::NotTakenBranches),
        (0x40c4, Event::FarBranches),
    ]
}

/// MEM_INST_RETIRED and INST_RETIRED.NOP. Before Skylake, event 0xd0 counts micro-operations.
const INSTRUCTION_KINDS: [(u64, Event); 4] = [
    (0x81d0, Event::Loads),
    (0x82d0, Event::Stores),
    (0x83d0, Event::MemoryAccesses),
    (0x02c0, Event::Nops),
];

const SANDY_BRIDGE_EVENTS: [(u64, Event); 13] =
    join(&[EVENTS.split_at(7).0, &branch_kinds(0x01c4)]);
const SKYLAKE_EVENTS: [(u64, Event); 17] = join(&[&SANDY_BRIDGE_EVENTS, &INSTRUCTION_KINDS]);
const ICE_LAKE_EVENTS: [(u64, Event); 19] = join(&[
    &EVENTS,
    &branch_kinds(0x11c4),
    &[(0x01c4, Event::TakenConditionalBranches)],
    &INSTRUCTION_KINDS,
]);

/// What each fixed counter counts.
pub(crate) const FIXED_EVENTS: [Event; MAX_FIXED as usize] =
    [Event::Instructions, Event::Cycles, Event::RefCycles, Event::Slots];

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Version {
    V1 = 1,
    V2,
    V3,
    V4,
    V5,
}

impl Version {
    pub(crate) fn fixed_counters(self) -> u8 {
        match self {
            Self::V1 => 0,
            Self::V2 | Self::V3 | Self::V4 => 3,
            Self::V5 => MAX_FIXED,
        }
    }

    /// How many of [`EVENTS`] exist.
    pub(crate) fn events(self) -> u8 {
        if self >= Self::V5 { 8 } else { 7 }
    }

    /// The architectural events, then the kinds of branch and of instruction.
    pub(crate) fn codes(self) -> &'static Codes {
        match self {
            Self::V1 | Self::V2 => &EVENTS[..self.events().into()],
            Self::V3 => &SANDY_BRIDGE_EVENTS,
            Self::V4 => &SKYLAKE_EVENTS,
            Self::V5 => &ICE_LAKE_EVENTS,
        }
    }

    /// The model number of a real CPU with this version and these codes: Core, Core 2, Sandy
    /// Bridge EP, Skylake and Ice Lake SP. FreeBSD expects no uncore counters of them.
    pub(crate) fn real_model(self) -> u8 {
        match self {
            Self::V1 => 0x0e,
            Self::V2 => 0x17,
            Self::V3 => 0x2d,
            Self::V4 => 0x5e,
            Self::V5 => 0x6a,
        }
    }

    /// Whether CPUID can leave out one fixed counter and keep the next.
    pub(crate) fn lists_fixed_counters(self) -> bool {
        self >= Self::V5
    }

    /// Whether IA32_PERF_CAPABILITIES exists, and with it the full-width aliases.
    fn has_capabilities(self) -> bool {
        self >= Self::V2
    }
}
