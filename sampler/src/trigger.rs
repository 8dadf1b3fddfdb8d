//! The two things that can say "sample now" on a vCPU's thread: a timer and a host counter.
//!
//! Both are one-shot, and are set again only after a sample. So however short the period, the
//! guest always gets room to run, and the periods that this costs are counted as throttled.

use std::io;

use tprof_machine::{Alarm, Kick, PerfEvent, Reading, monotonic_ns, thread_time_ns};

use crate::Event;
use crate::event::Measure;
use crate::pacer::{Median, Pacer};
use crate::tally::EventTally;

/// The least time that a guest gets between two samples.
const MIN_ROOM_NS: u64 = 10_000;
/// The room, in counts, that a counter of cycles or time starts with.
const FIRST_ROOM: u64 = 100_000;

pub(crate) struct Timer {
    alarm: Alarm,
    pacer: Pacer,
    /// How long it takes from the alarm to the probe. The way back is about as long.
    latency: Median,
    set_for: u64,
    last_tick: u64,
    /// The thread's CPU time at the last tick.
    last_on_core: u64,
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
            last_on_core: 0,
            waited_ns: 0,
        })
    }

    pub(crate) fn switch(&mut self, on: bool) {
        if on {
            (self.last_tick, self.last_on_core) = (monotonic_ns(), thread_time_ns());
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
    pub(crate) fn tick(&mut self, now: u64) -> Option<Tick> {
        let late = now.checked_sub(self.set_for)?;
        let elapsed_ns = now - std::mem::replace(&mut self.last_tick, now);
        let before = std::mem::replace(&mut self.last_on_core, thread_time_ns());
        let off_core_ns = elapsed_ns.saturating_sub(self.last_on_core - before);
        let was_off_core = late > self.room_ns() && off_core_ns > late / 2;
        if !was_off_core {
            self.latency.add(late);
        }
        let is_overdue = was_off_core || late > 4 * self.room_ns();
        let missed = if is_overdue { self.pacer.skip(late) } else { 0 };
        let overdue_ns = missed * self.pacer.period() + std::mem::take(&mut self.waited_ns);
        let overdue_ns = if was_off_core { elapsed_ns } else { overdue_ns.min(elapsed_ns) };
        Some(Tick { elapsed_ns, overdue_ns, missed, was_off_core })
    }

    /// Sets the alarm for the next tick, and returns the number of periods throttled.
    pub(crate) fn set(&mut self) -> u64 {
        let now = monotonic_ns();
        // Reading its CPU time is where the scheduler is most likely to take a thread's core.
        if now - self.last_tick > 4 * self.room_ns() {
            let on_core_ns = thread_time_ns() - self.last_on_core;
            self.waited_ns = (now - self.last_tick).saturating_sub(on_core_ns);
            self.pacer.postpone(self.waited_ns);
        }
        let next = self.pacer.next(now, self.room_ns());
        self.set_for = next.at;
        self.alarm.set(Some(next.at));
        next.throttled
    }
}

pub(crate) struct HostCounter {
    event: PerfEvent,
    pacer: Pacer,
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
        let pacer = Pacer::new(period, fastrand::Rng::new());
        Ok(Self { event: perf, pacer, room, last: Reading::default(), set_at_ns: 0 })
    }

    /// Returns the number of periods throttled.
    pub(crate) fn switch(&mut self, on: bool) -> u64 {
        self.pacer.restart(self.last.count);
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
        let next = self.pacer.next(self.last.count, self.room);
        self.event.overflow_in(next.at - self.last.count);
        self.set_at_ns = monotonic_ns();
        next.throttled
    }
}
