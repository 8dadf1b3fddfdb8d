//! What a PMU can tell its owner about the driver: all that happened, and what was a mistake.

use serde::{Deserialize, Serialize};

use crate::{Counter, Finding};

/// More activities than any one call to a PMU adds: every counter overflowing at once.
const CAPACITY: usize = 64;

/// Which entries a [`Pmu`](crate::Pmu) keeps. By default, none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Journal {
    /// Keep each [`Activity`].
    pub trace: bool,
    /// Keep each [`Finding`].
    pub check: bool,
}

/// One entry of the journal.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Entry {
    /// Something that happened.
    Activity(Activity),
    /// A mistake of the driver's.
    Finding(Finding),
}

/// Something that happened to a PMU. [`Spec::describe`](crate::Spec::describe) decodes it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Activity {
    /// A register was read.
    Read {
        /// Its MSR number, or its [index](crate::arm::Register::index) on Arm.
        register: u32,
        /// What it gave; `None` if it faulted.
        value: Option<u64>,
    },
    /// A register was written.
    Write {
        /// Its MSR number, or its [index](crate::arm::Register::index) on Arm.
        register: u32,
        /// What it was given.
        value: u64,
        /// Whether it faulted.
        faulted: bool,
    },
    /// A count was read by the instruction for that, RDPMC.
    ReadCounter {
        /// The operand that chose the counter.
        selector: u32,
        /// What it gave; `None` if it faulted.
        value: Option<u64>,
    },
    /// A counter wrapped.
    Overflow(Counter),
    /// The PMU raised its interrupt.
    Interrupt {
        /// False if it was masked, and so lost.
        delivered: bool,
    },
    /// A level-triggered interrupt fell.
    InterruptCleared,
}

/// The latest activities, oldest first.
#[derive(Clone, Debug)]
pub(crate) struct Trace {
    pub is_on: bool,
    ring: [Option<Activity>; CAPACITY],
    oldest: usize,
    length: usize,
}

impl Default for Trace {
    fn default() -> Self {
        Self { is_on: false, ring: [None; _], oldest: 0, length: 0 }
    }
}

impl Trace {
    pub fn push(&mut self, activity: Activity) {
        if !self.is_on {
            return;
        }
        if self.length == CAPACITY {
            self.pop();
        }
        self.ring[(self.oldest + self.length) % CAPACITY] = Some(activity);
        self.length += 1;
    }

    pub fn pop(&mut self) -> Option<Activity> {
        let activity = self.ring[self.oldest].take()?;
        self.oldest = (self.oldest + 1) % CAPACITY;
        self.length -= 1;
        Some(activity)
    }
}
