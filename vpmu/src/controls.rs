//! Either vendor's control registers, behind one set of methods.

use std::array;

use fastrand::Rng;

use crate::counters::{Counters, Program, SLOTS, Slots};
use crate::model::Design;
use crate::{Refusal, Spec, amd, intel};

#[derive(Clone, Debug)]
pub(crate) enum Controls {
    Intel(intel::Controls),
    Amd(amd::Controls),
}

/// Evaluates one expression for whichever vendor's registers these are.
macro_rules! either {
    ($controls:expr, $it:ident => $body:expr) => {
        match $controls {
            Controls::Intel($it) => $body,
            Controls::Amd($it) => $body,
        }
    };
}

/// What the registers say of every counter, decoded once for each change.
#[derive(Clone, Copy, Debug)]
pub(crate) struct State {
    /// For the counters in `enabled`.
    pub programs: [Option<Program>; SLOTS],
    /// The counters that their own register enables, in some ring.
    pub enabled: Slots,
    /// Those of them that global control lets run too.
    pub started: Slots,
    /// Whether an interrupt has frozen them all.
    pub frozen: bool,
    /// The counters whose overflow a status register shows.
    pub overflowed: Slots,
}

impl Controls {
    /// `None` for an Arm model.
    pub fn new(spec: &Spec) -> Option<Self> {
        let general = spec.general_counters();
        match spec.design() {
            Design::Intel(version) => {
                Some(Self::Intel(intel::Controls::new(version, general, spec.fixed_counters())))
            }
            Design::Amd(generation) => Some(Self::Amd(amd::Controls::new(generation, general))),
            Design::Armv8 | Design::Armv7 => None,
        }
    }

    pub fn read(&self, counters: &Counters, msr: u32) -> Result<u64, Refusal> {
        either!(self, it => it.read(counters, msr))
    }

    pub fn write(&mut self, counters: &mut Counters, msr: u32, value: u64) -> Result<(), Refusal> {
        either!(self, it => it.write(counters, msr, value))
    }

    pub fn rdpmc_slot(&self, ecx: u32) -> Option<usize> {
        either!(self, it => it.rdpmc_slot(ecx))
    }

    pub fn randomize(&mut self, counters: &mut Counters, rng: &mut Rng) {
        either!(self, it => it.randomize(counters, rng));
    }

    pub fn count_cycles(&mut self, slot: usize, interrupts: bool) {
        either!(self, it => it.count_cycles(slot, interrupts));
    }

    /// The bits that a write must leave 0, if the register exists.
    pub fn reserved(&self, counters: &Counters, msr: u32) -> Option<u64> {
        match self {
            Self::Intel(intel) => intel.reserved(counters, msr),
            Self::Amd(amd) => amd.reserved(msr),
        }
    }

    pub fn overflow(&mut self, slot: usize, interrupts: bool) {
        match self {
            Self::Intel(intel) => intel.overflow(slot, interrupts),
            Self::Amd(amd) => amd.overflow(slot),
        }
    }

    pub fn state(&self) -> State {
        let programs = array::from_fn(|slot| {
            either!(self, it => it.program(slot)).filter(|program| program.user || program.kernel)
        });
        let enabled = Slots::matching(|slot| programs[slot].is_some());
        State {
            programs,
            enabled,
            started: enabled & either!(self, it => it.allowed()),
            frozen: matches!(self, Self::Intel(intel) if intel.is_frozen()),
            overflowed: either!(self, it => it.overflowed()),
        }
    }
}

impl State {
    /// The started counters whose overflow would interrupt.
    pub fn interrupting(&self) -> Slots {
        self.started & Slots::matching(|slot| self.programs[slot].is_some_and(|it| it.interrupts))
    }
}
