//! What a model offers, for showing to people.

use crate::spec::Design;
use crate::{Event, Spec, intel};

/// The counters and events of a [`Spec`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Inventory {
    /// The number of general counters.
    pub general: u8,
    /// What each fixed counter counts.
    pub fixed: &'static [Event],
    /// The bits in every counter.
    pub width: u8,
    /// The named events, each with its unit mask and event select as they lie in the register.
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
        };
        Inventory { general: self.general_counters(), fixed, width: self.counter_width(), events }
    }
}
