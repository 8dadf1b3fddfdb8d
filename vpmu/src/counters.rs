//! What every PMU has in common: counters that count up and wrap at their width.

use std::ops::{BitAnd, BitOr, Sub};
use std::{fmt, iter};

use serde::{Deserialize, Serialize};

use crate::Event;

/// The most counters that an x86 model has, of all kinds together.
pub(crate) const SLOTS: usize = 12;

/// General counter n is in slot n, and the fixed ones follow the last that there could be.
pub(crate) const FIRST_FIXED_SLOT: usize = 8;

/// One of a PMU's counters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub enum Counter {
    /// One that can be given any event.
    General(u8),
    /// One that has an event of its own.
    Fixed(u8),
    /// Arm's cycle counter.
    Cycle,
}

impl Counter {
    #[expect(clippy::cast_possible_truncation, reason = "a slot is below SLOTS")]
    pub(crate) fn in_slot(slot: usize) -> Self {
        match slot.checked_sub(FIRST_FIXED_SLOT) {
            Some(fixed) => Self::Fixed(fixed as u8),
            None => Self::General(slot as u8),
        }
    }
}

impl fmt::Display for Counter {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::General(n) => write!(f, "counter {n}"),
            Self::Fixed(n) => write!(f, "fixed counter {n}"),
            Self::Cycle => f.write_str("the cycle counter"),
        }
    }
}

/// A set of slots.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Slots(u32);

impl Slots {
    pub const CAPACITY: usize = u32::BITS as usize;
    pub const NONE: Self = Self(0);

    pub fn only(slot: usize) -> Self {
        Self(1 << slot)
    }

    /// Those of an x86 model's slots that pass `test`.
    pub fn matching(test: impl Fn(usize) -> bool) -> Self {
        Self((0..SLOTS).fold(0, |bits, slot| bits | u32::from(test(slot)) << slot))
    }

    /// The slots whose bits are set in the low half of a register.
    #[expect(clippy::cast_possible_truncation, reason = "the upper half names no counter")]
    pub fn from_bits(bits: u64) -> Self {
        Self(bits as u32)
    }

    pub fn bits(self) -> u32 {
        self.0
    }

    pub fn filter(self, test: impl Fn(usize) -> bool) -> Self {
        self.iter().filter(|&slot| test(slot)).map(Self::only).fold(Self::NONE, Self::bitor)
    }

    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    pub fn has(self, slot: usize) -> bool {
        !(self & Self::only(slot)).is_empty()
    }

    pub fn first(self) -> Option<usize> {
        (!self.is_empty()).then(|| self.0.trailing_zeros() as usize)
    }

    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        iter::from_fn(move || self.first().inspect(|&slot| self = self - Self::only(slot)))
    }
}

impl BitOr for Slots {
    type Output = Self;

    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitAnd for Slots {
    type Output = Self;

    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for Slots {
    type Output = Self;

    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

/// What the control registers tell a running counter to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Program {
    pub event: Event,
    pub user: bool,
    pub kernel: bool,
    pub interrupts: bool,
}

/// A counter that is counting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Running {
    /// What it counts.
    pub event: Event,
    /// Whether it counts in rings 1 to 3, or at EL0.
    pub user: bool,
    /// Whether it counts in ring 0, or at EL1.
    pub kernel: bool,
    /// The amount, at least 1, that makes it interrupt; `None` if it never would.
    pub until_interrupt: Option<u64>,
}

/// The counts, by slot.
#[derive(Clone, Debug)]
pub(crate) struct Counters {
    values: [u64; SLOTS],
    max: u64,
}

impl Counters {
    /// `width` is below 64, so that the distance to an overflow fits a `u64`.
    pub fn new(width: u8) -> Self {
        Self { values: [0; SLOTS], max: low_bits(width) }
    }

    pub fn get(&self, slot: usize) -> u64 {
        self.values[slot]
    }

    pub fn max(&self) -> u64 {
        self.max
    }

    /// Bits above the width are dropped.
    pub fn set(&mut self, slot: usize, value: u64) {
        self.values[slot] = value & self.max;
    }

    pub fn until_overflow(&self, slot: usize) -> u64 {
        self.max - self.get(slot) + 1
    }

    /// Returns whether the counter overflowed.
    pub fn add(&mut self, slot: usize, amount: u64) -> bool {
        let overflowed = amount >= self.until_overflow(slot);
        self.set(slot, self.get(slot).wrapping_add(amount));
        overflowed
    }
}

/// A mask of `count` bits, fewer than 64.
pub(crate) const fn low_bits(count: u8) -> u64 {
    (1 << count) - 1
}

/// `index` as an array index, if it is one of `count`.
pub(crate) fn index_below(index: u32, count: u8) -> Option<usize> {
    (index < count.into()).then_some(index as usize)
}
