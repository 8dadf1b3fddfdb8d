//! One CPU's PMU: counting and overflow, behind either vendor's registers.

use std::{array, mem};

use crate::counters::{Counters, Program, SLOTS};
use crate::spec::Design;
use crate::{Event, Spec, amd, intel};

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
    /// The amount, at least 1, that makes it overflow; `None` if that would not interrupt.
    pub until_interrupt: Option<u64>,
}

#[derive(Clone, Debug)]
enum Controls {
    Intel(intel::Controls),
    Amd(amd::Controls),
}

/// One CPU's PMU. No method allocates, and no argument makes one panic.
///
/// Call [`advance`](Self::advance) before each register access, so that what has happened so far
/// is counted under the settings that it happened under.
#[derive(Clone, Debug)]
pub struct Pmu {
    controls: Controls,
    counters: Counters,
    interrupt: bool,
}

impl Pmu {
    /// The PMU as it is after reset.
    pub fn new(spec: &Spec) -> Self {
        let controls = match spec.design() {
            Design::Intel(version) => Controls::Intel(intel::Controls::new(version, spec.counters)),
            Design::Amd(generation) => Controls::Amd(amd::Controls::new(generation, spec.counters)),
        };
        Self { controls, counters: Counters::new(spec.width), interrupt: false }
    }

    /// RDMSR.
    pub fn read_msr(&mut self, msr: u32) -> Result<u64, Refusal> {
        match &self.controls {
            Controls::Intel(intel) => intel.read(&self.counters, msr),
            Controls::Amd(amd) => amd.read(&self.counters, msr),
        }
    }

    /// WRMSR.
    pub fn write_msr(&mut self, msr: u32, value: u64) -> Result<(), Refusal> {
        match &mut self.controls {
            Controls::Intel(intel) => intel.write(&mut self.counters, msr, value),
            Controls::Amd(amd) => amd.write(&mut self.counters, msr, value),
        }
    }

    /// RDPMC; `None` is #GP. The caller checks the privilege level and CR4.PCE.
    pub fn read_counter(&self, ecx: u32) -> Option<u64> {
        let slot = match &self.controls {
            Controls::Intel(intel) => intel.rdpmc_slot(ecx),
            Controls::Amd(amd) => amd.rdpmc_slot(ecx),
        };
        slot.map(|slot| self.counters.get(slot))
    }

    /// The counters that count now: the general ones in order, then the fixed ones.
    pub fn running(&self) -> impl Iterator<Item = Running> {
        (0..SLOTS).filter_map(|slot| self.running_in(slot))
    }

    /// Adds to each running counter the `amount` of its event that has happened.
    ///
    /// The amounts cover one stretch of time, so all of them count, even if an overflow among them
    /// freezes the PMU.
    pub fn advance(&mut self, mut amount: impl FnMut(&Running) -> u64) {
        let steps: [_; SLOTS] = array::from_fn(|slot| {
            self.running_in(slot).map(|running| (amount(&running), running.until_interrupt))
        });
        for (slot, step) in steps.into_iter().enumerate() {
            if let Some((amount, until_interrupt)) = step
                && self.counters.add(slot, amount)
            {
                self.overflow(slot, until_interrupt.is_some());
            }
        }
    }

    /// Whether an overflow has asked for an interrupt since the last call.
    pub fn take_interrupt(&mut self) -> bool {
        mem::take(&mut self.interrupt)
    }

    /// Whether delivering the interrupt sets the mask bit in the local APIC's LVTPC.
    pub fn masks_on_delivery(&self) -> bool {
        matches!(self.controls, Controls::Intel(_))
    }

    fn running_in(&self, slot: usize) -> Option<Running> {
        let Program { event, user, kernel, interrupts } = match &self.controls {
            Controls::Intel(intel) => intel.program(slot),
            Controls::Amd(amd) => amd.program(slot),
        }?;
        let until_interrupt = interrupts.then(|| self.counters.until_overflow(slot));
        (user || kernel).then_some(Running { event, user, kernel, until_interrupt })
    }

    fn overflow(&mut self, slot: usize, interrupts: bool) {
        self.interrupt |= interrupts;
        match &mut self.controls {
            Controls::Intel(intel) => intel.overflow(slot, interrupts),
            Controls::Amd(amd) => amd.overflow(slot),
        }
    }
}
