//! The Arm ARM's rules for a driver, applied to what the PMU sees of it.
//!
//! The PMU never learns that its interrupt was taken. A flag that a handler leaves set shows in the
//! storm that follows: the handler runs again at once, and reads the flags or reloads the counter
//! again, with that flag still set.

use super::bank::Bank;
use super::register::{Bits, Register, Role};
use super::{CYCLE_SLOT, SLOTS, counter_in};
use crate::check::{ArmMistake as Mistake, Findings, Unset};
use crate::counters::Slots;

/// A handler may reload a counter before it clears the flag, and once more if the period is short.
const RELOADS: u8 = 3;
/// A handler may read the flags for each of 32 counters, and more than once.
const READS: u8 = 100;
/// Fewer are enough if the flag is still set when the run ends.
const READS_AT_END: u8 = 3;

/// The events that PMCEID has a bit for.
const COMMON_EVENTS: [std::ops::Range<u16>; 2] = [0..0x40, 0x4000..0x4040];

/// What the driver has done while a counter's flag asked for the interrupt.
#[derive(Clone, Copy, Debug, Default)]
struct PendingOverflow {
    reads: u8,
    reloads: u8,
    /// It saw the flag, and turned off the counter or its interrupt.
    silenced: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Checker {
    pub findings: Findings,
    /// The counters whose count, type and overflow flag no longer depend on the reset.
    counts: Slots,
    types: Slots,
    flags: Slots,
    pending: [PendingOverflow; SLOTS],
}

impl Checker {
    pub fn new(foreign: Slots) -> Self {
        Self { counts: foreign, types: foreign, flags: foreign, ..Self::default() }
    }

    #[expect(clippy::cast_possible_truncation, reason = "a slot is below SLOTS")]
    pub fn missing(&mut self, register: Register, slot: usize, bank: &Bank) {
        let (register, counter, n) = (register.index(), slot as u8, bank.control.n());
        self.findings.report(Mistake::Missing { register, counter, n });
    }

    pub fn read(&mut self, role: Role, requesting: Slots) {
        match role {
            Role::Count(slot) => self.counts = self.counts | Slots::only(slot),
            Role::Set(Bits::Overflowed) | Role::Clear(Bits::Overflowed) => {
                for slot in requesting.iter() {
                    self.count_while_pending(slot, |it| &mut it.reads);
                }
            }
            _ => {}
        }
    }

    /// Checks what was written, and the counters that run now.
    pub fn wrote(&mut self, register: Register, role: Role, value: u64, bank: &Bank) {
        let named = Slots::from_bits(value);
        let bits = value & bank.reserved(role);
        if bits != 0 {
            self.findings.report(Mistake::Reserved { register: register.index(), bits });
        }
        match role {
            Role::Type(slot) => self.types = self.types | Slots::only(slot),
            Role::Clear(Bits::Overflowed) => self.flags = self.flags | named,
            // Setting every bit is a way to find out which counters there are.
            Role::Set(_) | Role::Increment if (0..CYCLE_SLOT).any(|slot| !named.has(slot)) => {
                if let Some(slot) = (named - bank.present).first() {
                    self.missing(register, slot, bank);
                }
            }
            // A period that was negated in 64 bits loses nothing.
            Role::Count(..CYCLE_SLOT)
                if !bank.has_long_counters() && value >> 32 != 0 && !value >> 32 != 0 =>
            {
                let register = register.index();
                self.findings.report(Mistake::Truncated { register, written: value });
            }
            _ => {}
        }
        if role == Role::Set(Bits::Overflowed) {
            self.flags = self.flags | named;
        }
        self.counts = self.counts | bank.loaded_by(role, value);
        self.check_started(bank);
    }

    /// Follows a write's effect on the counters that were `requesting` the interrupt.
    pub fn handled(&mut self, loaded: Slots, requesting: Slots, before: &Bank, after: &Bank) {
        for slot in (before.overflowed - after.overflowed).iter() {
            self.pending[slot] = PendingOverflow::default();
        }
        let still_set = requesting & after.overflowed & self.flags;
        for slot in (still_set & loaded).iter() {
            self.count_while_pending(slot, |it| &mut it.reloads);
        }
        for slot in (still_set - (after.enabled & after.interrupting)).iter() {
            self.pending[slot].silenced |= self.pending[slot].reads > 0;
        }
    }

    pub fn disturbed(&mut self, register: Register, slot: usize) {
        let (register, counter) = (register.index(), counter_in(slot));
        self.findings.report(Mistake::Foreign { register, counter });
    }

    pub fn finish(&mut self) {
        let passed =
            |it: &PendingOverflow| it.silenced || it.reloads > 0 || it.reads >= READS_AT_END;
        if let Some(slot) = self.pending.iter().position(passed) {
            self.findings.report(Mistake::Unacknowledged(counter_in(slot)));
        }
    }

    fn count_while_pending(
        &mut self,
        slot: usize,
        tally: impl Fn(&mut PendingOverflow) -> &mut u8,
    ) {
        let pending = &mut self.pending[slot];
        *tally(pending) = tally(pending).saturating_add(1);
        if pending.reloads >= RELOADS || pending.reads >= READS {
            self.findings.report(Mistake::Unacknowledged(counter_in(slot)));
        }
    }

    fn check_started(&mut self, bank: &Bank) {
        let started = bank.started();
        for (unset, what) in [
            (started - self.counts, Unset::Count),
            (started - self.types, Unset::Type),
            ((started & bank.interrupting) - self.flags, Unset::Flag),
        ] {
            if let Some(slot) = unset.first() {
                self.findings.report(Mistake::Uninitialised(counter_in(slot), what));
            }
        }
        for slot in (started & self.types).iter().filter(|&slot| slot != CYCLE_SLOT) {
            let event = bank.event(slot);
            let is_common = COMMON_EVENTS.iter().any(|range| range.contains(&event));
            if is_common && !bank.has_event_in(slot, bank.events) {
                self.findings.report(Mistake::NotEnumerated(counter_in(slot), event));
            }
        }
    }
}
