//! A timer on a vCPU's clock.
//!
//! It is set again only after its sample, so the guest gets to run however short the period is.

use super::clock::VcpuClock;
use crate::source::pacer::{Pacer, Spacing, Weight};

/// A series of points on a vCPU's clock.
pub(super) struct Timer {
    pacer: Pacer,
    /// Whether it also runs while the vCPU waits for a core.
    pub(super) is_wall_clock: bool,
}

impl Timer {
    pub(super) fn new(period_ns: u64, is_wall_clock: bool) -> Self {
        Self { pacer: Pacer::new(period_ns, fastrand::Rng::new()), is_wall_clock }
    }

    pub(super) fn period_ns(&self) -> u64 {
        self.pacer.period()
    }

    pub(super) fn restart(&mut self, clock: &VcpuClock<'_>, min_gap_ns: u64) {
        self.pacer.restart(self.now(clock), self.spacing(clock, min_gap_ns));
    }

    /// The time to its next point.
    pub(super) fn wait_ns(&self, clock: &VcpuClock<'_>) -> u64 {
        self.pacer.due().saturating_sub(self.now(clock))
    }

    /// `None` if no point has come: the alarm was another timer's, or the clock has stood still.
    pub(super) fn tick(&mut self, clock: &VcpuClock<'_>, min_gap_ns: u64) -> Option<Weight> {
        let (now, spacing) = (self.now(clock), self.spacing(clock, min_gap_ns));
        (self.wait_ns(clock) <= clock.precision_ns()).then(|| self.pacer.advance(now, spacing))
    }

    fn spacing(&self, clock: &VcpuClock<'_>, min_gap_ns: u64) -> Spacing {
        if self.is_wall_clock { Spacing::of(min_gap_ns) } else { clock.spacing(min_gap_ns) }
    }

    fn now(&self, clock: &VcpuClock<'_>) -> u64 {
        clock.times.own_ns + if self.is_wall_clock { clock.times.waiting_ns } else { 0 }
    }
}
