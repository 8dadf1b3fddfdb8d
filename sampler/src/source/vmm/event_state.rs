//! One event on one vCPU: what counts it, and its totals.

use std::io;

use tprof_machine::{Cpu, Site, Statistic};
use tprof_sys::{Kick, PerfEvent};

use super::clock::{Timer, VcpuClock};
use super::host_counter::HostCounter;
use crate::drain::EventTally;
use crate::event::Measure;
use crate::event_source::{EventSource, VcpuState};
use crate::quartile::advance;

/// A counter is given up after this much running, and this many periods, without an overflow.
const MAX_SILENT_NS: u64 = 250_000_000;
const MAX_SILENT_PERIODS: u64 = 20;

impl VcpuState {
    pub(super) fn of(site: Site, cpu: &mut Cpu) -> Self {
        match site {
            Site::Vmm => Self::Vmm,
            Site::Guest if cpu.is_idle() => Self::Idle,
            Site::Guest => Self::Running { user: cpu.is_user() },
        }
    }
}

/// The counter is used if there is one, else the timer. Exits, probes and steps need neither.
pub(super) struct EventState<'a> {
    pub(super) source: &'a EventSource,
    pub(super) tally: &'a EventTally,
    /// That of its counter.
    pub(super) kick: Kick,
    pub(super) counter: Option<HostCounter>,
    timer: Option<Timer>,
    /// With the value that it was last seen to have.
    statistic: Option<(Statistic, u64)>,
    /// For how long the counter should have counted, while it has not fired yet.
    silent_ns: u64,
}

impl<'a> EventState<'a> {
    /// Its counter is left to [`open_counters`].
    pub(super) fn new(
        source: &'a EventSource,
        tally: &'a EventTally,
        kick: Kick,
        cpu: &Cpu,
    ) -> io::Result<Self> {
        let timer = source
            .timer_period
            .map(|it| Timer::new(it, source.event.measure == Measure::WallClock));
        let statistic = source.statistic().map(|name| Statistic::open(cpu, name)).transpose()?;
        let statistic = statistic.zip(Some(0));
        Ok(Self { source, tally, kick, counter: None, timer, statistic, silent_ns: 0 })
    }

    /// The timer, while that is what counts the event.
    pub(super) fn timer(&mut self) -> Option<&mut Timer> {
        if self.counter.is_some() { None } else { self.timer.as_mut() }
    }

    /// Whether it kicks the vCPU for its samples.
    pub(super) fn kicks(&self) -> bool {
        !self.has_ring()
            && (self.timer.is_some() || self.counter.is_some() && !self.source.counts_only)
    }

    /// `min_gap_ns` is the time that the guest needs between two of its samples.
    pub(super) fn switch(&mut self, on: bool, clock: &VcpuClock<'_>, min_gap_ns: u64) {
        match (&mut self.counter, &mut self.timer) {
            (Some(counter), _) if on => {
                counter.restart(min_gap_ns);
                counter.arm(clock);
                counter.event.switch(true);
            }
            (Some(counter), _) => counter.event.switch(false),
            (None, Some(timer)) => timer.restart(clock, min_gap_ns),
            (None, None) => {}
        }
        self.collect(!on && !self.source.is_split_by_sampling(), clock);
    }

    /// Reads the counter or statistic. Unless `keep` is set, that is left out of the total.
    pub(super) fn collect(&mut self, keep: bool, clock: &VcpuClock<'_>) {
        let counted = match (&mut self.counter, &mut self.statistic) {
            (Some(counter), _) => counter.take_count(clock, self.tally),
            (_, Some((statistic, last))) => {
                let now = statistic.read().unwrap_or(*last);
                advance(last, now)
            }
            _ => return,
        };
        self.tally.count.add(if keep { counted } else { 0 });
    }

    /// Whether its samples gather in the host's ring.
    pub(super) fn has_ring(&self) -> bool {
        self.source.has_ring && self.counter.is_some()
    }

    /// Updates the total and checks the counter, `ran_ns` of running after the last call.
    pub(super) fn update(&mut self, state: VcpuState, ran_ns: u64, clock: &VcpuClock<'_>) {
        if !self.source.is_split_by_sampling() {
            self.collect(true, clock);
        }
        self.check_counter(state, ran_ns, clock);
    }

    /// Moves to the timer if the counter has turned out not to work, here or on another vCPU.
    fn check_counter(&mut self, state: VcpuState, elapsed_ns: u64, clock: &VcpuClock<'_>) {
        let (Some(_), Some(period)) = (&self.counter, self.source.timer_period) else { return };
        if state != VcpuState::Vmm && self.source.wants(state) {
            self.silent_ns += elapsed_ns;
        }
        if self.source.counts_only && self.tally.count.get() > 0 {
            self.source.counter_fires.get_or_init(|| true);
        }
        if self.silent_ns > MAX_SILENT_NS.max(period.saturating_mul(MAX_SILENT_PERIODS)) {
            self.source.counter_fires.get_or_init(|| false);
        }
        if self.source.counter_in_use().is_none() {
            self.counter = None;
            let tally = self.tally;
            for total in [&tally.count, &tally.enabled_ns, &tally.counting_ns] {
                total.set(0);
            }
            self.switch(true, clock, clock.min_gap_ns());
        }
    }
}

/// Opens the hardware events as one group, so that they count the same intervals, and the software
/// ones as another. Events that don't fit together are opened apart, and the host multiplexes them.
/// So are those with a ring.
pub(super) fn open_counters(events: &mut [EventState<'_>]) -> io::Result<()> {
    for EventState { source, counter, .. } in events.iter_mut().filter(|it| it.source.has_ring) {
        let open = |period| HostCounter::with_ring(&source.event, period);
        *counter = source.counter_period.map(open).transpose()?;
    }
    for is_software in [false, true] {
        let is_member = |event: &&mut EventState<'_>| {
            event.source.counter_period.is_some()
                && !event.source.has_ring
                && event.source.event.counter.is_software() == is_software
        };
        let members: Vec<_> = events.iter_mut().filter(is_member).collect();
        let wanted = members.iter().map(|event| &event.source.event);
        let counters: Vec<_> = wanted.map(|it| (it.counter, it.user, it.kernel)).collect();
        for (event, perf) in members.into_iter().zip(PerfEvent::open_all(&counters)?) {
            let period = event.source.counter_period.unwrap_or_default();
            event.counter = Some(HostCounter::new(perf, event.kick, &event.source.event, period)?);
        }
    }
    Ok(())
}
