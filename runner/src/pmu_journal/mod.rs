//! The supervisor's side of the PMU's journal: it names each entry's address, and hands the entry
//! to the trace and the checker.

mod checker;
mod trace;

use std::collections::HashMap;

use tprof_vpmu::{Choice, Entry, Journal, Spec};

use self::checker::Checker;
use self::trace::{Line, Subject, Trace};
use crate::backtrace::Place;
use crate::image::Image;
use crate::link::JournalRecord;
use crate::{Error, Options, Watcher};

/// The journal that `options` need of the PMU.
pub(crate) fn journal(options: &Options) -> Result<Journal, Error> {
    let mut journal = Journal::default();
    (journal.trace, journal.check) = (options.pmu_trace.is_some(), options.pmu_check.is_some());
    if journal == Journal::default() || matches!(options.pmu, Choice::Model(_)) {
        return Ok(journal);
    }
    let flag = if journal.trace { "--pmu-trace" } else { "--pmu-check" };
    Err(Error::Refused(format!("{flag} needs an emulated PMU, such as --pmu intel, amd or armv8")))
}

pub(crate) struct PmuJournalReader {
    spec: Spec,
    trace: Option<Trace>,
    checker: Option<Checker>,
    /// By vCPU and slot.
    places: HashMap<(u8, usize), Place>,
}

impl PmuJournalReader {
    /// Creates the trace's file. Returns `None` without an emulated PMU.
    pub(crate) fn new(options: &Options) -> Result<Option<Self>, Error> {
        let Choice::Model(spec) = options.pmu.clone() else { return Ok(None) };
        let trace = options.pmu_trace.as_ref().map(Trace::create).transpose()?;
        let checker = options.pmu_check.map(Checker::new);
        Ok(Some(Self { spec, trace, checker, places: HashMap::new() }))
    }

    /// Empties the trace's file.
    pub(crate) fn begin(&mut self) -> Result<(), Error> {
        self.trace.as_mut().map_or(Ok(()), Trace::begin)
    }

    pub(crate) fn read(
        &mut self,
        cpu: u8,
        records: Vec<JournalRecord>,
        image: &Image,
        watcher: &mut dyn Watcher,
    ) -> Result<(), Error> {
        let mut findings = Vec::new();
        for JournalRecord { time_ns, entry, slot, backtrace } in records {
            let place = self.places.entry((cpu, slot)).or_default();
            let mut stack = Vec::new();
            if let Some(backtrace) = backtrace {
                stack = Place::stack(&backtrace, image);
                *place = stack.first().cloned().unwrap_or_default();
            }
            let subject = match entry {
                Entry::Activity(activity) => Subject::Activity(self.spec.describe(&activity)),
                Entry::Finding(finding) => {
                    findings.push((finding, stack));
                    Subject::Finding(finding)
                }
                _ => continue,
            };
            if let Some(trace) = &mut self.trace {
                trace.add(&Line { time_ns, cpu, place, subject })?;
            }
        }
        if let Some(trace) = &mut self.trace {
            trace.flush(watcher)?;
        }
        if let Some(checker) = &mut self.checker {
            for (finding, stack) in findings {
                checker.report(&finding, cpu, &stack, watcher);
            }
        }
        Ok(())
    }

    pub(crate) fn checker(&self) -> Option<&Checker> {
        self.checker.as_ref()
    }
}
