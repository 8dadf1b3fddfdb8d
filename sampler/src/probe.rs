//! What runs on a vCPU's thread when it is kicked, exits, steps or meets a breakpoint.

use std::io;

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::Frame;
use tprof_machine::{Cpu, Exit, Observer, Site, Step};
use tprof_sys::{Kick, Kicks, monotonic_ns};

use crate::arch::{self, Registers};
use crate::breakpoints::Breakpoints;
use crate::capture::{Capturer, Position};
use crate::clock::VcpuClock;
use crate::event::{Measure, Trace};
use crate::exact::{Stepper, View};
use crate::flat::Harvester;
use crate::hook::{Hook, Purpose};
use crate::lane::{Lane, State, open_counters};
use crate::pacer::Weight;
use crate::ring::{Code, Draft};
use crate::tally::Tally;
use crate::trigger::Timer;
use crate::{Moment, Sampler, ring};

/// The period of the timer that splits the time, when no event has a timer to share.
const CENSUS_PERIOD_NS: u64 = 10_309_000;

/// Samples one vCPU.
pub struct Probe<'a> {
    sampler: &'a Sampler,
    tally: &'a Tally,
    capturer: Capturer<'a>,
    ring: ring::Writer,
    lanes: Vec<Lane<'a>>,
    /// Splits the time into running, idle and VMM. It is the first lane's timer if that is in use,
    /// and rings need none.
    census: Option<Timer>,
    clock: VcpuClock<'a>,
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
        let clock = VcpuClock::new(kicks.next().ok_or(io::ErrorKind::NotFound)?, tally)?;
        let events = sampler.sources.iter().zip(&tally.events).zip(kicks);
        let lanes = events.map(|((source, tally), kick)| Lane::new(source, tally, kick, cpu));
        let mut lanes = lanes.collect::<io::Result<Vec<_>>>()?;
        open_counters(&mut lanes)?;
        let harvester = lanes.iter().any(Lane::has_ring).then(|| Harvester::new(sampler));
        let can_split = |lane: &mut Lane<'_>| lane.timer().is_some_and(|it| !it.is_wall_clock);
        let needs_census = lanes.iter_mut().any(|lane| !lane.has_ring() && !can_split(lane));
        let capturer = Capturer::new(&sampler.guest, sampler.call_graph);
        let mut probe = Self {
            sampler,
            tally,
            capturer,
            ring,
            lanes,
            census: needs_census.then(|| Timer::new(CENSUS_PERIOD_NS, false)),
            clock,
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
        if std::mem::replace(&mut self.on, on) == on {
            return;
        }
        if let Some(harvester) = &mut self.harvester {
            harvester.lap(!on);
        }
        self.split_time_by_rings();
        self.clock.restart();
        let room_ns = self.room_ns();
        self.lanes.iter_mut().for_each(|lane| lane.switch(on, &self.clock, room_ns));
        if let Some(timer) = &mut self.census {
            timer.restart(&self.clock, 0);
        }
        self.set_alarm();
        if !on && let Some(stepper) = &mut self.stepper {
            stepper.stop(&mut self.ring);
        }
    }

    /// The time that the guest needs between two samples of one event.
    fn room_ns(&self) -> u64 {
        self.clock.room_ns() * self.lanes.iter().filter(|lane| lane.kicks()).count() as u64
    }

    /// Sets it for the first of the timers.
    fn set_alarm(&mut self) {
        let timers = self.lanes.iter_mut().filter_map(Lane::timer).chain(&mut self.census);
        let wait_ns = timers.map(|timer| timer.wait_ns(&self.clock)).min();
        self.clock.set_alarm(if self.on { wait_ns } else { None });
    }

    fn split_time_by_rings(&self) {
        let has_no_timer = self.census.is_none() && self.lanes.iter().all(Lane::has_ring);
        if has_no_timer && let Some(harvester) = &self.harvester {
            harvester.split_time(self.tally);
        }
    }

    /// Reads the perf rings, and updates the running and idle times.
    fn harvest(&mut self, site: Site, cpu: &mut Cpu) {
        let Some(harvester) = &mut self.harvester else { return };
        arch::locate(&self.sampler.guest, cpu);
        let ran_ns = harvester.lap(self.on);
        for lane in self.lanes.iter_mut().enumerate() {
            harvester.harvest(lane, cpu, &mut self.capturer, &mut self.ring);
        }
        self.split_time_by_rings();
        if !self.on {
            return;
        }
        let (state, mut has_new_timer) = (State::of(site, cpu), false);
        for lane in self.lanes.iter_mut().filter(|lane| lane.has_ring()) {
            lane.review(state, ran_ns, &self.clock);
            has_new_timer |= !lane.has_ring();
        }
        if has_new_timer {
            self.clock.restart();
            self.set_alarm();
        }
    }

    fn split_time(&self, state: State, time_ns: u64) {
        match state {
            State::Idle => self.tally.idle_ns.add(time_ns),
            State::Vmm => self.tally.vmm_ns.add(time_ns),
            State::Running { .. } => self.tally.running_ns.add(time_ns),
        }
    }

    /// Takes the samples that are due, with the clock stopped.
    fn serve(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        let (now, found) = (monotonic_ns(), State::of(site, cpu));
        let (state, room_ns) = (self.clock.stop(found), self.room_ns());
        let mut must_split = self.census.is_none();
        for index in 0..self.lanes.len() {
            let lane = &mut self.lanes[index];
            if let Some(timer) = lane.timer() {
                let splits = !timer.is_wall_clock && std::mem::take(&mut must_split);
                let Some(weight) = timer.tick(&self.clock, room_ns) else { continue };
                let time_ns = weight.periods.saturating_mul(timer.period_ns());
                if lane.source.wants(state) {
                    lane.tally.count.add(time_ns);
                }
                self.on_tick(index, now, state, weight, cpu);
                self.split_time(state, if splits { time_ns } else { 0 });
            } else if kicks.contains(lane.kick) {
                // A counter overflows only while its thread has a core.
                self.on_overflow(index, now, found, room_ns, cpu);
            }
        }
        if let Some(weight) = self.census.as_mut().and_then(|it| it.tick(&self.clock, 0)) {
            arch::locate(&self.sampler.guest, cpu);
            self.on_census(now, state, weight.periods * CENSUS_PERIOD_NS);
        }
        self.clock.resume(found);
        let overflowed = self.lanes.iter().filter(|lane| kicks.contains(lane.kick));
        overflowed.flat_map(|lane| &lane.counter).for_each(|counter| counter.arm(&self.clock));
        self.set_alarm();
    }

    fn on_census(&mut self, now: u64, state: State, time_ns: u64) {
        self.split_time(state, time_ns);
        let kicking = self.lanes.iter_mut().filter(|lane| !lane.has_ring());
        kicking.for_each(|lane| lane.review(state, time_ns, &self.clock));
        if let Some(stepper) = &mut self.stepper {
            stepper.tick(now, &mut self.ring);
        }
    }

    /// A point of event `index` has found the vCPU in `state`.
    fn on_tick(&mut self, index: usize, now: u64, state: State, weight: Weight, cpu: &mut Cpu) {
        let Lane { source, tally, .. } = self.lanes[index];
        if source.wants(state) || source.counts_only_the_guest() {
            self.begin(index, now).periods = Some(weight.periods);
            self.sample(index, state, cpu);
            tally.throttled.add(weight.throttled);
        } else if state == State::Idle {
            tally.idle.add(weight.periods);
        }
    }

    fn on_overflow(&mut self, index: usize, now: u64, state: State, room_ns: u64, cpu: &mut Cpu) {
        let lane = &mut self.lanes[index];
        let source = lane.source;
        if !source.counter_fires.get_or_init(|| true) {
            return;
        }
        // A hardware counter has seen only the guest, in the wanted modes, wherever we are now.
        let state = match source.counts_only_the_guest() {
            true => State::Running { user: cpu.is_user() },
            false => state,
        };
        lane.collect(!source.is_split_by_sampling(), &self.clock);
        let Some(weight) = lane.counter.as_mut().and_then(|it| it.tick(&self.clock, room_ns))
        else {
            return;
        };
        if source.is_split_by_sampling() && source.wants(state) {
            lane.tally.count.add(weight.periods * source.counter_period.unwrap_or_default());
        }
        self.on_tick(index, now, state, weight, cpu);
    }

    /// Starts a sample of event `index`.
    fn begin(&mut self, index: usize, now: u64) -> &mut Draft {
        self.ring.begin(now.saturating_sub(self.sampler.epoch_ns), index);
        &mut self.ring.draft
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
        let now = monotonic_ns();
        self.begin(index, now);
        match fault {
            Some(position) => self.capturer.capture_at(&position, cpu, &mut self.ring),
            None => self.capturer.capture_entry(start, cpu, &mut self.ring),
        }
        self.ring.draft.data_address = address;
        if is(Trace::Migration) {
            self.ring.draft.task = self.capturer.task_at(arch::argument(cpu), cpu);
        }
        self.send(index);
        self.clock.exclude(monotonic_ns() - now);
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

    /// The `exit` becomes the leaf, over the code that caused it.
    fn on_exit(&mut self, index: usize, exit: Exit, cpu: &mut Cpu) {
        let (now, user) = (monotonic_ns(), cpu.is_user());
        self.begin(index, now);
        let leaf = Frame { address: cpu.ip(), is_return: false };
        self.ring.frame(leaf, user, Some(Code::Exit(exit)), &cpu.memory());
        self.sample(index, State::Running { user }, cpu);
        self.clock.exclude(monotonic_ns() - now);
    }

    /// Adds the guest's stack to the sample that has been begun, and sends it.
    fn sample(&mut self, index: usize, state: State, cpu: &mut Cpu) {
        if state != State::Vmm && !self.lanes[index].source.counts_only {
            self.capturer.capture(cpu, &mut self.ring);
        }
        self.send(index);
    }

    fn send(&mut self, index: usize) {
        let lane = &self.lanes[index];
        if !lane.source.counts_only && !self.ring.send() {
            lane.tally.lost.add(1);
        }
    }
}

impl Observer for Probe<'_> {
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        if kicks.contains(Kick::CONTROL) {
            self.harvest(site, cpu);
        }
        let on = self.sampler.is_on();
        if !(self.on && on) {
            return self.switch(on);
        }
        if kicks.contains(self.clock.kick) || self.lanes.iter().any(|it| kicks.contains(it.kick)) {
            self.serve(kicks, site, cpu);
        }
    }

    fn exited(&mut self, exit: Exit, cpu: &mut Cpu) {
        for index in 0..self.lanes.len() {
            let Lane { source, tally, .. } = self.lanes[index];
            let is_counted = source.event.measure == Measure::Exits && self.sampler.is_on();
            if is_counted && source.occur(cpu.is_user(), tally) {
                self.on_exit(index, exit, cpu);
            }
        }
    }

    fn stopped(&mut self, cpu: &mut Cpu) {
        self.harvest(Site::Vmm, cpu);
        self.breakpoints.note_gaps(cpu);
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
        for Hook { entry, purpose, .. } in hooks.at(site) {
            match *purpose {
                Purpose::Guard(patcher) => hooks.give_way(patcher, self.on, bias, cpu),
                _ if !self.on => {}
                Purpose::Event(index) => self.on_hit(index, entry.start + bias, cpu),
                Purpose::Within => self.with_stepper(cpu, |it, view| it.enter(entry, bias, view)),
                Purpose::Resume => self.with_stepper(cpu, Stepper::resume),
                Purpose::Moment(_) => {}
            }
        }
    }

    fn lost_breakpoint(&mut self, address: VirtAddr, why: &'static str) {
        self.breakpoints.lose(address, why);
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
