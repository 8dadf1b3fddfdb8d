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
        let on_arm = if let Mistake::Arm(_) = self.0 { arm_rule(self.check()) } else { None };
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
