//! Chooses what counts each event on this host.

use std::io;
use std::sync::OnceLock;

use tprof_machine::{Counter, PerfEvent};
use tprof_profile as profile;

use crate::event::{Measure, Period};
use crate::{Error, Event};

const NS_PER_SECOND: u64 = 1_000_000_000;

/// Says why the host's PMU cannot count a guest's cycles for us, if it cannot.
pub fn check_host_pmu() -> Result<(), String> {
    PerfEvent::open(Counter::CYCLES, true, true)
        .map(drop)
        .map_err(|error| PerfEvent::explain(&error))
}

/// An event, and how all vCPUs count it.
pub(crate) struct Source {
    pub(crate) event: Event,
    /// The period on the host's counter, if that opens.
    pub(crate) counter_period: Option<u64>,
    /// The period on the timer, if time can stand in for the event.
    pub(crate) timer_period: Option<u64>,
    /// Whether the counter really fires: some hypervisors offer a PMU that doesn't.
    pub(crate) counter_fires: OnceLock<bool>,
}

impl Source {
    /// The default period gives `rate` samples a second of an event that happens once a cycle.
    /// Returns a notice too, if the user could have had a better source.
    pub(crate) fn choose(
        event: Event,
        rate: u32,
        clock_hz: u64,
    ) -> Result<(Self, Option<String>), Error> {
        let period = |per_second: u64| match event.period {
            Period::Scaled(scale) => (per_second / u64::from(rate) / scale).max(1),
            Period::Fixed(period) => period.get(),
        };
        let timer_period = (event.measure != Measure::Occurrences).then(|| period(NS_PER_SECOND));
        let native = period(if event.measure == Measure::Time { NS_PER_SECOND } else { clock_hz });
        let (counter_period, notice) =
            match PerfEvent::open(event.counter, event.user, event.kernel) {
                Ok(_) => (Some(native), None),
                Err(error) if timer_period.is_none() => {
                    return Err(Error::Uncountable {
                        event: event.name,
                        why: PerfEvent::explain(&error),
                    });
                }
                Err(error) => {
                    let curable = error.kind() == io::ErrorKind::PermissionDenied;
                    (
                        None,
                        curable.then(|| {
                            format!("{event} comes from a timer: {}", PerfEvent::explain(&error))
                        }),
                    )
                }
            };
        Ok((Self { event, counter_period, timer_period, counter_fires: OnceLock::new() }, notice))
    }

    /// The period on the host's counter, while that is what counts the event.
    pub(crate) fn counter_in_use(&self) -> Option<u64> {
        self.counter_period.filter(|_| self.counter_fires.get() != Some(&false))
    }

    pub(crate) fn record(&self) -> profile::Event {
        let name = self.event.to_string();
        let unit = if self.event.measure == Measure::Time { "ns" } else { "events" };
        match self.counter_in_use() {
            Some(period) if self.event.counter.is_software() => {
                profile::Event::new(name, profile::Source::Software, period, unit)
            }
            Some(period) => profile::Event::new(name, profile::Source::Hardware, period, unit),
            None => {
                let period = self.timer_period.unwrap_or_default();
                profile::Event::new(name, profile::Source::Timer, period, "ns")
            }
        }
    }
}
