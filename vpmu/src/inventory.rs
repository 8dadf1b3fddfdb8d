//! What a model offers, for showing to people.

use crate::model::Design;
use crate::{Event, Spec, arm, intel};

/// The counters and events of a [`Spec`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inventory {
    /// The number of general counters.
    pub general: u8,
    /// What each fixed counter counts. Arm's cycle counter is one.
    pub fixed: &'static [Event],
    /// The bits in every counter but `armv8`'s cycle counter, which has 64.
    pub width: u8,
    /// The named events, each with its unit mask and event select as they lie in the register, or
    /// with its number on Arm.
    pub events: &'static [(u64, Event)],
}

impl Spec {
    /// What this PMU offers a driver.
    pub fn inventory(&self) -> Inventory {
        let (fixed, events) = match self.design() {
            Design::Intel(version) => {
                (&intel::FIXED_EVENTS[..self.fixed_counters().into()], version.codes())
            }
            Design::Amd(generation) => (&[][..], generation.codes()),
            Design::Armv8 | Design::Armv7 => (&[Event::Cycles][..], arm::codes(self.family())),
        };
        Inventory { general: self.general_counters(), fixed, width: self.counter_width(), events }
    }
}
