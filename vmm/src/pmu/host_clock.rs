//! `clock=host`: counts from host perf events that count only the guest.
//!
//! The model says what a counter means, and perf's generic events say that to the host's PMU. So
//! the two need not be of one vendor.

use std::io;

use perf_event_open_sys::bindings as perf;
use tprof_sys::{CoreKind, Counter, Kick, PerfEvent};
use tprof_vpmu::{Event, Pmu, Running};

use super::multiplexing::Estimator;
use super::{Clock, ExitCause};
use crate::{arch, has_hardware_virtualization};

/// Events whose generic name means the same on every host.
const PORTABLE: [(Event, u32); 5] = [
    (Event::Cycles, perf::PERF_COUNT_HW_CPU_CYCLES),
    (Event::RefCycles, perf::PERF_COUNT_HW_REF_CPU_CYCLES),
    (Event::Instructions, perf::PERF_COUNT_HW_INSTRUCTIONS),
    (Event::Branches, perf::PERF_COUNT_HW_BRANCH_INSTRUCTIONS),
    (Event::BranchMisses, perf::PERF_COUNT_HW_BRANCH_MISSES),
];
/// These are of the last-level cache on Intel, as in the models, but of the second on AMD.
const INTEL_ONLY: [(Event, u32); 2] = [
    (Event::CacheReferences, perf::PERF_COUNT_HW_CACHE_REFERENCES),
    (Event::CacheMisses, perf::PERF_COUNT_HW_CACHE_MISSES),
];
/// These stand for the architecture's own events on Arm. x86 hosts each have a meaning for them.
const ARM_ONLY: [(Event, u32); 2] = [
    (Event::FrontendStalls, perf::PERF_COUNT_HW_STALLED_CYCLES_FRONTEND),
    (Event::BackendStalls, perf::PERF_COUNT_HW_STALLED_CYCLES_BACKEND),
];

/// The events that this host can count for a guest.
pub(super) struct HostEvents {
    counters: Vec<(Event, Counter)>,
    pub(super) cores: Option<CoreKind>,
}

impl HostEvents {
    /// Fails, with the reason, unless the host can count cycles at least.
    pub(super) fn probe() -> Result<Self, String> {
        let cores = CoreKind::of_host();
        let aim = |counter| cores.as_ref().map_or(counter, |kind| kind.aim(counter));
        let open = |counter| PerfEvent::open(counter, true, true);
        open(aim(Counter::CYCLES)).map_err(|error| PerfEvent::explain(&error))?;
        if !has_hardware_virtualization() {
            return Err("this KVM does not run guests on the hardware".to_owned());
        }
        let intel_only: &[_] = if arch::pmu::host_is_intel() { &INTEL_ONLY } else { &[] };
        let arm_only: &[_] = if cfg!(target_arch = "aarch64") { &ARM_ONLY } else { &[] };
        let wanted = PORTABLE.iter().chain(intel_only).chain(arm_only);
        let counters = wanted.map(|&(event, config)| (event, aim(Counter::hardware(config))));
        Ok(Self { counters: counters.filter(|it| open(it.1).is_ok()).collect(), cores })
    }

    pub(super) fn counter(&self, event: Event) -> Option<Counter> {
        self.counters.iter().find(|it| it.0 == event).map(|it| it.1)
    }
}

/// An event, and whether it counts in user and in kernel mode.
type CounterConfig = (Event, bool, bool);

fn config(counter: &Running) -> CounterConfig {
    (counter.event, counter.user, counter.kernel)
}

/// One host event, which drives every guest counter that has its configuration.
struct HostCounter {
    config: CounterConfig,
    event: PerfEvent,
    on: bool,
    estimator: Estimator,
    latest: u64,
}

pub(super) struct HostClock<'a> {
    host: &'a HostEvents,
    /// They stay open, because drivers stop and start their counters all the time.
    counters: Vec<HostCounter>,
}

impl<'a> HostClock<'a> {
    pub(super) fn new(host: &'a HostEvents) -> io::Result<Self> {
        if let Some(cores) = &host.cores {
            cores.confine()?;
        }
        Ok(Self { host, counters: Vec::new() })
    }
}

impl HostCounter {
    fn open(counter: Counter, config @ (_, user, kernel): CounterConfig) -> io::Result<Self> {
        let event = PerfEvent::open(counter, user, kernel)?;
        event.kick_on_overflow(Kick::PMU)?;
        Ok(Self { config, event, on: false, estimator: Estimator::default(), latest: 0 })
    }
}

impl Clock for HostClock<'_> {
    fn acquire(&mut self, pmu: &Pmu) -> Result<(), (Event, io::Error)> {
        let mut outcome = Ok(());
        for wanted @ (event, ..) in pmu.running().map(|it| config(&it)) {
            if !self.counters.iter().any(|source| source.config == wanted)
                && let Some(counter) = self.host.counter(event)
            {
                match HostCounter::open(counter, wanted) {
                    Ok(source) => self.counters.push(source),
                    Err(cause) => outcome = Err((event, cause)),
                }
            }
        }
        outcome
    }

    fn start(&mut self, pmu: &Pmu) {
        // A failure is reported when the guest writes a register.
        let _ = self.acquire(pmu);
        for source in &mut self.counters {
            let driven = pmu.running().filter(|it| config(it) == source.config);
            let due = driven.map(|it| it.until_interrupt.unwrap_or(u64::MAX)).min();
            if let Some(count) = due {
                source.event.overflow_in(count);
            }
            if std::mem::replace(&mut source.on, due.is_some()) != source.on {
                source.event.switch(source.on);
            }
        }
    }

    fn count(&mut self, pmu: &mut Pmu, _: ExitCause) {
        for source in self.counters.iter_mut().filter(|source| source.on) {
            source.latest = source.event.read().map_or(0, |now| source.estimator.advance(now));
        }
        pmu.advance(|counter| {
            let source = self.counters.iter().find(|source| source.config == config(counter));
            source.map_or(0, |source| source.latest)
        });
    }
}

#[cfg(test)]
mod tests {
    use tprof_sys::{Kicks, thread_time_ns};
    use tprof_vpmu::Choice;

    use super::*;

    #[test]
    fn an_event_that_the_host_refuses_is_named() {
        let (select, cycles) = (0xc001_0200, 0x43_0076);
        let no_such_counter = Counter::hardware(perf::PERF_COUNT_HW_MAX);
        let host = HostEvents { counters: vec![(Event::Cycles, no_such_counter)], cores: None };
        let Ok(Choice::Model(spec)) = "amd".parse() else { panic!() };
        let (mut pmu, mut clock) = (Pmu::new(&spec), HostClock::new(&host).unwrap());
        assert!(clock.acquire(&pmu).is_ok());
        pmu.write_msr(select, cycles).unwrap();
        assert_eq!(clock.acquire(&pmu).unwrap_err().0, Event::Cycles);
    }

    /// The host's software clock stands in for its PMU, and this thread for a guest.
    #[test]
    #[ignore = "needs perf events; tools/test runs it where they are allowed"]
    fn a_host_event_feeds_the_counter_and_kicks_when_it_is_due() {
        const PERIOD: u64 = 5_000_000;
        let (select, counter, cycles_with_interrupt) = (0xc001_0200, 0xc001_0201, 0x53_0076);
        let host = HostEvents { counters: vec![(Event::Cycles, Counter::CPU_CLOCK)], cores: None };
        Kick::install().unwrap();
        let Ok(Choice::Model(spec)) = "amd".parse() else { panic!() };
        let (mut pmu, mut clock) = (Pmu::new(&spec), HostClock::new(&host).unwrap());
        pmu.write_msr(counter, (1 << 48) - PERIOD).unwrap();
        pmu.write_msr(select, cycles_with_interrupt).unwrap();

        let began = thread_time_ns();
        clock.start(&pmu);
        while !Kicks::take().contains(Kick::PMU) {
            assert!(thread_time_ns() - began < 1000 * PERIOD, "no kick");
        }
        clock.count(&mut pmu, ExitCause::Exited);
        assert!(pmu.take_interrupt());
        assert!(pmu.read_msr(counter).unwrap() < 1 << 47);
    }
}
