//! Events by meaning, apart from any vendor's codes.
//!
//! A selector gets a name only where it means the same thing on every CPU that has it. Anything
//! else is [`Event::Unknown`]: counting nothing is better than counting the wrong thing.

use std::fmt;

use bitfield_struct::bitfield;
use serde::{Deserialize, Serialize};

/// What a counter counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Event {
    /// Core cycles while not halted.
    Cycles,
    /// Cycles of a constant-rate clock while not halted.
    RefCycles,
    /// Instructions retired.
    Instructions,
    /// Branch instructions retired.
    Branches,
    /// Mispredicted branch instructions retired.
    BranchMisses,
    /// References to the last-level cache; on Arm, as in Linux, to the first-level data cache.
    CacheReferences,
    /// Misses in that cache.
    CacheMisses,
    /// Issue slots, for top-down analysis.
    Slots,
    /// Conditional branches retired, taken or not.
    ConditionalBranches,
    /// Taken branches retired. Intel counts the near ones, AMD far transfers too.
    TakenBranches,
    /// Near calls retired.
    Calls,
    /// Near returns retired.
    Returns,
    /// Conditional branches retired that were taken.
    TakenConditionalBranches,
    /// Conditional branches retired that were not.
    NotTakenBranches,
    /// Far transfers retired: system calls, software interrupts, their returns, and far branches.
    FarBranches,
    /// Returns from a handler.
    ExceptionReturns,
    /// Instructions retired that read memory. Intel counts prefetches too.
    Loads,
    /// Instructions retired that write memory.
    Stores,
    /// Instructions retired that do either.
    MemoryAccesses,
    /// NOP and ENDBR instructions retired.
    Nops,
    /// CPUID instructions retired.
    Cpuids,
    /// CLFLUSH instructions retired.
    CacheFlushes,
    /// Cycles in which no instruction was issued because there was none to issue.
    FrontendStalls,
    /// Cycles in which one was ready, and could not be issued.
    BackendStalls,
    /// Any other selector: the event, unit mask, edge, invert and counter mask fields, in place.
    Unknown(u64),
    /// Any other event number of Arm's.
    Arm(u16),
}

impl Event {
    /// The names are those of Linux's `perf`, where it has one.
    pub(crate) const NAMES: [(&str, Self); 24] = [
        ("cycles", Self::Cycles),
        ("ref-cycles", Self::RefCycles),
        ("instructions", Self::Instructions),
        ("branches", Self::Branches),
        ("branch-misses", Self::BranchMisses),
        ("cache-references", Self::CacheReferences),
        ("cache-misses", Self::CacheMisses),
        ("slots", Self::Slots),
        ("conditional-branches", Self::ConditionalBranches),
        ("taken-branches", Self::TakenBranches),
        ("calls", Self::Calls),
        ("returns", Self::Returns),
        ("taken-conditional-branches", Self::TakenConditionalBranches),
        ("not-taken-branches", Self::NotTakenBranches),
        ("far-branches", Self::FarBranches),
        ("exception-returns", Self::ExceptionReturns),
        ("loads", Self::Loads),
        ("stores", Self::Stores),
        ("memory-accesses", Self::MemoryAccesses),
        ("nops", Self::Nops),
        ("cpuids", Self::Cpuids),
        ("cache-flushes", Self::CacheFlushes),
        ("stalled-cycles-frontend", Self::FrontendStalls),
        ("stalled-cycles-backend", Self::BackendStalls),
    ];
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match *self {
            Self::Unknown(bits) => Selector::from_bits(bits).fmt(f),
            Self::Arm(number) => write!(f, "event {number:#x}"),
            _ => f.write_str(Self::NAMES.iter().find(|it| it.1 == *self).map_or("", |it| it.0)),
        }
    }
}

/// A vendor's named events, each with its unit mask and event select as they lie in the register.
pub(crate) type Codes = [(u64, Event)];

/// `parts` in a row, which together are `N` long.
pub(crate) const fn join<const N: usize>(mut parts: &[&Codes]) -> [(u64, Event); N] {
    let mut all = [(0, Event::Cycles); N];
    let mut rest = all.as_mut_slice();
    while let [part, later @ ..] = parts {
        let (head, tail) = rest.split_at_mut(part.len());
        head.copy_from_slice(part);
        (rest, parts) = (tail, later);
    }
    assert!(rest.is_empty());
    all
}

/// The fields of an event-select register that say what is counted. Both vendors put them in the
/// same places; only AMD has `event_high`.
#[bitfield(u64)]
pub(crate) struct Selector {
    event: u8,
    pub unit_mask: u8,
    #[bits(2)]
    __: u8,
    edge: bool,
    #[bits(4)]
    __: u8,
    invert: bool,
    pub counter_mask: u8,
    #[bits(4)]
    event_high: u8,
    #[bits(28)]
    __: u32,
}

impl Selector {
    /// The event select and unit mask.
    pub const CODE: u64 = 0xf_0000_ffff;
    const FIELDS: u64 = 0xf_ff84_ffff;

    pub fn of(register: u64) -> Self {
        Self::from_bits(register & Self::FIELDS)
    }

    pub fn event_select(self) -> u16 {
        u16::from_le_bytes([self.event(), self.event_high()])
    }

    pub fn meaning(self, codes: &Codes) -> Event {
        // Edge detection and a counter mask turn a count of events into one of transitions or
        // cycles. Invert only turns the mask's comparison round, so alone it does nothing.
        let plain = self.with_invert(false).into_bits();
        (codes.iter().find(|(code, _)| *code == plain))
            .map_or(Event::Unknown(self.into_bits()), |&(_, event)| event)
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "event {:#x}, unit mask {:#x}", self.event_select(), self.unit_mask())?;
        if self.counter_mask() != 0 {
            write!(f, ", counter mask {}", self.counter_mask())?;
        }
        if self.invert() {
            f.write_str(", inverted")?;
        }
        if self.edge() {
            f.write_str(", edge")?;
        }
        Ok(())
    }
}
