//! Sends one vCPU's PMU journal to the supervisor, with what it needs to name each address.
//!
//! A driver touches its PMU from only a few places. So one backtrace is taken for each place, and
//! later entries give only that place's slot. Entries are sent in batches, from the vCPU's own
//! thread, so the guest waits for a slow reader and none is lost.

use std::collections::{HashMap, HashSet};

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_machine::Cpu;
use tprof_sampler::Backtrace;
use tprof_sys::monotonic_ns;
use tprof_vpmu::{Check, Entry};

use super::client::Client;
use crate::link::{JournalRecord, Report};

const BATCH_LEN: usize = 256;
/// When this many places are known, all are forgotten.
const MAX_SLOTS: usize = 1 << 14;

/// An address and the code there, since another module or process may come to use the address.
type Key = (VirtAddr, Option<u64>);

pub(super) struct PmuJournalSender<'a> {
    index: u8,
    client: &'a Client,
    slots: HashMap<Key, usize>,
    reported: HashSet<Check>,
    pending: Vec<JournalRecord>,
}

impl<'a> PmuJournalSender<'a> {
    pub(super) fn new(index: u8, client: &'a Client) -> Self {
        let (slots, reported, pending) = Default::default();
        Self { index, client, slots, reported, pending }
    }

    pub(super) fn record(&mut self, entry: &Entry, cpu: &mut Cpu) {
        let time_ns = monotonic_ns() - self.client.started_ns;
        let is_finding = match entry {
            Entry::Finding(finding) if !self.reported.insert(finding.check()) => return,
            other => matches!(other, Entry::Finding(_)),
        };
        let address = cpu.ip();
        let key = (address, cpu.memory().read_u64(address));
        if self.slots.len() == MAX_SLOTS {
            self.slots.clear();
        }
        let free = self.slots.len();
        let slot = *self.slots.entry(key).or_insert(free);
        // A finding needs its callers, which may not be those of the last visit.
        let is_new = slot == free || is_finding;
        let backtrace = is_new.then(|| Backtrace::of(self.client.guest_info.guest(), cpu));
        self.pending.push(JournalRecord { time_ns, entry: *entry, slot, backtrace });
        if is_finding || self.pending.len() == BATCH_LEN {
            self.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        if !self.pending.is_empty() {
            let records = std::mem::take(&mut self.pending);
            self.client.reporter.send(&Report::Journal { cpu: self.index, records });
        }
    }
}
