//! What both methods do for one vCPU: its totals, and the way from its state into the ring.

use std::io;
use std::sync::atomic::Ordering::Relaxed;

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::Task;
use tprof_introspect::os::linux::Reader;
use tprof_introspect::unwind::Frame;

use super::programs::{MissingProgram, Unknown};
use super::ram::Ram;
use super::state::State;
use super::target::RunningVcpu;
use super::time_split::{Interval, TimeSplit};
use super::{AttachedOutput, Host, Shared};
use crate::capture::{Architecture, Capturer, Code, FrameSink, GuestMemory};
use crate::drain::Tally;
use crate::event_source::VcpuState;
use crate::ring::Writer;
use crate::source::pacer::Weight;

pub(super) struct VcpuRecorder<'a> {
    pub(super) shared: &'a Shared,
    pub(super) vcpu: &'a RunningVcpu,
    /// The CPU that boots, and so the one that shows a reset.
    pub(super) is_first: bool,
    pub(super) tally: &'a Tally,
    pub(super) ring: Writer,
    pub(super) time: TimeSplit<'a>,
    pub(super) is_on: bool,
    is_paused: bool,
    capturer: Capturer<'a, Host>,
    reader: Option<Reader>,
    unknown: Unknown,
    emit: &'a (dyn Fn(AttachedOutput) + Sync),
}

/// For frames that have no code to copy.
struct NoMemory;

impl VirtualMemory for NoMemory {
    fn read(&self, _: VirtAddr, _: &mut [u8]) -> Option<()> {
        None
    }
}

impl<'a> VcpuRecorder<'a> {
    pub(super) fn new(
        shared: &'a Shared,
        index: u8,
        emit: &'a (dyn Fn(AttachedOutput) + Sync),
    ) -> io::Result<Self> {
        let (ring, tally) = shared.collector.take_vcpu(index)?;
        let (guest, vcpu) = (&shared.collector.guest, &shared.found.vcpus[usize::from(index)]);
        Ok(Self {
            shared,
            vcpu,
            is_first: index == 0,
            tally,
            ring,
            time: TimeSplit::new(&vcpu.thread),
            is_on: false,
            is_paused: false,
            capturer: Capturer::new(guest, shared.call_graph),
            reader: guest.os.reader(),
            unknown: Unknown::default(),
            emit,
        })
    }

    #[cfg(target_arch = "x86_64")]
    pub(super) fn notice(&self, text: String) {
        (self.emit)(AttachedOutput::Drained(crate::Output::Notice(text)));
    }

    /// Follows the sampler's switch, and says whether that has changed.
    pub(super) fn follow_switch(&mut self) -> bool {
        let is_on = self.shared.collector.is_on();
        match (self.is_on, is_on) {
            (false, true) => self.time = TimeSplit::new(&self.vcpu.thread),
            (true, false) => _ = self.end_interval(),
            _ => return false,
        }
        self.is_on = is_on;
        match is_on {
            true => self.shared.vcpus_on.fetch_add(1, Relaxed),
            false => self.shared.vcpus_on.fetch_sub(1, Relaxed),
        };
        true
    }

    /// Brings the totals of time up to date. `None` if the vCPU's thread has gone.
    pub(super) fn end_interval(&mut self) -> Option<Interval> {
        let idle_before_ns = self.tally.idle_ns.get();
        let interval = self.time.end_interval(self.tally)?;
        match (std::mem::replace(&mut self.is_paused, interval.is_paused), interval.is_paused) {
            (false, true) => _ = self.shared.paused.fetch_add(1, Relaxed),
            (true, false) => _ = self.shared.paused.fetch_sub(1, Relaxed),
            _ => {}
        }
        let events = self.shared.collector.sources.iter().zip(&self.tally.events);
        for (source, tally) in events.filter(|it| it.0.is_cpu_time()) {
            match source.timer_period.filter(|_| source.needs_samples()) {
                Some(period) => {
                    tally.idle.add(self.tally.idle_ns.get() / period - idle_before_ns / period)
                }
                None => tally.count.add(interval.on_core_ns),
            }
        }
        Some(interval)
    }

    /// Counts a sample of `event` that has found the vCPU in `state`. Says whether it is to be
    /// recorded too.
    pub(super) fn count(&mut self, event: usize, state: VcpuState, weight: Weight) -> bool {
        let (sources, tally) = (&self.shared.collector.sources, &self.tally.events[event]);
        let source = &sources[event];
        let time_ns = weight.periods.saturating_mul(source.timer_period.unwrap_or(0));
        if sources.iter().position(|it| it.is_cpu_time() && it.needs_samples()) == Some(event) {
            self.time.note(state, time_ns);
        }
        if source.wants(state) {
            tally.count.add(if source.is_cpu_time() { time_ns } else { 0 });
            tally.throttled.add(weight.throttled);
        }
        source.wants(state) && !source.counts_only
    }

    /// Starts a sample, or starts it anew.
    pub(super) fn begin(&mut self, event: usize, now_ns: u64, weight: Weight) {
        self.ring.begin(self.shared.collector.sample_time(now_ns), event);
        self.ring.sample.periods = Some(weight.periods);
    }

    pub(super) fn send(&mut self) {
        let event = usize::from(self.ring.sample.event);
        self.tally.events[event].lost.add((!self.ring.send()).into());
    }

    /// Adds a frame whose code is not in the guest's memory.
    pub(super) fn push(&mut self, frame: Frame, is_user: bool, code: Option<Code>) {
        self.ring.push(frame, is_user, code, &NoMemory);
    }

    pub(super) fn task(&mut self, state: &mut State<'_>) -> Option<Task> {
        let (memory, paging) = (state.memory, state.cpu.paging);
        Host::default().current_task(
            self.reader.as_mut()?,
            &memory.through(paging),
            self.shared.bias,
            state,
        )
    }

    /// Adds the task and the stack of `state`. If that passes through a file which may be had from
    /// the guest's memory, the sample is better taken again after [`Self::load`].
    pub(super) fn capture(&mut self, state: &mut State<'_>) -> Option<MissingProgram> {
        let mut sink = self.unknown.watch(&mut self.ring);
        self.capturer.capture(state, &mut sink);
        let file = sink.found?;
        Some(MissingProgram { mm: self.task(state)?.mm?, file })
    }

    /// Says whether the file is known now.
    pub(super) fn load(&mut self, missing: MissingProgram, ram: &Ram<'_>) -> bool {
        self.unknown.load(missing, self.shared, ram, self.emit)
    }
}
