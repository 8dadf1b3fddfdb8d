//! What every PMU has in common: counters that count up and wrap at their width.

use crate::Event;

/// The most counters that a model has, of all kinds together.
pub(crate) const SLOTS: usize = 12;

/// What the control registers tell a running counter to do.
#[derive(Clone, Copy)]
pub(crate) struct Program {
    pub event: Event,
    pub user: bool,
    pub kernel: bool,
    pub interrupts: bool,
}

/// The counts, by slot. Each design says which of its counters is in which slot.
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

    pub fn fits(&self, value: u64) -> bool {
        value <= self.max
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
