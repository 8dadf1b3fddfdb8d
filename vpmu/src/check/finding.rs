//! The mistakes that the checker finds, and their messages.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::arm::ArmMistake;
use super::rules::{CHECKS, Check, arm_rule};
use crate::catalog::Register;
use crate::{Counter, Event};

/// A mistake that a driver made. It is displayed as its particulars, in one line.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Finding(pub(super) Mistake);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Mistake {
    #[error("{0} interrupted, and its status bit was not cleared")]
    Unacknowledged(Counter),
    #[error("{0} overflowed while LVTPC was masked, and its interrupt was lost")]
    Masked(Counter),
    #[error("{0} was accessed, but this CPU does not have it")]
    NoSuchRegister(Register),
    #[error("RDPMC was given {0:#x}, but this CPU has no such counter")]
    NoSuchSelector(u32),
    #[error("a write to {register} set the reserved bits {bits:#x}")]
    Reserved { register: Register, bits: u64 },
    #[error("{0} was started on {1}, which this CPU says it lacks")]
    NotEnumerated(Counter, Event),
    #[error("{register} was given {written:#x}, and took {kept:#x}")]
    Truncated { register: Register, written: u64, kept: u64 },
    #[error("{0} was started before its count was written or read")]
    Uninitialised(Counter),
    #[error("a write to {register} stopped or changed {counter}, someone else's")]
    Foreign { register: Register, counter: Counter },
    #[error("the handler reloaded {0}, which had not overflowed, and its count was lost")]
    EarlyReload(Counter),
    #[error(transparent)]
    Arm(#[from] ArmMistake),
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
            Mistake::EarlyReload(_) => Check::EarlyReload,
            Mistake::Arm(mistake) => mistake.check(),
        }
    }

    /// The rule that was broken, and where the manual of the PMU's architecture gives it.
    pub fn rule(&self) -> &'static str {
        let on_arm = if let Mistake::Arm(_) = self.0 { arm_rule(self.check()) } else { None };
        on_arm.unwrap_or(self.check().rule())
    }
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.0.fmt(f)
    }
}
