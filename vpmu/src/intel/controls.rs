//! The control and status registers, and the rules for reaching the counters through them.

use std::ops::Range;

use super::Version::{self, V2, V3, V4};
use super::registers::*;
use super::{EVENTS, FIXED_EVENTS, MAX_GENERAL};
use crate::Refusal;
use crate::counters::{Counters, Program, SLOTS, index_below, low_bits};
use crate::event::Selector;

/// General counter n is in slot n, and the fixed ones follow the last that there could be.
const FIRST_FIXED_SLOT: usize = MAX_GENERAL as usize;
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
    selects: [PerfEvtSel; MAX_GENERAL as usize],
    fixed_ctrl: u64,
    global_ctrl: u64,
    status: GlobalStatus,
    debug: DebugCtl,
}

impl Controls {
    pub fn new(version: Version, general: u8) -> Self {
        Self {
            version,
            general,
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
        let within = |allowed: u64| (value & !allowed == 0).then_some(value).ok_or(Refusal::Fault);
        match self.decode(msr)? {
            // "Full-Width Writes to Performance Counter Registers": EDX is ignored, and the sign of
            // EAX fills the rest.
            Register::LegacyCounter(slot) => {
                counters.set(slot, ((value << 32).cast_signed() >> 32).cast_unsigned());
            }
            Register::FullWidthCounter(slot) if counters.fits(value) => counters.set(slot, value),
            Register::EventSelect(slot) => self.selects[slot] = within(self.select_bits())?.into(),
            Register::DebugCtl => self.debug = within(self.debug_bits())?.into(),
            Register::FixedCtrl => self.fixed_ctrl = within(self.fixed_ctrl_bits())?,
            Register::GlobalCtrl => self.global_ctrl = within(self.counter_bits())?,
            Register::StatusReset => {
                let cleared = within(self.status_bits().into())?;
                self.status = (self.status.into_bits() & !cleared).into();
            }
            Register::StatusSet => {
                let set = within(self.status_bits().with_cond_chgd(false).into())?;
                self.status = (self.status.into_bits() | set).into();
            }
            Register::FullWidthCounter(_)
            | Register::Capabilities
            | Register::GlobalStatus
            | Register::InUse => return Err(Refusal::Fault),
        }
        Ok(())
    }

    pub fn rdpmc_slot(&self, ecx: u32) -> Option<usize> {
        if ecx & RDPMC_FIXED == 0 {
            index_below(ecx, self.general)
        } else {
            self.fixed_slot(ecx & !RDPMC_FIXED)
        }
    }

    /// What the counter in `slot` does, if it is enabled.
    pub fn program(&self, slot: usize) -> Option<Program> {
        // A counter that doesn't exist can never have its global bit set.
        if self.global_ctrl & global_bit(slot) == 0 || self.status.ctr_frz() {
            return None;
        }
        if let Some(fixed) = slot.checked_sub(FIRST_FIXED_SLOT) {
            let ctrl = FixedCtrl::of(self.fixed_ctrl, fixed);
            return Some(Program {
                event: FIXED_EVENTS[fixed],
                user: ctrl.usr(),
                kernel: ctrl.os(),
                interrupts: ctrl.pmi(),
            });
        }
        let select = self.selects[slot];
        select.en().then(|| Program {
            event: Selector::of(select.into()).meaning(&EVENTS[..self.version.events().into()]),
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
        index_below(index, self.version.fixed_counters()).map(|fixed| FIRST_FIXED_SLOT + fixed)
    }

    /// A general counter is in use if it has an event, enabled or not; a fixed one if it has a ring.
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
        (0..self.version.fixed_counters())
            .fold(0, |bits, _| bits << FixedCtrl::BITS | u64::from(field))
    }

    fn counter_bits(&self) -> u64 {
        low_bits(self.general) | low_bits(self.version.fixed_counters()) << FIRST_FIXED_BIT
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

/// A counter's bit in the global registers.
fn global_bit(slot: usize) -> u64 {
    1 << slot.checked_sub(FIRST_FIXED_SLOT).map_or(slot, |fixed| FIRST_FIXED_BIT + fixed)
}
