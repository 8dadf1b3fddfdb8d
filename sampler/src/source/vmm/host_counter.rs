//! A perf event of the host that counts for one vCPU.
//!
//! It is set again only after its sample, so the guest gets to run however short the period is.
//! Only a counter with a ring runs freely, since it does not stop the guest.

use std::io;

use tprof_machine::open_guest_ring;
use tprof_sys::{Kick, PerfEvent, Reading};

use super::clock::VcpuClock;
use crate::drain::EventTally;
use crate::event::{Event, Measure};
use crate::quartile::advance;
use crate::source::pacer::{Pacer, Spacing, Weight};

/// A counter overflows again after as many events as it was set for, so it is never set for less
/// than this part of a span.
const SHORTEST_SETTING: u64 = 16;

/// How fast a counter has lately counted.
#[derive(Default)]
struct Speed {
    /// The count and the vCPU's time at the last sample.
    last: [u64; 2],
    /// What was added to them, with less weight for what is older.
    recent: [u64; 2],
}

impl Speed {
    /// Takes the count and the time at a sample, and says how much is counted in `time_ns`.
    fn counts_in(&mut self, time_ns: u64, now: [u64; 2]) -> u64 {
        for ((last, recent), now) in self.last.iter_mut().zip(&mut self.recent).zip(now) {
            *recent = *recent - *recent / 8 + advance(last, now);
        }
        // The clock cannot time samples that follow each other closely, so those double the span.
        let [count, took_ns] = self.recent;
        count.saturating_mul(time_ns) / took_ns.max(time_ns / 2).max(1)
    }
}

pub(super) struct HostCounter {
    pub(super) event: PerfEvent,
    /// `None` if the host keeps the period.
    pacer: Option<Pacer>,
    /// `None` for a clock, which also counts while samples are taken.
    speed: Option<Speed>,
    last: Reading,
    /// The count as the pacer sees it: a clock's is without the overhead.
    count: u64,
    /// How much overhead has been taken off.
    overhead_ns: u64,
}

impl HostCounter {
    /// `perf` counts `event`.
    pub(super) fn new(perf: PerfEvent, kick: Kick, event: &Event, period: u64) -> io::Result<Self> {
        perf.kick_on_overflow(kick)?;
        Ok(Self::of(perf, event, Some(Pacer::new(period, fastrand::Rng::new()))))
    }

    pub(super) fn with_ring(event: &Event, period: u64) -> io::Result<Self> {
        let perf = open_guest_ring(event.counter, event.user, event.kernel, period)?;
        Ok(Self::of(perf, event, None))
    }

    fn of(perf: PerfEvent, event: &Event, pacer: Option<Pacer>) -> Self {
        let speed = (event.measure != Measure::Time).then(Speed::default);
        Self { event: perf, pacer, speed, last: Reading::default(), count: 0, overhead_ns: 0 }
    }

    /// Starts a span. [`Self::arm`] must follow before it is switched on.
    pub(super) fn restart(&mut self, min_gap_ns: u64) {
        if let Some(pacer) = &mut self.pacer {
            let min_gap = if self.speed.is_none() { min_gap_ns } else { 0 };
            pacer.restart(self.count, Spacing::of(min_gap));
        }
    }

    /// What was counted since the last call. For how long it had a counter goes to `tally`.
    pub(super) fn take_count(&mut self, clock: &VcpuClock<'_>, tally: &EventTally) -> u64 {
        let Some(now) = self.event.read() else { return 0 };
        let added = now.since(&std::mem::replace(&mut self.last, now));
        tally.enabled_ns.add(added.enabled_ns);
        tally.counting_ns.add(added.running_ns);
        let overhead_ns = advance(&mut self.overhead_ns, clock.times.overhead_ns);
        let added = added.count.saturating_sub(if self.speed.is_none() { overhead_ns } else { 0 });
        self.count += added;
        added
    }

    /// Follows an overflow, after [`Self::take_count`]. `None` if no sample is due yet.
    pub(super) fn tick(&mut self, clock: &VcpuClock<'_>, min_gap_ns: u64) -> Option<Weight> {
        let precision = if self.speed.is_none() { clock.precision_ns() } else { 0 };
        let pacer = self.pacer.as_mut().filter(|it| it.due() <= self.count + precision)?;
        let now = [self.count, clock.times.own_ns];
        let spacing = match &mut self.speed {
            Some(speed) => Spacing::of(speed.counts_in(min_gap_ns, now)),
            None => clock.spacing(min_gap_ns),
        };
        Some(pacer.advance(self.count, spacing))
    }

    /// Sets it to overflow at the next point.
    pub(super) fn arm(&self, clock: &VcpuClock<'_>) {
        let Some(pacer) = &self.pacer else { return };
        let wait = pacer.due().saturating_sub(self.count).max(pacer.span() / SHORTEST_SETTING);
        self.event.overflow_in(wait + if self.speed.is_none() { clock.entry_cost_ns() } else { 0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_is_too_fast_soon_gets_spans_that_last_as_long_as_the_least_gap() {
        let (mut speed, mut span, mut count) = (Speed::default(), 1, 0);
        for _ in 0..30 {
            count += span;
            // Three events a nanosecond.
            span = speed.counts_in(60_000, [count, count / 3]).max(1);
        }
        assert!(span.abs_diff(180_000) < 1000, "{span}");
    }
}
