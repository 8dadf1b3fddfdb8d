//! One vCPU's running totals. Its thread writes them, and the drain thread reads them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tprof_profile::{EventTotals, Totals};
use tprof_sys::Reading;

use crate::event::MAX_SOURCES;

/// A total with one writer.
#[derive(Default)]
pub(crate) struct Total(AtomicU64);

impl Total {
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().saturating_add(amount), Relaxed);
    }

    pub(crate) fn set(&self, amount: u64) {
        self.0.store(amount, Relaxed);
    }

    pub(crate) fn get(&self) -> u64 {
        self.0.load(Relaxed)
    }
}

#[derive(Default)]
pub(crate) struct EventTally {
    pub(crate) count: Total,
    pub(crate) idle: Total,
    pub(crate) lost: Total,
    pub(crate) throttled: Total,
    /// For how long a host event was to count, and for how much of that it had a counter.
    pub(crate) enabled_ns: Total,
    pub(crate) counting_ns: Total,
}

impl EventTally {
    /// The count, as if it had had a counter all the time.
    fn scaled_count(&self) -> u64 {
        let (enabled_ns, running_ns) = (self.enabled_ns.get(), self.counting_ns.get());
        Reading { count: self.count.get(), enabled_ns, running_ns }.scaled()
    }
}

/// On a cache line of its own, so that vCPUs don't contend.
#[repr(align(64))]
pub(crate) struct Tally {
    pub(crate) running_ns: Total,
    pub(crate) idle_ns: Total,
    pub(crate) vmm_ns: Total,
    pub(crate) waiting_ns: Total,
    pub(crate) sampling_ns: Total,
    /// The part of that by which single samples took far longer than usual.
    pub(crate) slow_sampling_ns: Total,
    /// The last `StealTime::slowdown`. The drain thread sets it.
    pub(crate) slowdown: Total,
    pub(crate) events: [EventTally; MAX_SOURCES],
}

impl Default for Tally {
    fn default() -> Self {
        let [running_ns, idle_ns, vmm_ns, waiting_ns, sampling_ns, slow_sampling_ns, slowdown] =
            Default::default();
        let events = std::array::from_fn(|_| EventTally::default());
        Self {
            running_ns,
            idle_ns,
            vmm_ns,
            waiting_ns,
            sampling_ns,
            slow_sampling_ns,
            slowdown,
            events,
        }
    }
}

impl Tally {
    /// The totals of the first `events` events over all of `tallies`.
    pub(crate) fn sum(tallies: &[Self], events: usize) -> Totals {
        let mut sum = Totals::default();
        sum.events.resize(events, EventTotals::default());
        for tally in tallies {
            sum.running_ns += tally.running_ns.get();
            sum.idle_ns += tally.idle_ns.get();
            sum.vmm_ns += tally.vmm_ns.get();
            sum.waiting_ns += tally.waiting_ns.get();
            sum.sampling_ns += tally.sampling_ns.get();
            for (sum, event) in sum.events.iter_mut().zip(&tally.events) {
                let count = event.scaled_count();
                sum.per_cpu.push(count);
                sum.count = sum.count.saturating_add(count);
                sum.idle += event.idle.get();
                sum.lost += event.lost.get();
                sum.throttled += event.throttled.get();
            }
        }
        for (index, event) in sum.events.iter_mut().enumerate() {
            let total = |of: fn(&EventTally) -> &Total| {
                tallies.iter().map(|tally| of(&tally.events[index]).get() as f64).sum::<f64>()
            };
            let part = total(|it| &it.counting_ns) / total(|it| &it.enabled_ns);
            // The two are not read at one instant.
            event.multiplexed = (part < 0.99).then_some(part);
        }
        sum
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_multiplexed_count_is_scaled_for_each_vcpu_and_marked() {
        let tallies = [Tally::default(), Tally::default()];
        for (tally, counting_ns) in tallies.iter().zip([25, 75]) {
            tally.events.iter().for_each(|event| event.count.add(300));
            tally.events[0].enabled_ns.add(100);
            tally.events[0].counting_ns.add(counting_ns);
        }
        let [shared, alone] = &Tally::sum(&tallies, 2).events[..] else { panic!() };
        assert_eq!((shared.count, &shared.per_cpu[..]), (1600, &[1200, 400][..]));
        assert_eq!((shared.multiplexed, alone.count, alone.multiplexed), (Some(0.5), 600, None));
    }
}
