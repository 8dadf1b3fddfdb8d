//! Turns one vCPU's copies into samples.
//!
//! The guest has run on since. What is not in the copy is read as it is now, where that is safe:
//! the kernel's tables and code, and the mappings of a process that is still the same.

use std::ops::Range;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::os::linux::Reader;
use tprof_introspect::paging::AddressSpace;
use tprof_introspect::unwind::Frame;
use tprof_introspect::user::mapping::Mappings;
use tprof_sys::bpf::Map;
use tprof_sys::{BpfOutput, BpfSample};

use super::arch::{self, KvmVcpu, Unwinder};
use super::counter::EventCounter;
use super::host_code::HostCode;
use super::program::KERNEL_STACK;
use super::record::{self, Head};
use crate::capture::{Code, FrameSink, GuestMemory};
use crate::event_source::VcpuState;
use crate::source::attach::Detachment;
use crate::source::attach::ram::Ram;
use crate::source::attach::state::{Copies, Memory, State};
use crate::source::attach::vcpu_recorder::VcpuRecorder;

/// A process must outlive its sample by this long to have names. The second is for an idle vCPU.
const DRAIN_PERIODS: [Duration; 2] = [Duration::from_millis(5), Duration::from_millis(20)];
/// Samples that are still waiting this long after the end are lost.
const LAST_DRAIN: Duration = Duration::from_secs(2);
/// A sample that has waited for longer shows that the rate is too high, as a lost one does.
const OLDEST_NS: u64 = 200_000_000;
/// No `mm_struct` is longer.
const MM_BYTES: u64 = 4096;

pub(in crate::source::attach) struct Source {
    pub(super) kvm: KvmVcpu,
    /// The guest's address of this CPU's pointer to its task.
    pub(super) task_variable: u64,
    pub(super) unwinder: Unwinder,
    pub(super) counters: Vec<EventCounter>,
    pub(super) output: BpfOutput,
    /// The program can send only while this is open.
    pub(super) _outputs: Arc<Map>,
    pub(super) host_code: Option<Arc<HostCode>>,
}

/// All of a [`Source`] that a sample needs.
struct Unpacker<'a, 'shared> {
    kvm: &'a KvmVcpu,
    task_variable: u64,
    unwinder: &'a mut Unwinder,
    host_code: Option<&'a HostCode>,
    recorder: &'a mut VcpuRecorder<'shared>,
    reader: Option<&'a Reader>,
    ram: &'a Ram<'a>,
}

impl Source {
    pub(in crate::source::attach) fn run(mut self, mut recorder: VcpuRecorder<'_>) {
        let shared = recorder.shared;
        let (ram, reader) = (shared.ram(), shared.collector.guest.os.reader());
        let (mut is_behind, mut is_last, mut over_since) = (false, false, None);
        while !is_last {
            is_last = shared.is_over()
                || !shared.collector.is_on() && recorder.vcpu.thread.state().is_none();
            let wants_on = !is_last && shared.collector.is_on();
            if recorder.is_on && !wants_on {
                self.counters.iter().for_each(|it| it.switch(false));
            }
            let (mut is_idle, mut read_at_ns) = (true, 0);
            let Self { kvm, task_variable, unwinder, counters, output, host_code, .. } = &mut self;
            let (host_code, reader) = (host_code.as_deref(), reader.as_ref());
            let mut unpacker = Unpacker {
                kvm,
                task_variable: *task_variable,
                unwinder,
                host_code,
                recorder: &mut recorder,
                reader,
                ram: &ram,
            };
            output.drain(|sample| {
                let age_ns = tprof_sys::monotonic_ns().saturating_sub(sample.time_ns);
                // Nothing that was read before a sample may be used for it.
                if sample.time_ns >= read_at_ns {
                    read_at_ns = tprof_sys::monotonic_ns();
                    ram.forget();
                }
                (is_idle, is_behind) = (false, is_behind || sample.lost > 0 || age_ns > OLDEST_NS);
                let is_late = shared.is_over()
                    && over_since.get_or_insert_with(Instant::now).elapsed() > LAST_DRAIN;
                match is_late {
                    false => _ = unpacker.unpack(sample, counters),
                    true => unpacker.recorder.tally.events[0].lost.add(1 + sample.lost),
                }
            });
            if recorder.is_on && (recorder.time.is_due() || !wants_on) {
                let interval = recorder.end_interval();
                let (wall_ns, is_behind) =
                    (interval.as_ref().map_or(0, |it| it.wall_ns), std::mem::take(&mut is_behind));
                for (counter, tally) in self.counters.iter_mut().zip(&recorder.tally.events) {
                    counter.end_interval(tally, wall_ns, is_behind);
                }
                is_last |= interval.is_none();
            }
            if !is_last {
                if recorder.follow_switch() {
                    self.counters.iter().for_each(|it| it.switch(recorder.is_on));
                }
                thread::park_timeout(DRAIN_PERIODS[usize::from(is_idle)]);
            }
        }
        self.unwinder.finish(&recorder);
    }
}

impl Unpacker<'_, '_> {
    fn unpack(&mut self, sample: BpfSample<'_>, counters: &mut [EventCounter]) -> Option<()> {
        let (shared, (head, pieces)) = (self.recorder.shared, record::parse(sample.bytes)?);
        if self.recorder.is_first && head.is_nested == 0 && self.kvm.has_restarted(&head) {
            shared.end(Detachment::Restarted);
        }
        if shared.ending.get() == Some(&Detachment::Restarted) {
            return None;
        }
        let (event, cost_ns) = (
            usize::try_from(head.cookie >> 32).ok()?,
            sample.time_ns.saturating_sub(head.began_ns),
        );
        let weight = counters.get_mut(event)?.weigh(
            head.count.count,
            cost_ns,
            sample.lost > 0,
            &mut self.recorder.time,
        );
        self.recorder.tally.events[event].lost.add(sample.lost);

        let source = &shared.collector.sources[event];
        // A counter that leaves out the host may overflow just after an exit.
        let in_guest =
            sample.guest_ip.is_some() || source.counts_only_the_guest() && self.host_code.is_none();
        let ip = sample.guest_ip.or_else(|| self.kvm.ip(&head));
        let cpu = ip.map(|ip| self.kvm.cpu(&head, ip, shared.found.paging));
        let live = AddressSpace::new(self.ram, shared.found.paging);
        let state = match &cpu {
            _ if source.is_cpu_time() && arch::is_halted(&head, in_guest, &live) => VcpuState::Idle,
            Some(cpu) if in_guest => VcpuState::Running { user: cpu.is_user },
            _ => VcpuState::Vmm,
        };
        (weight.periods > 0 && self.recorder.count(event, state, weight)).then_some(())?;

        let task_variable = self.task_variable..self.task_variable.saturating_add(8);
        let mut copies = Copies { pieces, stale: vec![task_variable] };
        let wants_guest = state != VcpuState::Vmm || self.host_code.is_some();
        let cpu = cpu.filter(|_| wants_guest && head.is_nested == 0).map(|mut cpu| {
            let mut state = State { cpu, memory: Memory { ram: self.ram, copies: &copies } };
            let stale = self.check_task(&head, &mut state);
            cpu = state.cpu;
            copies.stale.extend(stale);
            cpu
        });
        let mut guest =
            cpu.map(|cpu| State { cpu, memory: Memory { ram: self.ram, copies: &copies } });
        loop {
            self.recorder.begin(event, sample.time_ns, weight);
            if let (VcpuState::Vmm, Some(host)) = (state, self.host_code) {
                host.push_frames(self.recorder, &sample, self.kvm.exit(&head));
            }
            let missing = match &mut guest {
                Some(guest) => self.unwinder.capture(self.recorder, &head, guest),
                None if wants_guest => {
                    let leaf = Frame { address: VirtAddr(ip.unwrap_or(0)), is_return: false };
                    if head.is_nested != 0 {
                        self.recorder.push(leaf, false, Some(Code::NestedGuest));
                    }
                    self.recorder.ring.set_cut(shared.call_graph);
                    None
                }
                None => None,
            };
            if !missing.is_some_and(|it| self.recorder.load(it, self.ram)) {
                self.recorder.send();
                return Some(());
            }
        }
    }

    /// Gives `state` the page tables of its task, if that still runs the same program. Returns the
    /// addresses that will have changed.
    fn check_task(&mut self, head: &Head, state: &mut State<'_>) -> Vec<Range<u64>> {
        let layout = self.recorder.shared.collector.guest.os.layout();
        let size = layout.and_then(|it| it.task_fields()?.stacks).map_or(0, |it| it.size);
        // What lies past the task's own stack is not one.
        let length = match head.stack_top.wrapping_sub(head.stack_start) <= size {
            true => 0,
            false => KERNEL_STACK.unsigned_abs().into(),
        };
        let in_use = head.stack_start..head.stack_start.saturating_add(length);
        let mut stale =
            vec![head.stack_top.saturating_sub(size)..head.stack_top, in_use, arch::ENTRY_STACKS];
        let Some((reader, task)) = self.reader.zip(self.recorder.task(state)) else { return stale };
        let (Some(mm), memory) = (task.mm, state.memory) else { return stale };
        let live = self.ram.through(state.cpu.paging);
        // Its `mm_struct` may by now be another process's. A thread may rename itself.
        let is_same = reader
            .task_at(&live, task.address)
            .is_some_and(|it| (it.tid, it.mm) == (task.tid, task.mm));
        match reader.root_table(&memory.through(state.cpu.paging), &task).filter(|_| is_same) {
            Some(root) => {
                let stack =
                    reader.mappings(&live, mm).and_then(|it| it.find(VirtAddr(head.user_sp)));
                stale.extend(stack.map(|it| it.range));
                state.cpu.paging = state.cpu.paging.with_root(root);
            }
            None => stale.push(mm.0..mm.0.saturating_add(MM_BYTES)),
        }
        stale
    }
}
