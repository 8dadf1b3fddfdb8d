//! One event on one vCPU: what counts it, and its totals.

use std::io;

use tprof_machine::{Cpu, Site, Statistic};
use tprof_sys::{Kick, PerfEvent};

use crate::clock::VcpuClock;
use crate::event::Measure;
use crate::source::Source;
use crate::tally::EventTally;
use crate::trigger::{HostCounter, Timer};

/// A counter is given up after this much running, and this many periods, without an overflow.
const PATIENCE_NS: u64 = 250_000_000;
const PATIENCE_PERIODS: u64 = 20;

/// What a vCPU was found doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum State {
    Running { user: bool },
    Idle,
    Vmm,
}

impl State {
    pub(crate) fn of(site: Site, cpu: &mut Cpu) -> Self {
        match site {
            Site::Vmm => Self::Vmm,
            Site::Guest if cpu.is_idle() => Self::Idle,
            Site::Guest => Self::Running { user: cpu.is_user() },
        }
    }
}

/// The counter is used if there is one, else the timer. What the VMM sees for itself needs neither.
pub(crate) struct Lane<'a> {
    pub(crate) source: &'a Source,
    pub(crate) tally: &'a EventTally,
    /// That of its counter.
    pub(crate) kick: Kick,
    pub(crate) counter: Option<HostCounter>,
    timer: Option<Timer>,
    /// With the value that it was last seen to have.
    statistic: Option<(Statistic, u64)>,
    /// For how long the counter should have counted, while it has not fired yet.
    silent_ns: u64,
}

impl<'a> Lane<'a> {
    /// Its counter is left to [`open_counters`].
    pub(crate) fn new(
        source: &'a Source,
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
    pub(crate) fn timer(&mut self) -> Option<&mut Timer> {
        self.timer.as_mut().filter(|_| self.counter.is_none())
    }

    /// Whether it kicks the vCPU for its samples.
    pub(crate) fn kicks(&self) -> bool {
        !self.has_ring()
            && (self.timer.is_some() || self.counter.is_some() && !self.source.counts_only)
    }

    /// `room_ns` is the time that the guest needs between two of its samples.
    pub(crate) fn switch(&mut self, on: bool, clock: &VcpuClock<'_>, room_ns: u64) {
        match (&mut self.counter, &mut self.timer) {
            (Some(counter), _) if on => {
                counter.restart(room_ns);
                counter.arm(clock);
                counter.event.switch(true);
            }
            (Some(counter), _) => counter.event.switch(false),
            (None, Some(timer)) => timer.restart(clock, room_ns),
            (None, None) => {}
        }
        self.collect(!on && !self.source.is_split_by_sampling(), clock);
    }

    /// Reads what counts by itself. Unless `keep` is set, that is left out of the total.
    pub(crate) fn collect(&mut self, keep: bool, clock: &VcpuClock<'_>) {
        let counted = match (&mut self.counter, &mut self.statistic) {
            (Some(counter), _) => counter.take_count(clock, self.tally),
            (_, Some((statistic, last))) => {
                let now = statistic.read().unwrap_or(*last);
                now.saturating_sub(std::mem::replace(last, now))
            }
            _ => 0,
        };
        self.tally.count.add(if keep { counted } else { 0 });
    }

    /// Whether its samples gather in the host's ring.
    pub(crate) fn has_ring(&self) -> bool {
        self.source.has_ring && self.counter.is_some()
    }

    /// Keeps the total fresh and the counter under watch, `ran_ns` of running after the last call.
    pub(crate) fn review(&mut self, state: State, ran_ns: u64, clock: &VcpuClock<'_>) {
        if !self.source.is_split_by_sampling() {
            self.collect(true, clock);
        }
        self.check_counter(state, ran_ns, clock);
    }

    /// Moves to the timer if the counter has turned out not to work, here or on another vCPU.
    fn check_counter(&mut self, state: State, elapsed_ns: u64, clock: &VcpuClock<'_>) {
        let (Some(_), Some(period)) = (&self.counter, self.source.timer_period) else { return };
        if state != State::Vmm && self.source.wants(state) {
            self.silent_ns += elapsed_ns;
        }
        if self.source.counts_only && self.tally.count.get() > 0 {
            self.source.counter_fires.get_or_init(|| true);
        }
        if self.silent_ns > PATIENCE_NS.max(period.saturating_mul(PATIENCE_PERIODS)) {
            self.source.counter_fires.get_or_init(|| false);
        }
        if self.source.counter_in_use().is_none() {
            self.counter = None;
            let tally = self.tally;
            [&tally.count, &tally.enabled_ns, &tally.counting_ns].iter().for_each(|it| it.clear());
            self.switch(true, clock, clock.room_ns());
        }
    }
}

/// Opens the hardware events as one group, so that they count the same stretches, and the software
/// ones as another. Events that don't fit together are opened apart, and the host multiplexes them.
/// So are those with a ring.
pub(crate) fn open_counters(lanes: &mut [Lane<'_>]) -> io::Result<()> {
    for Lane { source, counter, .. } in lanes.iter_mut().filter(|lane| lane.source.has_ring) {
        let open = |period| HostCounter::with_ring(&source.event, period);
        *counter = source.counter_period.map(open).transpose()?;
    }
    for is_software in [false, true] {
        let is_member = |lane: &&mut Lane<'_>| {
            lane.source.counter_period.is_some()
                && !lane.source.has_ring
                && lane.source.event.counter.is_software() == is_software
        };
        let members: Vec<_> = lanes.iter_mut().filter(is_member).collect();
        let events = members.iter().map(|lane| &lane.source.event);
        let counters: Vec<_> = events.map(|it| (it.counter, it.user, it.kernel)).collect();
        for (lane, perf) in members.into_iter().zip(PerfEvent::open_all(&counters)?) {
            let period = lane.source.counter_period.unwrap_or_default();
            lane.counter = Some(HostCounter::new(perf, lane.kick, &lane.source.event, period)?);
        }
    }
    Ok(())
}
