//! A vCPU's own time, which stands still while its thread waits for a core or takes samples.
//!
//! Timers run on this clock. So a busy host and the cost of sampling make a run longer, but change
//! neither the shares nor the amounts in its profile.
//!
//! ```text
//!   guest | way out | taking samples | way in | guest
//!       alarm     stop()          resume()
//! ```
//!
//! The way out is timed from the alarm. Nothing marks the end of the way in, so that is taken to be
//! in proportion. Both are small parts of a span, because the rate is lowered as they grow.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use tprof_sys::{Alarm, Kick, monotonic_ns, thread_time_ns};

use crate::lane::State;
use crate::pacer::Spacing;
use crate::tally::Tally;

/// A vCPU gets this many times as long as its samples take. perf's default limit is the same.
const ROOM: u64 = 3;
/// The two clocks are not read at one instant. A thread whose clocks differ by less kept its core.
const CLOCK_SKEW_NS: u64 = 5000;
/// A vCPU that so many kicks in a row have found busy is not taken to have been halted.
const RECENT_KICKS: u32 = 32;
/// What the way out, and taking a sample, are held to cost until they have been timed.
const FIRST_GUESS_NS: u64 = 20_000;
/// A later kick says nothing of the way out. The host itself had no core: it is QEMU, or a guest.
const LONGEST_WAY_OUT_NS: u64 = 500_000;

/// Splits the calling thread's time, as the host's scheduler tells it.
pub(crate) struct ThreadClock {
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
pub(crate) struct Lap {
    pub(crate) on_core_ns: u64,
    /// Ready to run, and without a core.
    pub(crate) waiting_ns: u64,
    /// Halted, or blocked in the VMM.
    pub(crate) asleep_ns: u64,
}

impl ThreadClock {
    pub(crate) fn new() -> Self {
        let schedstat = File::open("/proc/thread-self/schedstat").ok();
        Self { schedstat, wall_ns: 0, on_core_ns: 0, waiting_ns: 0, turns: 0, early_ns: 0 }
    }

    pub(crate) fn lap(&mut self) -> Lap {
        // Reading the thread's time may cost it its core, so the wall clock comes second.
        let on_core_ns = advance(&mut self.on_core_ns, thread_time_ns());
        let wall_ns = advance(&mut self.wall_ns, monotonic_ns());
        let off_core_ns = wall_ns.saturating_sub(on_core_ns);
        let waiting_ns = if off_core_ns > CLOCK_SKEW_NS { self.waited(off_core_ns) } else { 0 };
        Lap { on_core_ns: on_core_ns.min(wall_ns), waiting_ns, asleep_ns: off_core_ns - waiting_ns }
    }

    /// The part of the last `off_core_ns` in which the thread was ready to run.
    fn waited(&mut self, off_core_ns: u64) -> u64 {
        let Some([waiting_ns, turns]) = self.read_schedstat() else { return 0 };
        let added_ns = advance(&mut self.waiting_ns, waiting_ns);
        if advance(&mut self.turns, turns) == 0 && self.early_ns == 0 {
            // It never left its core. The host is a guest too, and the core itself was away.
            return off_core_ns;
        }
        let known_ns = added_ns + self.early_ns;
        self.early_ns = known_ns.saturating_sub(off_core_ns).min(added_ns);
        known_ns.min(off_core_ns)
    }

    fn read_schedstat(&self) -> Option<[u64; 2]> {
        let mut line = [0; 64];
        let length = self.schedstat.as_ref()?.read_at(&mut line, 0).ok()?;
        let mut fields = str::from_utf8(&line[..length]).ok()?.split_whitespace().skip(1);
        Some([fields.next()?.parse().ok()?, fields.next()?.parse().ok()?])
    }
}

/// Sets `total` to `now`, and says by how much it has grown.
pub(crate) fn advance(total: &mut u64, now: u64) -> u64 {
    now.saturating_sub(std::mem::replace(total, now))
}

/// Follows the lower quartile of a series of times. A busy host delays most, but not those.
pub(crate) struct Quartile(pub(crate) u64);

impl Quartile {
    pub(crate) fn add(&mut self, value: u64) {
        let step = self.0 / 32 + 1;
        self.0 = if value > self.0 { self.0 + step } else { self.0.saturating_sub(3 * step) };
    }
}

/// The times that a pacer may run on. They count from when sampling was first on.
#[derive(Clone, Copy, Default)]
pub(crate) struct Times {
    /// Running the guest, halted or in the VMM.
    pub(crate) own_ns: u64,
    pub(crate) waiting_ns: u64,
    pub(crate) sampling_ns: u64,
}

/// One vCPU's clock, with the alarm that kicks it.
pub(crate) struct VcpuClock<'a> {
    tally: &'a Tally,
    thread: ThreadClock,
    pub(crate) kick: Kick,
    alarm: Alarm,
    /// When the alarm goes off, on the wall clock.
    set_for: Option<u64>,
    pub(crate) times: Times,
    way_out: Quartile,
    handling: Quartile,
    /// Sampling time that the thread's next lap includes.
    unpaid_ns: u64,
    /// The kicks since one last found the vCPU halted.
    busy_kicks: u32,
}

impl<'a> VcpuClock<'a> {
    /// Call it on the vCPU's thread.
    pub(crate) fn new(kick: Kick, tally: &'a Tally) -> io::Result<Self> {
        Ok(Self {
            tally,
            thread: ThreadClock::new(),
            kick,
            alarm: Alarm::new(kick)?,
            set_for: None,
            times: Times::default(),
            way_out: Quartile(FIRST_GUESS_NS),
            handling: Quartile(FIRST_GUESS_NS),
            unpaid_ns: 0,
            busy_kicks: RECENT_KICKS,
        })
    }

    /// Forgets the time since it last ran.
    pub(crate) fn restart(&mut self) {
        self.thread.lap();
        self.unpaid_ns = 0;
    }

    /// How far the clock may be behind when the alarm has gone off on time.
    pub(crate) fn precision_ns(&self) -> u64 {
        self.way_out.0
    }

    pub(crate) fn way_in_ns(&self) -> u64 {
        self.way_out.0 / 2
    }

    /// The time that the guest needs for each sample, if sampling is not to crowd it out.
    pub(crate) fn room_ns(&self) -> u64 {
        ROOM * (self.way_out.0 + self.handling.0 + self.way_in_ns())
    }

    /// Keeps samples `room_ns` apart, and as far apart in real time however much is stolen.
    pub(crate) fn spacing(&self, room_ns: u64) -> Spacing {
        Spacing { room: room_ns, slowdown: self.tally.slowdown.get().max(1) }
    }

    /// Stops the clock for a kick that has found the vCPU in `state`. Returns the state that it was
    /// in when it was kicked.
    pub(crate) fn stop(&mut self, mut state: State) -> State {
        let lap = self.lap(state);
        self.busy_kicks = if state == State::Idle { 0 } else { self.busy_kicks.saturating_add(1) };
        let has_halted = self.busy_kicks < RECENT_KICKS;
        let has_waited = lap.waiting_ns > self.way_out.0;
        if matches!(state, State::Running { .. }) {
            let late = self.set_for.and_then(|it| self.thread.wall_ns.checked_sub(it));
            if has_waited && lap.asleep_ns > self.way_out.0 && has_halted {
                // The kick has woken the thread, and the guest's interrupt came before a core did.
                state = State::Idle;
            } else if let Some(late) = late
                && !has_waited
                && late < LONGEST_WAY_OUT_NS
            {
                self.way_out.add(late);
            }
        }
        if state != State::Idle {
            self.unpaid_ns += self.way_out.0;
        }
        let elapsed_ns = lap.on_core_ns + lap.asleep_ns;
        let sampling_ns = std::mem::take(&mut self.unpaid_ns).min(elapsed_ns);
        self.times.own_ns += elapsed_ns - sampling_ns;
        self.account(lap.waiting_ns, sampling_ns);
        state
    }

    /// Starts it again after [`Self::stop`] has given `state`.
    pub(crate) fn resume(&mut self, state: State) {
        let lap = self.lap(state);
        let idle_ns = if state == State::Idle { lap.asleep_ns } else { 0 };
        self.times.own_ns += idle_ns;
        let handling_ns = lap.on_core_ns + lap.asleep_ns - idle_ns;
        self.tally.slow_sampling_ns.add(handling_ns.saturating_sub(self.room_ns()));
        self.account(lap.waiting_ns, handling_ns);
        if matches!(state, State::Running { .. }) {
            self.handling.add(handling_ns);
            self.unpaid_ns = self.way_in_ns();
        }
    }

    /// Leaves out the time of a sample that was taken without a kick.
    pub(crate) fn exclude(&mut self, sampling_ns: u64) {
        self.unpaid_ns += sampling_ns;
    }

    /// Has the vCPU kicked after this much more of its own time, or never.
    pub(crate) fn set_alarm(&mut self, wait_ns: Option<u64>) {
        self.set_for = wait_ns.map(|it| (self.thread.wall_ns + self.unpaid_ns).saturating_add(it));
        self.alarm.set(self.set_for);
    }

    /// A halted vCPU is woken only for our kick, so its wait for a core is still idle time.
    fn lap(&mut self, state: State) -> Lap {
        let mut lap = self.thread.lap();
        if state == State::Idle {
            lap.asleep_ns += std::mem::take(&mut lap.waiting_ns);
        }
        lap
    }

    fn account(&mut self, waiting_ns: u64, sampling_ns: u64) {
        self.times.waiting_ns += waiting_ns;
        self.times.sampling_ns += sampling_ns;
        self.tally.waiting_ns.add(waiting_ns);
        self.tally.sampling_ns.add(sampling_ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn delays_to_two_times_in_three_do_not_move_the_quartile() {
        let mut quartile = Quartile(10);
        (0..1000).for_each(|n| quartile.add(if n % 3 == 0 { 30_000 } else { 4_000_000 }));
        assert!(quartile.0.abs_diff(30_000) < 5000);
    }
}
