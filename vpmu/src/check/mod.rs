//! The checker: the manuals' rules for a driver, applied to what the PMU sees of it.
//!
//! A driver is judged by what CPUID told it, not by what then went wrong: a fault from a register
//! that should have worked is the hardware's mistake. A write that faults changes nothing, so only
//! its own fault is reported.

mod arm;
mod finding;
mod handler;
mod reloads;
mod rules;

pub(crate) use arm::{ArmMistake, Unset};
pub use finding::Finding;
pub(crate) use finding::Findings;
use finding::Mistake;
use handler::{Acknowledgements, LostInterrupts};
use reloads::EarlyReloads;
pub use rules::Check;

use crate::catalog::{Register, Role};
use crate::controls::State;
use crate::counters::{Counters, Slots};
use crate::{Counter, Event};

/// The checker for x86. Arm's is beside its registers.
#[derive(Clone, Debug, Default)]
pub(crate) struct Checker {
    pub findings: Findings,
    /// The counters whose count the driver has written or read.
    known: Slots,
    /// The counters that have overflowed, and that the driver has not stopped since.
    expecting: Slots,
    /// Whether the driver has written a global register or read the status. One from before those
    /// registers does neither, and need not clear the status.
    must_acknowledge: bool,
    acknowledgements: Acknowledgements,
    lost_interrupts: LostInterrupts,
    early_reloads: EarlyReloads,
}

/// A write that was carried out.
pub(crate) struct Write<'a> {
    pub register: Register,
    pub value: u64,
    pub before: &'a State,
    pub after: &'a State,
    pub old_counters: &'a Counters,
    pub counters: &'a Counters,
}

impl Checker {
    pub fn new(foreign: Slots) -> Self {
        Self { known: foreign, ..Self::default() }
    }

    /// Any access, with the bits that it must not set; `reserved` is `None` if there is no such
    /// register. Registers that are not a counter's may be probed for.
    pub fn access(&mut self, register: Register, written: Option<u64>, reserved: Option<u64>) {
        let Some(reserved) = reserved else {
            if register.slot().is_some() {
                self.findings.report(Mistake::NoSuchRegister(register));
            }
            return;
        };
        // Even with a reserved bit, the driver did try to set the count.
        self.saw_count(register.count_slot());
        match reserved & written.unwrap_or(0) {
            0 if written.is_none() => self.must_acknowledge |= register.is_status(),
            0 => self.must_acknowledge |= register.role() == Some(Role::Global),
            bits => self.findings.report(Mistake::Reserved { register, bits }),
        }
    }

    /// RDPMC of the counter in `slot`, if there is one.
    pub fn read_counter(&mut self, selector: u32, slot: Option<usize>) {
        self.saw_count(slot);
        if slot.is_none() {
            self.findings.report(Mistake::NoSuchSelector(selector));
        }
    }

    pub fn wrote(&mut self, write: &Write, enumerated: impl Fn(usize, Event) -> bool) {
        let &Write { register, value, before, after, counters, .. } = write;
        if let Some(slot) = register.count_slot() {
            // With the upper half 0, the driver is relying on the sign's extension.
            let kept = counters.get(slot);
            if value > u32::MAX.into() && kept != value & counters.max() {
                self.findings.report(Mistake::Truncated { register, written: value, kept });
            }
        }
        if let Some(slot) = (after.started - self.known).first() {
            self.findings.report(Mistake::Uninitialised(Counter::in_slot(slot)));
        }
        for slot in after.started.iter() {
            if let Some(program) = after.programs[slot].filter(|it| !enumerated(slot, it.event)) {
                self.findings.report(Mistake::NotEnumerated(Counter::in_slot(slot), program.event));
            }
        }

        let reloaded = register.count_slot().map_or(Slots::NONE, Slots::only);
        self.expecting = (self.expecting & after.enabled) - (before.started - after.started);
        self.acknowledgements.wrote(reloaded, before, after);
        if let Some(mistake) = self.lost_interrupts.wrote(reloaded, before, after) {
            self.findings.report(mistake);
        }
        if let Some(mistake) = self.early_reloads.wrote(write) {
            self.findings.report(mistake);
        }
    }

    pub fn disturbed(&mut self, register: Register, slot: usize) {
        self.findings.report(Mistake::Foreign { register, counter: Counter::in_slot(slot) });
    }

    /// One of the driver's counters has asked for an interrupt.
    pub fn overflowed(&mut self, slot: usize) {
        self.expecting = self.expecting | Slots::only(slot);
        self.early_reloads.overflowed(slot);
    }

    /// An interrupt was delivered or lost, with the driver's counters that it was for.
    pub fn interrupt(&mut self, causes: Slots, delivered: bool, state: &State, now: &Counters) {
        let mistake = if delivered {
            self.lost_interrupts.delivered(causes);
            self.early_reloads.delivered(now);
            let mistake = self.acknowledgements.delivered(causes, state);
            if self.must_acknowledge { mistake } else { None }
        } else {
            self.lost_interrupts.lost(causes & self.expecting)
        };
        if let Some(mistake) = mistake {
            self.findings.report(mistake);
        }
    }

    pub fn finish(&mut self) {
        if self.must_acknowledge
            && let Some(mistake) = self.acknowledgements.finish()
        {
            self.findings.report(mistake);
        }
        if let Some(mistake) = self.lost_interrupts.finish() {
            self.findings.report(mistake);
        }
    }

    fn saw_count(&mut self, slot: Option<usize>) {
        self.known = self.known | slot.map_or(Slots::NONE, Slots::only);
    }
}
