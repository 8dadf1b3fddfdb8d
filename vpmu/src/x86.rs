//! One x86 CPU's PMU: counting and overflow, behind either vendor's registers.

use fastrand::Rng;

use crate::catalog::Register;
use crate::check::{Checker, Write};
use crate::controls::{Controls, State};
use crate::counters::{Counters, FIRST_FIXED_SLOT, Program, SLOTS, Slots};
use crate::interrupt::InterruptLine;
use crate::journal::Trace;
use crate::model::Design;
use crate::quirk::{FOREIGN_DISTANCE, QuirkRng};
use crate::{Activity, Counter, Event, Quirk, Refusal, Running, Spec, Vendor, intel};

#[derive(Clone, Debug)]
pub(crate) struct X86Pmu {
    spec: Spec,
    controls: Controls,
    counters: Counters,
    /// `controls`, decoded, and the counters that really count.
    state: State,
    pub running: Slots,
    pub line: InterruptLine,
    /// The counters that the interrupt last taken was for.
    causes: Slots,

    quirk_rng: QuirkRng,
    /// The counters that were running before the driver came, and that it has left alone.
    foreign: Slots,
    /// The counters whose reload will bring a late interrupt.
    late: Slots,

    pub trace: Trace,
    pub checker: Checker,
    /// Which of Intel's architectural events the owner can count.
    countable: [bool; intel::EVENTS.len()],
}

impl X86Pmu {
    pub fn new(spec: &Spec, mut controls: Controls, mut rng: Rng) -> Self {
        let mut counters = Counters::new(spec.counter_width());
        if spec.quirks.has(Quirk::JunkAtReset) {
            controls.randomize(&mut counters, &mut rng);
        }
        let last = usize::from(spec.general_counters().saturating_sub(1));
        for (quirk, slot) in [(Quirk::FirmwareCounter, 0), (Quirk::ForeignOverflow, last)] {
            if spec.quirks.has(quirk) {
                controls.count_cycles(slot, quirk == Quirk::ForeignOverflow);
                counters.set(slot, rng.u64(1..1 << 24));
            }
        }
        let state = controls.state();
        let mut pmu = Self {
            spec: spec.clone(),
            controls,
            counters,
            state,
            running: Slots::NONE,
            line: InterruptLine::new(spec.skid),
            causes: Slots::NONE,
            quirk_rng: QuirkRng::new(rng),
            foreign: state.started,
            late: Slots::NONE,
            trace: Trace::default(),
            checker: Checker::new(state.started),
            countable: [true; _],
        };
        pmu.refresh();
        pmu
    }

    pub fn limit_events(&mut self, countable: impl Fn(Event) -> bool) {
        self.countable = intel::EVENTS.map(|(_, event)| countable(event));
    }

    pub fn read_msr(&mut self, msr: u32) -> Result<u64, Refusal> {
        let result =
            self.check_access(msr, None).and_then(|()| self.controls.read(&self.counters, msr));
        self.trace.push(Activity::Read { register: msr, value: result.ok() });
        result
    }

    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), Refusal> {
        let (result, counters) = (self.check_access(msr, Some(value)), self.counters.clone());
        let result = result.and_then(|()| self.controls.write(&mut self.counters, msr, value));
        self.trace.push(Activity::Write { register: msr, value, faulted: result.is_err() });
        result.map(|()| self.follow_write(Register(msr), value, &counters))
    }

    pub fn rdpmc(&mut self, ecx: u32) -> Option<u64> {
        let value = self.read_counter(ecx);
        self.trace.push(Activity::ReadCounter { selector: ecx, value });
        self.checker.read_counter(ecx, self.rdpmc_source(ecx).map(|(slot, _)| slot));
        value
    }

    pub fn read_counter(&self, ecx: u32) -> Option<u64> {
        if self.has(Quirk::FaultingRegisters) {
            return None;
        }
        self.rdpmc_source(ecx).map(|(slot, bits)| self.counters.get(slot) & bits)
    }

    /// The counter that RDPMC reads, and which of its bits.
    fn rdpmc_source(&self, ecx: u32) -> Option<(usize, u64)> {
        let (ecx, bits) = self.spec.rdpmc_read(ecx);
        Some((self.controls.rdpmc_slot(ecx)?, bits))
    }

    pub fn advance(&mut self, mut amount: impl FnMut(&Running) -> u64) {
        let mut amounts = [0; SLOTS];
        for slot in self.running.iter() {
            amounts[slot] = self.running_in(slot).map_or(0, |running| amount(&running));
        }
        self.count(|slot, _| amounts[slot]);
    }

    pub fn retire(&mut self, user: bool, is: impl Fn(Event) -> bool) {
        self.retire_many(user, |event| is(event).into());
    }

    /// While an interrupt skids, that is one instruction.
    pub fn retire_many(&mut self, user: bool, amount: impl Fn(Event) -> u64) {
        self.line.retire();
        let counts = |it: &Program| if user { it.user } else { it.kernel };
        self.count(|_, it| if counts(it) { amount(it.event) } else { 0 });
    }

    pub fn headroom(&self) -> u64 {
        let rooms = self.running.iter().map(|slot| {
            self.counters.until_overflow(slot).min(self.line.held_for(slot).unwrap_or(u64::MAX))
        });
        if self.line.is_skidding() { 1 } else { rooms.min().unwrap_or(u64::MAX) }
    }

    #[inline]
    pub fn take_interrupt(&mut self) -> bool {
        self.line.take().inspect(|&causes| self.causes = causes).is_some()
    }

    pub fn note_delivery(&mut self, delivered: bool) {
        self.trace.push(Activity::Interrupt { delivered });
        self.checker.interrupt(self.causes - self.foreign, delivered, &self.state, &self.counters);
    }

    pub fn masks_on_delivery(&self) -> bool {
        self.spec.vendor() == Vendor::Intel
    }

    fn has(&self, quirk: Quirk) -> bool {
        self.spec.quirks.has(quirk)
    }

    /// Shows an access to the checker, and faults it if a quirk has taken the registers away.
    fn check_access(&mut self, msr: u32, written: Option<u64>) -> Result<(), Refusal> {
        let absent = self.has(Quirk::ShortCpuid);
        let reserved = if absent { None } else { self.controls.reserved(&self.counters, msr) };
        self.checker.access(Register(msr), written, reserved);
        if absent || self.has(Quirk::FaultingRegisters) {
            return self.controls.read(&self.counters, msr).and(Err(Refusal::Fault));
        }
        Ok(())
    }

    fn follow_write(&mut self, register: Register, value: u64, old_counters: &Counters) {
        let reloaded = register.count_slot().map_or(Slots::NONE, Slots::only);
        // A handler's commonest write is a new count, which changes nothing else.
        let is_control = reloaded.is_empty();
        let (before, after) =
            (self.state, if is_control { self.controls.state() } else { self.state });
        let counters = &self.counters;
        let write =
            Write { register, value, before: &before, after: &after, old_counters, counters };
        self.checker.wrote(&write, |slot, event| {
            let mut architectural = intel::EVENTS.iter().zip(self.countable);
            let uncountable = architectural.any(|(&(_, it), countable)| it == event && !countable);
            !(can_hide(&self.spec, slot) && (uncountable || self.spec.hides(event)))
        });

        let changed = || Slots::matching(|slot| before.programs[slot] != after.programs[slot]);
        let disturbed = match self.foreign.is_empty() {
            true => Slots::NONE,
            false => self.foreign & (reloaded | changed() | (before.started - after.started)),
        };
        if let Some(slot) = disturbed.first() {
            self.checker.disturbed(register, slot);
            self.foreign = self.foreign - disturbed;
        }
        if !(self.late & reloaded).is_empty() {
            self.late = self.late - reloaded;
            self.line.raise(Slots::NONE);
        }
        if is_control || self.has(Quirk::StuckCounters) {
            self.refresh();
        }
    }

    fn refresh(&mut self) {
        self.state = self.controls.state();
        let stuck = self.has(Quirk::StuckCounters);
        if stuck {
            self.counters = Counters::new(self.spec.counter_width());
        }
        let is_broken = stuck || self.state.frozen || self.has(Quirk::FaultingRegisters);
        let works = |slot, it: Program| !(can_hide(&self.spec, slot) && self.spec.hides(it.event));
        self.running = self.state.started
            & Slots::matching(|slot| {
                !is_broken && self.state.programs[slot].is_some_and(|it| works(slot, it))
            });
        self.line.release_unless_in(self.running);
    }

    pub fn running_in(&self, slot: usize) -> Option<Running> {
        if !self.running.has(slot) {
            return None;
        }
        let Program { event, user, kernel, interrupts } = self.state.programs[slot]?;
        let interrupts = interrupts && !self.has(Quirk::NoInterrupts);
        let overflow = interrupts.then(|| self.counters.until_overflow(slot));
        let until_interrupt = overflow.into_iter().chain(self.line.held_for(slot)).min();
        Some(Running { event, user, kernel, until_interrupt })
    }

    fn count(&mut self, amount: impl Fn(usize, &Program) -> u64) {
        let mut wrapped = Slots::NONE;
        for slot in self.running.iter() {
            let amount = self.state.programs[slot].as_ref().map_or(0, |it| amount(slot, it));
            self.line.count(slot, amount);
            if self.counters.add(slot, amount) {
                wrapped = wrapped | Slots::only(slot);
            }
        }
        if !wrapped.is_empty() {
            for slot in wrapped.iter() {
                self.overflow(slot);
            }
            self.refresh();
        }
    }

    fn overflow(&mut self, slot: usize) {
        self.trace.push(Activity::Overflow(Counter::in_slot(slot)));
        let interrupting = self.state.interrupting();
        let interrupts = interrupting.has(slot) && !self.has(Quirk::NoInterrupts);
        self.controls.overflow(slot, interrupts);
        if !interrupts {
            return;
        }
        let partners = interrupting - self.foreign - Slots::only(slot);
        if self.has(Quirk::MergedOverflows) && !partners.is_empty() {
            self.line.hold(slot);
        } else {
            self.line.request(slot);
        }
        if self.foreign.has(slot) {
            return;
        }
        self.checker.overflowed(slot);
        if self.quirk_rng.triggers() {
            self.schedule_quirk_interrupts(slot, interrupting & self.foreign);
        }
    }

    /// Sets up the interrupts that quirks send after one of the driver's own.
    fn schedule_quirk_interrupts(&mut self, slot: usize, foreign: Slots) {
        if self.has(Quirk::LateNmi) {
            self.late = self.late | Slots::only(slot);
        }
        for slot in foreign.iter() {
            self.counters.set(slot, self.quirk_rng.rng.u64(FOREIGN_DISTANCE).wrapping_neg());
        }
    }
}

/// Whether CPUID has a way to say that the counter in `slot` lacks an event.
fn can_hide(spec: &Spec, slot: usize) -> bool {
    matches!(spec.design(), Design::Intel(it) if slot < FIRST_FIXED_SLOT || it.lists_fixed_counters())
}
