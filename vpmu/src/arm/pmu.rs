//! One Arm CPU's PMU: the bank of registers, with the clock, the quirks and the journal around it.

use fastrand::Rng;

use super::bank::Bank;
use super::check::Checker;
use super::register::{Register, Role};
use super::{CYCLE_SLOT, SLOTS, SW_INCR, Undefined, codes, counter_in, meaning};
use crate::counters::Slots;
use crate::interrupt::InterruptLine;
use crate::journal::Trace;
use crate::quirk::{FOREIGN_DISTANCE, QuirkRng};
use crate::{Activity, Event, Quirk, Running, Spec};

#[derive(Clone, Debug)]
pub(crate) struct ArmPmu {
    spec: Spec,
    bank: Bank,
    /// The counters that the clock drives.
    pub running: Slots,
    /// An overflow sets its flag at once, but moves the level only after any hold and skid.
    pub line: InterruptLine,
    pub level: bool,
    quirk_rng: QuirkRng,
    /// The counters that were running before the driver came, and that it has left alone.
    foreign: Slots,
    pub trace: Trace,
    pub checker: Checker,
}

impl ArmPmu {
    pub fn new(spec: &Spec, mut rng: Rng) -> Self {
        let mut bank = Bank::new(spec);
        if spec.quirks.has(Quirk::JunkAtReset) {
            bank.randomize(&mut rng);
        }
        let last = usize::from(spec.general_counters().saturating_sub(1));
        let mut foreign = Slots::NONE;
        for (quirk, slot) in [(Quirk::FirmwareCounter, CYCLE_SLOT), (Quirk::ForeignOverflow, last)]
        {
            if spec.quirks.has(quirk) {
                bank.count_cycles(slot, quirk == Quirk::ForeignOverflow);
                bank.write(Role::Count(slot), rng.u64(1..1 << 24));
                foreign = foreign | Slots::only(slot);
            }
        }
        if !foreign.is_empty() {
            // Whoever set PMCR.E first made sure that no junk would run or interrupt.
            bank.enabled = foreign;
            bank.interrupting = bank.interrupting & foreign;
        }
        let mut pmu = Self {
            spec: spec.clone(),
            bank,
            running: Slots::NONE,
            line: InterruptLine::new(spec.skid),
            level: false,
            quirk_rng: QuirkRng::new(rng),
            foreign,
            trace: Trace::default(),
            checker: Checker::new(foreign),
        };
        pmu.limit_events(|_| true);
        pmu.refresh();
        pmu
    }

    pub fn limit_events(&mut self, countable: impl Fn(Event) -> bool) {
        let shown = |&&(_, event): &&(u64, Event)| countable(event) && !self.spec.hides(event);
        let codes = codes(self.spec.family()).iter().filter(shown);
        self.bank.events = codes.fold(self.bank.own_events(), |all, (code, _)| all | 1 << code);
    }

    pub fn read(&mut self, register: Register, at_el0: bool) -> Result<u64, Undefined> {
        let value = self.check_access(register, false, at_el0).map(|role| {
            self.checker.read(role, self.requesting());
            self.bank.read(role)
        });
        self.trace.push(Activity::Read { register: register.index().into(), value: value.ok() });
        value
    }

    pub fn write(&mut self, register: Register, value: u64, at_el0: bool) -> Result<(), Undefined> {
        let role = self.check_access(register, true, at_el0);
        let faulted = role.is_err();
        self.trace.push(Activity::Write { register: register.index().into(), value, faulted });
        let role = role?;

        let (before, requesting) = (self.bank.clone(), self.requesting());
        self.bank.write(role, value);
        self.checker.wrote(register, role, value, &self.bank);
        let loaded = self.bank.loaded_by(role, value);
        self.checker.handled(loaded, requesting, &before, &self.bank);
        let disturbed = self.foreign & (loaded | changed(&before, &self.bank));
        if let Some(slot) = disturbed.first() {
            self.checker.disturbed(register, slot);
            self.foreign = self.foreign - disturbed;
        }
        if role == Role::Increment && !self.has(Quirk::StuckCounters) {
            let incremented = (Slots::from_bits(value) & self.bank.started()).filter(|slot| {
                self.bank.event(slot) == SW_INCR && self.bank.types[slot].counts(at_el0)
            });
            self.count(incremented, |_| 1);
        }
        self.refresh();
        Ok(())
    }

    pub fn running_in(&self, slot: usize) -> Running {
        let interrupts =
            |&slot: &usize| self.bank.interrupting.has(slot) && !self.has(Quirk::NoInterrupts);
        let own = interrupts(&slot).then(|| self.bank.until_overflow(slot, 1));
        let chained = (self.bank.chained_to(slot).filter(interrupts))
            .map(|odd| self.bank.until_overflow(slot, self.bank.until_overflow(odd, 1)));
        let overflow = own.or(chained).map(|it| u64::try_from(it).unwrap_or(u64::MAX));
        Running {
            event: self.event(slot),
            user: self.bank.types[slot].counts(true),
            kernel: self.bank.types[slot].counts(false),
            until_interrupt: overflow.into_iter().chain(self.line.held_for(slot)).min(),
        }
    }

    pub fn advance(&mut self, mut amount: impl FnMut(&Running) -> u64) {
        let mut amounts = [0; SLOTS];
        for slot in self.running.iter() {
            amounts[slot] = amount(&self.running_in(slot));
        }
        self.count(self.running, |slot| amounts[slot]);
        self.update_level();
    }

    pub fn retire(&mut self, user: bool, is: impl Fn(Event) -> bool) {
        self.line.retire();
        let counts = |slot: usize| self.bank.types[slot].counts(user) && is(self.event(slot));
        self.count(self.running.filter(counts), |_| 1);
        self.update_level();
    }

    fn has(&self, quirk: Quirk) -> bool {
        self.spec.quirks.has(quirk)
    }

    fn event(&self, slot: usize) -> Event {
        meaning(self.spec.family(), self.bank.event(slot))
    }

    /// An access that PMUSERENR traps never reaches the PMU, and is not checked.
    fn check_access(
        &mut self,
        register: Register,
        writes: bool,
        at_el0: bool,
    ) -> Result<Role, Undefined> {
        if at_el0 && !self.bank.allows_el0(register, writes) {
            return Err(Undefined);
        }
        let role = self.bank.resolve(register).map_err(|slot| {
            self.checker.missing(register, slot, &self.bank);
            Undefined
        })?;
        let works = self.bank.implements(register, writes) && !self.has(Quirk::FaultingRegisters);
        works.then_some(role).ok_or(Undefined)
    }

    fn refresh(&mut self) {
        let stuck = self.has(Quirk::StuckCounters);
        if stuck {
            self.bank.counts.fill(0);
        }
        let is_broken = stuck || self.has(Quirk::FaultingRegisters);
        self.running = self.bank.started().filter(|slot| {
            let filter = self.bank.types[slot];
            !is_broken
                && (filter.counts(true) || filter.counts(false))
                && !self.bank.has_event_in(slot, self.bank.own_events())
                && !self.spec.hides(self.event(slot))
        });
        self.line.release_unless_in(self.running);
        self.line.cancel_unless_in(self.bank.overflowed);
        self.update_level();
    }

    /// The counters that hold the interrupt up, or would if PMCR.E were set.
    fn requesting(&self) -> Slots {
        if self.has(Quirk::NoInterrupts) {
            return Slots::NONE;
        }
        self.bank.requesting() - self.line.in_flight()
    }

    fn update_level(&mut self) {
        let level = self.bank.control.e() && !self.requesting().is_empty();
        match (std::mem::replace(&mut self.level, level), level) {
            (false, true) => self.trace.push(Activity::Interrupt { delivered: true }),
            (true, false) => self.trace.push(Activity::InterruptCleared),
            _ => {}
        }
    }

    /// Every amount is added before any overflow is acted on, since a quirk may then move a count.
    fn count(&mut self, slots: Slots, amount: impl Fn(usize) -> u64) {
        let mut wrapped = Slots::NONE;
        for slot in slots.iter() {
            self.line.count(slot, amount(slot));
            let overflows = self.bank.add(slot, amount(slot));
            if overflows == 0 {
                continue;
            }
            wrapped = wrapped | Slots::only(slot);
            if let Some(odd) = self.bank.chained_to(slot)
                && self.bank.add(odd, overflows) > 0
            {
                wrapped = wrapped | Slots::only(odd);
            }
        }
        for slot in wrapped.iter() {
            self.overflow(slot);
        }
    }

    fn overflow(&mut self, slot: usize) {
        self.trace.push(Activity::Overflow(counter_in(slot)));
        // A flag that is already set has made its request, which must not be taken back.
        let is_new = !self.bank.overflowed.has(slot);
        self.bank.overflowed = self.bank.overflowed | Slots::only(slot);
        let interrupting = self.bank.interrupting & self.bank.started();
        if !is_new || !interrupting.has(slot) || self.has(Quirk::NoInterrupts) {
            return;
        }
        let partners = interrupting - self.foreign - Slots::only(slot);
        // Only the clock can end a hold.
        if self.has(Quirk::MergedOverflows) && !partners.is_empty() && self.running.has(slot) {
            self.line.hold(slot);
        } else {
            self.line.request(slot);
        }
        if !self.foreign.has(slot) && self.quirk_rng.triggers() {
            for other in (interrupting & self.foreign).iter() {
                let distance = self.quirk_rng.rng.u64(FOREIGN_DISTANCE);
                self.bank.write(Role::Count(other), distance.wrapping_neg());
            }
        }
    }
}

/// The counters that a write has stopped or made to behave differently.
fn changed(before: &Bank, after: &Bank) -> Slots {
    let rate = |bank: &Bank| (bank.control.lc(), bank.control.d() && !bank.control.lc());
    before.started().filter(|slot| {
        !after.started().has(slot)
            || before.types[slot] != after.types[slot]
            || before.interrupting.has(slot) != after.interrupting.has(slot)
            || (slot == CYCLE_SLOT && rate(before) != rate(after))
            || (slot != CYCLE_SLOT && before.control.lp() != after.control.lp())
    })
}
