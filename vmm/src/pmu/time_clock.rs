//! `clock=time`: cycles from the vCPU's running time.
//!
//! The thread's CPU clock is read on either side of `KVM_RUN`, which leaves out halts, waits for a
//! core and our own work. What it does hold is KVM's way in and out, which on the emulated host is
//! as long as a whole sampling period of the guest's. The shortest stay so far shows that cost.
//!
//! A host that is itself a VM may lose its core without knowing, and that would count as running.
//! So an alarm is always set while a counter runs, and a stay counts only up to that alarm. It is
//! near after each exit and each overflow, where one lost time slice would cost the overflow
//! handler whole periods, and backs off while the guest is left alone.
//!
//! A change of privilege causes no exit. So while a counter tells user from kernel, the vCPU is
//! kicked about once a millisecond, and time goes to the mode that the last kick found. Exits say
//! nothing of the mode: most of them are the PMU driver's own.

use std::io;

use tprof_sys::{Alarm, Kick, monotonic_ns, thread_time_ns};
use tprof_vpmu::{Event, Pmu, Running};

use super::{Clock, Left};

const NS_PER_SECOND: u128 = 1_000_000_000;
/// The mean time between two looks at the mode, and at a halted vCPU.
const LOOK_NS: u64 = 1_000_000;
/// The longest time between two looks, when no counter tells the modes apart.
const LONGEST_LOOK_NS: u64 = 32 * LOOK_NS;
/// By this much, beside the overhead, an alarm may be late while the guest really runs on.
const LATENCY_NS: u64 = 50_000;
/// No host takes longer than this to enter and leave a guest.
const MOST_OVERHEAD_NS: u64 = 200_000;
/// The least time that the guest gets before the next kick, beside the overhead.
const MIN_ROOM_NS: u64 = 5_000;

/// The cost of a stay in `KVM_RUN` in which the guest does next to nothing.
struct Overhead(u64);

impl Overhead {
    /// A typical stay takes somewhat longer than the shortest.
    fn typical(&self) -> u64 {
        self.0 * 3 / 2
    }

    fn learn(&mut self, stay_ns: u64) {
        self.0 = self.0.min(stay_ns);
    }
}

/// Turns stays in `KVM_RUN` into the guest's own time.
struct Meter {
    exit: Overhead,
    halt: Overhead,
    user: bool,
    halted: bool,
}

impl Meter {
    fn new() -> Self {
        let (exit, halt) = (Overhead(MOST_OVERHEAD_NS), Overhead(MOST_OVERHEAD_NS));
        Self { exit, halt, user: false, halted: false }
    }

    /// The guest's part of a stay, in the mode that `self.user` then says.
    fn guest_ns(&mut self, stay_ns: u64, left: Left) -> u64 {
        self.halted = left == Left::Halted;
        match left {
            Left::Halted => {
                self.halt.learn(stay_ns);
                self.user = false;
                return stay_ns.saturating_sub(self.halt.typical());
            }
            Left::Exited => self.exit.learn(stay_ns),
            // A kick on the way in finds the mode of the last exit.
            Left::Kicked { user } if stay_ns > self.exit.typical() => self.user = user,
            Left::Kicked { .. } => {}
        }
        // However short the stay, a running counter must be seen to move.
        stay_ns.saturating_sub(self.exit.typical()).max(stay_ns / 64)
    }

    fn feeds(&self, counter: &Running) -> bool {
        TimeClock::can_count(counter.event) && if self.user { counter.user } else { counter.kernel }
    }
}

/// The thread's CPU time. That takes a system call to read, so across a short stretch, in which
/// the thread cannot have lost its core for long, the wall clock stands in for it.
#[derive(Default)]
struct OnCore {
    wall_ns: u64,
    cpu_ns: u64,
}

impl OnCore {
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
    on_core: OnCore,
    clock_hz: u64,
    meter: Meter,
    entered_ns: u64,
    stay_ns: u64,
    alarm: Alarm,
    alarm_at: Option<u64>,
    next_look: u64,
    look_ns: u64,
    /// How long the present stay can honestly be.
    longest_ns: u64,
}

impl TimeClock {
    pub(super) fn new(clock_hz: u64) -> io::Result<Self> {
        let (meter, alarm) = (Meter::new(), Alarm::new(Kick::PMU)?);
        Ok(Self {
            on_core: OnCore::default(),
            clock_hz,
            meter,
            entered_ns: 0,
            stay_ns: 0,
            alarm,
            alarm_at: None,
            next_look: 0,
            look_ns: LOOK_NS,
            longest_ns: 0,
        })
    }

    pub(super) fn can_count(event: Event) -> bool {
        matches!(event, Event::Cycles | Event::RefCycles)
    }

    fn cycles_until_overflow(&self, pmu: &Pmu) -> Option<u64> {
        pmu.running().filter(|it| self.meter.feeds(it)).filter_map(|it| it.until_interrupt).min()
    }

    /// When the vCPU must next be kicked.
    fn deadline(&mut self, pmu: &Pmu, now: u64) -> Option<u64> {
        let overhead = self.meter.exit.typical();
        let least = if self.meter.halted { LOOK_NS } else { overhead + MIN_ROOM_NS };
        let overflow = self.cycles_until_overflow(pmu).map(|cycles| {
            let ns = scale(cycles, NS_PER_SECOND, self.clock_hz.into());
            now.saturating_add(ns.max(least)).saturating_add(overhead)
        });
        let mut counters = pmu.running().filter(|it| Self::can_count(it.event)).peekable();
        counters.peek()?;
        if counters.any(|it| it.user != it.kernel) {
            self.look_ns = LOOK_NS;
        }
        if !(now + 1..now + 2 * self.look_ns).contains(&self.next_look) {
            self.next_look = now + fastrand::u64(self.look_ns / 2..self.look_ns * 3 / 2);
        }
        Some(overflow.map_or(self.next_look, |overflow| overflow.min(self.next_look)))
    }
}

fn scale(value: u64, times: u128, by: u128) -> u64 {
    (u128::from(value) * times).div_ceil(by.max(1)).try_into().unwrap_or(u64::MAX)
}

impl Clock for TimeClock {
    fn start(&mut self, pmu: &Pmu) {
        let mut now = monotonic_ns();
        let deadline = self.deadline(pmu, now);
        let slack = self.meter.exit.typical() + LATENCY_NS;
        self.longest_ns = deadline.map_or(u64::MAX, |deadline| deadline - now + slack);
        if deadline != self.alarm_at {
            self.alarm.set(deadline);
            self.alarm_at = deadline;
            now = monotonic_ns();
        }
        self.entered_ns = self.on_core.at(now);
    }

    fn stop(&mut self) {
        self.stay_ns = (self.on_core.at(monotonic_ns()) - self.entered_ns).min(self.longest_ns);
    }

    fn count(&mut self, pmu: &mut Pmu, left: Left) {
        let ns = self.meter.guest_ns(self.stay_ns, left);
        let cycles = scale(ns, self.clock_hz.into(), NS_PER_SECOND);
        let overflows = self.cycles_until_overflow(pmu).is_some_and(|until| until <= cycles);
        self.look_ns = match left == Left::Exited || overflows {
            true => LOOK_NS,
            false => LONGEST_LOOK_NS.min(2 * self.look_ns),
        };
        pmu.advance(|counter| if self.meter.feeds(counter) { cycles } else { 0 });
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_way_in_and_out_is_not_the_guests_time() {
        let mut meter = Meter::new();
        let traps: u64 =
            [100_000, 120_000, 110_000].map(|ns| meter.guest_ns(ns, Left::Exited)).iter().sum();
        assert!((1..10_000).contains(&traps));
        assert_eq!(meter.guest_ns(1_150_000, Left::Exited), 1_000_000);
    }

    #[test]
    fn only_a_kick_tells_the_mode() {
        let mut meter = Meter::new();
        meter.guest_ns(2_000, Left::Exited);
        meter.guest_ns(1_000_000, Left::Kicked { user: true });
        meter.guest_ns(500_000, Left::Exited);
        meter.guest_ns(1_000, Left::Kicked { user: false });
        assert!(meter.user);
        meter.guest_ns(1_000_000, Left::Kicked { user: false });
        assert!(!meter.user);
    }

    #[test]
    fn looking_at_a_halted_vcpu_costs_it_nothing() {
        let mut meter = Meter::new();
        assert_eq!([40_000, 50_000, 45_000].map(|ns| meter.guest_ns(ns, Left::Halted)), [0; 3]);
    }
}
