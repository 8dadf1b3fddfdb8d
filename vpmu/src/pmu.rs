//! One CPU's PMU: counting and overflow, behind either vendor's registers.

use std::array;
use std::ops::Range;

use fastrand::Rng;

use crate::catalog::Register;
use crate::check::{Checker, Write};
use crate::controls::{Controls, State};
use crate::counters::{Counters, FIRST_FIXED_SLOT, Program, SLOTS, Slots};
use crate::interrupt::Line;
use crate::journal::Trace;
use crate::spec::Design;
use crate::{Activity, Counter, Entry, Event, Journal, Quirk, Spec, Vendor, intel};

/// How far from its overflow [`Quirk::ForeignOverflow`] puts the other agent's counter.
const FOREIGN_DISTANCE: Range<u64> = 100..1000;

/// Why an MSR access was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The MSR is outside [`Spec::msrs`].
    #[error("not a register of this PMU")]
    NotMine,
    /// Hardware would raise #GP. Nothing has changed.
    #[error("general-protection fault")]
    Fault,
}

/// A counter that is counting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Running {
    /// What it counts.
    pub event: Event,
    /// Whether it counts in rings 1 to 3.
    pub user: bool,
    /// Whether it counts in ring 0.
    pub kernel: bool,
    /// The amount, at least 1, that makes it interrupt; `None` if it never would.
    pub until_interrupt: Option<u64>,
}

/// One CPU's PMU. No method allocates, and no argument makes one panic.
///
/// Counts come from [`retire`](Self::retire) or from [`advance`](Self::advance). Call the latter
/// before each register access, so that what has happened so far is counted under the settings that
/// it happened under. Either, and a write, may raise the interrupt.
#[derive(Clone, Debug)]
pub struct Pmu {
    spec: Spec,
    controls: Controls,
    counters: Counters,
    /// `controls`, decoded, and the counters that really count.
    state: State,
    running: Slots,
    line: Line,
    /// The counters that the interrupt last taken was for.
    causes: Slots,

    rng: Rng,
    /// The counters that were running before the driver came, and that it has left alone.
    foreign: Slots,
    /// The counters whose reload will bring a late interrupt.
    late: Slots,
    /// Quirks act on the first overflow, so that even a short test meets them, and then by chance.
    has_overflowed: bool,

    journal: Journal,
    trace: Trace,
    checker: Checker,
    /// Which of Intel's architectural events the owner can count.
    countable: [bool; intel::EVENTS.len()],
}

impl Pmu {
    /// The PMU as it is after reset.
    pub fn new(spec: &Spec) -> Self {
        Self::for_cpu(spec, 0)
    }

    /// The PMU of one CPU among several, each of which has its own luck with the quirks.
    pub fn for_cpu(spec: &Spec, index: u8) -> Self {
        let mut rng = Rng::with_seed(spec.seed ^ u64::from(index).reverse_bits());
        let mut controls = Controls::new(spec);
        let mut counters = Counters::new(spec.counter_width());
        if spec.quirks.has(Quirk::JunkAtReset) {
            controls.scramble(&mut counters, &mut rng);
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
            line: Line::new(spec.skid),
            causes: Slots::NONE,
            rng,
            foreign: state.started,
            late: Slots::NONE,
            has_overflowed: false,
            journal: Journal::default(),
            trace: Trace::default(),
            checker: Checker::new(state.started, spec.vendor() == Vendor::Amd),
            countable: [true; _],
        };
        pmu.refresh();
        pmu
    }

    /// Tells the checker what [`Spec::edit_cpuid`] was told.
    pub fn limit_events(&mut self, countable: impl Fn(Event) -> bool) {
        self.countable = intel::EVENTS.map(|(_, event)| countable(event));
    }

    /// Chooses what [`take_entry`](Self::take_entry) gives.
    pub fn keep_journal(&mut self, journal: Journal) {
        self.journal = journal;
    }

    /// The next entry of the journal: activities in order, then findings. Only the latest
    /// activities are kept, so take them after every call. A finding is never dropped.
    pub fn take_entry(&mut self) -> Option<Entry> {
        match self.trace.pop() {
            Some(activity) => Some(Entry::Activity(activity)),
            None if self.journal.check => self.checker.take().map(Entry::Finding),
            None => None,
        }
    }

    /// RDMSR.
    pub fn read_msr(&mut self, msr: u32) -> Result<u64, Refusal> {
        let result = self.admit(msr, 0).and_then(|()| self.controls.read(&self.counters, msr));
        self.record(Activity::Read { register: msr, value: result.ok() });
        result
    }

    /// WRMSR.
    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), Refusal> {
        let result = self.admit(msr, value);
        let result = result.and_then(|()| self.controls.write(&mut self.counters, msr, value));
        self.record(Activity::Write { register: msr, value, faulted: result.is_err() });
        result.map(|()| self.follow_write(Register(msr), value))
    }

    /// RDPMC; `None` is #GP. The caller checks the privilege level and CR4.PCE.
    pub fn rdpmc(&mut self, ecx: u32) -> Option<u64> {
        let value = self.read_counter(ecx);
        self.record(Activity::ReadCounter { selector: ecx, value });
        self.checker.read_counter(ecx, self.controls.rdpmc_slot(ecx));
        value
    }

    /// What [`rdpmc`](Self::rdpmc) would give, with nothing put in the journal.
    pub fn read_counter(&self, ecx: u32) -> Option<u64> {
        let slot = self.controls.rdpmc_slot(ecx).filter(|_| !self.has(Quirk::FaultingRegisters));
        slot.map(|slot| self.counters.get(slot))
    }

    /// The counters that count now: the general ones in order, then the fixed ones.
    pub fn running(&self) -> impl Iterator<Item = Running> {
        self.running.iter().filter_map(|slot| self.running_in(slot))
    }

    /// Whether [`retire`](Self::retire) has anything to do: a counter runs, or an interrupt skids.
    #[inline]
    pub fn is_counting(&self) -> bool {
        !self.running.is_empty() || self.line.is_skidding()
    }

    /// Adds to each running counter the `amount` of its event that has happened.
    ///
    /// The amounts cover one stretch of time, so all of them count, even if an overflow among them
    /// freezes the PMU.
    pub fn advance(&mut self, mut amount: impl FnMut(&Running) -> u64) {
        let amounts: [_; SLOTS] =
            array::from_fn(|slot| self.running_in(slot).map_or(0, |running| amount(&running)));
        self.count(|slot, _| amounts[slot]);
    }

    /// One instruction has retired, in `user` mode or in ring 0. Adds 1 to each running counter of
    /// that ring whose event it `is`.
    pub fn retire(&mut self, user: bool, is: impl Fn(Event) -> bool) {
        self.line.retire();
        self.count(|_, it| u64::from((if user { it.user } else { it.kernel }) && is(it.event)));
    }

    /// Whether the interrupt has been raised since the last call.
    #[inline]
    pub fn take_interrupt(&mut self) -> bool {
        self.line.take().inspect(|&causes| self.causes = causes).is_some()
    }

    /// What became of the interrupt just taken: it is lost if LVTPC is masked or the APIC off.
    pub fn note_delivery(&mut self, delivered: bool) {
        self.record(Activity::Interrupt { delivered });
        self.checker.interrupt(self.causes - self.foreign, delivered, &self.state);
    }

    /// Whether delivering the interrupt sets the mask bit in the local APIC's LVTPC.
    pub fn masks_on_delivery(&self) -> bool {
        self.spec.vendor() == Vendor::Intel
    }

    /// The run is over: what the driver has left undone becomes a finding.
    pub fn finish(&mut self) {
        self.checker.finish();
    }

    fn has(&self, quirk: Quirk) -> bool {
        self.spec.quirks.has(quirk)
    }

    fn record(&mut self, activity: Activity) {
        if self.journal.trace {
            self.trace.push(activity);
        }
    }

    /// Shows an access to the checker, and faults it if a quirk has taken the registers away.
    fn admit(&mut self, msr: u32, written: u64) -> Result<(), Refusal> {
        let absent = self.has(Quirk::ShortCpuid);
        let reserved = self.controls.reserved(&self.counters, msr).filter(|_| !absent);
        self.checker.access(Register(msr), written, reserved);
        if absent || self.has(Quirk::FaultingRegisters) {
            return self.controls.read(&self.counters, msr).and(Err(Refusal::Fault));
        }
        Ok(())
    }

    fn follow_write(&mut self, register: Register, value: u64) {
        let (before, after) = (self.state, self.controls.state());
        let write =
            Write { register, value, before: &before, after: &after, counters: &self.counters };
        self.checker.wrote(&write, |slot, event| {
            let mut architectural = intel::EVENTS.iter().zip(self.countable);
            let uncountable = architectural.any(|(&(_, it), countable)| it == event && !countable);
            !(can_hide(&self.spec, slot) && (uncountable || self.spec.hides(event)))
        });

        let reloaded = register.count_slot().map_or(Slots::NONE, Slots::only);
        let changed = Slots::matching(|slot| before.programs[slot] != after.programs[slot]);
        let disturbed = self.foreign & (reloaded | changed | (before.started - after.started));
        if let Some(slot) = disturbed.first() {
            self.checker.disturbed(register, slot);
            self.foreign = self.foreign - disturbed;
        }
        if !(self.late & reloaded).is_empty() {
            self.late = self.late - reloaded;
            self.line.raise(Slots::NONE);
        }
        self.refresh();
    }

    fn refresh(&mut self) {
        self.state = self.controls.state();
        let stuck = self.has(Quirk::StuckCounters);
        if stuck {
            self.counters = Counters::new(self.spec.counter_width());
        }
        let dead = stuck || self.state.frozen || self.has(Quirk::FaultingRegisters);
        let works = |slot, it: Program| !(can_hide(&self.spec, slot) && self.spec.hides(it.event));
        self.running = self.state.started
            & Slots::matching(|slot| {
                !dead && self.state.programs[slot].is_some_and(|it| works(slot, it))
            });
        self.line.release_unless_in(self.running);
    }

    fn running_in(&self, slot: usize) -> Option<Running> {
        let Program { event, user, kernel, interrupts } =
            self.state.programs[slot].filter(|_| self.running.has(slot))?;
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
            wrapped.iter().for_each(|slot| self.overflow(slot));
            self.refresh();
        }
    }

    fn overflow(&mut self, slot: usize) {
        self.record(Activity::Overflow(Counter::in_slot(slot)));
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
        if !std::mem::replace(&mut self.has_overflowed, true) || self.rng.u8(..4) == 0 {
            self.provoke(slot, interrupting & self.foreign);
        }
    }

    /// Sets up the interrupts that quirks send after one of the driver's own.
    fn provoke(&mut self, slot: usize, foreign: Slots) {
        if self.has(Quirk::LateNmi) {
            self.late = self.late | Slots::only(slot);
        }
        for slot in foreign.iter() {
            self.counters.set(slot, self.rng.u64(FOREIGN_DISTANCE).wrapping_neg());
        }
    }
}

/// Whether CPUID has a way to say that the counter in `slot` lacks an event.
fn can_hide(spec: &Spec, slot: usize) -> bool {
    matches!(spec.design(), Design::Intel(it) if slot < FIRST_FIXED_SLOT || it.lists_fixed_counters())
}
