//! The part of an emulated PMU that every architecture shares: a model, and the clock that
//! supplies its counts.

mod emulated;
mod host_clock;
mod multiplexing;
mod time_clock;

use std::{fmt, io};

use parking_lot::Mutex;
use tprof_sys::CoreKind;
use tprof_vpmu::{self as vpmu, Event, Journal, Pmu, Spec};

pub(crate) use self::emulated::EmulatedPmu;
use self::host_clock::HostEvents;
use self::time_clock::TimeClock;
use crate::{Client, Error, Flow, Operation};

/// A guest that tries every event code gets no more warnings than this.
const MAX_WARNINGS: usize = 32;

/// What one vCPU did with its emulated PMU.
#[derive(Clone, Copy, Debug, Default)]
pub struct PmuUsage {
    /// Reads and writes of its registers.
    pub accesses: u64,
    /// Overflow interrupts that were delivered.
    pub interrupts: u64,
}

impl fmt::Display for PmuUsage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { accesses, interrupts } = self;
        let (es, s) =
            (if *accesses == 1 { "" } else { "es" }, if *interrupts == 1 { "" } else { "s" });
        write!(f, "{accesses} PMU register access{es}, {interrupts} overflow interrupt{s}")
    }
}

/// The clock that `spec` gets on this host, and those of its events that this clock can count.
pub fn countable_events(spec: &Spec) -> Result<(vpmu::Clock, Vec<Event>), Error> {
    let emulation = Emulation::new(spec, Journal::default())?;
    let events = spec.inventory().events.iter().map(|&(_, event)| event);
    Ok((emulation.kind(), events.filter(|&event| emulation.can_count(event)).collect()))
}

/// Why a vCPU left the guest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum ExitCause {
    /// The guest caused an exit.
    Exited,
    /// It was kicked while it ran.
    Kicked { user: bool },
    /// It was kicked while halted.
    Halted,
}

/// The source of one vCPU's counts. It kicks the vCPU when a counter is due.
pub(crate) trait Clock {
    /// Gets from the host what the running counters need, or says for which event it cannot.
    fn acquire(&mut self, _: &Pmu) -> Result<(), (Event, io::Error)> {
        Ok(())
    }
    /// Just before the vCPU enters the guest.
    fn start(&mut self, _: &Pmu) {}
    /// Just after it has left.
    fn stop(&mut self) {}
    /// Adds what happened in between to the counters.
    fn count(&mut self, _: &mut Pmu, _: ExitCause) {}
}

/// `clock=exact`. The vCPU loop gives each step to the model, so there is nothing to measure.
struct ExactClock;

impl Clock for ExactClock {}

/// Where counts come from.
enum Source {
    Time,
    Host(HostEvents),
    Exact,
}

/// The state that all vCPUs' emulated PMUs share.
pub(crate) struct Emulation {
    pub(crate) spec: Spec,
    /// The instructions that traps have replaced, once the kernel is in RAM.
    #[cfg(target_arch = "aarch64")]
    pub(crate) replaced: std::sync::OnceLock<crate::arch::pmu::Replaced>,
    source: Source,
    journal: Journal,
    warned_of: Mutex<Vec<Event>>,
}

impl Emulation {
    /// Chooses the clock.
    pub(crate) fn new(spec: &Spec, journal: Journal) -> Result<Self, Error> {
        let source = match spec.clock() {
            None => HostEvents::probe().map_or(Source::Time, Source::Host),
            Some(vpmu::Clock::Host) => Source::Host(HostEvents::probe().map_err(|why| {
                Error::Pmu(format!("clock=host needs a host PMU, and {why}; use clock=time"))
            })?),
            Some(vpmu::Clock::Exact) => Source::Exact,
            Some(_) => Source::Time,
        };
        Ok(Self {
            spec: spec.clone(),
            #[cfg(target_arch = "aarch64")]
            replaced: Default::default(),
            source,
            journal,
            warned_of: Mutex::default(),
        })
    }

    pub(crate) fn notice(&self) -> Option<String> {
        let Source::Host(host) = &self.source else { return None };
        host.cores.as_ref().map(CoreKind::notice)
    }

    fn kind(&self) -> vpmu::Clock {
        match self.source {
            Source::Time => vpmu::Clock::Time,
            Source::Host(_) => vpmu::Clock::Host,
            Source::Exact => vpmu::Clock::Exact,
        }
    }

    pub(crate) fn is_exact(&self) -> bool {
        matches!(self.source, Source::Exact)
    }

    pub(crate) fn can_count(&self, event: Event) -> bool {
        match &self.source {
            Source::Time => TimeClock::can_count(event),
            Source::Host(host) => host.counter(event).is_some(),
            Source::Exact => Flow::EVENTS.contains(&event) || Operation::EVENTS.contains(&event),
        }
    }

    /// Tells the user, once for each event, that its counter stands still.
    fn warn_of(&self, event: Event, cause: Option<io::Error>, client: &dyn Client) {
        let mut warned_of = self.warned_of.lock();
        if warned_of.len() < MAX_WARNINGS && !warned_of.contains(&event) {
            warned_of.push(event);
            let clock = self.kind();
            client.notice(&match cause {
                None => format!("clock={clock} cannot count {event}: its counter reads 0"),
                Some(cause) => format!(
                    "clock={clock} cannot open the host's {event} ({cause}): its counter stands \
                     still until it can"
                ),
            });
        }
    }
}
