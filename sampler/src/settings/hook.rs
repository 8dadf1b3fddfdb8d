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

use std::ops::Range;

use serde::{Deserialize, Serialize};
use tprof_introspect::Arch;
use tprof_introspect::image::Kernel;
use tprof_introspect::os::linux::entry::{Entry, Patcher};
use tprof_introspect::symbols::SymbolTable;
use wildmatch::WildMatch;

use super::{Functions, ModuleProbe, Settings, probe};
use crate::error::Error;
use crate::event::{Event, Measure, Trace};

/// The most breakpoints in one run.
pub(crate) const MAX_HOOKS: usize = 256;
/// Only this much of a name is compared with the known ones.
const COMPARED: usize = 64;
const SWITCHED_IN: &str = "finish_task_switch";
/// Each takes a `struct module`: one before the module runs, and one before its code is freed.
const LOADER: [(&str, Purpose); 2] =
    [("do_init_module", Purpose::ModuleLoaded), ("module_arch_cleanup", Purpose::ModuleFreed)];
/// A name that is this few edits from one of the kernel's is taken for a mistake, and is not looked
/// for in modules.
const MISTAKE_EDITS: usize = 2;

/// The first entry to a function that is to start or stop sampling.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Trigger {
    /// That of [`Settings::start_on`].
    Start,
    /// That of [`Settings::stop_on`].
    Stop,
}

/// What a breakpoint is for.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Purpose {
    Trigger(Trigger),
    /// The event with this index.
    Event(usize),
    /// The function of [`Settings::within`].
    Within,
    /// A task gets a vCPU, perhaps one that was switched out within that function.
    Resume,
    /// A module is about to run, which may have functions to probe.
    ModuleLoaded,
    /// One is about to be freed.
    ModuleFreed,
    /// Linux is about to patch its code, perhaps where another hook's breakpoint is.
    Guard(Patcher),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Hook {
    /// What the user asked for, such as `--within schedule`.
    pub(crate) name: String,
    /// Whether Linux gives the function's memory to others after booting.
    pub(crate) is_freed: bool,
    pub(crate) entry: Entry,
    pub(crate) purpose: Purpose,
}

impl Settings {
    /// Checks that the settings go together and suit `kernel`, and finds the functions that they
    /// name in its `symbols`. Call it after the last change to them.
    pub fn resolve(&mut self, kernel: &Kernel, symbols: &SymbolTable) -> Result<(), Error> {
        self.check()?;
        self.events.iter_mut().try_for_each(|event| event.adapt_to(kernel.arch()))?;
        let bound = |name| symbols.address_of(name).unwrap_or_default();
        let finder = Finder { kernel, symbols, freed: bound("_sinittext")..bound("_einittext") };
        let mut hooks = Vec::new();
        let mut add = |name: String, entries: Vec<Entry>, purpose| {
            hooks.extend(entries.into_iter().map(|entry| finder.hook(&name, entry, purpose)));
        };
        let triggers = [
            ("--start-on", &self.start_on, Trigger::Start),
            ("--stop-on", &self.stop_on, Trigger::Stop),
        ];
        for (flag, name, trigger) in triggers {
            if let Some(name) = name {
                add(
                    format!("{flag} symbol:{name}"),
                    finder.function(name)?,
                    Purpose::Trigger(trigger),
                );
            }
        }
        self.module_probes.clear();
        for (index, event) in self.events.iter().enumerate() {
            let entries = match event.measure {
                Measure::Probe(Trace::Function) => finder.probed(event.probed())?,
                Measure::Probe(trace) => finder.event(event, trace)?,
                _ => continue,
            };
            if entries.is_empty() || probe::is_glob(event.probed()) && finder.has_modules() {
                let (name, is_in_kernel) = (event.name.clone(), !entries.is_empty());
                self.module_probes.push(ModuleProbe::new(
                    index,
                    name,
                    event.probed(),
                    is_in_kernel,
                ));
            }
            add(event.name.clone(), entries, Purpose::Event(index));
        }
        for (function, purpose) in LOADER.into_iter().filter(|_| !self.module_probes.is_empty()) {
            add(format!("a module's probe (in {function})"), finder.function(function)?, purpose);
        }
        if let Some(name) = &self.within {
            let asked = format!("--within {name}");
            if kernel.is_linux() {
                let switches = Entry::all(kernel, symbols, SWITCHED_IN);
                add(format!("{asked} (in {SWITCHED_IN})"), switches, Purpose::Resume);
            }
            add(asked, finder.lasting_function(name)?, Purpose::Within);
        }
        if hooks.len() > MAX_HOOKS {
            return Err(Error::ProbeCount { asked: hooks.len(), most: MAX_HOOKS });
        }
        if !hooks.is_empty() {
            let patchers = Patcher::all(kernel, symbols).into_iter();
            hooks.extend(patchers.map(|(entry, it)| finder.hook("", entry, Purpose::Guard(it))));
        }
        self.hooks = hooks;
        self.functions = self.sampled_calls().map(|_| Functions::new(symbols)).unwrap_or_default();
        Ok(())
    }

    /// Whether the guest may be stepped, or get breakpoints.
    pub fn instruments_guest(&self) -> bool {
        self.exact || !self.hooks.is_empty()
    }

    /// Whether breakpoints go into an x86 Linux, which must then exit before its first function.
    pub fn watches_x86_linux(&self) -> bool {
        self.hooks.iter().any(|hook| hook.entry.is_in_x86_linux())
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
    /// Linux's start-up code.
    freed: Range<u64>,
}

impl Finder<'_> {
    fn hook(&self, name: &str, entry: Entry, purpose: Purpose) -> Hook {
        Hook { name: name.into(), is_freed: self.freed.contains(&entry.start.0), entry, purpose }
    }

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
        let mut entries = self.function(name)?;
        entries.retain(|entry| !self.freed.contains(&entry.start.0));
        if entries.is_empty() { Err(Error::Freed(name.into())) } else { Ok(entries) }
    }

    fn has_modules(&self) -> bool {
        LOADER.iter().all(|(name, _)| self.symbols.address_of(name).is_some())
    }

    /// The kernel's functions that `text` stands for after `probe:`. There may be none, if a module
    /// could have some.
    fn probed(&self, text: &str) -> Result<Vec<Entry>, Error> {
        let has_modules = self.has_modules();
        if has_modules && probe::split(text).0.is_some() {
            return Ok(Vec::new());
        }
        if probe::is_glob(text) {
            let glob = WildMatch::new(text);
            let mut starts = Entry::starts(self.symbols, |name| glob.matches(name));
            starts.retain(|start| !self.freed.contains(start));
            return match starts.len() {
                0 if !has_modules => Err(Error::NoMatch(text.into())),
                asked if asked > MAX_HOOKS => Err(Error::ProbeCount { asked, most: MAX_HOOKS }),
                _ => Ok(starts
                    .into_iter()
                    .map(|it| Entry::at(self.kernel, self.symbols, it))
                    .collect()),
            };
        }
        match self.lasting_function(text) {
            Err(Error::NoFunction { nearest, .. }) if has_modules => {
                match strsim::osa_distance(&nearest, text) <= MISTAKE_EDITS {
                    true => Err(Error::NotInImage { name: text.into(), nearest }),
                    false => Ok(Vec::new()),
                }
            }
            other => other,
        }
    }

    fn event(&self, event: &Event, trace: Trace) -> Result<Vec<Entry>, Error> {
        let name = match trace {
            Trace::Function => event.probed(),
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
