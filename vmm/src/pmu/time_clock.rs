//! `clock=time`: cycles from the vCPU's running time.
//!
//! The thread's CPU clock is read on either side of `KVM_RUN`, which leaves out halts, waits for a
//! core and our own work. It does include KVM's entry and exit, which on the emulated host is
//! as long as a whole sampling period of the guest's. The shortest `KVM_RUN` so far measures that
//! cost.
//!
//! A host that is itself a VM may lose its core without knowing, and that would count as running.
//! So an alarm is always set while a counter runs, and a run counts only up to that alarm. It is
//! near after each exit and each overflow, where one lost time slice would cost the overflow
//! handler whole periods, and backs off while the guest is left alone.
//!
//! A change of privilege causes no exit. So while a counter tells user from kernel, the vCPU is
//! kicked about once a millisecond, and time goes to the mode that the last kick found. Exits say
//! nothing of the mode: most of them are the PMU driver's own.

use std::io;

use tprof_sys::{Alarm, Kick, monotonic_ns, thread_time_ns};
use tprof_vpmu::{Event, Pmu, Running};

use super::{Clock, ExitCause};

const NS_PER_SECOND: u128 = 1_000_000_000;
/// The mean time between two polls of the mode, or of a halted vCPU.
const POLL_NS: u64 = 1_000_000;
/// The longest time between two polls, when no counter tells the modes apart.
const MAX_POLL_NS: u64 = 32 * POLL_NS;
/// By this much, beside the overhead, an alarm may be late while the guest really runs on.
const LATENCY_NS: u64 = 50_000;
/// No host takes longer than this to enter and leave a guest.
const MAX_OVERHEAD_NS: u64 = 200_000;
/// The least time that the guest gets before the next kick, beside the overhead.
const MIN_RUN_NS: u64 = 5_000;

/// The cost of a `KVM_RUN` in which the guest does next to nothing.
struct Overhead(u64);

impl Overhead {
    /// A typical run takes somewhat longer than the shortest.
    fn typical(&self) -> u64 {
        self.0 * 3 / 2
    }

    fn observe(&mut self, run_ns: u64) {
        self.0 = self.0.min(run_ns);
    }
}

/// Turns time in `KVM_RUN` into the guest's own time.
struct GuestTime {
    exit: Overhead,
    halt: Overhead,
    user: bool,
    halted: bool,
}

impl GuestTime {
    fn new() -> Self {
        let (exit, halt) = (Overhead(MAX_OVERHEAD_NS), Overhead(MAX_OVERHEAD_NS));
        Self { exit, halt, user: false, halted: false }
    }

    /// The guest's part of a run, in the mode that `self.user` then says.
    fn guest_ns(&mut self, run_ns: u64, cause: ExitCause) -> u64 {
        self.halted = cause == ExitCause::Halted;
        match cause {
            ExitCause::Halted => {
                self.halt.observe(run_ns);
                self.user = false;
                return run_ns.saturating_sub(self.halt.typical());
            }
            ExitCause::Exited => self.exit.observe(run_ns),
            // A kick on the way in finds the mode of the last exit.
            ExitCause::Kicked { user } if run_ns > self.exit.typical() => self.user = user,
            ExitCause::Kicked { .. } => {}
        }
        // However short the run, a running counter must be seen to move.
        run_ns.saturating_sub(self.exit.typical()).max(run_ns / 64)
    }

    fn drives(&self, counter: &Running) -> bool {
        TimeClock::can_count(counter.event) && if self.user { counter.user } else { counter.kernel }
    }
}

/// The thread's CPU time. That takes a system call to read, so across a short stretch, in which
/// the thread cannot have lost its core for long, the wall clock is used instead.
#[derive(Default)]
struct ThreadClock {
    wall_ns: u64,
    cpu_ns: u64,
}

impl ThreadClock {
    const SHORT_NS: u64 = 30_000;

    fn at(&mut self, now: u64) -> u64 {
        self.cpu_ns = match now - std::mem::replace(&mut self.wall_ns, now) {
            passed @ ..Self::SHORT_NS => self.cpu_ns + passed,
            _ => thread_time_ns().max(self.cpu_ns),
        };
        self.cpu_ns
    }
}

pub(super) struct TimeClock {
    thread_clock: ThreadClock,
    clock_hz: u64,
    guest_time: GuestTime,
    entered_ns: u64,
    run_ns: u64,
    alarm: Alarm,
    alarm_at: Option<u64>,
    next_poll: u64,
    poll_ns: u64,
    /// The most time that the current run may count for.
    max_run_ns: u64,
}

impl TimeClock {
    pub(super) fn new(clock_hz: u64) -> io::Result<Self> {
        let (guest_time, alarm) = (GuestTime::new(), Alarm::new(Kick::PMU)?);
        Ok(Self {
            thread_clock: ThreadClock::default(),
            clock_hz,
            guest_time,
            entered_ns: 0,
            run_ns: 0,
            alarm,
            alarm_at: None,
            next_poll: 0,
            poll_ns: POLL_NS,
            max_run_ns: 0,
        })
    }

    pub(super) fn can_count(event: Event) -> bool {
        matches!(event, Event::Cycles | Event::RefCycles)
    }

    fn cycles_until_overflow(&self, pmu: &Pmu) -> Option<u64> {
        pmu.running()
            .filter(|it| self.guest_time.drives(it))
            .filter_map(|it| it.until_interrupt)
            .min()
    }

    /// When the vCPU must next be kicked.
    fn deadline(&mut self, pmu: &Pmu, now: u64) -> Option<u64> {
        let overhead = self.guest_time.exit.typical();
        let least = if self.guest_time.halted { POLL_NS } else { overhead + MIN_RUN_NS };
        let overflow = self.cycles_until_overflow(pmu).map(|cycles| {
            let ns = scale(cycles, NS_PER_SECOND, self.clock_hz.into());
            now.saturating_add(ns.max(least)).saturating_add(overhead)
        });
        let mut counters = pmu.running().filter(|it| Self::can_count(it.event)).peekable();
        counters.peek()?;
        if counters.any(|it| it.user != it.kernel) {
            self.poll_ns = POLL_NS;
        }
        if !(now + 1..now + 2 * self.poll_ns).contains(&self.next_poll) {
            self.next_poll = now + fastrand::u64(self.poll_ns / 2..self.poll_ns * 3 / 2);
        }
        Some(overflow.map_or(self.next_poll, |overflow| overflow.min(self.next_poll)))
    }
}

fn scale(value: u64, times: u128, by: u128) -> u64 {
    (u128::from(value) * times).div_ceil(by.max(1)).try_into().unwrap_or(u64::MAX)
}

impl Clock for TimeClock {
    fn start(&mut self, pmu: &Pmu) {
        let mut now = monotonic_ns();
        let deadline = self.deadline(pmu, now);
        let slack = self.guest_time.exit.typical() + LATENCY_NS;
        self.max_run_ns = deadline.map_or(u64::MAX, |deadline| deadline - now + slack);
        if deadline != self.alarm_at {
            self.alarm.set(deadline);
            self.alarm_at = deadline;
            now = monotonic_ns();
        }
        self.entered_ns = self.thread_clock.at(now);
    }

    fn stop(&mut self) {
        self.run_ns = (self.thread_clock.at(monotonic_ns()) - self.entered_ns).min(self.max_run_ns);
    }

    fn count(&mut self, pmu: &mut Pmu, cause: ExitCause) {
        let ns = self.guest_time.guest_ns(self.run_ns, cause);
        let cycles = scale(ns, self.clock_hz.into(), NS_PER_SECOND);
        let overflows = self.cycles_until_overflow(pmu).is_some_and(|until| until <= cycles);
        self.poll_ns = match cause == ExitCause::Exited || overflows {
            true => POLL_NS,
            false => MAX_POLL_NS.min(2 * self.poll_ns),
        };
        pmu.advance(|counter| if self.guest_time.drives(counter) { cycles } else { 0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_in_and_out_is_not_the_guests_time() {
        let mut guest_time = GuestTime::new();
        let traps: u64 = [100_000, 120_000, 110_000]
            .map(|ns| guest_time.guest_ns(ns, ExitCause::Exited))
            .iter()
            .sum();
        assert!((1..10_000).contains(&traps));
        assert_eq!(guest_time.guest_ns(1_150_000, ExitCause::Exited), 1_000_000);
    }

    #[test]
    fn only_a_kick_tells_the_mode() {
        let mut guest_time = GuestTime::new();
        guest_time.guest_ns(2_000, ExitCause::Exited);
        guest_time.guest_ns(1_000_000, ExitCause::Kicked { user: true });
        guest_time.guest_ns(500_000, ExitCause::Exited);
        guest_time.guest_ns(1_000, ExitCause::Kicked { user: false });
        assert!(guest_time.user);
        guest_time.guest_ns(1_000_000, ExitCause::Kicked { user: false });
        assert!(!guest_time.user);
    }

    #[test]
    fn polling_a_halted_vcpu_costs_it_nothing() {
        let mut guest_time = GuestTime::new();
        assert_eq!(
            [40_000, 50_000, 45_000].map(|ns| guest_time.guest_ns(ns, ExitCause::Halted)),
            [0; 3]
        );
    }
}
