//! Each task's part of the counts: what `tprof-vmm count --by` adds.
//!
//! The totals know nothing of tasks. These figures come from samples, each of which stands for its
//! periods.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::io::{self, Write};

use serde_json::{Value, json};
use tprof_profile::{Batch, Event, Task};

use super::grid;
use super::numbers::{grouped, spread};
use crate::{Key, View, printable};

/// What the tasks of a row have in common: `None` where unknown or merged away.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct TaskKey {
    pub pid: Option<u32>,
    pub tid: Option<u32>,
    pub comm: Option<String>,
}

/// An owner, and its count of each event.
pub type Share<'a> = (&'a TaskKey, Vec<u64>);

#[derive(Debug)]
pub struct TaskCounts {
    view: View,
    /// The owner of each task of the current run.
    owners: Vec<TaskKey>,
    /// By run, owner and event.
    runs: Vec<BTreeMap<TaskKey, BTreeMap<u32, u64>>>,
}

impl TaskCounts {
    pub fn new(by: &[Key]) -> Self {
        let view = View { by: by.to_vec(), ..View::default() };
        Self { view, owners: Vec::new(), runs: Vec::new() }
    }

    pub fn add(&mut self, batch: &Batch, events: &[Event]) {
        if batch.run.is_some() {
            self.owners.clear();
            self.runs.push(BTreeMap::new());
        }
        let keeps = |key| self.view.keeps(key);
        self.owners.extend(batch.tasks.iter().map(|Task { pid, tid, comm, .. }| TaskKey {
            pid: keeps(Key::Pid).then_some(*pid),
            tid: keeps(Key::Tid).then_some(*tid),
            comm: (keeps(Key::Comm) && !comm.is_empty()).then(|| comm.clone()),
        }));
        let Some(run) = self.runs.last_mut() else { return };
        for sample in batch.samples.iter().filter(|sample| sample.weight() != 0) {
            let Some(event) = events.get(sample.event as usize) else { continue };
            let owner = sample.task.and_then(|task| self.owners.get(task as usize));
            let counts = run.entry(owner.cloned().unwrap_or_default()).or_default();
            let count = counts.entry(sample.event).or_default();
            *count = count.saturating_add(sample.span().saturating_mul(event.period));
        }
    }

    /// The medians of these `runs`, ranked by the first event and then by the next. A task that a
    /// run did not have counted 0 in it.
    pub fn shares(&self, runs: impl Fn(usize) -> bool, events: &[Event]) -> Vec<Share<'_>> {
        let runs = || self.runs.iter().enumerate().filter(|it| runs(it.0)).map(|it| it.1);
        let median = |owner, event| {
            let count = |run: &BTreeMap<_, BTreeMap<_, _>>| run.get(owner)?.get(&event).copied();
            spread(runs().map(|run| count(run).unwrap_or(0)))[1]
        };
        let share = |owner| (owner, (0..).take(events.len()).map(|it| median(owner, it)).collect());
        let owners: BTreeSet<_> = runs().flat_map(BTreeMap::keys).collect();
        let mut shares: Vec<Share> = owners.into_iter().map(share).collect();
        shares.sort_by_cached_key(|(_, counts)| Reverse(counts.clone()));
        shares
    }

    /// A column for each event, and a row for each owner.
    pub fn write_table(&self, events: &[Event], out: &mut impl Write) -> io::Result<()> {
        let keys: Vec<_> =
            [Key::Pid, Key::Tid, Key::Comm].into_iter().filter(|&it| self.view.keeps(it)).collect();
        let names = events.iter().map(|event| printable(&event.name).into_owned());
        let titles: Vec<_> = names.chain(keys.iter().map(|key| key.name().to_owned())).collect();
        let row = |(owner, counts): &Share| {
            let cell = |key: &Key| match key {
                Key::Pid => owner.pid.map(|pid| pid.to_string()),
                Key::Tid => owner.tid.map(|tid| tid.to_string()),
                _ => owner.comm.as_deref().map(|comm| printable(comm).into_owned()),
            };
            let owner = keys.iter().map(|key| cell(key).unwrap_or_else(|| "-".to_owned()));
            counts.iter().copied().map(grouped).chain(owner).collect()
        };
        let is_number = events.iter().map(|_| true).chain(keys.iter().map(|&it| it != Key::Comm));
        let shares = self.shares(|_| true, events);
        let lines = || [titles.clone()].into_iter().chain(shares.iter().map(row));
        grid::write(&is_number.collect::<Vec<_>>(), lines, out)
    }

    /// An object for each owner and event.
    pub fn json(&self, events: &[Event]) -> Vec<Value> {
        let mut rows = Vec::new();
        for (TaskKey { pid, tid, comm }, counts) in self.shares(|_| true, events) {
            rows.extend(events.iter().zip(counts).map(|(event, count)| {
                json!({"event": event.name, "count": count, "pid": pid, "tid": tid, "comm": comm})
            }));
        }
        rows
    }
}
