//! The control and status registers, and the rules for reaching the counters through them.
//!
//! Reserved bits are dropped, not faulted on. Drivers depend on that: Linux acknowledges overflows
//! by writing a complemented mask.

use super::registers::*;
use super::{EVENTS, EXTENDED_COUNTERS, Generation};
use crate::Refusal;
use crate::counters::{Counters, Program, index_below, low_bits};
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

    pub fn rdpmc_slot(&self, ecx: u32) -> Option<usize> {
        index_below(ecx, self.count)
    }

    /// What the counter in `slot` does, if it is enabled.
    pub fn program(&self, slot: usize) -> Option<Program> {
        let select = *self.selects.get(slot)?;
        let selector = Selector::of(select.into());
        let enabled = select.en() && self.global_ctl & 1 << slot != 0;
        // The PMU's user is the host as far as it can tell, and its own guests are not counted.
        let counts_host = select.host_only() || !select.guest_only();
        let merged = self.generation >= Generation::Zen && selector.event_select() == MERGE;
        (enabled && counts_host && !merged).then(|| Program {
            event: selector.meaning(&EVENTS),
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
