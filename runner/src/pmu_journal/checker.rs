//! `--pmu-check`: reports a driver's mistakes, and can fail the run for them.

use std::collections::HashSet;

use tprof_vpmu::{Check, Finding};

use crate::backtrace::Place;
use crate::{Outcome, Strictness, Watcher, status};

/// On Linux the innermost frames are only the wrappers of the access.
const CALLERS: usize = 4;

pub(crate) struct Checker {
    strictness: Strictness,
    found: HashSet<Check>,
}

impl Checker {
    pub(crate) fn new(strictness: Strictness) -> Self {
        Self { strictness, found: HashSet::new() }
    }

    /// Reports `finding`, unless its check has tripped before. `stack` starts at its instruction.
    pub(crate) fn report(
        &mut self,
        finding: &Finding,
        cpu: u8,
        stack: &[Place],
        watcher: &mut dyn Watcher,
    ) {
        let check = finding.check();
        if self.found.insert(check) {
            let frames: Vec<_> = stack.iter().take(1 + CALLERS).map(Place::brief).collect();
            watcher.notice(&format!("pmu-check: {}: {finding}", check.name()));
            watcher.notice(&format!("  on vCPU {cpu} in {}", frames.join(", from ")));
            watcher.notice(&format!("  rule: {}", finding.rule()));
        }
    }

    /// Sums up a run with this many `accesses` to the PMU, and fails it if that was asked for.
    pub(crate) fn amend(
        &self,
        outcome: Outcome,
        accesses: u64,
        watcher: &mut dyn Watcher,
    ) -> Outcome {
        let among = if accesses == 1 { "1 access".into() } else { format!("{accesses} accesses") };
        let (summary, is_clean) = match self.found.len() {
            0 if accesses == 0 => ("the guest never used the PMU".to_owned(), false),
            0 => (format!("no findings in {among}"), true),
            1 => (format!("1 finding in {among}"), false),
            count => (format!("{count} findings in {among}"), false),
        };
        watcher.notice(&format!("pmu-check: {summary}"));
        if is_clean || self.strictness == Strictness::Warn || outcome.status != 0 {
            return outcome;
        }
        Outcome::abrupt(status::CRASH, format!("{}, but --pmu-check=deny fails it", outcome.reason))
    }
}
