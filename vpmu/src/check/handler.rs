//! Checks an interrupt handler from the PMU's side, which never sees it begin or end.
//!
//! A set status bit and a masked interrupt are both normal while a handler runs, and a run can be
//! cut off at any moment. So each is only a suspicion, which the driver's next moves clear or
//! confirm.

use super::finding::Mistake;
use crate::Counter;
use crate::controls::State;
use crate::counters::{SLOTS, Slots};

/// A short period can run out once more inside the handler that set it. Twice more, it cannot.
pub(super) const MAX_REPEATS: u8 = 3;

/// Overflows whose status bit should have been cleared.
#[derive(Clone, Debug, Default)]
pub struct Acknowledgements {
    /// Delivered, and still set.
    unacknowledged: Slots,
    /// Those of them that the driver has restarted or turned off, as if it had done with them.
    passed: Slots,
    deliveries: [u8; SLOTS],
}

impl Acknowledgements {
    pub fn delivered(&mut self, causes: Slots, state: &State) -> Option<Mistake> {
        let causes = causes & state.overflowed;
        for slot in causes.iter() {
            let earlier = if self.unacknowledged.has(slot) { self.deliveries[slot] } else { 0 };
            self.deliveries[slot] = earlier.saturating_add(1);
        }
        self.unacknowledged = self.unacknowledged | causes;
        let slot = causes.iter().find(|&slot| self.deliveries[slot] >= MAX_REPEATS)?;
        Some(Mistake::Unacknowledged(Counter::in_slot(slot)))
    }

    pub fn wrote(&mut self, reloaded: Slots, before: &State, after: &State) {
        let restarted = (after.started & reloaded) | (after.started - before.started);
        self.unacknowledged = self.unacknowledged & after.overflowed;
        self.passed =
            (self.passed | restarted | (before.enabled - after.enabled)) & self.unacknowledged;
    }

    pub fn finish(&self) -> Option<Mistake> {
        self.passed.first().map(|slot| Mistake::Unacknowledged(Counter::in_slot(slot)))
    }
}

/// Interrupts that were lost to the mask.
#[derive(Clone, Debug, Default)]
pub struct LostInterrupts {
    /// An interrupt has been delivered and its handler has yet to reload anything, so it will find
    /// new overflows.
    handling: bool,
    /// An interrupt has been delivered for someone else's counter, and its handler has yet to start
    /// any. It may disable counters only to pause them.
    pausing: bool,
    /// Lost, and not found by a handler since.
    unnoticed: Slots,
    since_delivery: [u8; SLOTS],
}

impl LostInterrupts {
    /// The mask was clear, so it had not been left set.
    pub fn delivered(&mut self, causes: Slots) {
        *self =
            Self { handling: !causes.is_empty(), pausing: causes.is_empty(), ..Self::default() };
    }

    pub fn lost(&mut self, causes: Slots) -> Option<Mistake> {
        if self.handling {
            return None;
        }
        self.unnoticed = self.unnoticed | causes;
        for slot in causes.iter() {
            self.since_delivery[slot] = self.since_delivery[slot].saturating_add(1);
        }
        let slot = causes.iter().find(|&slot| self.since_delivery[slot] >= MAX_REPEATS)?;
        Some(Mistake::Masked(Counter::in_slot(slot)))
    }

    pub fn wrote(&mut self, reloaded: Slots, before: &State, after: &State) -> Option<Mistake> {
        self.pausing &= (after.started - before.started).is_empty();
        self.handling &= reloaded.is_empty();
        self.unnoticed = self.unnoticed - reloaded;
        let abandoned = if self.pausing { None } else { (self.unnoticed - after.enabled).first() };
        abandoned.map(|slot| Mistake::Masked(Counter::in_slot(slot)))
    }

    pub fn finish(&self) -> Option<Mistake> {
        self.unnoticed.first().map(|slot| Mistake::Masked(Counter::in_slot(slot)))
    }
}
