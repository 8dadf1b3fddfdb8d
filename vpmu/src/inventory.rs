//! What a model offers, for showing to people.

use crate::spec::Design;
use crate::{Event, Spec, amd, intel};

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
        let (fixed, events): (&[_], &[_]) = match self.design() {
            Design::Intel(version) => (
                &intel::FIXED_EVENTS[..version.fixed_counters().into()],
                &intel::EVENTS[..version.events().into()],
            ),
            Design::Amd(_) => (&[], &amd::EVENTS),
        };
        Inventory { general: self.counters, fixed, width: self.width, events }
    }
}
