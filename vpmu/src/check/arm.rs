//! The mistakes of an Arm driver, and their messages.

use std::fmt;

use serde::{Deserialize, Serialize};

use crate::arm::Register;
use crate::{Check, Counter};

/// A register is given by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum ArmMistake {
    Unacknowledged(Counter),
    Missing { register: u8, counter: u8, n: u8 },
    Reserved { register: u8, bits: u64 },
    NotEnumerated(Counter, u16),
    Truncated { register: u8, written: u64 },
    Uninitialised(Counter, Unset),
    Foreign { register: u8, counter: Counter },
}

/// The part of a counter that was left as reset had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Unset {
    Count,
    Type,
    Flag,
}

impl ArmMistake {
    pub(super) fn check(self) -> Check {
        match self {
            Self::Unacknowledged(_) => Check::UnacknowledgedOverflow,
            Self::Missing { .. } => Check::NoSuchCounter,
            Self::Reserved { .. } => Check::ReservedBits,
            Self::NotEnumerated(..) => Check::EventNotEnumerated,
            Self::Truncated { .. } => Check::TruncatedReload,
            Self::Uninitialised(..) => Check::UninitialisedState,
            Self::Foreign { .. } => Check::ForeignCounterDisabled,
        }
    }
}

impl fmt::Display for ArmMistake {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let name = |index| {
            Register::from_index(index).map_or(format!("register {index:#x}"), Register::name)
        };
        match *self {
            Self::Unacknowledged(counter) => {
                write!(f, "{counter} interrupted, and its overflow flag was left set")
            }
            Self::Missing { register, counter, n } => {
                let register = name(register);
                write!(f, "{register} was used for event counter {counter}, but PMCR.N is {n}")
            }
            Self::Reserved { register, bits } => {
                write!(f, "a write to {} set the reserved bits {bits:#x}", name(register))
            }
            Self::NotEnumerated(counter, event) => {
                write!(f, "{counter} was started on event {event:#x}, which PMCEID does not list")
            }
            Self::Truncated { register, written } => {
                write!(f, "{} was given {written:#x}, and took 32 bits of it", name(register))
            }
            Self::Uninitialised(counter, unset) => {
                let before = match unset {
                    Unset::Count => "before its count was written or read",
                    Unset::Type => "before its event type or filter was written",
                    Unset::Flag => "with its interrupt on, before its overflow flag was cleared",
                };
                write!(f, "{counter} was started {before}")
            }
            Self::Foreign { register, counter } => {
                let register = name(register);
                write!(f, "a write to {register} stopped or changed {counter}, someone else's")
            }
        }
    }
}
