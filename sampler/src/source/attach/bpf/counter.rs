//! One event on one vCPU's thread: its perf event, its samples' weights, and its rate.

use std::io;
use std::os::fd::OwnedFd;

use tprof_sys::bpf::Program;
use tprof_sys::{Counter, PerfEvent};

use crate::drain::EventTally;
use crate::event::Measure;
use crate::event_source::EventSource;
use crate::quartile::advance;
use crate::source::attach::time_split::TimeSplit;
use crate::source::pacer::Weight;

/// A faster rate is reached in steps, so that no rate can stall a VM before it is lowered.
const FIRST_PERIOD: u64 = 250_000;
/// The host's timers take no shorter one.
const SHORTEST_PERIOD_NS: u64 = 10_000;
/// In spans.
const LATEST: u64 = 3;
const MAX_STRIDE: u64 = 1 << 30;
/// The program may take one part in this many of the time. Its interrupt takes more again.
const MAX_COST: u64 = 8;

pub(super) struct EventCounter {
    event: PerfEvent,
    /// `None` if the event is only counted.
    link: Option<OwnedFd>,
    is_clock: bool,
    period: u64,
    /// The periods from one sample to the next.
    stride: u64,
    /// The count at the last sample, and the part of it that no sample stands for yet.
    last: u64,
    owed: u64,
    /// What the program has taken in this interval, and what the host has not had.
    cost_ns: u64,
    stolen_ns: u64,
}

impl EventCounter {
    pub(super) fn open(
        source: &EventSource,
        thread: u32,
        counts_host: bool,
        program: &Program,
        cookie: u64,
    ) -> io::Result<Self> {
        // `off-cpu` gets a clock too, which is never switched on.
        let (event, is_clock) = (&source.event, source.is_cpu_time() || source.is_off_cpu());
        let (counter, period) = match is_clock {
            true => (Counter::CPU_CLOCK, source.timer_period),
            false => (event.counter, source.counter_period),
        };
        let period = period.unwrap_or(1);
        let stride =
            if event.measure == Measure::Occurrences { 1 } else { FIRST_PERIOD.div_ceil(period) };
        let event = PerfEvent::open_on(
            thread,
            (counter, event.user, event.kernel),
            counts_host,
            period * stride,
        )?;
        let link = source.needs_samples().then(|| program.attach(&event, cookie)).transpose()?;
        Ok(Self {
            event,
            link,
            is_clock,
            period,
            stride,
            last: 0,
            owed: 0,
            cost_ns: 0,
            stolen_ns: 0,
        })
    }

    pub(super) fn switch(&self, on: bool) {
        if self.link.is_some() || !self.is_clock {
            self.event.switch(on);
        }
    }

    /// What a sample stands for that has found the count at `count`, and has taken `cost_ns`. After
    /// a loss, that is only its own span.
    pub(super) fn weigh(
        &mut self,
        count: u64,
        cost_ns: u64,
        follows_loss: bool,
        time: &mut TimeSplit<'_>,
    ) -> Weight {
        let (added, span) =
            (advance(&mut self.last, count), self.period.saturating_mul(self.stride));
        self.cost_ns += cost_ns;
        time.sampling_ns[0] += cost_ns;
        self.owed += match (follows_loss, self.is_clock) {
            (true, _) => added.min(span),
            // A timer is this late only if the host, itself a guest, had no core.
            (false, true) => {
                let own = added.min(span.saturating_mul(LATEST));
                time.stolen_ns = time.stolen_ns.max(self.stolen_ns + added - own);
                self.stolen_ns += added - own;
                own.saturating_sub(cost_ns)
            }
            (false, false) => added,
        };
        let periods = self.owed / self.period;
        self.owed %= self.period;
        Weight { periods, throttled: periods.min(self.stride).saturating_sub(1) }
    }

    /// Brings the total up to date, and fits the rate to what the last `wall_ns` have cost.
    pub(super) fn end_interval(&mut self, tally: &EventTally, wall_ns: u64, is_behind: bool) {
        if let Some(reading) = self.event.read().filter(|_| !self.is_clock) {
            tally.count.set(reading.count);
            tally.enabled_ns.set(reading.enabled_ns);
            tally.counting_ns.set(reading.running_ns);
        }
        let cost_ns = std::mem::take(&mut self.cost_ns);
        self.stolen_ns = 0;
        let least = if self.is_clock { SHORTEST_PERIOD_NS.div_ceil(self.period) } else { 1 };
        let stride = match cost_ns {
            0 => self.stride,
            _ if is_behind || cost_ns > wall_ns / MAX_COST => (2 * self.stride).min(MAX_STRIDE),
            _ if cost_ns < wall_ns / (4 * MAX_COST) => {
                (self.stride - self.stride.div_ceil(4)).max(least)
            }
            _ => self.stride,
        };
        if std::mem::replace(&mut self.stride, stride) != stride {
            self.event.overflow_in(self.period.saturating_mul(stride));
        }
    }
}
