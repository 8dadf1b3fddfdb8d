//! The control and status registers, and the rules for reaching the counters through them.
//!
//! Reserved bits are dropped, not faulted on. Drivers depend on that: Linux acknowledges overflows
//! by writing a complemented mask.

use fastrand::Rng;

use super::registers::*;
use super::{EXTENDED_COUNTERS, Generation};
use crate::Refusal;
use crate::counters::{Counters, Program, Slots, index_below, low_bits};
use crate::event::Selector;

/// Lends an odd counter's adder to the even one below it, for events that can happen more than 15
/// times in a cycle. It is not an event of its own.
const MERGE: u16 = 0xfff;

/// A register that the model has. Counter n is in slot n.
enum Register {
    Counter(usize),
    EventSelect(usize),
    GlobalStatus,
    GlobalCtl,
    StatusClr,
    StatusSet,
}

#[derive(Clone, Debug)]
pub struct Controls {
    generation: Generation,
    count: u8,
    selects: [PerfEvtSel; EXTENDED_COUNTERS as usize],
    global_ctl: u64,
    status: u64,
}

impl Controls {
    pub fn new(generation: Generation, count: u8) -> Self {
        Self {
            generation,
            count,
            selects: Default::default(),
            // Reset enables every counter here, so that a driver from before PerfMonV2 works.
            global_ctl: low_bits(count),
            status: 0,
        }
    }

    pub fn read(&self, counters: &Counters, msr: u32) -> Result<u64, Refusal> {
        Ok(match self.decode(msr)? {
            Register::Counter(slot) => counters.get(slot),
            Register::EventSelect(slot) => self.selects[slot].into(),
            Register::GlobalStatus => self.status,
            Register::GlobalCtl => self.global_ctl,
            Register::StatusClr | Register::StatusSet => 0,
        })
    }

    pub fn write(&mut self, counters: &mut Counters, msr: u32, value: u64) -> Result<(), Refusal> {
        let counter_bits = value & low_bits(self.count);
        match self.decode(msr)? {
            Register::Counter(slot) => counters.set(slot, value),
            Register::EventSelect(slot) => {
                self.selects[slot] = (value & PerfEvtSel::DEFINED).into()
            }
            Register::GlobalStatus => {}
            Register::GlobalCtl => self.global_ctl = counter_bits,
            Register::StatusClr => self.status &= !counter_bits,
            Register::StatusSet => self.status |= counter_bits,
        }
        Ok(())
    }

    /// The bits that a write must leave 0, if the register exists. A count's upper bits read as
    /// zero and the status registers' others are read-only, so either may be written with anything.
    pub fn reserved(&self, msr: u32) -> Option<u64> {
        Some(match self.decode(msr).ok()? {
            Register::EventSelect(_) => !PerfEvtSel::DEFINED,
            Register::GlobalCtl => !low_bits(self.count),
            _ => 0,
        })
    }

    /// Leaves what earlier software could have written, with every counter stopped.
    pub fn randomize(&mut self, counters: &mut Counters, rng: &mut Rng) {
        for slot in 0..self.count.into() {
            counters.set(slot, rng.u64(..));
            self.selects[slot] = PerfEvtSel::from(rng.u64(..) & PerfEvtSel::DEFINED).with_en(false);
        }
        if self.generation.has_perfmon_v2() {
            self.global_ctl = rng.u64(..) & low_bits(self.count);
            self.status = rng.u64(..) & low_bits(self.count);
        }
    }

    /// Starts a counter on cycles, in every ring.
    pub fn count_cycles(&mut self, slot: usize, interrupts: bool) {
        let cycles = PerfEvtSel::new().with_event_select(0x76).with_usr(true).with_os(true);
        self.selects[slot] = cycles.with_int(interrupts).with_en(true);
        self.global_ctl |= 1 << slot;
    }

    /// The counters that global control lets run.
    pub fn allowed(&self) -> Slots {
        Slots::matching(|slot| self.global_ctl & 1 << slot != 0)
    }

    /// The counters whose overflow a status register shows.
    pub fn overflowed(&self) -> Slots {
        Slots::matching(|slot| self.generation.has_perfmon_v2() && self.status & 1 << slot != 0)
    }

    pub fn rdpmc_slot(&self, ecx: u32) -> Option<usize> {
        index_below(ecx, self.count)
    }

    /// What the counter in `slot` does, if its own register enables it.
    pub fn program(&self, slot: usize) -> Option<Program> {
        let select = *self.selects.get(slot)?;
        let selector = Selector::of(select.into());
        // The PMU's user is the host as far as it can tell, and its own guests are not counted.
        let counts_host = select.host_only() || !select.guest_only();
        let merged = self.generation >= Generation::Zen && selector.event_select() == MERGE;
        (select.en() && counts_host && !merged).then(|| Program {
            event: selector.meaning(self.generation.codes()),
            user: select.usr(),
            kernel: select.os(),
            interrupts: select.int(),
        })
    }

    pub fn overflow(&mut self, slot: usize) {
        self.status |= 1 << slot;
    }

    fn decode(&self, msr: u32) -> Result<Register, Refusal> {
        if !MSRS.iter().any(|range| range.contains(&msr)) {
            return Err(Refusal::NotMine);
        }
        let select = |index| index_below(index, self.count).map(Register::EventSelect);
        let counter = |index| index_below(index, self.count).map(Register::Counter);
        let v2 = self.generation.has_perfmon_v2();
        match msr {
            _ if PERF_LEGACY_CTL.contains(&msr) => select(msr - PERF_LEGACY_CTL.start),
            _ if PERF_LEGACY_CTR.contains(&msr) => counter(msr - PERF_LEGACY_CTR.start),
            _ if PERF_CTL_AND_CTR.contains(&msr) && self.generation.has_extended(self.count) => {
                let offset = msr - PERF_CTL_AND_CTR.start;
                if offset.is_multiple_of(2) { select(offset / 2) } else { counter(offset / 2) }
            }
            PERF_CNTR_GLOBAL_STATUS if v2 => Some(Register::GlobalStatus),
            PERF_CNTR_GLOBAL_CTL if v2 => Some(Register::GlobalCtl),
            PERF_CNTR_GLOBAL_STATUS_CLR if v2 => Some(Register::StatusClr),
            PERF_CNTR_GLOBAL_STATUS_SET if v2 => Some(Register::StatusSet),
            _ => None,
        }
        .ok_or(Refusal::Fault)
    }
}
