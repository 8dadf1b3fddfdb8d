//! What the registers hold, who may reach them, and how a count moves.
//!
//! Reserved bits and the bits of missing counters are dropped. A missing counter's own registers
//! are CONSTRAINED UNPREDICTABLE; here, as in KVM, they are UNDEFINED.

use fastrand::Rng;

use super::fields::{Defined, EventType, Pmcr, Pmuserenr};
use super::register::{Bits, Register, Role};
use super::{CHAIN, CPU_CYCLES, CYCLE_SLOT, LONG_WIDTH, SLOTS, SW_INCR};
use crate::counters::Slots;
use crate::{Family, Spec};

const LOW_HALF: u64 = u32::MAX as u64;
const SEL: u64 = 0x1f;
/// PMCR.D's divisor.
const DIVISOR: u128 = 64;

#[derive(Clone, Debug)]
pub struct Bank {
    is_v8: bool,
    defined: &'static Defined,
    /// The counters that exist.
    pub present: Slots,
    /// PMCEID: a bit for each of the first 64 events.
    pub events: u64,
    pub control: Pmcr,
    pub enabled: Slots,
    pub overflowed: Slots,
    pub interrupting: Slots,
    selected: usize,
    user_enable: Pmuserenr,
    pub types: [EventType; SLOTS],
    pub counts: [u64; SLOTS],
    /// The cycles that the divider has taken in since it last ticked.
    remainder: u128,
}

impl Bank {
    pub fn new(spec: &Spec) -> Self {
        let (is_v8, counters) = (spec.family() == Family::Armv8, spec.general_counters());
        Self {
            is_v8,
            defined: match (is_v8, spec.counter_width()) {
                (true, LONG_WIDTH) => &Defined::V8P5,
                (true, _) => &Defined::V8,
                (false, _) => &Defined::V7,
            },
            present: Slots::from_bits((1 << counters) - 1) | Slots::only(CYCLE_SLOT),
            events: 0,
            control: Pmcr::new().with_n(counters),
            enabled: Slots::NONE,
            overflowed: Slots::NONE,
            interrupting: Slots::NONE,
            selected: 0,
            user_enable: Pmuserenr::new(),
            types: [EventType::new(); _],
            counts: [0; _],
            remainder: 0,
        }
    }

    /// Fills all that is UNKNOWN after reset, which is everything but PMCR.E.
    pub fn randomize(&mut self, rng: &mut Rng) {
        self.write(Role::Control, Pmcr::from(rng.u64(..)).with_e(false).into());
        let sets = [Bits::Enabled, Bits::Overflowed, Bits::Interrupting].map(Role::Set);
        let counters = self.present.iter().flat_map(|slot| [Role::Count(slot), Role::Type(slot)]);
        for role in [Role::Select, Role::UserEnable].into_iter().chain(sets).chain(counters) {
            self.write(role, rng.u64(..));
        }
    }

    /// Starts a counter on cycles, at every level.
    pub fn count_cycles(&mut self, slot: usize, interrupts: bool) {
        let only = Slots::only(slot);
        self.write(Role::Type(slot), CPU_CYCLES.into());
        self.control = self.control.with_e(true).with_d(false).with_lc(self.is_v8);
        self.enabled = self.enabled | only;
        self.overflowed = self.overflowed - only;
        self.interrupting =
            if interrupts { self.interrupting | only } else { self.interrupting - only };
    }

    /// Whether PMUSERENR lets EL0 make this access.
    pub fn allows_el0(&self, register: Register, writes: bool) -> bool {
        let user = self.user_enable;
        match register.role() {
            _ if register.is_el1() => false,
            Role::UserEnable => !writes,
            _ if user.en() => true,
            Role::Increment => user.sw(),
            Role::Select => user.er(),
            Role::Count(CYCLE_SLOT) => user.cr() && !writes,
            Role::Count(_) | Role::SelectedCount => user.er() && !writes,
            _ => false,
        }
    }

    /// What an access reaches once PMSELR is applied, or else the event counter that is missing.
    pub fn resolve(&self, register: Register) -> Result<Role, usize> {
        let role = match register.role() {
            Role::SelectedCount if self.selected == CYCLE_SLOT => return Err(CYCLE_SLOT),
            Role::SelectedCount => Role::Count(self.selected),
            Role::SelectedType => Role::Type(self.selected),
            role => role,
        };
        match role {
            Role::Count(slot) | Role::Type(slot) if !self.present.has(slot) => Err(slot),
            role => Ok(role),
        }
    }

    /// Whether this version of the architecture has such an access.
    pub fn implements(&self, register: Register, writes: bool) -> bool {
        match register.role() {
            Role::Increment => writes,
            Role::Events(_) => !writes,
            Role::Machine => self.has_long_counters() && !writes,
            _ => self.is_v8 || !register.is_direct(),
        }
    }

    /// Whether it is a PMUv3p5.
    pub fn has_long_counters(&self) -> bool {
        self.defined.count == u64::MAX
    }

    pub fn read(&self, role: Role) -> u64 {
        match role {
            Role::Control => self.control.into(),
            Role::Set(bits) | Role::Clear(bits) => match bits {
                Bits::Enabled => self.enabled.bits().into(),
                Bits::Overflowed => self.overflowed.bits().into(),
                Bits::Interrupting => self.interrupting.bits().into(),
            },
            Role::Select => self.selected as u64,
            Role::Events(half) => self.events >> (32 * half) & LOW_HALF,
            Role::UserEnable => self.user_enable.into(),
            Role::Count(slot) => self.counts[slot],
            Role::Type(slot) => self.types[slot].into(),
            Role::Increment | Role::Machine | Role::SelectedCount | Role::SelectedType => 0,
        }
    }

    /// A software increment is not a change of state but an event, and is left to the caller.
    pub fn write(&mut self, role: Role, value: u64) {
        let named = Slots::from_bits(value) & self.present;
        let value = value & !self.reserved(role);
        match role {
            Role::Control => {
                for slot in self.loaded_by(role, value).iter() {
                    self.write(Role::Count(slot), 0);
                }
                let written = Pmcr::from(value & self.defined.control);
                self.control = written.with_p(false).with_c(false).with_n(self.control.n());
            }
            Role::Set(bits) => *self.set(bits) = *self.set(bits) | named,
            Role::Clear(bits) => *self.set(bits) = *self.set(bits) - named,
            Role::Select => self.selected = (value & SEL) as usize,
            Role::UserEnable => self.user_enable = value.into(),
            Role::Count(CYCLE_SLOT) => {
                self.counts[CYCLE_SLOT] = value & self.defined.cycles;
                self.remainder = 0;
            }
            Role::Count(slot) => self.counts[slot] = value & self.defined.count,
            Role::Type(CYCLE_SLOT) => self.types[CYCLE_SLOT] = (value & self.defined.filter).into(),
            Role::Type(slot) => self.types[slot] = value.into(),
            Role::Increment | Role::Events(_) | Role::Machine => {}
            Role::SelectedCount | Role::SelectedType => {}
        }
    }

    /// The bits that a write should leave 0. PMCCFILTR is often written as if it had an event.
    pub fn reserved(&self, role: Role) -> u64 {
        match role {
            Role::Control => !(self.defined.control | Pmcr::READ_ONLY),
            Role::Select => !SEL,
            Role::UserEnable => !self.defined.user_enable,
            Role::Type(_) => !(self.defined.filter | self.defined.event),
            _ => 0,
        }
    }

    /// The counters whose count a write sets.
    pub fn loaded_by(&self, role: Role, value: u64) -> Slots {
        let (control, cycle) = (Pmcr::from(value), Slots::only(CYCLE_SLOT));
        let when = |condition, slots| if condition { slots } else { Slots::NONE };
        match role {
            Role::Count(slot) => Slots::only(slot),
            Role::Control => when(control.p(), self.present - cycle) | when(control.c(), cycle),
            _ => Slots::NONE,
        }
    }

    /// The counters that both their own bit and PMCR.E enable.
    pub fn started(&self) -> Slots {
        if self.control.e() { self.enabled } else { Slots::NONE }
    }

    /// The counters whose overflow asks for the interrupt.
    pub fn requesting(&self) -> Slots {
        self.overflowed & self.interrupting
    }

    pub fn event(&self, slot: usize) -> u16 {
        if slot == CYCLE_SLOT { CPU_CYCLES } else { self.types[slot].event() }
    }

    /// The events that need no clock, as bits of PMCEID.
    pub fn own_events(&self) -> u64 {
        1 << SW_INCR | u64::from(self.is_v8) << CHAIN
    }

    /// Whether the counter's event is in `events`, a set like PMCEID.
    pub fn has_event_in(&self, slot: usize, events: u64) -> bool {
        events.checked_shr(self.event(slot).into()).is_some_and(|rest| rest & 1 == 1)
    }

    /// The odd counter that is counting the overflows of the even one in `slot`. With PMCR.LP,
    /// there is no CHAIN event.
    pub fn chained_to(&self, slot: usize) -> Option<usize> {
        let is_even = self.is_v8 && !self.control.lp() && slot.is_multiple_of(2);
        Some(slot + 1).filter(|&odd| is_even && self.started().has(odd) && self.event(odd) == CHAIN)
    }

    /// The number of events that make the counter overflow `times` times, at least once.
    pub fn until_overflow(&self, slot: usize, times: u128) -> u128 {
        let range = self.range(slot);
        let ticks = times * range - u128::from(self.counts[slot]) % range;
        if self.divides(slot) { ticks * DIVISOR - self.remainder } else { ticks }
    }

    /// Counts events, and returns how many times the counter overflowed.
    #[expect(clippy::cast_possible_truncation, reason = "counters wrap")]
    pub fn add(&mut self, slot: usize, amount: u64) -> u64 {
        let mut ticks = u128::from(amount);
        if self.divides(slot) {
            ticks += self.remainder;
            (ticks, self.remainder) = (ticks / DIVISOR, ticks % DIVISOR);
        }
        let (range, count) = (self.range(slot), u128::from(self.counts[slot]));
        // Whatever PMCR.LC and PMCR.LP say, a counter of 64 bits carries into its upper half.
        let kept = if slot == CYCLE_SLOT { self.defined.cycles } else { self.defined.count };
        self.counts[slot] = (count + ticks) as u64 & kept;
        (((count & (range - 1)) + ticks) >> range.ilog2()) as u64
    }

    /// The distance between a counter's overflows.
    fn range(&self, slot: usize) -> u128 {
        let is_long = if slot == CYCLE_SLOT { self.control.lc() } else { self.control.lp() };
        if is_long { 1 << 64 } else { 1 << 32 }
    }

    fn divides(&self, slot: usize) -> bool {
        slot == CYCLE_SLOT && self.control.d() && !self.control.lc()
    }

    fn set(&mut self, bits: Bits) -> &mut Slots {
        match bits {
            Bits::Enabled => &mut self.enabled,
            Bits::Overflowed => &mut self.overflowed,
            Bits::Interrupting => &mut self.interrupting,
        }
    }
}
