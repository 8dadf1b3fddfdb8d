//! Arm's Performance Monitors Extension: PMUv3 (Arm ARM for A-profile) and PMUv2 (ARMv7-A ARM).
//!
//! A PMU has a cycle counter and up to 31 event counters of 32 bits, or from PMUv3p5 of 64. Three
//! sets of bits, each with a register that sets and one that clears, say which counters are
//! enabled, which have overflowed and which may interrupt. The interrupt is a level: it stands while
//! PMCR.E is set and some counter is in the last two sets.
//!
//! ```
//! use tprof_vpmu::{Pmu, arm::Register};
//!
//! let mut pmu = Pmu::new(&"armv8,counters=0".parse()?);
//! let register = |crm, op2| Register::from_a64(3, 3, 9, crm, op2).unwrap();
//! pmu.write_register(register(12, 1), 1 << 31, false)?; // PMCNTENSET_EL0: the cycle counter
//! pmu.write_register(register(12, 0), 1, false)?; // PMCR_EL0.E
//!
//! pmu.advance(|_| 1000);
//! assert_eq!(pmu.read_register(register(13, 0), false), Ok(1000)); // PMCCNTR_EL0
//! assert!(pmu.read_register(register(13, 2), false).is_err()); // PMXEVCNTR_EL0
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

mod bank;
mod check;
mod describe;
mod fields;
mod pmu;
mod register;

pub(crate) use pmu::ArmPmu;
pub use register::Register;

use crate::event::{Codes, join};
use crate::{Counter, Event, Family};

pub(crate) const MAX_COUNTERS: u8 = 31;
pub(crate) const WIDTH: u8 = 32;
/// That of PMUv3p5's event counters.
pub(crate) const LONG_WIDTH: u8 = 64;

/// A counter's slot is its bit in the set and clear registers.
const CYCLE_SLOT: usize = MAX_COUNTERS as usize;
const SLOTS: usize = CYCLE_SLOT + 1;

/// The events that the PMU makes itself, with no clock.
const SW_INCR: u16 = 0x00;
const CHAIN: u16 = 0x1e;

const CPU_CYCLES: u16 = 0x11;

/// The cache events and branch misses are the ones that Linux gives those names on Arm.
const V7_EVENTS: [(u64, Event); 11] = [
    (CPU_CYCLES as u64, Event::Cycles),
    (0x08, Event::Instructions),     // INST_RETIRED
    (0x04, Event::CacheReferences),  // L1D_CACHE
    (0x03, Event::CacheMisses),      // L1D_CACHE_REFILL
    (0x10, Event::BranchMisses),     // BR_MIS_PRED
    (0x0c, Event::TakenBranches),    // PC_WRITE_RETIRED
    (0x0e, Event::Returns),          // BR_RETURN_RETIRED
    (0x0a, Event::ExceptionReturns), // EXC_RETURN
    (0x06, Event::Loads),            // LD_RETIRED
    (0x07, Event::Stores),           // ST_RETIRED
    (0x13, Event::MemoryAccesses),   // MEM_ACCESS
];

/// Adds BR_RETIRED, and the two stalls that PMUv3p1 requires.
const V8_EVENTS: [(u64, Event); 14] = join(&[
    &V7_EVENTS,
    &[(0x21, Event::Branches), (0x23, Event::FrontendStalls), (0x24, Event::BackendStalls)],
]);

/// The access is UNDEFINED, or trapped by PMUSERENR. Nothing has changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("undefined instruction")]
pub struct Undefined;

pub(crate) fn codes(family: Family) -> &'static Codes {
    if family == Family::Armv7 { &V7_EVENTS } else { &V8_EVENTS }
}

fn meaning(family: Family, number: u16) -> Event {
    (codes(family).iter().find(|&&(code, _)| code == u64::from(number)))
        .map_or(Event::Arm(number), |&(_, event)| event)
}

#[expect(clippy::cast_possible_truncation, reason = "a slot is below SLOTS")]
fn counter_in(slot: usize) -> Counter {
    if slot == CYCLE_SLOT { Counter::Cycle } else { Counter::General(slot as u8) }
}
