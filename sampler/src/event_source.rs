//! Chooses what counts each event on this host.

use std::io;
use std::sync::OnceLock;

use tprof_profile::{self as profile, Apart};
use tprof_sys::{Counter, PerfEvent};

use crate::error::Error;
use crate::event::{Event, Measure, Period, Retired};
use crate::settings::Settings;

const NS_PER_SECOND: u64 = 1_000_000_000;
/// A period that no run reaches the end of.
const NEVER: u64 = 1 << 60;

/// Says why the host's PMU cannot count a guest's cycles for us, if it cannot.
pub fn check_host_pmu() -> Result<(), String> {
    PerfEvent::open(Counter::CYCLES, true, true)
        .map(drop)
        .map_err(|error| PerfEvent::explain(&error))
}

/// What a vCPU was found doing.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum VcpuState {
    Running { user: bool },
    Idle,
    Vmm,
}

/// An event, and how all vCPUs count it.
#[derive(Clone)]
pub(crate) struct EventSource {
    pub(crate) event: Event,
    /// Whether only its total is wanted.
    pub(crate) counts_only: bool,
    /// The period on the host's counter, if that opens.
    pub(crate) counter_period: Option<u64>,
    /// Whether that counter writes samples to a ring, and does not kick.
    pub(crate) has_ring: bool,
    /// The period on the timer, if time can stand in for the event.
    pub(crate) timer_period: Option<u64>,
    /// The period, if the VMM sees each occurrence: an exit, a probe's hit or a step. Also
    /// the time between two rounds of `off-cpu`.
    pub(crate) own_period: Option<u64>,
    /// The instructions that it counts, if it is exact.
    pub(crate) retired: Option<Retired>,
    /// If it is what an exact event counts apart, which part. Such sources follow all others.
    pub(crate) apart: Option<Apart>,
    /// Whether the counter really fires: some hypervisors offer a PMU that doesn't.
    pub(crate) counter_fires: OnceLock<bool>,
}

impl EventSource {
    /// The default period gives `rate` samples a second of an event that happens once a cycle.
    /// Returns a notice too, if the user could have had a better source. If the event cannot be
    /// counted, the error ends with `remedy`.
    pub(crate) fn choose(
        event: Event,
        settings: &Settings,
        clock_hz: u64,
        remedy: &str,
    ) -> Result<(Self, Option<String>), Error> {
        let period = |per_second: u64| match event.period {
            Period::Scaled(scale) => (per_second / u64::from(settings.rate) / scale).max(1),
            Period::Fixed(period) => period.get(),
        };
        let (by_time, by_cycles) = (Some(period(NS_PER_SECOND)), Some(period(clock_hz)));
        let own = Some(if settings.by_task { 1 } else { period(0) });
        let retired = if settings.exact { event.retired() } else { None };
        let (counter_period, timer_period, own_period) = match event.measure {
            _ if retired.is_some() => (None, None, own),
            Measure::Time => (by_time, by_time, None),
            Measure::Cycles => (by_cycles, by_time, None),
            Measure::Occurrences => (by_cycles, None, None),
            Measure::WallClock => (None, by_time, None),
            Measure::OffCpu => (None, None, by_time),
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
            apart: None,
            counter_fires,
        };
        if counts_only {
            source.counter_period =
                if source.is_split_by_sampling() { None } else { counter_period.and(Some(NEVER)) };
        }
        source.try_counter(remedy).map(|notice| (source, notice))
    }

    /// The source that counts this part of an exact event.
    pub(crate) fn part(&self, apart: Apart) -> Self {
        Self { apart: Some(apart), ..self.clone() }
    }

    pub(crate) fn refuse(&self, why: String) -> Error {
        let verb = if self.counts_only { "count" } else { "sample" };
        Error::Uncountable { verb, event: self.event.name.clone(), why }
    }

    /// Gives the counter up if it does not open and the timer can stand in.
    fn try_counter(&mut self, remedy: &str) -> Result<Option<String>, Error> {
        let Event { counter, user, kernel, .. } = self.event;
        let opened = self.counter_period.map(|_| PerfEvent::open(counter, user, kernel));
        let Some(Err(error)) = opened else { return Ok(None) };
        let why = PerfEvent::explain(&error);
        if self.timer_period.is_none() {
            return Err(self.refuse(format!("{why}; {remedy}")));
        }
        self.counter_period = None;
        // Many hosts simply have no PMU. Any other reason gets a notice.
        let is_unusual =
            error.kind() == io::ErrorKind::PermissionDenied || error.get_ref().is_some();
        Ok(is_unusual.then(|| format!("{} comes from a timer: {why}", self.event)))
    }

    /// Whether a vCPU in `state` gives a sample.
    pub(crate) fn wants(&self, state: VcpuState) -> bool {
        let event = &self.event;
        match state {
            VcpuState::Running { user } => event.counts_in(user),
            VcpuState::Vmm => event.user && event.kernel,
            VcpuState::Idle => event.measure == Measure::WallClock && event.kernel,
        }
    }

    /// Whether it is sampled by a thread of its own, and not on the vCPUs.
    pub(crate) fn is_off_cpu(&self) -> bool {
        self.event.measure == Measure::OffCpu
    }

    /// KVM's name for the event, if it is one of its statistics.
    pub(crate) fn statistic(&self) -> Option<&str> {
        match self.event.measure {
            Measure::Statistic => self.event.name.strip_prefix("kvm:"),
            _ => None,
        }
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
        if self.counter_fires.get() == Some(&false) { None } else { self.counter_period }
    }

    pub(crate) fn record(&self) -> profile::Event {
        use profile::Source::{Exact, Hardware, Software, Timer};
        let is_time = matches!(self.event.measure, Measure::Time | Measure::OffCpu);
        let unit = if is_time { "ns" } else { "events" };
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
        let name = self.event.to_string();
        let name = self.apart.map(|it| it.name_for(&name)).unwrap_or(name);
        profile::Event::new(name, source, period, unit)
    }
}
