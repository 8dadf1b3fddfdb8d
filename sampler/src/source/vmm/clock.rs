//! A vCPU's own time, which stands still while its thread waits for a core or takes samples.
//!
//! Timers run on this clock. So a busy host and the cost of sampling make a run longer, but change
//! neither the shares nor the amounts in its profile.
//!
//! ```text
//!   guest | exit | taking samples | entry | guest
//!       alarm  stop()          resume()
//! ```
//!
//! The exit is timed from the alarm. Nothing marks the end of the entry, so that is taken to be in
//! proportion. Both are small parts of a span, because the rate is lowered as they grow.

use std::fs::File;
use std::io;

use tprof_sys::{Alarm, Kick, monotonic_ns, read_schedstat, thread_time_ns};

use crate::drain::Tally;
use crate::event_source::VcpuState;
use crate::quartile::{Quartile, advance};
use crate::source::pacer::{GUEST_SHARE, Pacer, Spacing, Weight};

/// The two clocks are not read at one instant. A thread whose clocks differ by less kept its core.
const CLOCK_SKEW_NS: u64 = 5000;
/// A vCPU that so many kicks in a row have found busy is not taken to have been halted.
const RECENT_KICKS: u32 = 32;
/// With more vCPUs than this to a core, the halted ones are sampled less often if that takes long.
const CROWDED: u64 = 2;
/// What the exit, and taking a sample, are assumed to cost until they have been timed.
const FIRST_GUESS_NS: u64 = 20_000;
/// A later kick says nothing of the exit. The host itself had no core: it is QEMU, or a guest.
const LONGEST_EXIT_NS: u64 = 500_000;

/// Splits the calling thread's time, as the host's scheduler tells it.
pub(super) struct ThreadClock {
    /// Linux, `Documentation/scheduler/sched-stats.rst`. Every kernel with KVM has it.
    schedstat: Option<File>,
    wall_ns: u64,
    on_core_ns: u64,
    waiting_ns: u64,
    /// How often the thread has been given a core.
    turns: u64,
    /// A wait that came between the readings of the wall clock and of `schedstat`.
    early_ns: u64,
}

/// The time between two readings of a [`ThreadClock`].
#[derive(Clone, Copy, Default)]
pub(super) struct Interval {
    pub(super) on_core_ns: u64,
    /// Ready to run, and without a core.
    pub(super) waiting_ns: u64,
    /// The part of that in which the host, itself a guest, had no core.
    stolen_ns: u64,
    /// Halted, or blocked in the VMM.
    pub(super) asleep_ns: u64,
}

impl ThreadClock {
    pub(super) fn new() -> Self {
        let schedstat = File::open("/proc/thread-self/schedstat").ok();
        Self { schedstat, wall_ns: 0, on_core_ns: 0, waiting_ns: 0, turns: 0, early_ns: 0 }
    }

    pub(super) fn interval(&mut self) -> Interval {
        // Reading the thread's time may cost it its core, so the wall clock comes second.
        let on_core_ns = advance(&mut self.on_core_ns, thread_time_ns());
        let wall_ns = advance(&mut self.wall_ns, monotonic_ns());
        let off_core_ns = wall_ns.saturating_sub(on_core_ns);
        let queued_ns =
            if off_core_ns > CLOCK_SKEW_NS { self.queued(off_core_ns) } else { Some(0) };
        let waiting_ns = queued_ns.unwrap_or(off_core_ns);
        Interval {
            on_core_ns: on_core_ns.min(wall_ns),
            waiting_ns,
            stolen_ns: if queued_ns.is_none() { off_core_ns } else { 0 },
            asleep_ns: off_core_ns - waiting_ns,
        }
    }

    /// The part of the last `off_core_ns` in which the thread was ready to run. `None` if it never
    /// left its core, so that all of it was stolen.
    fn queued(&mut self, off_core_ns: u64) -> Option<u64> {
        let Some([_, waiting_ns, turns]) = self.schedstat.as_ref().and_then(read_schedstat) else {
            return Some(0);
        };
        let added_ns = advance(&mut self.waiting_ns, waiting_ns);
        if advance(&mut self.turns, turns) == 0 && self.early_ns == 0 {
            return None;
        }
        let known_ns = added_ns + self.early_ns;
        self.early_ns = known_ns.saturating_sub(off_core_ns).min(added_ns);
        Some(known_ns.min(off_core_ns))
    }
}

/// The times that a pacer may run on. They count from when sampling was first on.
#[derive(Clone, Copy, Default)]
pub(super) struct Times {
    /// Running the guest, halted or in the VMM.
    pub(super) own_ns: u64,
    pub(super) waiting_ns: u64,
    /// What perf's clocks count although the guest does not get it: samples, and stolen time.
    pub(super) overhead_ns: u64,
}

/// One vCPU's clock, with the alarm that kicks it.
pub(super) struct VcpuClock<'a> {
    tally: &'a Tally,
    thread: ThreadClock,
    pub(super) kick: Kick,
    alarm: Alarm,
    /// When the alarm goes off, on the wall clock.
    set_for: Option<u64>,
    pub(super) times: Times,
    exit_cost: Quartile,
    handling: Quartile,
    /// What it takes to wake the halted vCPU, and how many vCPUs share each of the host's cores.
    waking: Quartile,
    vcpus_per_core: u64,
    /// Sampling time that the thread's next interval includes.
    pending_ns: u64,
    /// The kicks since one last found the vCPU halted.
    busy_kicks: u32,
}

impl<'a> VcpuClock<'a> {
    /// Call it on the vCPU's thread.
    pub(super) fn new(kick: Kick, tally: &'a Tally, vcpus_per_core: u64) -> io::Result<Self> {
        Ok(Self {
            tally,
            thread: ThreadClock::new(),
            kick,
            alarm: Alarm::new(kick)?,
            set_for: None,
            times: Times::default(),
            exit_cost: Quartile(FIRST_GUESS_NS),
            handling: Quartile(FIRST_GUESS_NS),
            waking: Quartile(FIRST_GUESS_NS),
            vcpus_per_core,
            pending_ns: 0,
            busy_kicks: RECENT_KICKS,
        })
    }

    /// Forgets the time since it last ran.
    pub(super) fn restart(&mut self) {
        self.thread.interval();
        self.pending_ns = 0;
    }

    /// How far the clock may be behind when the alarm has gone off on time.
    pub(super) fn precision_ns(&self) -> u64 {
        self.exit_cost.0
    }

    pub(super) fn entry_cost_ns(&self) -> u64 {
        self.exit_cost.0 / 2
    }

    /// The least time between two samples that leaves the guest its share. A halted vCPU loses
    /// nothing to a kick, but many of them would leave no core to those that run.
    pub(super) fn min_gap_ns(&self) -> u64 {
        let own_ns = self.exit_cost.0 + self.handling.0 + self.entry_cost_ns();
        let is_crowding = self.busy_kicks == 0 && self.vcpus_per_core > CROWDED;
        GUEST_SHARE * own_ns.max(if is_crowding { self.vcpus_per_core * self.waking.0 } else { 0 })
    }

    /// Keeps samples `min_gap_ns` apart, and as far apart in real time however much is stolen.
    pub(super) fn spacing(&self, min_gap_ns: u64) -> Spacing {
        Spacing { min_gap: min_gap_ns, slowdown: self.tally.slowdown.get().max(1) }
    }

    /// Stops the clock for a kick that has found the vCPU in `state`. Returns the state that it was
    /// in when it was kicked.
    pub(super) fn stop(&mut self, mut state: VcpuState) -> VcpuState {
        let interval = self.interval(state);
        self.busy_kicks =
            if state == VcpuState::Idle { 0 } else { self.busy_kicks.saturating_add(1) };
        if state == VcpuState::Idle {
            self.waking.add(interval.on_core_ns);
        }
        let has_halted = self.busy_kicks < RECENT_KICKS;
        let has_waited = interval.waiting_ns > self.exit_cost.0;
        if matches!(state, VcpuState::Running { .. }) {
            let late = self.set_for.and_then(|it| self.thread.wall_ns.checked_sub(it));
            if has_waited && interval.asleep_ns > self.exit_cost.0 && has_halted {
                // The kick has woken the thread, and the guest's interrupt came before a core did.
                state = VcpuState::Idle;
            } else if let Some(late) = late
                && !has_waited
                && late < LONGEST_EXIT_NS
            {
                self.exit_cost.add(late);
            }
        }
        if state != VcpuState::Idle {
            self.pending_ns += self.exit_cost.0;
        }
        let elapsed_ns = interval.on_core_ns + interval.asleep_ns;
        let sampling_ns = std::mem::take(&mut self.pending_ns).min(elapsed_ns);
        self.times.own_ns += elapsed_ns - sampling_ns;
        self.account(interval.waiting_ns, sampling_ns);
        state
    }

    /// Starts it again after [`Self::stop`] has given `state`.
    pub(super) fn resume(&mut self, state: VcpuState) {
        let interval = self.interval(state);
        let idle_ns = if state == VcpuState::Idle { interval.asleep_ns } else { 0 };
        self.times.own_ns += idle_ns;
        let handling_ns = interval.on_core_ns + interval.asleep_ns - idle_ns;
        self.tally.slow_sampling_ns.add(handling_ns.saturating_sub(self.min_gap_ns()));
        self.account(interval.waiting_ns, handling_ns);
        if matches!(state, VcpuState::Running { .. }) {
            self.handling.add(handling_ns);
            self.pending_ns = self.entry_cost_ns();
        }
    }

    /// Leaves out the time of a sample that was taken without a kick.
    pub(super) fn exclude(&mut self, sampling_ns: u64) {
        self.pending_ns += sampling_ns;
    }

    /// Arranges a kick after this much more of its own time, or never.
    pub(super) fn set_alarm(&mut self, wait_ns: Option<u64>) {
        self.set_for = wait_ns.map(|it| (self.thread.wall_ns + self.pending_ns).saturating_add(it));
        self.alarm.set(self.set_for);
    }

    /// A halted vCPU is woken only for our kick, so its wait for a core is still idle time.
    fn interval(&mut self, state: VcpuState) -> Interval {
        let mut interval = self.thread.interval();
        self.times.overhead_ns += interval.stolen_ns;
        if state == VcpuState::Idle {
            interval.asleep_ns += std::mem::take(&mut interval.waiting_ns);
        }
        interval
    }

    fn account(&mut self, waiting_ns: u64, sampling_ns: u64) {
        self.times.waiting_ns += waiting_ns;
        self.times.overhead_ns += sampling_ns;
        self.tally.waiting_ns.add(waiting_ns);
        self.tally.sampling_ns.add(sampling_ns);
    }
}

/// A series of points on a vCPU's clock. It is set again only after its sample, so the guest gets
/// to run however short the period is.
pub(super) struct Timer {
    pub(super) pacer: Pacer,
    /// Whether it also runs while the vCPU waits for a core.
    pub(super) is_wall_clock: bool,
}

impl Timer {
    pub(super) fn new(period_ns: u64, is_wall_clock: bool) -> Self {
        Self { pacer: Pacer::new(period_ns, fastrand::Rng::new()), is_wall_clock }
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
