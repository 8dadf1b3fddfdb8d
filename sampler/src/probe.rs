//! What runs on a vCPU's thread when it is kicked.

use std::io;

use tprof_machine::{Cpu, Kick, Kicks, Observer, Site, monotonic_ns};

use crate::capture::Capturer;
use crate::source::Source;
use crate::tally::{EventTally, Tally};
use crate::trigger::{HostCounter, Tick, Timer};
use crate::{Sampler, ring};

/// The period of the timer that splits the time, when no event has a timer to share.
const CENSUS_PERIOD_NS: u64 = 10_309_000;
/// A counter is given up after this much running, and this many periods, without an overflow.
const PATIENCE_NS: u64 = 250_000_000;
const PATIENCE_PERIODS: u64 = 20;
/// The most samples for one stay in the VMM; the rest count as lost.
const MAX_VMM_SAMPLES: u64 = 4096;

/// What a vCPU was found doing.
#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Running { user: bool },
    Idle,
    Vmm,
}

impl State {
    fn of(site: Site, cpu: &mut Cpu) -> Self {
        match site {
            Site::Vmm => Self::Vmm,
            Site::Guest if cpu.is_idle() => Self::Idle,
            Site::Guest => Self::Running { user: cpu.is_user() },
        }
    }
}

/// One event on one vCPU. The counter is used if there is one, else the timer.
struct Lane<'a> {
    source: &'a Source,
    tally: &'a EventTally,
    kick: Kick,
    counter: Option<HostCounter>,
    timer: Option<Timer>,
    /// For how long the counter should have counted, while it has not fired yet.
    silent_ns: u64,
}

impl Lane<'_> {
    fn switch(&mut self, on: bool) {
        match (&mut self.counter, &mut self.timer) {
            (Some(counter), _) => {
                counter.switch(on);
                self.tally.count.add(counter.take_count());
            }
            (None, Some(timer)) => timer.switch(on),
            (None, None) => {}
        }
    }

    fn wants(&self, state: State) -> bool {
        let event = &self.source.event;
        match state {
            State::Running { user } => event.counts_in(user),
            State::Vmm => event.user && event.kernel,
            State::Idle => false,
        }
    }

    /// Moves to the timer if the counter has turned out not to fire, here or on another vCPU.
    fn doubt_counter(&mut self, state: State, elapsed_ns: u64) {
        let (Some(_), Some(period)) = (&self.counter, self.source.timer_period) else { return };
        if state != State::Vmm && self.wants(state) {
            self.silent_ns += elapsed_ns;
        }
        if self.silent_ns > PATIENCE_NS.max(period.saturating_mul(PATIENCE_PERIODS)) {
            self.source.counter_fires.get_or_init(|| false);
        }
        if self.source.counter_in_use().is_none() {
            self.counter = None;
            self.switch(true);
        }
    }
}

/// Samples one vCPU.
pub struct Probe<'a> {
    sampler: &'a Sampler,
    tally: &'a Tally,
    capturer: Capturer<'a>,
    ring: ring::Writer,
    lanes: Vec<Lane<'a>>,
    /// Splits the time into running, idle and VMM. It is the first lane's timer if that is in use.
    census: Option<(Kick, Timer)>,
    on: bool,
}

impl<'a> Probe<'a> {
    pub(crate) fn new(
        sampler: &'a Sampler,
        tally: &'a Tally,
        ring: ring::Writer,
    ) -> io::Result<Self> {
        let mut kicks = Kick::spare();
        let mut lanes = Vec::new();
        for ((source, tally), kick) in sampler.sources.iter().zip(&tally.events).zip(&mut kicks) {
            let counter = source.counter_period.map(|it| HostCounter::new(kick, &source.event, it));
            let timer = source.timer_period.map(|period| Timer::new(kick, period));
            let (counter, timer) = (counter.transpose()?, timer.transpose()?);
            lanes.push(Lane { source, tally, kick, counter, timer, silent_ns: 0 });
        }
        let needs_census = lanes.iter().any(|lane| lane.counter.is_some());
        let census = kicks.next().filter(|_| needs_census);
        let census =
            census.map(|kick| Ok::<_, io::Error>((kick, Timer::new(kick, CENSUS_PERIOD_NS)?)));
        let capturer = Capturer::new(&sampler.guest, sampler.call_graph);
        let mut probe =
            Self { sampler, tally, capturer, ring, lanes, census: census.transpose()?, on: false };
        probe.switch(sampler.is_on());
        Ok(probe)
    }

    fn switch(&mut self, on: bool) {
        if std::mem::replace(&mut self.on, on) != on {
            self.lanes.iter_mut().for_each(|lane| lane.switch(on));
            self.census.iter_mut().for_each(|(_, timer)| timer.switch(on));
        }
    }

    fn split_time(&self, state: State, tick: &Tick) {
        match state {
            State::Idle => self.tally.idle_ns.add(tick.elapsed_ns),
            State::Vmm => self.tally.vmm_ns.add(tick.elapsed_ns),
            State::Running { .. } => {
                self.tally.running_ns.add(tick.elapsed_ns - tick.overdue_ns);
                self.tally.waiting_ns.add(tick.overdue_ns);
            }
        }
    }

    fn on_census(&mut self, now: u64, state: State) {
        let Some((_, timer)) = &mut self.census else { return };
        let Some(tick) = timer.tick(now) else { return };
        timer.set();
        self.split_time(state, &tick);
        let ran_ns = tick.elapsed_ns - tick.overdue_ns;
        self.lanes.iter_mut().for_each(|lane| lane.doubt_counter(state, ran_ns));
    }

    fn on_timer(&mut self, index: usize, now: u64, state: State, cpu: &mut Cpu) {
        let lane = &mut self.lanes[index];
        let Some(tick) = lane.timer.as_mut().and_then(|timer| timer.tick(now)) else { return };
        let (tally, wanted) = (lane.tally, lane.wants(state));
        if index == 0 && self.census.is_none() {
            self.split_time(state, &tick);
        }
        match state {
            State::Idle => tally.idle.add(1 + tick.missed),
            // The thread stayed in the VMM for the ticks that it missed.
            State::Vmm if wanted => {
                let samples = (1 + tick.missed).min(MAX_VMM_SAMPLES);
                (0..samples).for_each(|_| self.sample(index, now, state, cpu));
                tally.lost.add(1 + tick.missed - samples);
                tally.count.add(tick.elapsed_ns);
            }
            // A guest that misses ticks has no core, and is running nothing.
            State::Running { .. } if wanted => {
                self.sample(index, now, state, cpu);
                tally.count.add(tick.elapsed_ns - tick.overdue_ns);
            }
            _ => {}
        }
        let throttled = self.lanes[index].timer.as_mut().map_or(0, Timer::set);
        tally.throttled.add(if wanted { throttled } else { 0 });
    }

    fn on_overflow(&mut self, index: usize, now: u64, mut state: State, cpu: &mut Cpu) {
        let lane = &self.lanes[index];
        let (source, tally) = (lane.source, lane.tally);
        if !source.counter_fires.get_or_init(|| true) {
            return;
        }
        // A hardware counter has seen only the guest, in the wanted modes, wherever we are now.
        let is_hardware = !source.event.counter.is_software();
        if is_hardware {
            state = State::Running { user: cpu.is_user() };
        }
        if is_hardware || lane.wants(state) {
            self.sample(index, now, state, cpu);
        } else if state == State::Idle {
            tally.idle.add(1);
        }
        let room_ns = self.census.as_ref().map_or(0, |(_, timer)| timer.room_ns());
        if let Some(counter) = &mut self.lanes[index].counter {
            tally.count.add(counter.take_count());
            tally.throttled.add(counter.set(now, room_ns));
        }
    }

    fn sample(&mut self, index: usize, now: u64, state: State, cpu: &mut Cpu) {
        let time_ns = now.saturating_sub(self.sampler.epoch_ns);
        self.ring.begin(time_ns, index.try_into().unwrap_or_default());
        if state != State::Vmm {
            self.capturer.capture(cpu, &mut self.ring);
        }
        if !self.ring.send() {
            self.lanes[index].tally.lost.add(1);
        }
    }
}

impl Observer for Probe<'_> {
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        let now = monotonic_ns();
        if !(self.on && self.sampler.is_on()) {
            return self.switch(self.sampler.is_on());
        }
        let state = State::of(site, cpu);
        for index in 0..self.lanes.len() {
            match &self.lanes[index] {
                lane if !kicks.contains(lane.kick) => {}
                lane if lane.counter.is_some() => self.on_overflow(index, now, state, cpu),
                _ => self.on_timer(index, now, state, cpu),
            }
        }
        if self.census.as_ref().is_some_and(|&(kick, _)| kicks.contains(kick)) {
            self.on_census(now, state);
        }
    }
}

impl Drop for Probe<'_> {
    /// Counters are read one last time.
    fn drop(&mut self) {
        self.switch(false);
    }
}
