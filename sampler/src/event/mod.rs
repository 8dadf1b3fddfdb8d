//! Events, as users write them: `NAME[:u|k|uk][,SCALE|,=PERIOD]`, the notation of NetBSD's tprof.
//!
//! A name becomes a [`Counter`] here, on the user's machine, and the engine is sent the result.
//! `resolve` says where names are looked for, and in which order. An Arm guest may be run from any
//! machine, so Arm's names are read everywhere, and checked once the guest is known.

mod arm;
mod cache;
mod catalog;
mod cpu;
mod generic;
mod libpfm;
mod model;
mod resolve;
#[cfg(test)]
mod tests;
mod tprof;
mod tracepoint;

use std::fmt;
use std::num::NonZeroU64;

use serde::{Deserialize, Serialize};
use tprof_introspect::Arch;
use tprof_sys::{CoreKind, Counter};

pub use self::catalog::{Catalog, Listed};
use self::cpu::Cpu;

/// The most events in one run.
pub const MAX_EVENTS: usize = 16;
/// The same, with what exact events count apart.
pub(crate) const MAX_SOURCES: usize = MAX_EVENTS * (1 + tprof_profile::Apart::ALL.len());
/// The largest period or scale.
pub const MAX_PERIOD: u64 = 1 << 60;

/// What an event measures.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Measure {
    /// Nanoseconds of running.
    Time,
    /// Cycles, for which time can stand in.
    Cycles,
    /// Something that only a counter can tell.
    Occurrences,
    /// Nanoseconds, whether running or halted.
    WallClock,
    /// Nanoseconds for which Linux's threads do not run.
    OffCpu,
    /// Exits to the VMM.
    Exits,
    /// One of KVM's statistics, named `kvm:NAME`. It can be counted, but not sampled.
    Statistic,
    /// Something that only stepping can tell.
    Stepped(Retired),
    /// Entries to a function of the guest's kernel.
    Probe(Trace),
}

/// A kind of instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Retired {
    Any,
    Branch,
    Conditional,
    Taken,
    Call,
    Return,
}

/// What an entry to a probed function means.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Trace {
    /// Only that: the event is `probe:SYMBOL`.
    Function,
    PageFault,
    ContextSwitch,
    Migration,
}

const PROBE: &str = "probe:";

/// A name, its raw code, and a few words.
type Row = (&'static str, u64, &'static str);

/// What a name stands for.
type Meaning = (Measure, Counter);

/// How far apart an event's samples are.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Period {
    /// The default period, divided by this.
    Scaled(NonZeroU64),
    Fixed(NonZeroU64),
}

/// An event to sample. It displays as its name and modes.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Event {
    /// What the host is asked to count.
    pub counter: Counter,
    pub(crate) name: String,
    pub(crate) measure: Measure,
    pub(crate) user: bool,
    pub(crate) kernel: bool,
    pub(crate) period: Period,
    /// Whether its code is Arm's, and is not yet known to be meant for an Arm CPU.
    needs_arm_cpu: bool,
}

/// Why some text is not a list of events.
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
pub enum EventError {
    /// No event has this name.
    #[error("unknown event {name:?}; {}", advice(nearest.as_deref()))]
    Unknown { name: String, nearest: Option<String> },
    /// Only libpfm4 could know the name, and it is not at hand.
    #[error("unknown event {name:?}; {} ({why})", advice(nearest.as_deref()))]
    NoModelNames { name: String, nearest: Option<String>, why: String },
    /// The name is that of one of Linux's tracepoints.
    #[error("{name:?} is a tracepoint, which cannot be seen from outside; use {replacement}")]
    Tracepoint { name: String, replacement: String },
    /// The name is another CPU's. Its code would count something else here.
    #[error("event {name:?} belongs to {owner}, not to this CPU; see `tprof-vmm list`")]
    Foreign { name: String, owner: String },
    /// This CPU has the event, but not with these unit masks or modifiers.
    #[error("event {name:?}: {why}")]
    Attributes { name: String, why: String },
    /// A colon is followed by something else than modes.
    #[error("event {0:?}: the colon must be followed by u, k or uk, once and at the end")]
    Modes(String),
    /// A statistic is given a mode.
    #[error("event {0:?}: KVM's statistics are not kept by mode; leave the mode out")]
    Modeless(String),
    /// Waiting is given a mode.
    #[error("event {0:?}: a thread always waits in the kernel; leave the mode out")]
    OffCpuMode(String),
    /// A scale or period is zero, huge, not a number, or follows no event.
    #[error("event {0:?}: write NAME,SCALE or NAME,=PERIOD, with one number from 1 to 2^60")]
    Period(String),
}

fn advice(nearest: Option<&str>) -> String {
    nearest.map_or("`tprof-vmm list` has the names".into(), |it| format!("did you mean {it:?}?"))
}

impl Event {
    /// Reads one event, or several with commas between them.
    pub fn parse_list(text: &str) -> Result<Vec<Self>, EventError> {
        let is_period = |word: &&str| word.starts_with(|c: char| c == '=' || c.is_ascii_digit());
        let bad_period = || EventError::Period(text.to_owned());
        let mut words = text.split(',').map(str::trim).peekable();
        let mut events = Vec::new();
        while let Some(word) = words.next() {
            if word.is_empty() || is_period(&word) {
                return Err(bad_period());
            }
            let mut event = Self::named(word)?;
            if let Some(period) = words.next_if(is_period) {
                event.period = parse_period(period).ok_or_else(bad_period)?;
            }
            events.push(event);
        }
        Ok(events)
    }

    /// Gives it this period, unless it was written with one or with a scale.
    pub(crate) fn set_default_period(&mut self, period: NonZeroU64) {
        if self.period == Period::Scaled(NonZeroU64::MIN) {
            self.period = Period::Fixed(period);
        }
    }

    fn named(word: &str) -> Result<Self, EventError> {
        let lower = word.to_ascii_lowercase();
        let (name, user, kernel) = match lower.rsplit_once(':').filter(|it| it.0 != "probe") {
            Some((name, "u")) => (name, true, false),
            Some((name, "k")) => (name, false, true),
            Some((name, "uk" | "ku")) => (name, true, true),
            _ => (lower.as_str(), true, true),
        };
        let (meaning, needs_arm_cpu) = match resolve::resolve(word, name, Cpu::of_host()) {
            Ok(meaning) => (meaning, false),
            Err(error) => (resolve::on_arm(word, name).or(Err(error))?, true),
        };
        let (measure, counter) = meaning;
        if measure == Measure::Statistic && user != kernel {
            return Err(EventError::Modeless(word.to_owned()));
        }
        if measure == Measure::OffCpu && user != kernel {
            return Err(EventError::OffCpuMode(word.to_owned()));
        }
        let name = match measure {
            // A symbol keeps its case.
            Measure::Probe(Trace::Function) => [PROBE, &word[PROBE.len()..name.len()]].concat(),
            _ => name.to_owned(),
        };
        let period = Period::Scaled(NonZeroU64::MIN);
        Ok(Self { counter, name, measure, user, kernel, period, needs_arm_cpu })
    }

    /// Refuses it unless the CPU that runs a guest of `arch` knows its name.
    pub(crate) fn adapt_to(&mut self, arch: Arch) -> Result<(), EventError> {
        if arch != Arch::X86 && Cpu::of_host() != Cpu::Arm {
            resolve::on_arm(&self.name, &self.name.to_ascii_lowercase())?;
            self.needs_arm_cpu = false;
        }
        self.check_cpu()
    }

    /// Refuses it if its code might count something else.
    pub(crate) fn check_cpu(&self) -> Result<(), EventError> {
        match self.needs_arm_cpu {
            true => Err(EventError::Foreign { name: self.name.clone(), owner: "Arm".to_owned() }),
            false => Ok(()),
        }
    }

    /// Moves it to the PMU of the vCPUs' kind of core. Its name is looked up again, since `--pin`
    /// may have chosen another kind than it was read for.
    pub(crate) fn aim(&mut self, kind: &CoreKind) -> Result<(), EventError> {
        if self.measure == Measure::Occurrences {
            (self.measure, self.counter) =
                resolve::resolve(&self.name, &self.name, Cpu::of_host())?;
        }
        self.counter = kind.aim(self.counter);
        Ok(())
    }

    /// The symbol of `probe:SYMBOL`.
    pub(crate) fn probed(&self) -> &str {
        self.name.strip_prefix(PROBE).unwrap_or_default()
    }

    /// The instructions that it counts when the guest is stepped, if stepping can count it.
    pub(crate) fn retired(&self) -> Option<Retired> {
        match self.measure {
            Measure::Stepped(kind) => Some(kind),
            Measure::Cycles => Some(Retired::Any),
            Measure::Occurrences if self.counter == generic::INSTRUCTIONS => Some(Retired::Any),
            Measure::Occurrences if self.counter == generic::BRANCHES => Some(Retired::Branch),
            _ => None,
        }
    }

    /// Every instruction, in the same modes.
    pub(crate) fn as_instructions(&self) -> Self {
        Self {
            counter: generic::INSTRUCTIONS,
            name: "instructions".to_owned(),
            measure: Measure::Occurrences,
            period: Period::Fixed(NonZeroU64::MIN),
            ..*self
        }
    }

    pub(crate) fn counts_in(&self, user_mode: bool) -> bool {
        if user_mode { self.user } else { self.kernel }
    }
}

fn parse_period(word: &str) -> Option<Period> {
    let number = |digits: &str| digits.parse().ok().filter(|n: &NonZeroU64| n.get() <= MAX_PERIOD);
    match word.strip_prefix('=') {
        Some(digits) => number(digits).map(Period::Fixed),
        None => number(word).map(Period::Scaled),
    }
}

impl fmt::Display for Event {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let modes = match (self.user, self.kernel) {
            (true, false) => ":u",
            (false, true) => ":k",
            _ => "",
        };
        write!(f, "{}{modes}", self.name)
    }
}
