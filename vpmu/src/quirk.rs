//! Awkward things that real PMUs, firmware and hypervisors do, on demand.
//!
//! A quirk changes what CPUID shows, what the registers hold at first, or when interrupts come.
//! None is timed by a clock: each is set off by the driver's own accesses and overflows, so it acts
//! alike however the counts are measured. What is left to chance comes from the spec's seed.

use std::fmt;
use std::ops::Range;

use fastrand::Rng;

use crate::{SpecError, syntax};

/// How far from its overflow [`Quirk::ForeignOverflow`] puts the other agent's counter.
pub(crate) const FOREIGN_DISTANCE: Range<u64> = 100..1000;

/// One way for a PMU to be awkward, asked for with `quirk=NAME`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Quirk {
    /// Counts, event selects, global control and status start with junk. No counter runs.
    JunkAtReset,
    /// Counter 0, or on Arm the cycle counter, is already counting cycles, without interrupts.
    FirmwareCounter,
    /// The last general counter is someone else's, and interrupts soon after some of the driver's.
    ForeignOverflow,
    /// An overflow's interrupt waits for another counter's, and one is raised for both.
    MergedOverflows,
    /// Some overflows interrupt a second time, once the driver has reloaded the counter.
    LateNmi,
    /// CPUID shows a PMU with no counters. On Arm, PMCR.N is 0.
    NoCounters,
    /// There is one general counter.
    OneCounter,
    /// Counters are 32 bits wide.
    NarrowCounters,
    /// CPUID or PMCEID hides some architectural events, and they do not count.
    HiddenEvents,
    /// CPUID ends before the PMU's leaf, and there is no PMU.
    ShortCpuid,
    /// Every count reads 0.
    StuckCounters,
    /// Counters overflow, but never interrupt.
    NoInterrupts,
    /// CPUID shows the PMU, but every access faults.
    FaultingRegisters,
}

/// In the order of the variants.
const QUIRKS: [(Quirk, &str, &str); 13] = {
    use Quirk::*;
    [
        (JunkAtReset, "junk-at-reset", "registers hold junk at reset"),
        (FirmwareCounter, "firmware-counter", "firmware has left a counter running"),
        (ForeignOverflow, "foreign-overflow", "a counter that the driver does not own overflows"),
        (MergedOverflows, "merged-overflows", "several overflows arrive as one interrupt"),
        (LateNmi, "late-nmi", "an NMI arrives late, with no overflow pending"),
        (NoCounters, "no-counters", "the PMU has no counters"),
        (OneCounter, "one-counter", "the PMU has one general counter"),
        (NarrowCounters, "narrow-counters", "counters are 32 bits wide"),
        (HiddenEvents, "hidden-events", "some architectural events are missing"),
        (ShortCpuid, "short-cpuid", "CPUID ends before leaf 0xA"),
        (StuckCounters, "stuck-counters", "the PMU is advertised, but counters stay 0"),
        (NoInterrupts, "no-interrupts", "the PMU is advertised, but never interrupts"),
        (FaultingRegisters, "faulting-registers", "the PMU is advertised, but its registers fault"),
    ]
};

impl Quirk {
    /// Every quirk, whichever models it suits.
    pub fn all() -> impl Iterator<Item = Self> {
        QUIRKS.into_iter().map(|(quirk, ..)| quirk)
    }

    /// What follows `quirk=`.
    pub fn name(self) -> &'static str {
        QUIRKS[self as usize].1
    }

    /// What it does, in a few words.
    pub fn about(self) -> &'static str {
        QUIRKS[self as usize].2
    }
}

impl fmt::Display for Quirk {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// One CPU's random numbers for the quirks.
#[derive(Clone, Debug)]
pub(crate) struct QuirkRng {
    pub rng: Rng,
    has_triggered: bool,
}

impl QuirkRng {
    pub fn new(rng: Rng) -> Self {
        Self { rng, has_triggered: false }
    }

    /// Quirks act on the first overflow, so that even a short test meets them, and then by chance.
    pub fn triggers(&mut self) -> bool {
        !std::mem::replace(&mut self.has_triggered, true) || self.rng.u8(..4) == 0
    }
}

/// A set of quirks.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Quirks(u32);

impl Quirks {
    pub fn parse<'a>(mut names: impl Iterator<Item = &'a str>) -> Result<Self, SpecError> {
        names.try_fold(Self::default(), |quirks, name| {
            (Quirk::all().find(|quirk| quirk.name() == name).map(|quirk| quirks.with(quirk)))
                .ok_or_else(|| syntax::unknown("quirk", name, Quirk::all().map(Quirk::name)))
        })
    }

    pub fn with(self, quirk: Quirk) -> Self {
        Self(self.0 | 1 << quirk as u32)
    }

    pub fn has(self, quirk: Quirk) -> bool {
        self.with(quirk) == self
    }

    pub fn iter(self) -> impl Iterator<Item = Quirk> {
        Quirk::all().filter(move |&quirk| self.has(quirk))
    }
}
