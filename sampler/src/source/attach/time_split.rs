//! Splits the time of another process's vCPU thread.
//!
//! The scheduler tells for how long the thread had a core, and for how long it waited for one.
//! Samples tell what it did with the core. The rest is idle time, unless the VM was paused.

use tprof_sys::{Thread, monotonic_ns};

use crate::drain::Tally;
use crate::event_source::VcpuState;
use crate::quartile::advance;

const INTERVAL_NS: u64 = 100_000_000;

pub(super) struct TimeSplit<'a> {
    thread: &'a Thread,
    /// The wall clock, and the thread's time on a core and waiting, when this interval began.
    began: [u64; 3],
    /// How much of it, by the samples, went to the guest, to polling while halted, and to the VMM.
    seen: [u64; 3],
    /// What samples have taken of its time on a core, and of its time off one.
    pub(super) sampling_ns: [u64; 2],
    /// The part of its time on a core in which the host, itself a guest, had none.
    pub(super) stolen_ns: u64,
    /// Time that was counted ahead of the wall clock, since the scheduler's figures lag.
    ahead_ns: u64,
}

/// What an interval was like.
pub(super) struct Interval {
    pub(super) wall_ns: u64,
    pub(super) on_core_ns: u64,
    pub(super) is_paused: bool,
}

impl<'a> TimeSplit<'a> {
    pub(super) fn new(thread: &'a Thread) -> Self {
        let [on_core_ns, waiting_ns, _] = thread.times().unwrap_or_default();
        let began = [monotonic_ns(), on_core_ns, waiting_ns];
        Self { thread, began, seen: [0; 3], sampling_ns: [0; 2], stolen_ns: 0, ahead_ns: 0 }
    }

    pub(super) fn is_due(&self) -> bool {
        monotonic_ns() - self.began[0] >= INTERVAL_NS
    }

    /// Notes that a sample has found the vCPU in `state`, and stands for `time_ns`.
    pub(super) fn note(&mut self, state: VcpuState, time_ns: u64) {
        let index = match state {
            VcpuState::Running { .. } => 0,
            VcpuState::Idle => 1,
            VcpuState::Vmm => 2,
        };
        self.seen[index] = self.seen[index].saturating_add(time_ns);
    }

    /// Adds the interval to `tally`, and begins the next. `None` if the thread has gone.
    pub(super) fn end_interval(&mut self, tally: &Tally) -> Option<Interval> {
        let ([on_core_ns, waiting_ns, _], [wall, on_core, waiting]) =
            (self.thread.times()?, &mut self.began);
        let (wall_ns, on_core_ns, waiting_ns) = (
            advance(wall, monotonic_ns()),
            advance(on_core, on_core_ns),
            advance(waiting, waiting_ns),
        );
        let (seen, [taken_ns, stopped_ns]) =
            (std::mem::take(&mut self.seen).map(u128::from), std::mem::take(&mut self.sampling_ns));
        let stolen_ns = std::mem::take(&mut self.stolen_ns).min(on_core_ns);
        let (on_core_ns, waiting_ns) = (on_core_ns - stolen_ns, waiting_ns + stolen_ns);
        let own_ns = on_core_ns.saturating_sub(taken_ns);
        let part = |index: usize| {
            let time_ns = (u128::from(own_ns) * seen[index]).checked_div(seen.iter().sum());
            time_ns.and_then(|it| it.try_into().ok()).unwrap_or(0)
        };
        let busy_ns = self.ahead_ns + on_core_ns + waiting_ns + stopped_ns;
        self.ahead_ns = busy_ns.saturating_sub(wall_ns);
        let is_paused = on_core_ns == 0 && waiting_ns == 0 && self.is_outside_kvm();
        tally.running_ns.add(own_ns - part(1) - part(2));
        tally.idle_ns.add(part(1) + if is_paused { 0 } else { wall_ns.saturating_sub(busy_ns) });
        tally.vmm_ns.add(part(2));
        tally.waiting_ns.add(waiting_ns);
        tally.sampling_ns.add(on_core_ns - own_ns + stopped_ns);
        Some(Interval { wall_ns, on_core_ns: own_ns - part(1), is_paused })
    }

    fn is_outside_kvm(&self) -> bool {
        match self.thread.state() {
            Some(tprof_sys::ThreadState::Runnable) => false,
            Some(tprof_sys::ThreadState::Asleep) => self.thread.halted_vcpu().is_none(),
            _ => true,
        }
    }
}
