//! What runs on a vCPU's thread when it is kicked, exits, steps or meets a breakpoint.

use std::io;

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::Frame;
use tprof_machine::{Cpu, Exit, Kick, Kicks, Observer, Site, Step, monotonic_ns};

use crate::arch::{self, Registers};
use crate::breakpoints::Breakpoints;
use crate::capture::{Capturer, Position};
use crate::event::{Measure, Trace};
use crate::exact::{Stepper, View};
use crate::flat::Harvester;
use crate::hook::Purpose;
use crate::lane::{Lane, State, open_counters};
use crate::ring::Code;
use crate::tally::Tally;
use crate::trigger::{Tick, Timer};
use crate::{Moment, Sampler, ring};

/// The period of the timer that splits the time, when no event has a timer to share.
const CENSUS_PERIOD_NS: u64 = 10_309_000;
/// The most samples for one late tick; the rest count as lost.
const MAX_REPEATS: u64 = 4096;

/// Samples one vCPU.
pub struct Probe<'a> {
    sampler: &'a Sampler,
    tally: &'a Tally,
    capturer: Capturer<'a>,
    ring: ring::Writer,
    lanes: Vec<Lane<'a>>,
    /// Splits the time into running, idle and VMM. It is the first lane's timer if that is in use,
    /// and rings need none.
    census: Option<(Kick, Timer)>,
    harvester: Option<Harvester<'a>>,
    on: bool,
    stepper: Option<Stepper<'a>>,
    breakpoints: Breakpoints<'a>,
    moment: Option<Moment>,
}

impl<'a> Probe<'a> {
    pub(crate) fn new(
        sampler: &'a Sampler,
        index: u8,
        tally: &'a Tally,
        ring: ring::Writer,
        cpu: &Cpu,
    ) -> io::Result<Self> {
        let mut kicks = Kick::spare();
        let events = sampler.sources.iter().zip(&tally.events).zip(&mut kicks);
        let lanes = events.map(|((source, tally), kick)| Lane::new(source, tally, kick, cpu));
        let mut lanes = lanes.collect::<io::Result<Vec<_>>>()?;
        open_counters(&mut lanes)?;
        let harvester = lanes.iter().any(Lane::has_ring).then(|| Harvester::new(sampler));
        let mut kicking = lanes.iter().filter(|lane| !lane.has_ring());
        let needs_census = kicking.any(|lane| lane.counter.is_some() || lane.timer.is_none());
        let census = kicks.next().filter(|_| needs_census);
        let census =
            census.map(|kick| Ok::<_, io::Error>((kick, Timer::new(kick, CENSUS_PERIOD_NS)?)));
        let capturer = Capturer::new(&sampler.guest, sampler.call_graph);
        let mut probe = Self {
            sampler,
            tally,
            capturer,
            ring,
            lanes,
            census: census.transpose()?,
            harvester,
            on: false,
            stepper: Stepper::new(sampler, tally, index),
            breakpoints: Breakpoints::new(&sampler.hooks, &sampler.guest),
            moment: None,
        };
        probe.switch(sampler.is_on());
        Ok(probe)
    }

    /// The moment that the last [`Observer::reached`] was, if any. A [`Sampler::switch`] in answer
    /// holds for this vCPU from its next instruction on.
    pub fn take_moment(&mut self) -> Option<Moment> {
        self.moment.take()
    }

    fn switch(&mut self, on: bool) {
        if std::mem::replace(&mut self.on, on) != on {
            match &mut self.harvester {
                Some(harvester) if on => harvester.restart(),
                _ => _ = self.settle(),
            }
            self.lanes.iter_mut().for_each(|lane| lane.switch(on));
            self.census.iter_mut().for_each(|(_, timer)| timer.switch(on));
            self.stepper.iter_mut().filter(|_| !on).for_each(|it| it.stop(&mut self.ring));
        }
    }

    /// Brings the harvester's account up to now, and says for how long the thread had a core.
    fn settle(&mut self) -> u64 {
        let has_no_timer = self.census.is_none() && self.lanes.first().is_some_and(Lane::has_ring);
        self.harvester.as_mut().map_or(0, |it| it.settle(has_no_timer.then_some(self.tally)))
    }

    /// Empties the host's rings, and does for them what a census would.
    fn harvest(&mut self, site: Site, cpu: &mut Cpu) {
        let Some(harvester) = &mut self.harvester else { return };
        arch::locate(&self.sampler.guest, cpu);
        for lane in self.lanes.iter_mut().enumerate() {
            harvester.harvest(lane, cpu, &mut self.capturer, &mut self.ring);
        }
        if self.on {
            let (ran_ns, state) = (self.settle(), State::of(site, cpu));
            let rings = self.lanes.iter_mut().filter(|lane| lane.has_ring());
            rings.for_each(|lane| lane.review(state, ran_ns));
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
        let Some(tick) = timer.tick(now, state) else { return };
        timer.set();
        self.split_time(state, &tick);
        let ran_ns = tick.elapsed_ns - tick.overdue_ns;
        let kicking = self.lanes.iter_mut().filter(|lane| !lane.has_ring());
        kicking.for_each(|lane| lane.review(state, ran_ns));
        self.stepper.iter_mut().for_each(|stepper| stepper.tick(now, &mut self.ring));
    }

    fn on_timer(&mut self, index: usize, now: u64, state: State, cpu: &mut Cpu) {
        let lane = &mut self.lanes[index];
        let Some(tick) = lane.timer.as_mut().and_then(|timer| timer.tick(now, state)) else {
            return;
        };
        let (tally, wanted) = (lane.tally, lane.source.wants(state));
        let is_wall_clock = lane.source.event.measure == Measure::WallClock;
        if index == 0 && self.census.is_none() {
            self.split_time(state, &tick);
        }
        match state {
            State::Idle if !wanted => tally.idle.add(1 + tick.missed),
            // It stayed there for the ticks that it missed.
            _ if wanted && (is_wall_clock || state == State::Vmm) => {
                let samples = (1 + tick.missed).min(MAX_REPEATS);
                self.sample(index, now, state, None, cpu);
                (1..samples).for_each(|_| self.send(index));
                tally.lost.add(1 + tick.missed - samples);
                tally.count.add(tick.elapsed_ns);
            }
            // A guest that had no core when the tick was due was running nothing.
            State::Running { .. } if wanted && !tick.was_off_core => {
                self.sample(index, now, state, None, cpu);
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
        let wanted = is_hardware || lane.source.wants(state);
        if wanted {
            self.sample(index, now, state, None, cpu);
        } else if state == State::Idle {
            tally.idle.add(1);
        }
        let room_ns = self.census.as_ref().map_or(0, |(_, timer)| timer.room_ns());
        self.lanes[index].collect(wanted || !source.is_split_by_sampling());
        if let Some(counter) = &mut self.lanes[index].counter {
            tally.throttled.add(counter.set(now, room_ns));
        }
    }

    /// The vCPU has entered the function at `start`, which event `index` counts.
    fn on_hit(&mut self, index: usize, start: VirtAddr, cpu: &mut Cpu) {
        let Lane { source, tally, .. } = self.lanes[index];
        let is = |trace| source.event.measure == Measure::Probe(trace);
        let (saved, address) = is(Trace::PageFault).then(|| arch::page_fault(cpu)).unzip();
        let fault = saved
            .and_then(|saved| Registers::from_pt_regs(&cpu.memory(), saved))
            .map(|(registers, is_user)| Position { registers, is_user });
        if !source.occur(fault.map_or_else(|| cpu.is_user(), |it| it.is_user), tally) {
            return;
        }
        self.ring.begin(monotonic_ns().saturating_sub(self.sampler.epoch_ns), index);
        match fault {
            Some(position) => self.capturer.capture_at(&position, cpu, &mut self.ring),
            None => self.capturer.capture_entry(start, cpu, &mut self.ring),
        }
        self.ring.draft.data_address = address;
        if is(Trace::Migration) {
            self.ring.draft.task = self.capturer.task_at(arch::argument(cpu), cpu);
        }
        self.send(index);
    }

    fn with_stepper(
        &mut self,
        cpu: &mut Cpu,
        act: impl FnOnce(&mut Stepper<'a>, &mut View<'_, '_>),
    ) {
        if let Some(stepper) = &mut self.stepper {
            act(stepper, &mut View { cpu, capturer: &mut self.capturer, ring: &mut self.ring });
        }
    }

    /// An `exit` becomes the leaf, over the code that caused it.
    fn sample(&mut self, index: usize, now: u64, state: State, exit: Option<Exit>, cpu: &mut Cpu) {
        if self.lanes[index].source.counts_only {
            return;
        }
        let time_ns = now.saturating_sub(self.sampler.epoch_ns);
        self.ring.begin(time_ns, index);
        if let Some(exit) = exit {
            let leaf = Frame { address: cpu.ip(), is_return: false };
            self.ring.frame(leaf, cpu.is_user(), Some(Code::Exit(exit)), &cpu.memory());
        }
        if state != State::Vmm {
            self.capturer.capture(cpu, &mut self.ring);
        }
        self.send(index);
    }

    /// Sends the last sample, once more if it has been sent.
    fn send(&mut self, index: usize) {
        let lane = &self.lanes[index];
        if !lane.source.counts_only && !self.ring.send() {
            lane.tally.lost.add(1);
        }
    }
}

impl Observer for Probe<'_> {
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        let now = monotonic_ns();
        if kicks.contains(Kick::CONTROL) {
            self.harvest(site, cpu);
        }
        let on = self.sampler.is_on();
        if !(self.on && on) {
            return self.switch(on);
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
            arch::locate(&self.sampler.guest, cpu);
            self.on_census(now, state);
        }
    }

    fn exited(&mut self, exit: Exit, cpu: &mut Cpu) {
        for index in 0..self.lanes.len() {
            let Lane { source, tally, .. } = self.lanes[index];
            let is_counted = source.event.measure == Measure::Exits && self.sampler.is_on();
            if is_counted && source.occur(cpu.is_user(), tally) {
                let state = State::Running { user: cpu.is_user() };
                self.sample(index, monotonic_ns(), state, Some(exit), cpu);
            }
        }
    }

    fn stopped(&mut self, cpu: &mut Cpu) {
        self.harvest(Site::Vmm, cpu);
    }

    fn wants_steps(&self) -> bool {
        self.stepper.as_ref().is_some_and(Stepper::is_active) && self.sampler.is_on()
    }

    fn stepped(&mut self, step: &Step, cpu: &mut Cpu) {
        self.with_stepper(cpu, |stepper, view| stepper.step(step, view));
    }

    fn diverted(&mut self, cpu: &mut Cpu) {
        self.with_stepper(cpu, Stepper::divert);
    }

    fn breakpoints(&mut self, cpu: &mut Cpu) -> &[VirtAddr] {
        self.switch(self.sampler.is_on());
        self.breakpoints.wanted(self.on, cpu)
    }

    fn reached(&mut self, address: VirtAddr, cpu: &mut Cpu) {
        let Sampler { hooks, guest, .. } = self.sampler;
        let Some(bias) = guest.known_bias() else { return };
        let site = address + bias.wrapping_neg();
        self.moment = hooks.pass(site);
        // The entry that starts the sampling is inside it, and the one that stops it is not.
        self.switch(match self.moment {
            Some(moment) => moment == Moment::Start && !hooks.has_passed(Moment::Stop),
            None => self.sampler.is_on(),
        });
        if !self.on {
            return;
        }
        for hook in hooks.at(site) {
            let start = hook.entry.start + bias;
            match hook.purpose {
                Purpose::Event(index) => self.on_hit(index, start, cpu),
                Purpose::Within => self.with_stepper(cpu, |it, view| it.enter(start, view)),
                Purpose::Resume => self.with_stepper(cpu, Stepper::resume),
                Purpose::Moment(_) => {}
            }
        }
    }
}

impl Drop for Probe<'_> {
    /// Counters are read one last time.
    fn drop(&mut self) {
        self.switch(false);
        // A step may have retired after sampling was switched off.
        self.stepper.iter_mut().for_each(|stepper| stepper.stop(&mut self.ring));
    }
}
