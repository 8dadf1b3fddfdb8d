//! The checks, and the rule of each in the manuals.

use std::fmt;

use crate::Spec;

/// A kind of mistake.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Check {
    /// An overflow interrupted, and its status bit was never cleared.
    UnacknowledgedOverflow,
    /// An overflow's interrupt was masked, and the driver never learnt of it.
    LvtpcLeftMasked,
    /// A counter that the CPU does not enumerate was accessed.
    NoSuchCounter,
    /// A write set a bit that is reserved or read-only.
    ReservedBits,
    /// A counter was started on an event that the CPU says it lacks.
    EventNotEnumerated,
    /// A count did not survive a register that takes only 32 bits.
    TruncatedReload,
    /// A counter was started from a count that the driver had neither set nor seen.
    UninitialisedState,
    /// A counter that was running before the driver came was stopped or changed.
    ForeignCounterDisabled,
    /// A handler reloaded a counter that had not overflowed.
    EarlyReload,
}

/// In the order of the variants.
pub(super) const CHECKS: [(Check, &str, &str); 9] = [
    (
        Check::UnacknowledgedOverflow,
        "unacknowledged-overflow",
        "An overflow's status bit stays set until the handler clears it, or the overflow is seen \
         again and again (SDM 3B, Architectural Performance Monitoring Version 2; APM 2, \
         Performance Monitoring Counters).",
    ),
    (
        Check::LvtpcLeftMasked,
        "lvtpc-left-masked",
        "LVTPC is masked at reset, and on Intel again by each interrupt; software must clear the \
         mask to get the next (SDM 3A, Local Vector Table).",
    ),
    (
        Check::NoSuchCounter,
        "no-such-counter",
        "Only the counters and registers that CPUID enumerates exist (SDM 3B, Architectural \
         Performance Monitoring Version 1; APM 2, Performance Monitoring Counters).",
    ),
    (
        Check::ReservedBits,
        "reserved-bits",
        "A write must not set a reserved or read-only bit (SDM 2, WRMSR; APM 2, Core Performance \
         Event-Select Registers).",
    ),
    (
        Check::EventNotEnumerated,
        "event-not-enumerated",
        "An architectural event is available only if its bit in CPUID.0AH:EBX is clear (SDM 3B, \
         Pre-defined Architectural Performance Events).",
    ),
    (
        Check::TruncatedReload,
        "truncated-reload",
        "A write to IA32_PMCx takes 32 bits and extends their sign; a period over 2^31 needs \
         IA32_A_PMCx (SDM 3B, Full-Width Writes to Performance Counter Registers).",
    ),
    (
        Check::UninitialisedState,
        "uninitialised-state",
        "INIT leaves the counters as earlier software left them, so set a count before starting it \
         (SDM 3A, Processor State After Reset; APM 2, Processor Initialization State).",
    ),
    (
        Check::ForeignCounterDisabled,
        "foreign-counter-disabled",
        "A counter that is found enabled is in use by another agent: leave it, and its bit of \
         global control, alone (SDM 3B, IA32_PERF_GLOBAL_INUSE MSR).",
    ),
    (
        Check::EarlyReload,
        "early-reload",
        "All counters share one interrupt, so a handler must test each: by its status bit, or by \
         the top bit of its real width (SDM 3B, Architectural Performance Monitoring Version 2; \
         APM 2, Performance Monitoring Counters).",
    ),
];

impl Check {
    /// Every check.
    pub fn all() -> impl Iterator<Item = Self> {
        CHECKS.into_iter().map(|(check, ..)| check)
    }

    /// A name that will not change.
    pub fn name(self) -> &'static str {
        CHECKS[self as usize].1
    }

    /// The rule that was broken, and where the x86 manuals give it. See also
    /// [`Finding::rule`](crate::Finding::rule).
    pub fn rule(self) -> &'static str {
        CHECKS[self as usize].2
    }
}

impl Spec {
    /// The checks of this model's architecture, each with its rule there.
    pub fn checks(&self) -> impl Iterator<Item = (Check, &'static str)> + use<> {
        let is_arm = self.family().is_arm();
        Check::all().filter_map(move |check| {
            Some((check, if is_arm { arm_rule(check)? } else { check.rule() }))
        })
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// The rule on Arm, if the check applies there.
pub(super) fn arm_rule(check: Check) -> Option<&'static str> {
    Some(match check {
        Check::UnacknowledgedOverflow => {
            "The interrupt is a level, which stands until every overflow flag behind it is \
             cleared, whoever owns the counter (Arm ARM, PMOVSCLR_EL0)."
        }
        Check::LvtpcLeftMasked | Check::EarlyReload => return None,
        Check::NoSuchCounter => {
            "Only event counters below PMCR.N exist, and N may be 0, which leaves the cycle \
             counter (Arm ARM, PMCR_EL0)."
        }
        Check::ReservedBits => "A write must leave RES0 bits 0 (Arm ARM, Glossary).",
        Check::EventNotEnumerated => {
            "A common event counts only if its bit in PMCEID0 or PMCEID1 is set (Arm ARM, \
             PMCEID0_EL0)."
        }
        Check::TruncatedReload => {
            "Before PMUv3p5 an event counter has 32 bits; a longer period needs a chained pair \
             (Arm ARM, PMEVCNTR<n>_EL0)."
        }
        Check::UninitialisedState => {
            "Counts, event types, filters, enable bits and overflow flags are UNKNOWN after reset, \
             so set them before a counter runs (Arm ARM, each register's reset behavior)."
        }
        Check::ForeignCounterDisabled => {
            "PMCR and the cycle counter are shared: while someone else's counter runs, leave \
             PMCR.E set, and neither stop nor reset that counter (Arm ARM, PMCR_EL0)."
        }
    })
}
