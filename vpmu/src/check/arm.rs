//! The mistakes of an Arm driver, and their messages.

use serde::{Deserialize, Serialize};

use crate::arm::Register;
use crate::{Check, Counter};

/// A register is given by its index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum ArmMistake {
    #[error("{0} interrupted, and its overflow flag was left set")]
    Unacknowledged(Counter),
    #[error("{} was used for event counter {counter}, but PMCR.N is {n}", name(*register))]
    Missing { register: u8, counter: u8, n: u8 },
    #[error("a write to {} set the reserved bits {bits:#x}", name(*register))]
    Reserved { register: u8, bits: u64 },
    #[error("{0} was started on event {1:#x}, which PMCEID does not list")]
    NotEnumerated(Counter, u16),
    #[error("{} was given {written:#x}, and took 32 bits of it", name(*register))]
    Truncated { register: u8, written: u64 },
    #[error("{0} was started {1}")]
    Uninitialised(Counter, Unset),
    #[error("a write to {} stopped or changed {counter}, someone else's", name(*register))]
    Foreign { register: u8, counter: Counter },
}

/// The part of a counter that was left as reset had it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
pub(crate) enum Unset {
    #[error("before its count was written or read")]
    Count,
    #[error("before its event type or filter was written")]
    Type,
    #[error("with its interrupt on, before its overflow flag was cleared")]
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

fn name(index: u8) -> String {
    Register::from_index(index).map_or(format!("register {index:#x}"), Register::name)
}
