//! What a run is to sample.

mod functions;
mod hook;
mod probe;

use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use tprof_introspect::os::GuestOs;
use tprof_profile::{Apart, OFF_CPU};

pub(crate) use self::functions::Functions;
pub use self::hook::Trigger;
pub(crate) use self::hook::{Hook, MAX_HOOKS, Purpose};
pub(crate) use self::probe::ModuleProbe;
use crate::error::Error;
use crate::event::{Event, MAX_EVENTS, Measure, Retired};

/// A prime, so as not to be a multiple of any timer's rate.
pub const DEFAULT_RATE: u32 = 997;
/// That of `off-cpu`, each of whose rounds looks at every thread.
const OFF_CPU_RATE: u32 = 99;
/// The highest rate that a default period may aim at.
pub const MAX_RATE: u32 = 1_000_000;

const TYPES: &str = "build a 64-bit one with CONFIG_DEBUG_INFO_BTF and CONFIG_KALLSYMS_ALL, or \
    give its vmlinux to --symbols";

/// What to sample.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Settings {
    /// Whether samples have their callers. They do by default.
    pub call_graph: bool,
    /// Whether, without `call_graph`, samples come from the host's perf ring where they can. That
    /// does not stop the guest, and tells neither tasks nor the names of user code.
    pub flat: bool,
    /// Whether a guest that we boot is sampled as an [`OwnVm`](crate::OwnVm).
    pub uses_bpf: bool,
    pub(crate) events: Vec<Event>,
    pub(crate) rate: u32,
    /// Whether `off-cpu` has the kernel's threads that wait for work, and the built-in init.
    pub idle_threads: bool,
    /// Whether to add `off-cpu` to the events, if the guest allows it.
    pub tries_off_cpu: bool,
    /// Whether only totals are wanted, and no samples.
    pub counts_only: bool,
    /// Whether, with `counts_only`, one-frame samples are to tell each task's part of the totals.
    pub by_task: bool,
    /// Whether instructions, cycles and branches are counted by seeing each one.
    pub exact: bool,
    /// Whether the guest is a Linux that runs one command, whose exact counts are to be its own.
    pub is_of_command: bool,
    /// The function outside of which nothing is counted. It needs `exact`.
    pub within: Option<String>,
    /// The function whose first entry is [`Trigger::Start`].
    pub start_on: Option<String>,
    /// The function whose first entry is [`Trigger::Stop`].
    pub stop_on: Option<String>,
    pub(crate) hooks: Vec<Hook>,
    pub(crate) module_probes: Vec<ModuleProbe>,
    /// Empty unless calls are sampled.
    pub(crate) functions: Functions,
}

impl Settings {
    /// Samples `events`, by default `rate` times a second.
    pub fn new(events: Vec<Event>, rate: u32) -> Result<Self, Error> {
        if !(1..=MAX_EVENTS).contains(&events.len()) {
            return Err(Error::EventCount(events.len()));
        }
        Ok(Self {
            call_graph: true,
            flat: false,
            uses_bpf: false,
            events,
            rate: rate.clamp(1, MAX_RATE),
            idle_threads: false,
            tries_off_cpu: false,
            counts_only: false,
            by_task: false,
            exact: false,
            is_of_command: false,
            within: None,
            start_on: None,
            stop_on: None,
            hooks: Vec::new(),
            module_probes: Vec::new(),
            functions: Functions::default(),
        })
    }

    /// The rate for `events` if the user gives none. With `off-cpu`, running and waiting are parts of
    /// one whole, so they share its rate, at which samples take little of that whole.
    pub fn default_rate(events: &[Event]) -> u32 {
        match events.iter().any(|it| it.measure == Measure::OffCpu) {
            true => OFF_CPU_RATE,
            false => DEFAULT_RATE,
        }
    }

    /// Gives this period to each event that has no period or scale of its own.
    pub fn set_default_period(&mut self, period: NonZeroU64) {
        for event in &mut self.events {
            event.set_default_period(period);
        }
    }

    /// Adds `off-cpu` if that is to be tried, and refuses the events that need more of `os` than can
    /// be read.
    pub fn adapt_to(&mut self, os: &GuestOs) -> Result<(), Error> {
        if let Some(probe) = self.module_probes.iter().find(|it| !it.is_in_kernel)
            && !os.layout().is_some_and(|it| it.knows_modules())
        {
            let why =
                format!("the kernel has no such function, and its modules cannot be read; {TYPES}");
            return Err(Error::Uncountable { verb: "count", event: probe.event_name.clone(), why });
        }
        let asked = self.events.iter().filter(|it| it.measure == Measure::OffCpu).count();
        let why = match (asked, os.layout().and_then(|it| it.threads(0))) {
            (0, Some(_)) if self.tries_off_cpu && self.events.len() < MAX_EVENTS => {
                self.events.extend(Event::parse_list(&format!(
                    "{OFF_CPU},={}",
                    1_000_000_000 / OFF_CPU_RATE
                ))?);
                return Ok(());
            }
            (0, _) | (1, Some(_)) => return Ok(()),
            (1, None) if os.is_linux() => {
                format!("this kernel's threads cannot be listed; {TYPES}")
            }
            (1, None) => "the guest is not Linux".to_owned(),
            _ => "it is named twice".to_owned(),
        };
        Err(Error::Uncountable { verb: "sample", event: OFF_CPU.to_owned(), why })
    }

    pub(crate) fn check(&self) -> Result<(), Error> {
        let needs_steps = |event: &&Event| matches!(event.measure, Measure::Stepped(_));
        match (self.exact, self.events.iter().find(needs_steps)) {
            (false, Some(event)) => Err(Error::NeedsExact(event.name.clone())),
            (false, None) if self.within.is_some() => Err(Error::NeedsExact("--within".into())),
            (true, _) if self.events.iter().all(|it| it.retired().is_none()) => {
                Err(Error::NothingExact)
            }
            _ => Ok(()),
        }
    }

    /// What each exact event leaves to an event of its own. `within` asks for a function, whichever
    /// task runs it.
    pub(crate) fn counted_apart(&self) -> Vec<Apart> {
        match (self.exact && self.is_of_command, &self.within) {
            (false, _) => Vec::new(),
            (true, Some(_)) => vec![Apart::Interrupts],
            (true, None) => Apart::ALL.into(),
        }
    }

    /// Whether an event can come only from the host's PMU, which sees only what KVM runs.
    pub fn needs_host_pmu(&self) -> bool {
        let is_exact = |event: &Event| self.exact && event.retired().is_some();
        self.events.iter().any(|it| it.measure == Measure::Occurrences && !is_exact(it))
    }

    /// The event that makes this a profile of calls.
    pub(crate) fn sampled_calls(&self) -> Option<&Event> {
        self.events.iter().find(|it| !self.counts_only && it.retired() == Some(Retired::Call))
    }

    /// The events, and the instructions that a profile of calls needs for its costs.
    pub(crate) fn recorded_events(&self) -> Result<Vec<Event>, Error> {
        let implied = self.sampled_calls().map(Event::as_instructions);
        let implied = implied.filter(|new| self.events.iter().all(|it| it.counter != new.counter));
        let events: Vec<_> = self.events.iter().cloned().chain(implied).collect();
        if events.len() > MAX_EVENTS { Err(Error::EventCount(events.len())) } else { Ok(events) }
    }
}
