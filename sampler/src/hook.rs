//! From the names in the settings to the places in the kernel that get a breakpoint.
//!
//! This happens in the supervisor, which has the names. Linux's events are each one function:
//!
//! | event | function | why |
//! |---|---|---|
//! | `page-faults` | `do_user_addr_fault(regs, code, address)` | It is where perf counts them. |
//! | on arm64 | `do_page_fault(address, syndrome, regs)` | The same. |
//! | `context-switches` | `finish_task_switch` | Each switch ends in it, in the incoming task. |
//! | `cpu-migrations` | `set_task_cpu(task, cpu)` | It is where the task's own count goes up. |

use serde::{Deserialize, Serialize};
use tprof_introspect::entry::Entry;
use tprof_introspect::image::{Arch, Kernel};
use tprof_introspect::symbols::SymbolTable;

use crate::event::{Measure, Trace};
use crate::exact::Functions;
use crate::{Error, Event, Settings};

/// The most breakpoints in one run.
const MAX_HOOKS: usize = 256;
/// Only this much of a name is compared with the known ones.
const COMPARED: usize = 64;
const SWITCHED_IN: &str = "finish_task_switch";

/// The first entry to a function that is to start or stop sampling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Moment {
    /// That of [`Settings::start_on`].
    Start,
    /// That of [`Settings::stop_on`].
    Stop,
}

/// What a breakpoint is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Moment(Moment),
    /// The event with this index.
    Event(usize),
    /// The function of [`Settings::within`].
    Within,
    /// A task gets a vCPU, perhaps one that fell asleep within that function.
    Resume,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(crate) struct Hook {
    pub(crate) entry: Entry,
    pub(crate) purpose: Purpose,
}

impl Settings {
    /// Checks that the settings go together and suit `kernel`, and finds the functions that they name in `symbols`,
    /// which are its own. Call it after the last change to them.
    pub fn resolve(&mut self, kernel: &Kernel, symbols: &SymbolTable) -> Result<(), Error> {
        self.check()?;
        self.events.iter_mut().try_for_each(|event| event.fit(kernel.arch()))?;
        let finder = Finder { kernel, symbols };
        let mut hooks = Vec::new();
        let mut add = |entries: Vec<Entry>, purpose| {
            hooks.extend(entries.into_iter().map(|entry| Hook { entry, purpose }));
        };
        for (name, moment) in [(&self.start_on, Moment::Start), (&self.stop_on, Moment::Stop)] {
            if let Some(name) = name {
                add(finder.function(name)?, Purpose::Moment(moment));
            }
        }
        for (index, event) in self.events.iter().enumerate() {
            if let Measure::Probe(trace) = event.measure {
                add(finder.event(event, trace)?, Purpose::Event(index));
            }
        }
        if let Some(name) = &self.within {
            if kernel.is_linux() {
                add(Entry::all(kernel, symbols, SWITCHED_IN), Purpose::Resume);
            }
            add(finder.lasting_function(name)?, Purpose::Within);
        }
        if hooks.len() > MAX_HOOKS {
            return Err(Error::ProbeCount { asked: hooks.len(), most: MAX_HOOKS });
        }
        self.hooks = hooks;
        self.functions = self.sampled_calls().map(|_| Functions::new(symbols)).unwrap_or_default();
        Ok(())
    }

    /// Whether [`Self::resolve`] has any name to find.
    pub(crate) fn names_functions(&self) -> bool {
        [&self.within, &self.start_on, &self.stop_on].iter().any(|name| name.is_some())
            || self.events.iter().any(|event| matches!(event.measure, Measure::Probe(_)))
    }
}

struct Finder<'a> {
    kernel: &'a Kernel,
    symbols: &'a SymbolTable,
}

impl Finder<'_> {
    fn function(&self, name: &str) -> Result<Vec<Entry>, Error> {
        let entries = Entry::all(self.kernel, self.symbols, name);
        if !entries.is_empty() {
            return Ok(entries);
        }
        let compared: String = name.to_lowercase().chars().take(COMPARED).collect();
        let likeness = |known: &str| strsim::jaro_winkler(&known.to_lowercase(), &compared);
        let scored = self.symbols.iter().map(|it| (likeness(it.name), it.name));
        Err(match scored.max_by(|a, b| a.0.total_cmp(&b.0)) {
            Some((_, nearest)) => Error::NoFunction { name: name.into(), nearest: nearest.into() },
            None => Error::NoSymbols(name.into()),
        })
    }

    /// A function whose breakpoint may be set at any time: Linux gives its start-up code's memory
    /// to others.
    fn lasting_function(&self, name: &str) -> Result<Vec<Entry>, Error> {
        let bound = |name| self.symbols.address_of(name).unwrap_or_default();
        let freed = bound("_sinittext")..bound("_einittext");
        let mut entries = self.function(name)?;
        entries.retain(|entry| !freed.contains(&entry.start.0));
        if entries.is_empty() { Err(Error::Freed(name.into())) } else { Ok(entries) }
    }

    fn event(&self, event: &Event, trace: Trace) -> Result<Vec<Entry>, Error> {
        let name = match trace {
            Trace::Function => return self.lasting_function(event.probed()),
            Trace::PageFault if self.kernel.arch() == Arch::X86 => "do_user_addr_fault",
            Trace::PageFault => "do_page_fault",
            Trace::ContextSwitch => SWITCHED_IN,
            Trace::Migration => "set_task_cpu",
        };
        let refuse = |why| Error::Uncountable { verb: "count", event: event.name.clone(), why };
        if !self.kernel.is_linux() {
            return Err(refuse(
                "the guest is not Linux; name its function with probe:SYMBOL".into(),
            ));
        }
        let entries = Entry::all(self.kernel, self.symbols, name);
        // The compiler's copy of a function may take other arguments, and two of these are read.
        let is_whole = trace == Trace::ContextSwitch || self.symbols.address_of(name).is_some();
        match is_whole && !entries.is_empty() {
            true => Ok(entries),
            false => Err(refuse(format!(
                "this kernel's symbols have no {name}; give --symbols, or use probe:SYMBOL"
            ))),
        }
    }
}
