//! What KVM adds to an event's source: rings of the guest's samples, and statistics.

use std::io;

use tprof_machine::{
    has_hardware_virtualization, open_guest_ring, ring_tells_mode, statistic_names,
};
use tprof_sys::{Counter, PerfEvent};

use crate::capture::Guest;
use crate::drain::EventTally;
use crate::error::Error;
use crate::event::Measure;
use crate::event_source::EventSource;

/// The host's timer is not throttled for the guest's sake, and a faster one would fill the ring.
const MIN_RING_PERIOD_NS: u64 = 50_000;

impl EventSource {
    /// Moves to the host's ring if the event can come from there. Returns a notice if it has to
    /// stop the guest after all, or if the host's clock stands in for it.
    pub(super) fn try_ring(&mut self, cpus: u8, guest: &Guest) -> Option<String> {
        let (counter, period) = match self.counter_period {
            Some(period) => (self.event.counter, period),
            None if self.event.measure == Measure::WallClock => return None,
            None => (Counter::CPU_CLOCK, self.timer_period?),
        };
        let open = |_| open_guest_ring(counter, self.event.user, self.event.kernel, period);
        let refusal = if !has_hardware_virtualization() {
            Some("without vmx or svm, perf cannot see into a guest".to_owned())
        } else if counter.is_software() && period < MIN_RING_PERIOD_NS {
            Some(format!("the host's ring needs a period of {MIN_RING_PERIOD_NS} ns or more"))
        } else {
            let rings: io::Result<Vec<_>> = (0..cpus).map(open).collect();
            match rings {
                Err(error) => Some(PerfEvent::explain(&error)),
                Ok(_) if ring_tells_mode() || guest.splits_modes_by_address() => None,
                // Finding that out takes the host's clock, which needs more rights than `cycles:u`.
                Ok(_) => Some(match PerfEvent::open(Counter::CPU_CLOCK, true, true) {
                    Err(error) => PerfEvent::explain(&error),
                    Ok(_) => "this host's perf cannot tell the guest's modes apart (Linux 6.7 can)"
                        .to_owned(),
                }),
            }
        };
        if let Some(why) = refusal {
            return Some(format!("each sample of {} stops the guest: {why}", self.event));
        }
        self.has_ring = true;
        self.counter_period.replace(period).is_none().then(|| {
            (self.event.counter, self.event.measure) = (counter, Measure::Time);
            format!("{} comes from the host's cpu-clock, for want of a counter", self.event)
        })
    }

    pub(super) fn check_statistic(&self) -> Result<(), Error> {
        let Some(name) = self.statistic() else { return Ok(()) };
        if !self.counts_only {
            return Err(self
                .refuse("KVM only keeps its total; use tprof-vmm count, with no --by".to_owned()));
        }
        if !(self.event.user && self.event.kernel) {
            return Err(self.refuse("KVM does not tell the modes apart".to_owned()));
        }
        let names = statistic_names().map_err(|error| self.refuse(error.to_string()))?;
        match names.iter().any(|known| known == name) {
            true => Ok(()),
            false => Err(self.refuse(format!("this KVM keeps only {}", names.join(", ")))),
        }
    }

    /// Counts an occurrence that the VMM has seen, and says whether it is to be sampled.
    pub(super) fn count_occurrence(&self, is_user: bool, tally: &EventTally) -> bool {
        let (Some(period), true) = (self.own_period, self.event.counts_in(is_user)) else {
            return false;
        };
        tally.count.add(1);
        !self.counts_only && tally.count.get().is_multiple_of(period)
    }
}
