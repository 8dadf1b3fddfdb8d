//! Chooses what counts each event on this host.

use std::io;
use std::sync::OnceLock;

use tprof_machine::{
    has_hardware_virtualization, open_guest_ring, ring_tells_mode, statistic_names,
};
use tprof_profile as profile;
use tprof_sys::{Counter, PerfEvent};

use crate::event::{Measure, Period, Retired};
use crate::lane::State;
use crate::tally::EventTally;
use crate::{Error, Event, Guest, Settings};

const NS_PER_SECOND: u64 = 1_000_000_000;
/// A period that no run reaches the end of.
const NEVER: u64 = 1 << 60;
/// The host's timer leaves a guest no room of its own accord, and faster ones would fill the ring.
const MIN_RING_PERIOD_NS: u64 = 50_000;

/// Says why the host's PMU cannot count a guest's cycles for us, if it cannot.
pub fn check_host_pmu() -> Result<(), String> {
    PerfEvent::open(Counter::CYCLES, true, true)
        .map(drop)
        .map_err(|error| PerfEvent::explain(&error))
}

/// An event, and how all vCPUs count it.
pub(crate) struct Source {
    pub(crate) event: Event,
    /// Whether only its total is wanted.
    pub(crate) counts_only: bool,
    /// The period on the host's counter, if that opens.
    pub(crate) counter_period: Option<u64>,
    /// Whether that counter writes samples to a ring, and does not kick.
    pub(crate) has_ring: bool,
    /// The period on the timer, if time can stand in for the event.
    pub(crate) timer_period: Option<u64>,
    /// The period, if the VMM sees each occurrence: an exit, a probe's hit or a step.
    pub(crate) own_period: Option<u64>,
    /// The instructions that it counts, if it comes from stepping.
    pub(crate) retired: Option<Retired>,
    /// Whether the counter really fires: some hypervisors offer a PMU that doesn't.
    pub(crate) counter_fires: OnceLock<bool>,
}

impl Source {
    /// The default period gives `rate` samples a second of an event that happens once a cycle.
    /// Returns a notice too, if the user could have had a better source.
    pub(crate) fn choose(
        event: Event,
        settings: &Settings,
        clock_hz: u64,
    ) -> Result<(Self, Option<String>), Error> {
        let period = |per_second: u64| match event.period {
            Period::Scaled(scale) => (per_second / u64::from(settings.rate) / scale).max(1),
            Period::Fixed(period) => period.get(),
        };
        let (by_time, by_cycles) = (Some(period(NS_PER_SECOND)), Some(period(clock_hz)));
        let own = Some(if settings.by_task { 1 } else { period(0) });
        let retired = event.retired().filter(|_| settings.exact);
        let (counter_period, timer_period, own_period) = match event.measure {
            _ if retired.is_some() => (None, None, own),
            Measure::Time => (by_time, by_time, None),
            Measure::Cycles => (by_cycles, by_time, None),
            Measure::Occurrences => (by_cycles, None, None),
            Measure::WallClock => (None, by_time, None),
            Measure::Exits | Measure::Probe(_) | Measure::Stepped(_) => (None, None, own),
            Measure::Statistic => (None, None, None),
        };
        let (counts_only, counter_fires) =
            (settings.counts_only && !settings.by_task, OnceLock::new());
        let mut source = Self {
            event,
            counts_only,
            counter_period,
            has_ring: false,
            timer_period,
            own_period,
            retired,
            counter_fires,
        };
        if counts_only {
            let reads_alone = !source.is_split_by_sampling();
            source.counter_period = counter_period.filter(|_| reads_alone).and(Some(NEVER));
        }
        source.check_statistic()?;
        source.try_counter().map(|notice| (source, notice))
    }

    fn refuse(&self, why: String) -> Error {
        let verb = if self.counts_only { "count" } else { "sample" };
        Error::Uncountable { verb, event: self.event.name.clone(), why }
    }

    /// Gives the counter up if it does not open and the timer can stand in.
    fn try_counter(&mut self) -> Result<Option<String>, Error> {
        let Event { counter, user, kernel, .. } = self.event;
        let opened = self.counter_period.map(|_| PerfEvent::open(counter, user, kernel));
        let Some(Err(error)) = opened else { return Ok(None) };
        let why = PerfEvent::explain(&error);
        if self.timer_period.is_none() {
            let cure = self.event.retired().map_or("", |_| ", and so does this with --exact");
            return Err(self.refuse(format!(
                "{why}; cycles, cpu-clock, wall-clock and exits work on any host{cure}"
            )));
        }
        self.counter_period = None;
        // Many hosts simply have no PMU. Any other reason is worth a word.
        let is_odd = error.kind() == io::ErrorKind::PermissionDenied || error.get_ref().is_some();
        Ok(is_odd.then(|| format!("{} comes from a timer: {why}", self.event)))
    }

    /// Moves to the host's ring if the event can come from there. Returns a notice if it has to
    /// stop the guest after all, or if the host's clock stands in for it.
    pub(crate) fn try_ring(&mut self, cpus: u8, guest: &Guest) -> Option<String> {
        let by_time = self.timer_period.filter(|_| self.event.measure != Measure::WallClock);
        let (counter, period) = match self.counter_period {
            Some(period) => (self.event.counter, period),
            None => (Counter::CPU_CLOCK, by_time?),
        };
        let open = |_| open_guest_ring(counter, self.event.user, self.event.kernel, period);
        let refusal = if !has_hardware_virtualization() {
            Some("without vmx or svm, perf cannot see into a guest".to_owned())
        } else if counter.is_software() && period < MIN_RING_PERIOD_NS {
            Some(format!("the host's ring needs a period of {MIN_RING_PERIOD_NS} ns or more"))
        } else {
            let rings: io::Result<Vec<_>> = (0..cpus).map(open).collect();
            match rings {
                Err(error) => Some(PerfEvent::explain(&error)),
                Ok(_) if ring_tells_mode() || guest.has_modes_apart() => None,
                // Finding that out takes the host's clock, which needs more rights than `cycles:u`.
                Ok(_) => Some(match PerfEvent::open(Counter::CPU_CLOCK, true, true) {
                    Err(error) => PerfEvent::explain(&error),
                    Ok(_) => "this host's perf cannot tell the guest's modes apart (Linux 6.7 can)"
                        .to_owned(),
                }),
            }
        };
        if let Some(why) = refusal {
            return Some(format!("each sample of {} stops the guest: {why}", self.event));
        }
        self.has_ring = true;
        self.counter_period.replace(period).is_none().then(|| {
            (self.event.counter, self.event.measure) = (counter, Measure::Time);
            format!("{} comes from the host's cpu-clock, for want of a counter", self.event)
        })
    }

    /// Whether a vCPU in `state` gives a sample.
    pub(crate) fn wants(&self, state: State) -> bool {
        let event = &self.event;
        match state {
            State::Running { user } => event.counts_in(user),
            State::Vmm => event.user && event.kernel,
            State::Idle => event.measure == Measure::WallClock && event.kernel,
        }
    }

    fn check_statistic(&self) -> Result<(), Error> {
        let Some(name) = self.statistic() else { return Ok(()) };
        if !self.counts_only {
            return Err(self
                .refuse("KVM only keeps its total; use tprof-vmm count, with no --by".to_owned()));
        }
        if !(self.event.user && self.event.kernel) {
            return Err(self.refuse("KVM does not tell the modes apart".to_owned()));
        }
        let names = statistic_names().map_err(|error| self.refuse(error.to_string()))?;
        match names.iter().any(|known| known == name) {
            true => Ok(()),
            false => Err(self.refuse(format!("this KVM keeps only {}", names.join(", ")))),
        }
    }

    /// Counts an occurrence that the VMM has seen, and says whether it is to be sampled.
    pub(crate) fn occur(&self, is_user: bool, tally: &EventTally) -> bool {
        let period = self.own_period.filter(|_| self.event.counts_in(is_user));
        period.is_some_and(|period| {
            tally.count.add(1);
            !self.counts_only && tally.count.get().is_multiple_of(period)
        })
    }

    /// KVM's name for the event, if it is one of its statistics.
    pub(crate) fn statistic(&self) -> Option<&str> {
        self.event.name.strip_prefix("kvm:").filter(|_| self.event.measure == Measure::Statistic)
    }

    /// Whether the counter counts both modes and the event only one, as a software clock does.
    pub(crate) fn is_split_by_sampling(&self) -> bool {
        self.event.measure == Measure::Time && self.event.user != self.event.kernel
    }

    /// Whether it comes from a hardware counter, which leaves out the host and the other mode.
    pub(crate) fn counts_only_the_guest(&self) -> bool {
        self.counter_in_use().is_some() && !self.event.counter.is_software()
    }

    /// Whether it counts the time that a vCPU's thread holds a core.
    pub(crate) fn is_cpu_time(&self) -> bool {
        self.timer_period.is_some()
            && self.event.measure != Measure::WallClock
            && !self.counts_only_the_guest()
    }

    /// The period on the host's counter, while that is what counts the event.
    pub(crate) fn counter_in_use(&self) -> Option<u64> {
        self.counter_period.filter(|_| self.counter_fires.get() != Some(&false))
    }

    pub(crate) fn record(&self) -> profile::Event {
        use profile::Source::{Exact, Hardware, Software, Timer};
        let unit = if self.event.measure == Measure::Time { "ns" } else { "events" };
        let (source, period, unit) =
            match (self.counter_in_use(), self.timer_period, self.own_period) {
                (Some(period), ..) if self.event.counter.is_software() => (Software, period, unit),
                (Some(period), ..) => (Hardware, period, unit),
                (_, Some(period), _) => (Timer, period, "ns"),
                (_, _, Some(period)) if self.retired.is_some() => (Exact, period, unit),
                (_, _, Some(period)) if self.event.measure == Measure::Exits => {
                    (Software, period, "exits")
                }
                (_, _, Some(period)) => (Software, period, unit),
                _ if self.event.name.ends_with("_ns") => (Software, 0, "ns"),
                _ => (Software, 0, unit),
            };
        profile::Event::new(self.event.to_string(), source, period, unit)
    }
}
