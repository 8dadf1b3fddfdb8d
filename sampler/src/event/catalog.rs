//! The names that this host knows, and what would count each.

use tprof_profile::Source;
use tprof_sys::{CoreKind, Counter, PerfEvent};

use super::cpu::Cpu;
use super::generic::{self, Generic};
use super::model::ModelNames;
use super::{Event, Measure, cache, tprof};

/// One name in the [`Catalog`].
#[derive(Debug)]
#[non_exhaustive]
pub struct Listed {
    /// As its source spells it.
    pub name: String,
    /// A few words, unless the name says it all.
    pub about: String,
    /// See [`Event::source`].
    pub source: Result<Source, String>,
}

/// The names that this host knows. Each has been tried.
#[derive(Debug)]
#[non_exhaustive]
pub struct Catalog {
    /// perf's generic events, and tprof's for this CPU.
    pub hardware: Vec<Listed>,
    /// Those that need no PMU.
    pub software: Vec<Listed>,
    /// What libpfm4 calls this CPU, and its events; or how to get them.
    pub model: Result<(String, Vec<Listed>), &'static str>,
    /// The PMU's general and fixed counters, where the CPU tells.
    pub counters: Option<(u8, u8)>,
}

impl Catalog {
    /// Opens and closes a counter for each name.
    pub fn of_host() -> Self {
        let generic = |it: &Generic| (it.names[0].to_owned(), it.about.to_owned());
        let hardware = (generic::HARDWARE.iter().map(generic))
            .chain(tprof::rows(Cpu::of_host()).map(|row| (row.0.to_owned(), row.2.to_owned())))
            .chain(cache::names().into_iter().map(|name| (name, String::new())));
        // Trying a name takes the library's lock, so it must be given back first.
        let model = ModelNames::of_host().map(|model| (model.title().to_owned(), model.all()));
        let probe = ("probe:SYMBOL".to_owned(), "Entries to a kernel function".to_owned());
        Self {
            hardware: try_each(hardware),
            software: try_each(generic::SOFTWARE.iter().map(generic).chain([probe])),
            model: model.map(|(title, names)| (title, try_each(names))),
            counters: open(Counter::CYCLES, true, true).ok().and_then(|()| Cpu::counters_of_host()),
        }
    }
}

fn try_each(names: impl IntoIterator<Item = (String, String)>) -> Vec<Listed> {
    let listed = |(name, about): (String, String)| {
        let incomplete = |_| "libpfm4 cannot encode them as they stand".to_owned();
        let source = Event::named(&name).map_err(incomplete).and_then(|event| event.source());
        Listed { name, about, source }
    };
    names.into_iter().map(listed).collect()
}

fn open(counter: Counter, user: bool, kernel: bool) -> Result<(), String> {
    let counter = CoreKind::of_host().map_or(counter, |kind| kind.aim(counter));
    PerfEvent::open(counter, user, kernel).map(drop).map_err(|error| PerfEvent::explain(&error))
}

impl Event {
    /// What would count this event on this host, or why nothing can.
    pub fn source(&self) -> Result<Source, String> {
        self.check_cpu().map_err(|_| "only Arm guests have it")?;
        let open = || open(self.counter, self.user, self.kernel);
        match self.measure {
            Measure::Occurrences => open().map(|()| Source::Hardware),
            Measure::Cycles => Ok(open().map_or(Source::Timer, |()| Source::Hardware)),
            Measure::Time => Ok(open().map_or(Source::Timer, |()| Source::Software)),
            Measure::WallClock => Ok(Source::Timer),
            Measure::Exits | Measure::OffCpu | Measure::Statistic | Measure::Probe(_) => {
                Ok(Source::Software)
            }
            Measure::Stepped(_) => Ok(Source::Exact),
        }
    }
}
