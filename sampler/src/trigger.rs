//! The two things that can say "sample now" on a vCPU's thread: a timer and a host counter.
//!
//! Both wait for their sample, and are set again only after it. However short the period, their
//! spans are long enough for the guest to run. Only a counter with a ring runs freely, since it
//! stops nothing.

use std::io;

use tprof_machine::open_guest_ring;
use tprof_sys::{Kick, PerfEvent, Reading};

use crate::Event;
use crate::clock::VcpuClock;
use crate::event::Measure;
use crate::pacer::{Pacer, Spacing, Weight};
use crate::tally::EventTally;

/// A counter overflows again after as many events as it was set for, so it is never set for less
/// than this part of a span.
const SHORTEST_SETTING: u64 = 16;

/// A series of points on a vCPU's clock.
pub(crate) struct Timer {
    pacer: Pacer,
    /// Whether it also runs while the vCPU waits for a core.
    pub(crate) is_wall_clock: bool,
}

impl Timer {
    pub(crate) fn new(period_ns: u64, is_wall_clock: bool) -> Self {
        Self { pacer: Pacer::new(period_ns, fastrand::Rng::new()), is_wall_clock }
    }

    pub(crate) fn period_ns(&self) -> u64 {
        self.pacer.period()
    }

    pub(crate) fn restart(&mut self, clock: &VcpuClock<'_>, room_ns: u64) {
        self.pacer.restart(self.now(clock), self.spacing(clock, room_ns));
    }

    /// The time to its next point.
    pub(crate) fn wait_ns(&self, clock: &VcpuClock<'_>) -> u64 {
        self.pacer.due().saturating_sub(self.now(clock))
    }

    /// `None` if no point has come: the alarm was another timer's, or the clock has stood still.
    pub(crate) fn tick(&mut self, clock: &VcpuClock<'_>, room_ns: u64) -> Option<Weight> {
        let (now, spacing) = (self.now(clock), self.spacing(clock, room_ns));
        (self.wait_ns(clock) <= clock.precision_ns()).then(|| self.pacer.advance(now, spacing))
    }

    fn spacing(&self, clock: &VcpuClock<'_>, room_ns: u64) -> Spacing {
        if self.is_wall_clock { Spacing::of(room_ns) } else { clock.spacing(room_ns) }
    }

    fn now(&self, clock: &VcpuClock<'_>) -> u64 {
        clock.times.own_ns + if self.is_wall_clock { clock.times.waiting_ns } else { 0 }
    }
}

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
            *recent = *recent - *recent / 8 + now.saturating_sub(std::mem::replace(last, now));
        }
        // The clock cannot time samples that follow each other closely, so those double the span.
        let [count, took_ns] = self.recent;
        count.saturating_mul(time_ns) / took_ns.max(time_ns / 2).max(1)
    }
}

pub(crate) struct HostCounter {
    pub(crate) event: PerfEvent,
    /// `None` if the host keeps the period.
    pacer: Option<Pacer>,
    /// `None` for a clock, which also counts while samples are taken.
    speed: Option<Speed>,
    last: Reading,
    /// The count as the pacer sees it: a clock's is without the time of samples.
    count: u64,
    /// How much of that time has been taken off.
    sampling_ns: u64,
}

impl HostCounter {
    /// `perf` counts `event`.
    pub(crate) fn new(perf: PerfEvent, kick: Kick, event: &Event, period: u64) -> io::Result<Self> {
        perf.kick_on_overflow(kick)?;
        Ok(Self::of(perf, event, Some(Pacer::new(period, fastrand::Rng::new()))))
    }

    pub(crate) fn with_ring(event: &Event, period: u64) -> io::Result<Self> {
        let perf = open_guest_ring(event.counter, event.user, event.kernel, period)?;
        Ok(Self::of(perf, event, None))
    }

    fn of(perf: PerfEvent, event: &Event, pacer: Option<Pacer>) -> Self {
        let speed = (event.measure != Measure::Time).then(Speed::default);
        Self { event: perf, pacer, speed, last: Reading::default(), count: 0, sampling_ns: 0 }
    }

    /// Starts a span. [`Self::arm`] must follow before it is switched on.
    pub(crate) fn restart(&mut self, room_ns: u64) {
        if let Some(pacer) = &mut self.pacer {
            pacer.restart(self.count, Spacing::of(if self.speed.is_none() { room_ns } else { 0 }));
        }
    }

    /// What was counted since the last call. For how long it had a counter goes to `tally`.
    pub(crate) fn take_count(&mut self, clock: &VcpuClock<'_>, tally: &EventTally) -> u64 {
        let Some(now) = self.event.read() else { return 0 };
        let added = now.since(&std::mem::replace(&mut self.last, now));
        tally.enabled_ns.add(added.enabled_ns);
        tally.counting_ns.add(added.running_ns);
        let sampling_ns = clock.times.sampling_ns;
        let sampling_ns = sampling_ns - std::mem::replace(&mut self.sampling_ns, sampling_ns);
        let added = added.count.saturating_sub(if self.speed.is_none() { sampling_ns } else { 0 });
        self.count += added;
        added
    }

    /// Follows an overflow, after [`Self::take_count`]. `None` if no sample is due yet.
    pub(crate) fn tick(&mut self, clock: &VcpuClock<'_>, room_ns: u64) -> Option<Weight> {
        let precision = if self.speed.is_none() { clock.precision_ns() } else { 0 };
        let pacer = self.pacer.as_mut().filter(|it| it.due() <= self.count + precision)?;
        let now = [self.count, clock.times.own_ns];
        let spacing = match &mut self.speed {
            Some(speed) => Spacing::of(speed.counts_in(room_ns, now)),
            None => clock.spacing(room_ns),
        };
        Some(pacer.advance(self.count, spacing))
    }

    /// Has it overflow at the next point.
    pub(crate) fn arm(&self, clock: &VcpuClock<'_>) {
        let Some(pacer) = &self.pacer else { return };
        let wait = pacer.due().saturating_sub(self.count).max(pacer.span() / SHORTEST_SETTING);
        self.event.overflow_in(wait + if self.speed.is_none() { clock.way_in_ns() } else { 0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_counter_that_is_too_fast_soon_gets_spans_that_last_as_long_as_the_room() {
        let (mut speed, mut span, mut count) = (Speed::default(), 1, 0);
        for _ in 0..30 {
            count += span;
            // Three events a nanosecond.
            span = speed.counts_in(60_000, [count, count / 3]).max(1);
        }
        assert!(span.abs_diff(180_000) < 1000, "{span}");
    }
}
