//! What runs on a vCPU's thread when it is kicked, exits, steps or meets a breakpoint.

use std::io;

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::Frame;
use tprof_machine::{Block, Counts, Cpu, Diversion, Exit, Interest, LazyCpu, Observer, Site};
use tprof_sys::{Kick, Kicks, monotonic_ns};

use super::arch::{self, Registers};
use super::breakpoints::Breakpoints;
use super::clock::{Timer, VcpuClock};
use super::cpu::Context;
use super::event_state::{EventState, open_counters};
use super::exact::{ExactCounter, LazyContext};
use super::perf_ring::PerfRingReader;
use super::{Capturer, Position, Sampler};
use crate::capture::{Code, FrameSink};
use crate::drain::Tally;
use crate::event::{Measure, Trace};
use crate::event_source::VcpuState;
use crate::ring::{self, PackedFrame, RawSample};
use crate::settings::{Hook, Purpose, Trigger};
use crate::source::pacer::Weight;

/// The period of the timer that splits the time, when no event has a timer to share.
const TIME_SPLIT_PERIOD_NS: u64 = 10_309_000;

/// Samples one vCPU.
pub struct VcpuSampler<'a> {
    sampler: &'a Sampler,
    tally: &'a Tally,
    capturer: Capturer<'a>,
    ring: ring::Writer,
    events: Vec<EventState<'a>>,
    /// Splits the time into running, idle and VMM. `None` if an event's own timer or a perf ring
    /// does that.
    time_split_timer: Option<Timer>,
    clock: VcpuClock<'a>,
    perf_rings: Option<PerfRingReader<'a>>,
    on: bool,
    exact: Option<ExactCounter<'a>>,
    breakpoints: Breakpoints<'a>,
    trigger: Option<Trigger>,
    seeks_kernel_tables: bool,
}

impl<'a> VcpuSampler<'a> {
    pub(super) fn new(sampler: &'a Sampler, index: u8, cpu: &Cpu) -> io::Result<Self> {
        let (ring, tally) = sampler.collector.take_vcpu(index)?;
        let mut kicks = Kick::spare();
        let clock = VcpuClock::new(
            kicks.next().ok_or(io::ErrorKind::NotFound)?,
            tally,
            sampler.vcpus_per_core,
        )?;
        let sources = sampler.collector.sources.iter().take_while(|it| it.apart.is_none());
        let sources = sources.zip(&tally.events).zip(kicks);
        let events =
            sources.map(|((source, tally), kick)| EventState::new(source, tally, kick, cpu));
        let mut events = events.collect::<io::Result<Vec<_>>>()?;
        open_counters(&mut events)?;
        let perf_rings =
            events.iter().any(EventState::has_ring).then(|| PerfRingReader::new(sampler));
        let can_split =
            |event: &mut EventState<'_>| event.timer().is_some_and(|it| !it.is_wall_clock);
        let is_alone = events.len() == 1;
        let needs_split_timer =
            (events.iter_mut().filter(|it| is_alone || !it.source.is_off_cpu()))
                .any(|event| !event.has_ring() && !can_split(event));
        let capturer = Capturer::new(&sampler.collector.guest, sampler.call_graph);
        let mut this = Self {
            sampler,
            tally,
            capturer,
            ring,
            events,
            time_split_timer: needs_split_timer.then(|| Timer::new(TIME_SPLIT_PERIOD_NS, false)),
            clock,
            perf_rings,
            on: false,
            exact: ExactCounter::new(sampler, tally, index),
            breakpoints: Breakpoints::new(&sampler.hooks, &sampler.collector.guest),
            trigger: None,
            seeks_kernel_tables: sampler.has_off_cpu(),
        };
        this.switch(sampler.collector.is_on());
        Ok(this)
    }

    /// The trigger that the last [`Observer::reached`] fired, if any. A [`Sampler::switch`] in
    /// answer holds for this vCPU from its next instruction on.
    pub fn take_trigger(&mut self) -> Option<Trigger> {
        self.trigger.take()
    }

    fn switch(&mut self, on: bool) {
        if std::mem::replace(&mut self.on, on) == on {
            return;
        }
        if let Some(perf_rings) = &mut self.perf_rings {
            perf_rings.interval(!on);
        }
        self.split_time_by_rings();
        self.clock.restart();
        let min_gap_ns = self.min_gap_ns();
        for event in &mut self.events {
            event.switch(on, &self.clock, min_gap_ns);
        }
        if let Some(timer) = &mut self.time_split_timer {
            timer.restart(&self.clock, 0);
        }
        self.set_alarm();
        if !on && let Some(exact) = &mut self.exact {
            exact.stop(&mut self.ring);
        }
    }

    /// The time that the guest needs between two samples of one event.
    fn min_gap_ns(&self) -> u64 {
        self.clock.min_gap_ns() * self.events.iter().filter(|event| event.kicks()).count() as u64
    }

    /// Sets the alarm for the timer that is due first.
    fn set_alarm(&mut self) {
        let timers =
            self.events.iter_mut().filter_map(EventState::timer).chain(&mut self.time_split_timer);
        let wait_ns = timers.map(|timer| timer.wait_ns(&self.clock)).min();
        self.clock.set_alarm(if self.on { wait_ns } else { None });
    }

    fn split_time_by_rings(&self) {
        let has_no_timer = self.time_split_timer.is_none()
            && self.events.iter().all(|it| it.has_ring() || it.source.is_off_cpu());
        if has_no_timer && let Some(perf_rings) = &self.perf_rings {
            perf_rings.split_time(self.tally);
        }
    }

    /// Reads the perf rings, and updates the running and idle times.
    fn read_perf_rings(&mut self, site: Site, cpu: &mut Cpu) {
        let Some(perf_rings) = &mut self.perf_rings else { return };
        arch::locate_kernel(&self.sampler.collector.guest, cpu);
        let ran_ns = perf_rings.interval(self.on);
        let mut context = Context { cpu, capturer: &mut self.capturer, ring: &mut self.ring };
        for (index, event) in self.events.iter_mut().enumerate() {
            perf_rings.read(index, event, &mut context);
        }
        self.split_time_by_rings();
        if !self.on {
            return;
        }
        let (state, mut has_new_timer) = (VcpuState::of(site, cpu), false);
        for event in self.events.iter_mut().filter(|event| event.has_ring()) {
            event.update(state, ran_ns, &self.clock);
            has_new_timer |= !event.has_ring();
        }
        if has_new_timer {
            self.clock.restart();
            self.set_alarm();
        }
    }

    fn split_time(&self, state: VcpuState, time_ns: u64) {
        match state {
            VcpuState::Idle => self.tally.idle_ns.add(time_ns),
            VcpuState::Vmm => self.tally.vmm_ns.add(time_ns),
            VcpuState::Running { .. } => self.tally.running_ns.add(time_ns),
        }
    }

    /// Takes the samples that are due, with the clock stopped.
    fn take_due_samples(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        let (now, found) = (monotonic_ns(), VcpuState::of(site, cpu));
        let (state, min_gap_ns) = (self.clock.stop(found), self.min_gap_ns());
        let mut must_split = self.time_split_timer.is_none();
        for index in 0..self.events.len() {
            let event = &mut self.events[index];
            if let Some(timer) = event.timer() {
                let splits = !timer.is_wall_clock && std::mem::take(&mut must_split);
                let Some(weight) = timer.tick(&self.clock, min_gap_ns) else { continue };
                let time_ns = weight.periods.saturating_mul(timer.pacer.period());
                if event.source.wants(state) {
                    event.tally.count.add(time_ns);
                }
                self.on_tick(index, now, state, weight, cpu);
                self.split_time(state, if splits { time_ns } else { 0 });
            } else if kicks.contains(event.kick) {
                // A counter overflows only while its thread has a core.
                self.on_overflow(index, now, found, min_gap_ns, cpu);
            }
        }
        if let Some(weight) = self.time_split_timer.as_mut().and_then(|it| it.tick(&self.clock, 0))
        {
            arch::locate_kernel(&self.sampler.collector.guest, cpu);
            self.on_time_split(now, state, weight.periods * TIME_SPLIT_PERIOD_NS);
        }
        self.clock.resume(found);
        let overflowed = self.events.iter().filter(|event| kicks.contains(event.kick));
        for counter in overflowed.flat_map(|event| &event.counter) {
            counter.arm(&self.clock);
        }
        self.set_alarm();
    }

    fn on_time_split(&mut self, now: u64, state: VcpuState, time_ns: u64) {
        self.split_time(state, time_ns);
        for event in self.events.iter_mut().filter(|event| !event.has_ring()) {
            event.update(state, time_ns, &self.clock);
        }
        if let Some(exact) = &mut self.exact {
            exact.tick(now, &mut self.ring);
        }
    }

    /// A point of event `index` has found the vCPU in `state`.
    fn on_tick(&mut self, index: usize, now: u64, state: VcpuState, weight: Weight, cpu: &mut Cpu) {
        let EventState { source, tally, .. } = self.events[index];
        if source.wants(state) || source.counts_only_the_guest() {
            self.begin(index, now).periods = Some(weight.periods);
            self.sample(index, state, cpu);
            tally.throttled.add(weight.throttled);
        } else if state == VcpuState::Idle {
            tally.idle.add(weight.periods);
        }
    }

    fn on_overflow(
        &mut self,
        index: usize,
        now: u64,
        state: VcpuState,
        min_gap_ns: u64,
        cpu: &mut Cpu,
    ) {
        let event = &mut self.events[index];
        let source = event.source;
        if !source.counter_fires.get_or_init(|| true) {
            return;
        }
        // A hardware counter has seen only the guest, in the wanted modes, wherever we are now.
        let state = match source.counts_only_the_guest() {
            true => VcpuState::Running { user: cpu.is_user() },
            false => state,
        };
        event.collect(!source.is_split_by_sampling(), &self.clock);
        let Some(weight) = event.counter.as_mut().and_then(|it| it.tick(&self.clock, min_gap_ns))
        else {
            return;
        };
        if source.is_split_by_sampling() && source.wants(state) {
            event.tally.count.add(weight.periods * source.counter_period.unwrap_or_default());
        }
        self.on_tick(index, now, state, weight, cpu);
    }

    /// Starts a sample of event `index`.
    fn begin(&mut self, index: usize, now: u64) -> &mut RawSample {
        self.ring.begin(self.sampler.collector.sample_time(now), index);
        &mut self.ring.sample
    }

    /// The vCPU has entered the function at `start`, which event `index` counts.
    fn on_hit(&mut self, index: usize, start: VirtAddr, cpu: &mut Cpu) {
        let EventState { source, tally, .. } = self.events[index];
        let is = |trace| source.event.measure == Measure::Probe(trace);
        let (saved, address) = is(Trace::PageFault).then(|| arch::page_fault(cpu)).unzip();
        let fault = saved
            .and_then(|saved| Registers::from_pt_regs(&cpu.memory(), saved))
            .map(|(registers, is_user)| Position { registers, is_user });
        if !source.count_occurrence(fault.map_or_else(|| cpu.is_user(), |it| it.is_user), tally) {
            return;
        }
        let now = monotonic_ns();
        self.begin(index, now);
        match fault {
            Some(position) => self.capturer.capture_at(&position, cpu, &mut self.ring),
            None => Context { cpu, capturer: &mut self.capturer, ring: &mut self.ring }
                .capture_entry(start, self.sampler.call_graph),
        }
        self.ring.sample.data_address = address;
        if is(Trace::Migration) {
            self.ring.sample.task = self.capturer.task_at(cpu.arguments()[0], &cpu.memory());
        }
        self.send(index);
        self.clock.exclude(monotonic_ns() - now);
    }

    /// The vCPU has entered one of the loader's functions, with a module as its argument.
    fn on_module(&self, purpose: Purpose, bias: u64, cpu: &mut Cpu) {
        let Sampler { hooks, module_probes, collector, .. } = self.sampler;
        let ([address, _], memory) = (cpu.arguments(), cpu.memory());
        let Some(module) =
            collector.guest.os.layout().and_then(|it| it.module_at(&memory, address))
        else {
            return;
        };
        hooks.remove(&(module.range.start.wrapping_sub(bias)..module.range.end.wrapping_sub(bias)));
        if purpose == Purpose::ModuleLoaded {
            module_probes.load(&module, hooks, &memory, bias);
        }
    }

    fn with_exact<T: Default>(
        &mut self,
        cpu: &mut Cpu,
        act: impl FnOnce(&mut ExactCounter<'a>, &mut Context) -> T,
    ) -> T {
        let mut context = Context { cpu, capturer: &mut self.capturer, ring: &mut self.ring };
        self.exact.as_mut().map(|exact| act(exact, &mut context)).unwrap_or_default()
    }

    /// The `exit` becomes the leaf, over the code that caused it.
    fn on_exit(&mut self, index: usize, exit: Exit, cpu: &mut Cpu) {
        let (now, user) = (monotonic_ns(), cpu.is_user());
        self.begin(index, now);
        let leaf = Frame { address: cpu.ip(), is_return: false };
        let code = Code::Exit { action: exit.action, target: exit.target };
        self.ring.push(leaf, user, Some(code), &cpu.memory());
        self.sample(index, VcpuState::Running { user }, cpu);
        self.clock.exclude(monotonic_ns() - now);
    }

    /// Adds the guest's stack to the sample that has been begun, and sends it.
    fn sample(&mut self, index: usize, state: VcpuState, cpu: &mut Cpu) {
        if state == VcpuState::Vmm {
            self.ring.sample.push(PackedFrame::VMM);
        }
        match (self.events[index].source.counts_only, state, self.sampler.call_graph) {
            (true, ..) => {}
            (_, VcpuState::Vmm, false) => {
                self.ring.sample.task = self.capturer.task(cpu).map(Into::into);
            }
            _ => self.capturer.capture(cpu, &mut self.ring),
        }
        self.send(index);
    }

    /// Leaves the kernel's page tables for `off-cpu`. If that is the only event, the timer that has
    /// kicked this vCPU for them is no longer needed.
    fn find_kernel_tables(&mut self, cpu: &mut Cpu) {
        let known = &self.sampler.kernel_tables;
        if known.get().is_none() {
            let Some(tables) = self.capturer.lasting_tables(cpu) else { return };
            _ = known.set(tables);
        }
        self.seeks_kernel_tables = false;
        if self.events.len() == 1 {
            self.time_split_timer = None;
            self.set_alarm();
        }
    }

    fn send(&mut self, index: usize) {
        let event = &self.events[index];
        if !event.source.counts_only && !self.ring.send() {
            event.tally.lost.add(1);
        }
    }
}

impl Observer for VcpuSampler<'_> {
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu) {
        if kicks.contains(Kick::CONTROL) {
            self.read_perf_rings(site, cpu);
        }
        if self.seeks_kernel_tables {
            self.find_kernel_tables(cpu);
        }
        let on = self.sampler.collector.is_on();
        if !(self.on && on) {
            return self.switch(on);
        }
        if kicks.contains(self.clock.kick) || self.events.iter().any(|it| kicks.contains(it.kick)) {
            self.take_due_samples(kicks, site, cpu);
        }
    }

    fn exited(&mut self, exit: Exit, cpu: &mut Cpu) {
        for index in 0..self.events.len() {
            let EventState { source, tally, .. } = self.events[index];
            let is_counted =
                source.event.measure == Measure::Exits && self.sampler.collector.is_on();
            if is_counted && source.count_occurrence(cpu.is_user(), tally) {
                self.on_exit(index, exit, cpu);
            }
        }
    }

    fn stopped(&mut self, cpu: &mut Cpu) {
        self.read_perf_rings(Site::Vmm, cpu);
        self.breakpoints.note_gaps(cpu);
    }

    fn wants_steps(&self) -> bool {
        self.exact.as_ref().is_some_and(ExactCounter::is_active) && self.sampler.collector.is_on()
    }

    fn before_steps(&mut self, cpu: &mut Cpu) -> Interest {
        self.with_exact(cpu, ExactCounter::before_steps)
    }

    fn ran(&mut self, block: &Block, cpu: &mut LazyCpu<'_>) -> bool {
        let mut context = LazyContext { cpu, capturer: &mut self.capturer, ring: &mut self.ring };
        self.exact.as_mut().is_none_or(|exact| exact.ran(block, &mut context))
    }

    fn counted(&mut self, counts: &Counts) {
        if let Some(exact) = &mut self.exact {
            exact.count(counts);
        }
    }

    fn diverted(&mut self, why: Diversion, cpu: &mut Cpu) {
        self.with_exact(cpu, |exact, context| exact.divert(why, context));
    }

    fn breakpoints(&mut self, cpu: &mut Cpu) -> &[VirtAddr] {
        self.switch(self.sampler.collector.is_on());
        self.breakpoints.wanted(self.on, cpu)
    }

    fn reached(&mut self, address: VirtAddr, cpu: &mut Cpu) {
        let hooks = &self.sampler.hooks;
        let Some(bias) = self.sampler.collector.guest.known_bias() else { return };
        let site = address + bias.wrapping_neg();
        self.trigger = hooks.fire(site);
        // The entry that starts the sampling is inside it, and the one that stops it is not.
        self.switch(match self.trigger {
            Some(trigger) => trigger == Trigger::Start && !hooks.has_fired(Trigger::Stop),
            None => self.sampler.collector.is_on(),
        });
        for Hook { entry, purpose, .. } in hooks.at(site) {
            match *purpose {
                Purpose::Guard(patcher) => hooks.withdraw_for_patch(patcher, self.on, bias, cpu),
                Purpose::ModuleLoaded | Purpose::ModuleFreed => self.on_module(*purpose, bias, cpu),
                _ if !self.on => {}
                Purpose::Event(index) => self.on_hit(index, entry.start + bias, cpu),
                Purpose::Within => {
                    self.with_exact(cpu, |it, context| it.enter(entry, bias, context))
                }
                Purpose::Resume => self.with_exact(cpu, ExactCounter::resume),
                Purpose::Trigger(_) => {}
            }
        }
    }

    fn lost_breakpoint(&mut self, address: VirtAddr, why: &'static str) {
        self.breakpoints.lose(address, why);
    }
}

impl Drop for VcpuSampler<'_> {
    /// Counters are read one last time.
    fn drop(&mut self) {
        self.switch(false);
        // A step may have retired after sampling was switched off.
        if let Some(exact) = &mut self.exact {
            exact.stop(&mut self.ring);
        }
    }
}
