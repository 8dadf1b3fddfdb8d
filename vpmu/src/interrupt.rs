//! The delay between an overflow and its interrupt.
//!
//! An overflow may first be held, so that a second can share its interrupt. Then it skids
//! for some instructions, and then the interrupt is raised. With no quirk and no skid, all of that
//! takes no time.

use std::mem;

use crate::counters::Slots;

/// How many more of its events a held counter counts before it interrupts alone.
const HOLD: u64 = 100_000;

#[derive(Clone, Copy, Debug)]
struct Held {
    slot: usize,
    left: u64,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct InterruptLine {
    skid: u16,
    held: Option<Held>,
    skidding: Slots,
    /// For each skidding counter, the instructions still to retire.
    skid_left: [u16; Slots::CAPACITY],
    /// The counters that the interrupt is for, if it is raised. A late one is for none.
    raised: Option<Slots>,
}

impl InterruptLine {
    pub fn new(skid: u16) -> Self {
        Self { skid, ..Self::default() }
    }

    /// Requests the interrupt for an overflow, and for the one that was held for it.
    pub fn request(&mut self, slot: usize) {
        self.release();
        self.send(slot);
    }

    /// Keeps an overflow back until the next, unless it is itself the next.
    pub fn hold(&mut self, slot: usize) {
        match self.held {
            Some(_) => self.request(slot),
            None => self.held = Some(Held { slot, left: HOLD }),
        }
    }

    /// The amount after which the counter's held overflow interrupts.
    pub fn held_for(&self, slot: usize) -> Option<u64> {
        self.held.filter(|held| held.slot == slot).map(|held| held.left)
    }

    pub fn count(&mut self, slot: usize, amount: u64) {
        match &mut self.held {
            Some(held) if held.slot == slot && held.left > amount => held.left -= amount,
            Some(held) if held.slot == slot => self.release(),
            _ => {}
        }
    }

    /// A counter that has stopped would hold its overflow for ever.
    pub fn release_unless_in(&mut self, running: Slots) {
        if self.held.is_some_and(|held| !running.has(held.slot)) {
            self.release();
        }
    }

    /// A level-triggered request ends with its flag.
    pub fn cancel_unless_in(&mut self, flagged: Slots) {
        self.held = self.held.filter(|held| flagged.has(held.slot));
        self.skidding = self.skidding & flagged;
    }

    /// The counters whose overflow is held or skidding.
    pub fn in_flight(&self) -> Slots {
        self.skidding | self.held.map_or(Slots::NONE, |held| Slots::only(held.slot))
    }

    pub fn retire(&mut self) {
        for slot in self.skidding.iter() {
            self.skid_left[slot] -= 1;
            if self.skid_left[slot] == 0 {
                self.skidding = self.skidding - Slots::only(slot);
                self.raise(Slots::only(slot));
            }
        }
    }

    pub fn is_skidding(&self) -> bool {
        !self.skidding.is_empty()
    }

    pub fn raise(&mut self, causes: Slots) {
        self.raised = Some(self.raised.unwrap_or_default() | causes);
    }

    pub fn take(&mut self) -> Option<Slots> {
        mem::take(&mut self.raised)
    }

    fn release(&mut self) {
        if let Some(held) = self.held.take() {
            self.send(held.slot);
        }
    }

    fn send(&mut self, slot: usize) {
        if self.skid == 0 {
            self.raise(Slots::only(slot));
        } else if !self.skidding.has(slot) {
            self.skidding = self.skidding | Slots::only(slot);
            self.skid_left[slot] = self.skid;
        }
    }
}
