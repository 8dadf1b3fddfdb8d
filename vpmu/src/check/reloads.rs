//! Finds a handler that reloads a counter which has not overflowed, and so loses its count.
//!
//! A driver may also do that on purpose, as a watchdog's does to put its interrupt off. The mistake
//! is told by when it happens: once after an interrupt, before any sampling counter has got far,
//! and at no other time.

use super::Write;
use super::finding::Mistake;
use super::handler::MAX_REPEATS;
use crate::Counter;
use crate::counters::{Counters, SLOTS, Slots};

/// A handler is taken to have ended once a counter has run for this fraction of its period.
const HANDLER_FRACTION: u64 = 8;

#[derive(Clone, Copy, Debug, Default)]
struct History {
    /// What it was last loaded with, unless it has been stopped or reprogrammed since.
    loaded: Option<u64>,
    has_overflowed: bool,
    /// Its count at the last interrupt or load, whichever was later.
    mark: u64,
    early_reloads: u8,
    is_reloaded_on_purpose: bool,
}

#[derive(Clone, Debug, Default)]
pub struct EarlyReloads {
    counters: [History; SLOTS],
    /// The counters that have not been loaded since the last interrupt.
    untouched: Slots,
}

impl EarlyReloads {
    pub fn overflowed(&mut self, slot: usize) {
        self.counters[slot].has_overflowed = true;
    }

    pub fn delivered(&mut self, now: &Counters) {
        self.untouched = Slots::matching(|_| true);
        for (slot, history) in self.counters.iter_mut().enumerate() {
            history.mark = now.get(slot);
        }
    }

    pub fn wrote(&mut self, write: &Write) -> Option<Mistake> {
        let &Write { register, before, after, old_counters, counters, .. } = write;
        let Some(slot) = register.count_slot() else {
            let changed = before.enabled.filter(|it| before.programs[it] != after.programs[it]);
            for slot in changed.iter() {
                self.counters[slot].loaded = None;
            }
            return None;
        };
        let is_in_handler = self.untouched.has(slot) && !self.has_handler_ended(write);
        self.untouched = self.untouched - Slots::only(slot);

        let (it, count) = (&mut self.counters[slot], counters.get(slot));
        let is_early = !std::mem::take(&mut it.has_overflowed)
            && count > counters.max() / 2
            && it.loaded == Some(count)
            && old_counters.get(slot) != count
            && after.programs[slot].is_some_and(|program| program.interrupts);
        (it.loaded, it.mark) = (Some(count), count);
        it.is_reloaded_on_purpose |= is_early && !is_in_handler;
        it.early_reloads = it.early_reloads.saturating_add(is_early.into());
        (it.early_reloads >= MAX_REPEATS && !it.is_reloaded_on_purpose)
            .then_some(Mistake::EarlyReload(Counter::in_slot(slot)))
    }

    fn has_handler_ended(&self, &Write { after, old_counters: now, .. }: &Write) -> bool {
        let has_got_far = |slot: usize| {
            let History { loaded, mark, .. } = self.counters[slot];
            let period = loaded.map_or(u64::MAX, |count| now.max() - count);
            now.get(slot).wrapping_sub(mark) & now.max() > period / HANDLER_FRACTION
        };
        after.enabled.iter().any(has_got_far)
    }
}
