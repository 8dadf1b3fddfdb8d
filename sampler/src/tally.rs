//! One vCPU's running totals. Its thread writes them, and the drain thread reads them.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use tprof_profile::{EventTotals, Totals};

/// A total with one writer.
#[derive(Default)]
pub(crate) struct Total(AtomicU64);

impl Total {
    pub(crate) fn add(&self, amount: u64) {
        self.0.store(self.get().saturating_add(amount), Relaxed);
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
}

/// On a cache line of its own, so that vCPUs don't contend.
#[derive(Default)]
#[repr(align(64))]
pub(crate) struct Tally {
    pub(crate) running_ns: Total,
    pub(crate) idle_ns: Total,
    pub(crate) vmm_ns: Total,
    pub(crate) waiting_ns: Total,
    pub(crate) events: [EventTally; crate::MAX_EVENTS],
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
            for (sum, event) in sum.events.iter_mut().zip(&tally.events) {
                sum.count += event.count.get();
                sum.idle += event.idle.get();
                sum.lost += event.lost.get();
                sum.throttled += event.throttled.get();
            }
        }
        sum
    }
}
