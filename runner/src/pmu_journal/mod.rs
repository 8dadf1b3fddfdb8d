//! The supervisor's side of the PMU's journal: it names each entry's address, and hands the entry
//! to the trace and the checker.

pub(crate) mod checker;
pub(crate) mod trace;

use std::collections::HashMap;

use tprof_vpmu::{Choice, Entry, Journal, Spec};

use crate::backtrace::Place;
use crate::image::Image;
use crate::link::{self, Note};
use crate::pmu_journal::checker::Checker;
use crate::pmu_journal::trace::{Line, Subject, Trace};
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

pub(crate) struct Bench {
    spec: Spec,
    trace: Option<Trace>,
    checker: Option<Checker>,
    /// By vCPU and slot.
    places: HashMap<(u8, usize), Place>,
}

impl Bench {
    /// Creates the trace's file. There is no bench without an emulated PMU.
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
        notes: Vec<Note>,
        image: &Image,
        watcher: &mut dyn Watcher,
    ) -> Result<(), Error> {
        let mut findings = Vec::new();
        for Note { time_ns, entry, slot, glance } in notes {
            let place = self.places.entry((cpu, slot)).or_default();
            let mut stack = Vec::new();
            if let Some(batch) = glance {
                stack = Place::stack(&mut link::decode(&batch)?, image);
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
            let line = Line { time_ns, cpu, place, subject };
            self.trace.iter_mut().try_for_each(|trace| trace.add(&line))?;
        }
        self.trace.iter_mut().try_for_each(|trace| trace.flush(watcher))?;
        for (finding, stack) in findings {
            self.checker.iter_mut().for_each(|it| it.report(&finding, cpu, &stack, watcher));
        }
        Ok(())
    }

    pub(crate) fn checker(&self) -> Option<&Checker> {
        self.checker.as_ref()
    }
}
