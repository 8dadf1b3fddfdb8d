//! The two things that can say "sample now" on a vCPU's thread: a timer and a host counter.
//!
//! Both wait for their sample, and are set again only after it. So however short the period, the
//! guest always gets room to run, and the periods that this costs are counted as throttled. Only
//! a counter with a ring runs freely, since it stops nothing.

use std::io;

use tprof_machine::{Alarm, Kick, PerfEvent, Reading, monotonic_ns, thread_time_ns};

use crate::Event;
use crate::event::Measure;
use crate::lane::State;
use crate::pacer::{Median, Pacer};
use crate::tally::EventTally;

/// The least time that a guest gets between two samples.
const MIN_ROOM_NS: u64 = 10_000;
/// The room, in counts, that a counter of cycles or time starts with.
const FIRST_ROOM: u64 = 100_000;
/// The thread's CPU time takes a system call to read. Ticks that are on time read it this often.
const CORE_CLOCK_PERIOD_NS: u64 = 16_000_000;

/// Follows how long the calling thread is blocked or without a core.
#[derive(Default)]
struct CoreClock {
    read_at: u64,
    on_core_ns: u64,
}

impl CoreClock {
    /// That time, from the last call to `now`.
    fn take_absence(&mut self, now: u64) -> u64 {
        let then = std::mem::replace(self, Self { read_at: now, on_core_ns: thread_time_ns() });
        now.saturating_sub(then.read_at).saturating_sub(self.on_core_ns - then.on_core_ns)
    }
}

pub(crate) struct Timer {
    alarm: Alarm,
    pacer: Pacer,
    /// How long it takes from the alarm to the probe. The way back is about as long.
    latency: Median,
    set_for: u64,
    last_tick: u64,
    core: CoreClock,
    /// For how long the thread lost its core while it was serving the last tick.
    waited_ns: u64,
}

/// The time since a timer's last tick.
pub(crate) struct Tick {
    pub(crate) elapsed_ns: u64,
    /// The part of it that a running guest cannot be charged with.
    pub(crate) overdue_ns: u64,
    /// The whole periods by which the tick is late.
    pub(crate) missed: u64,
    /// Whether the thread was blocked or without a core when the alarm went off.
    pub(crate) was_off_core: bool,
}

impl Timer {
    pub(crate) fn new(kick: Kick, period_ns: u64) -> io::Result<Self> {
        let (alarm, pacer) = (Alarm::new(kick)?, Pacer::new(period_ns, fastrand::Rng::new()));
        Ok(Self {
            alarm,
            pacer,
            latency: Median::new(2 * MIN_ROOM_NS),
            set_for: 0,
            last_tick: 0,
            core: CoreClock::default(),
            waited_ns: 0,
        })
    }

    pub(crate) fn switch(&mut self, on: bool) {
        if on {
            self.last_tick = monotonic_ns();
            self.core.take_absence(self.last_tick);
            self.pacer.restart(self.last_tick);
            self.set();
        } else {
            self.alarm.set(None);
        }
    }

    /// The time that the guest needs between two samples to get anywhere.
    pub(crate) fn room_ns(&self) -> u64 {
        (2 * self.latency.get()).max(MIN_ROOM_NS)
    }

    /// Notes that the alarm has gone off. `None` for a kick from before it was last set.
    pub(crate) fn tick(&mut self, now: u64, state: State) -> Option<Tick> {
        let late = now.checked_sub(self.set_for)?;
        let elapsed_ns = now - std::mem::replace(&mut self.last_tick, now);
        let is_late = late > self.room_ns();
        // A halt, or an absence long ago, must not be taken for the cause of a later delay.
        let is_stale = now.saturating_sub(self.core.read_at) > CORE_CLOCK_PERIOD_NS;
        let must_read = is_late || is_stale || state == State::Idle;
        let off_core_ns = if must_read { self.core.take_absence(now) } else { 0 };
        let was_off_core = is_late && off_core_ns > late / 2;
        if !was_off_core {
            self.latency.add(late);
        }
        let is_overdue = was_off_core || late > 4 * self.room_ns();
        let missed = if is_overdue { self.pacer.skip(late) } else { 0 };
        let absent_ns = if was_off_core { off_core_ns } else { missed * self.pacer.period() };
        let overdue_ns = (absent_ns + std::mem::take(&mut self.waited_ns)).min(elapsed_ns);
        Some(Tick { elapsed_ns, overdue_ns, missed, was_off_core })
    }

    /// Sets the alarm for the next tick, and returns the number of periods throttled.
    pub(crate) fn set(&mut self) -> u64 {
        let now = monotonic_ns();
        if now - self.last_tick > 4 * self.room_ns() {
            self.waited_ns = self.core.take_absence(now).min(now - self.last_tick);
            self.pacer.postpone(self.waited_ns);
        }
        let next = self.pacer.next(now, self.room_ns());
        self.set_for = next.at;
        self.alarm.set(Some(next.at));
        next.throttled
    }
}

pub(crate) struct HostCounter {
    pub(crate) event: PerfEvent,
    /// `None` if the host keeps the period.
    pacer: Option<Pacer>,
    /// The fewest counts between samples. It doubles while they come too fast, and then shrinks.
    room: u64,
    last: Reading,
    set_at_ns: u64,
}

impl HostCounter {
    pub(crate) fn new(
        kick: Kick,
        event: &Event,
        period: u64,
        leader: Option<&Self>,
    ) -> io::Result<Self> {
        let perf = PerfEvent::open_in(
            leader.map(|it| &it.event),
            event.counter,
            event.user,
            event.kernel,
        )?;
        perf.deliver(kick)?;
        let room = if period < FIRST_ROOM && event.measure != Measure::Occurrences {
            FIRST_ROOM
        } else {
            1
        };
        let pacer = Some(Pacer::new(period, fastrand::Rng::new()));
        Ok(Self { event: perf, pacer, room, last: Reading::default(), set_at_ns: 0 })
    }

    pub(crate) fn with_ring(event: &Event, period: u64) -> io::Result<Self> {
        let event = PerfEvent::open_ring(event.counter, event.user, event.kernel, period)?;
        Ok(Self { event, pacer: None, room: 0, last: Reading::default(), set_at_ns: 0 })
    }

    /// Returns the number of periods throttled.
    pub(crate) fn switch(&mut self, on: bool) -> u64 {
        self.pacer.iter_mut().for_each(|pacer| pacer.restart(self.last.count));
        let throttled = if on { self.arm() } else { 0 };
        self.event.switch(on);
        throttled
    }

    /// What was counted since the last call. For how long it had a counter goes to `tally`.
    pub(crate) fn take_count(&mut self, tally: &EventTally) -> u64 {
        let Some(now) = self.event.read() else { return 0 };
        let added = now.since(&std::mem::replace(&mut self.last, now));
        tally.enabled_ns.add(added.enabled_ns);
        tally.counting_ns.add(added.running_ns);
        added.count
    }

    /// Starts the next period after an overflow that was seen at `now`, given the time that the
    /// guest needs. Returns the number of periods throttled.
    pub(crate) fn set(&mut self, now: u64, room_ns: u64) -> u64 {
        let crowded = now.saturating_sub(self.set_at_ns) < 3 * room_ns / 2;
        self.room = if crowded { self.room * 2 } else { self.room - self.room / 8 }.min(1 << 40);
        self.arm()
    }

    fn arm(&mut self) -> u64 {
        let Some(pacer) = &mut self.pacer else { return 0 };
        let next = pacer.next(self.last.count, self.room);
        self.event.overflow_in(next.at - self.last.count);
        self.set_at_ns = monotonic_ns();
        next.throttled
    }
}
