//! The mistakes that the checker knows, and how each is put to a person.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::arm::{self, ArmMistake};
use crate::catalog::Register;
use crate::{Counter, Event, Spec};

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
}

/// In the order of the variants.
const CHECKS: [(Check, &str, &str); 8] = [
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

    /// The rule that was broken, and where the x86 manuals give it. See also [`Finding::rule`].
    pub fn rule(self) -> &'static str {
        CHECKS[self as usize].2
    }
}

impl Spec {
    /// The checks of this model's architecture, each with its rule there.
    pub fn checks(&self) -> impl Iterator<Item = (Check, &'static str)> + use<> {
        let is_arm = self.family().is_arm();
        Check::all().filter_map(move |check| {
            Some((check, if is_arm { arm::rule(check)? } else { check.rule() }))
        })
    }
}

impl fmt::Display for Check {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

/// A mistake that a driver made. It is displayed as its particulars, in one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding(pub(super) Mistake);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Mistake {
    Unacknowledged(Counter),
    Masked(Counter),
    NoSuchRegister(u32),
    NoSuchSelector(u32),
    Reserved { register: u32, bits: u64 },
    NotEnumerated(Counter, Event),
    Truncated { register: u32, written: u64, kept: u64 },
    Uninitialised(Counter),
    Foreign { register: u32, counter: Counter },
    Arm(ArmMistake),
}

impl From<ArmMistake> for Mistake {
    fn from(mistake: ArmMistake) -> Self {
        Self::Arm(mistake)
    }
}

/// The first finding of each check, until it is taken.
#[derive(Clone, Debug, Default)]
pub(crate) struct Findings {
    found: [bool; CHECKS.len()],
    waiting: [Option<Finding>; CHECKS.len()],
    any_waiting: bool,
}

impl Findings {
    pub fn report(&mut self, mistake: impl Into<Mistake>) {
        let finding = Finding(mistake.into());
        let check = finding.check() as usize;
        if !std::mem::replace(&mut self.found[check], true) {
            self.waiting[check] = Some(finding);
            self.any_waiting = true;
        }
    }

    pub fn take(&mut self) -> Option<Finding> {
        if !self.any_waiting {
            return None;
        }
        let finding = self.waiting.iter_mut().find_map(Option::take);
        self.any_waiting = finding.is_some();
        finding
    }
}

impl Finding {
    /// Which kind of mistake it is.
    pub fn check(&self) -> Check {
        match self.0 {
            Mistake::Unacknowledged(_) => Check::UnacknowledgedOverflow,
            Mistake::Masked(_) => Check::LvtpcLeftMasked,
            Mistake::NoSuchRegister(_) | Mistake::NoSuchSelector(_) => Check::NoSuchCounter,
            Mistake::Reserved { .. } => Check::ReservedBits,
            Mistake::NotEnumerated(..) => Check::EventNotEnumerated,
            Mistake::Truncated { .. } => Check::TruncatedReload,
            Mistake::Uninitialised(_) => Check::UninitialisedState,
            Mistake::Foreign { .. } => Check::ForeignCounterDisabled,
            Mistake::Arm(mistake) => mistake.check(),
        }
    }

    /// The rule that was broken, and where the manual of the PMU's architecture gives it.
    pub fn rule(&self) -> &'static str {
        let on_arm = arm::rule(self.check()).filter(|_| matches!(self.0, Mistake::Arm(_)));
        on_arm.unwrap_or(self.check().rule())
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.0 {
            Mistake::Unacknowledged(counter) => {
                write!(f, "{counter} interrupted, and its status bit was not cleared")
            }
            Mistake::Masked(counter) => {
                write!(f, "{counter} overflowed while LVTPC was masked, and its interrupt was lost")
            }
            Mistake::NoSuchRegister(register) => {
                write!(f, "{} was accessed, but this CPU does not have it", Register(register))
            }
            Mistake::NoSuchSelector(selector) => {
                write!(f, "RDPMC was given {selector:#x}, but this CPU has no such counter")
            }
            Mistake::Reserved { register, bits } => {
                write!(f, "a write to {} set the reserved bits {bits:#x}", Register(register))
            }
            Mistake::NotEnumerated(counter, event) => {
                write!(f, "{counter} was started on {event}, which this CPU says it lacks")
            }
            Mistake::Truncated { register, written, kept } => {
                write!(f, "{} was given {written:#x}, and took {kept:#x}", Register(register))
            }
            Mistake::Uninitialised(counter) => {
                write!(f, "{counter} was started before its count was written or read")
            }
            Mistake::Foreign { register, counter } => {
                let register = Register(register);
                write!(f, "a write to {register} stopped or changed {counter}, someone else's")
            }
            Mistake::Arm(mistake) => mistake.fmt(f),
        }
    }
}
