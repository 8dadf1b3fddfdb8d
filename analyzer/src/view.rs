//! Which samples a report keeps, and what sets its rows apart.

use foldhash::HashSet;
use strum::VariantArray;
use tprof_profile::{Apart, Mode};

use crate::buckets::Bucket;
use crate::count::Count;
use crate::events::name_matches;
use crate::{Focus, Profile};

/// What to show of a profile. The default is a row for each symbol, of all samples.
#[derive(Clone, Debug)]
pub struct View {
    /// Samples share a row if they agree in all of these.
    pub by: Vec<Key>,
    /// The samples to keep.
    pub filter: Filter,
    /// The most rows, stacks or branches to show of each event.
    pub limit: Option<usize>,
    /// The function whose callers or callees to show.
    pub focus: Option<Focus>,
    /// Whether each row has a total too: its own samples, and those of all that it has called.
    pub children: bool,
    /// Whether the line of inlined code is the one in the function that it was inlined into.
    pub no_inline: bool,
}

impl Default for View {
    fn default() -> Self {
        let (filter, limit, focus, children, no_inline) = Default::default();
        Self { by: vec![Key::Symbol], filter, limit, focus, children, no_inline }
    }
}

impl View {
    /// Whether rows differ in `key`. An address lies in one symbol, and a symbol or a line in
    /// one object.
    pub(crate) fn keeps(&self, key: Key) -> bool {
        self.by.contains(&key)
            || match key {
                Key::Symbol => self.keeps(Key::Address) || self.keeps(Key::Wait),
                Key::Object => self.keeps(Key::Symbol) || self.keeps(Key::Line),
                Key::Pid | Key::Comm => self.keeps(Key::Task),
                _ => false,
            }
    }

    /// The `rows` within the limit, and the rest.
    pub(crate) fn split<'r, T>(&self, rows: &'r [T]) -> (&'r [T], &'r [T]) {
        rows.split_at(rows.len().min(self.limit.unwrap_or(usize::MAX)))
    }
}

/// A property of a sample.
#[derive(Clone, Copy, Debug, PartialEq, Eq, strum::IntoStaticStr, VariantArray)]
#[strum(serialize_all = "lowercase")]
pub enum Key {
    /// The function that was running, or waiting.
    Symbol,
    /// The instruction's run-time address.
    Address,
    /// The source line; in inlined code, the innermost, unless [`View::no_inline`] is set.
    Line,
    /// The object that holds the code, and the mode that it ran in.
    Object,
    /// The vCPU.
    Cpu,
    /// The process.
    Pid,
    /// The thread.
    Tid,
    /// The task's name.
    Comm,
    /// Short for [`Key::Pid`] and [`Key::Comm`].
    Task,
    /// The address that was accessed, for an event that has one: a page fault.
    Data,
    /// Whether the task was running, sleeping, uninterruptible or runnable.
    State,
    /// The function that was waiting, and the kind of its wait.
    Wait,
}

impl Key {
    /// Every key.
    pub const ALL: &[Self] = Self::VARIANTS;

    /// Its name on the command line and over its column.
    pub fn name(self) -> &'static str {
        self.into()
    }
}

/// NetBSD tprof's way to choose rows: start from one for each address, vCPU, process and thread,
/// and say what to merge.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Merge {
    /// `-C`.
    pub cpus: bool,
    /// `-L`.
    pub threads: bool,
    /// `-P`.
    pub processes: bool,
    /// `-s`: the addresses of a symbol.
    pub addresses: bool,
}

impl Merge {
    /// The keys that are left.
    pub fn keys(self) -> Vec<Key> {
        let code = if self.addresses { Key::Symbol } else { Key::Address };
        [(code, false), (Key::Cpu, self.cpus), (Key::Pid, self.processes), (Key::Tid, self.threads)]
            .into_iter()
            .filter_map(|(key, merged)| (!merged).then_some(key))
            .collect()
    }
}

/// Conditions that a sample must all meet.
#[derive(Clone, Debug, Default)]
pub struct Filter {
    /// It interrupted the guest's kernel.
    pub kernel_only: bool,
    /// It is of this process.
    pub pid: Option<u32>,
    /// It is of a task with this name.
    pub comm: Option<String>,
    /// It is of this vCPU.
    pub cpu: Option<u32>,
    /// It is of one of these events, which reports show in this order. If there are none, it is of
    /// any event but those that are counted [`Apart`].
    pub events: Vec<String>,
}

impl Filter {
    /// The numbers of the events to report on.
    pub(crate) fn shown_events(&self, profile: &Profile) -> Vec<usize> {
        if self.events.is_empty() {
            let is_kept = |&event: &usize| self.keeps_event(&profile.events[event].name);
            return (0..profile.events.len()).filter(is_kept).collect();
        }
        let mut seen = HashSet::default();
        let named = self.events.iter().flat_map(|name| profile.events_named(name));
        named.filter(|&event| seen.insert(event)).collect()
    }

    /// The samples of `profile` that pass.
    pub(crate) fn apply(&self, profile: &Profile) -> impl Iterator<Item = (Bucket, Count)> {
        profile.counts.iter().filter(|&(bucket, _)| self.keeps(profile, bucket))
    }

    /// The samples of `event` that pass.
    pub(crate) fn apply_to_event(
        &self,
        profile: &Profile,
        event: usize,
    ) -> impl Iterator<Item = (Bucket, Count)> {
        let of_event = profile.counts.iter().filter(move |(it, _)| it.event as usize == event);
        of_event.filter(|&(bucket, _)| self.keeps(profile, bucket))
    }

    fn keeps_event(&self, event: &str) -> bool {
        match self.events.as_slice() {
            [] => Apart::of(event).is_none(),
            names => names.iter().any(|name| name_matches(name, event)),
        }
    }

    pub(crate) fn keeps(&self, profile: &Profile, bucket: Bucket) -> bool {
        let task = profile.task(bucket);
        let event = &profile.events[bucket.event as usize].name;
        (!self.kernel_only || profile.frames[profile.own_frame(bucket)].mode() == Mode::Kernel)
            && self.keeps_event(event)
            && self.cpu.is_none_or(|cpu| cpu == bucket.cpu)
            && self.pid.is_none_or(|pid| task.is_some_and(|task| task.pid == pid))
            && self.comm.as_deref().is_none_or(|comm| profile.comm(bucket) == Some(comm))
    }
}
