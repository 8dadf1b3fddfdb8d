//! The control and status registers, and the rules for reaching the counters through them.

use std::ops::Range;

use fastrand::Rng;

use super::Version::{self, V2, V3, V4};
use super::registers::*;
use super::{FIXED_EVENTS, MAX_GENERAL};
use crate::Refusal;
use crate::counters::{Counters, FIRST_FIXED_SLOT, Program, SLOTS, Slots, index_below, low_bits};
use crate::event::Selector;

const _: () = assert!(MAX_GENERAL as usize <= FIRST_FIXED_SLOT);
const _: () = assert!(FIRST_FIXED_SLOT + FIXED_EVENTS.len() <= SLOTS);

/// In RDPMC's ECX: the index is that of a fixed counter.
const RDPMC_FIXED: u32 = 1 << 30;

/// A register that the model has. Those of one counter carry its slot.
enum Register {
    LegacyCounter(usize),
    FullWidthCounter(usize),
    EventSelect(usize),
    DebugCtl,
    Capabilities,
    FixedCtrl,
    GlobalStatus,
    GlobalCtrl,
    StatusReset,
    StatusSet,
    InUse,
}

#[derive(Clone, Debug)]
pub struct Controls {
    version: Version,
    general: u8,
    fixed: u8,
    selects: [PerfEvtSel; MAX_GENERAL as usize],
    fixed_ctrl: u64,
    global_ctrl: u64,
    status: GlobalStatus,
    debug: DebugCtl,
}

impl Controls {
    pub fn new(version: Version, general: u8, fixed: u8) -> Self {
        Self {
            version,
            general,
            fixed,
            selects: Default::default(),
            fixed_ctrl: 0,
            // Reset enables the general counters here, so that a driver for version 1 works.
            global_ctrl: low_bits(general),
            status: GlobalStatus::new(),
            debug: DebugCtl::new(),
        }
    }

    pub fn read(&self, counters: &Counters, msr: u32) -> Result<u64, Refusal> {
        Ok(match self.decode(msr)? {
            Register::LegacyCounter(slot) | Register::FullWidthCounter(slot) => counters.get(slot),
            Register::EventSelect(slot) => self.selects[slot].into(),
            Register::DebugCtl => self.debug.into(),
            Register::Capabilities => {
                PerfCapabilities::new().with_smm_freeze(true).with_fw_write(true).into()
            }
            Register::FixedCtrl => self.fixed_ctrl,
            Register::GlobalStatus => self.status.into(),
            Register::GlobalCtrl => self.global_ctrl,
            Register::StatusReset | Register::StatusSet => 0,
            Register::InUse => self.in_use(),
        })
    }

    pub fn write(&mut self, counters: &mut Counters, msr: u32, value: u64) -> Result<(), Refusal> {
        let register = self.decode(msr)?;
        if self.reserved(counters, msr).is_some_and(|reserved| value & reserved != 0) {
            return Err(Refusal::Fault);
        }
        match register {
            // "Full-Width Writes to Performance Counter Registers": EDX is ignored, and the sign of
            // EAX fills the rest.
            Register::LegacyCounter(slot) => counters.set(slot, sign_extend(value)),
            Register::FullWidthCounter(slot) => counters.set(slot, value),
            Register::EventSelect(slot) => self.selects[slot] = value.into(),
            Register::DebugCtl => self.debug = value.into(),
            Register::FixedCtrl => self.fixed_ctrl = value,
            Register::GlobalCtrl => self.global_ctrl = value,
            Register::StatusReset => self.status = (self.status.into_bits() & !value).into(),
            Register::StatusSet => self.status = (self.status.into_bits() | value).into(),
            Register::Capabilities | Register::GlobalStatus | Register::InUse => {
                return Err(Refusal::Fault);
            }
        }
        Ok(())
    }

    /// The bits that a write must leave 0, if the register exists.
    pub fn reserved(&self, counters: &Counters, msr: u32) -> Option<u64> {
        Some(!match self.decode(msr).ok()? {
            Register::LegacyCounter(_) => u64::MAX,
            Register::FullWidthCounter(_) => counters.max(),
            Register::EventSelect(_) => self.select_bits(),
            Register::DebugCtl => self.debug_bits(),
            Register::FixedCtrl => self.fixed_ctrl_bits(),
            Register::GlobalCtrl => self.counter_bits(),
            Register::StatusReset => self.status_bits().into(),
            Register::StatusSet => self.status_bits().with_cond_chgd(false).into(),
            Register::Capabilities | Register::GlobalStatus | Register::InUse => 0,
        })
    }

    /// Leaves what earlier software could have written, with every counter stopped.
    pub fn randomize(&mut self, counters: &mut Counters, rng: &mut Rng) {
        for slot in 0..self.general.into() {
            let junk = rng.u64(..);
            counters.set(slot, if self.version >= V2 { junk } else { sign_extend(junk) });
            self.selects[slot] = PerfEvtSel::from(rng.u64(..) & self.select_bits()).with_en(false);
        }
        for fixed in 0..self.fixed.into() {
            counters.set(FIRST_FIXED_SLOT + fixed, rng.u64(..));
        }
        if self.version >= V2 {
            self.global_ctrl = rng.u64(..) & self.counter_bits();
            self.status.set_counters(rng.u64(..) & self.counter_bits());
        }
    }

    /// Starts a general counter on cycles, in every ring.
    pub fn count_cycles(&mut self, slot: usize, interrupts: bool) {
        let cycles = PerfEvtSel::new().with_event_select(0x3c).with_usr(true).with_os(true);
        self.selects[slot] = cycles.with_int(interrupts).with_en(true);
        self.global_ctrl |= global_bit(slot);
    }

    /// The counters that global control lets run.
    pub fn allowed(&self) -> Slots {
        Slots::matching(|slot| self.global_ctrl & global_bit(slot) != 0)
    }

    pub fn is_frozen(&self) -> bool {
        self.status.ctr_frz()
    }

    /// The counters whose overflow a status register shows.
    pub fn overflowed(&self) -> Slots {
        Slots::matching(|slot| self.version >= V2 && self.status.counters() & global_bit(slot) != 0)
    }

    pub fn rdpmc_slot(&self, ecx: u32) -> Option<usize> {
        if ecx & RDPMC_FIXED == 0 {
            index_below(ecx, self.general)
        } else {
            self.fixed_slot(ecx & !RDPMC_FIXED)
        }
    }

    /// What the counter in `slot` does, if its own register enables it.
    pub fn program(&self, slot: usize) -> Option<Program> {
        if let Some(fixed) = slot.checked_sub(FIRST_FIXED_SLOT) {
            let ctrl = FixedCtrl::of(self.fixed_ctrl, fixed);
            return (ctrl.usr() || ctrl.os()).then(|| Program {
                event: FIXED_EVENTS[fixed],
                user: ctrl.usr(),
                kernel: ctrl.os(),
                interrupts: ctrl.pmi(),
            });
        }
        let select = self.selects[slot];
        select.en().then(|| Program {
            event: Selector::of(select.into()).meaning(self.version.codes()),
            user: select.usr(),
            kernel: select.os(),
            interrupts: select.int(),
        })
    }

    /// Records an overflow, and applies "Freezing LBR and Performance Counters on PMI".
    pub fn overflow(&mut self, slot: usize, interrupts: bool) {
        self.status.set_counters(self.status.counters() | global_bit(slot));
        if !interrupts {
            return;
        }
        let streamlined = self.version >= V4;
        match (self.debug.freeze_perfmon_on_pmi(), streamlined) {
            (true, true) => self.status.set_ctr_frz(true),
            (true, false) => self.global_ctrl = 0,
            (false, _) => {}
        }
        match (self.debug.freeze_lbrs_on_pmi(), streamlined) {
            (true, true) => self.status.set_lbr_frz(true),
            (true, false) => self.debug.set_lbr(false),
            (false, _) => {}
        }
    }

    fn decode(&self, msr: u32) -> Result<Register, Refusal> {
        if !MSRS.iter().any(|range| range.contains(&msr)) {
            return Err(Refusal::NotMine);
        }
        let since = |version, register| (self.version >= version).then_some(register);
        let general = |block: Range<u32>| index_below(msr - block.start, self.general);
        let capable = self.version.has_capabilities();
        match msr {
            _ if IA32_PMC.contains(&msr) => general(IA32_PMC).map(Register::LegacyCounter),
            _ if IA32_A_PMC.contains(&msr) && capable => {
                general(IA32_A_PMC).map(Register::FullWidthCounter)
            }
            _ if IA32_PERFEVTSEL.contains(&msr) => {
                general(IA32_PERFEVTSEL).map(Register::EventSelect)
            }
            _ if IA32_FIXED_CTR.contains(&msr) => {
                self.fixed_slot(msr - IA32_FIXED_CTR.start).map(Register::FullWidthCounter)
            }
            IA32_DEBUGCTL => Some(Register::DebugCtl),
            IA32_PERF_CAPABILITIES if capable => Some(Register::Capabilities),
            IA32_FIXED_CTR_CTRL => since(V2, Register::FixedCtrl),
            IA32_PERF_GLOBAL_STATUS => since(V2, Register::GlobalStatus),
            IA32_PERF_GLOBAL_CTRL => since(V2, Register::GlobalCtrl),
            IA32_PERF_GLOBAL_STATUS_RESET => since(V2, Register::StatusReset),
            IA32_PERF_GLOBAL_STATUS_SET => since(V4, Register::StatusSet),
            IA32_PERF_GLOBAL_INUSE => since(V4, Register::InUse),
            _ => None,
        }
        .ok_or(Refusal::Fault)
    }

    fn fixed_slot(&self, index: u32) -> Option<usize> {
        index_below(index, self.fixed).map(|fixed| FIRST_FIXED_SLOT + fixed)
    }

    /// A general counter is in use if it has an event, enabled or not; a fixed one if it has a
    /// ring.
    fn in_use(&self) -> u64 {
        let general = self.selects.iter().map(|select| (select.event_select() != 0, select.int()));
        let fixed = (0..FIXED_EVENTS.len())
            .map(|fixed| FixedCtrl::of(self.fixed_ctrl, fixed))
            .map(|ctrl| (ctrl.os() || ctrl.usr(), ctrl.pmi()));
        general.chain(fixed).enumerate().fold(0, |bits, (slot, (used, interrupts))| {
            bits | if used { global_bit(slot) } else { 0 } | if interrupts { PMI_IN_USE } else { 0 }
        })
    }

    // The bits of each register that are not reserved in this model.

    fn select_bits(&self) -> u64 {
        PerfEvtSel::from_bits(!0).with_reserved(0).with_any_thread(self.version >= V3).into()
    }

    fn fixed_ctrl_bits(&self) -> u64 {
        let field = FixedCtrl::of(!0, 0).with_any_thread(self.version >= V3).into_bits();
        (0..self.fixed).fold(0, |bits, _| bits << FixedCtrl::BITS | u64::from(field))
    }

    fn counter_bits(&self) -> u64 {
        low_bits(self.general) | low_bits(self.fixed) << FIRST_FIXED_BIT
    }

    fn status_bits(&self) -> GlobalStatus {
        GlobalStatus::new()
            .with_counters(self.counter_bits())
            .with_cond_chgd(true)
            .with_ovf_buf(true)
            .with_ovf_uncore(self.version >= V3)
            .with_asci(self.version >= V4)
            .with_ctr_frz(self.version >= V4)
            .with_lbr_frz(self.version >= V4)
    }

    fn debug_bits(&self) -> u64 {
        DebugCtl::new()
            .with_lbr(true)
            .with_btf(true)
            .with_tr(true)
            .with_freeze_lbrs_on_pmi(self.version >= V2)
            .with_freeze_perfmon_on_pmi(self.version >= V2)
            .with_freeze_while_smm(self.version.has_capabilities())
            .into()
    }
}

fn sign_extend(low_half: u64) -> u64 {
    ((low_half << 32).cast_signed() >> 32).cast_unsigned()
}

/// A counter's bit in the global registers.
fn global_bit(slot: usize) -> u64 {
    1 << slot.checked_sub(FIRST_FIXED_SLOT).map_or(slot, |fixed| FIRST_FIXED_BIT + fixed)
}
