//! Sends one vCPU's PMU journal to the supervisor, with what it needs to name each address.
//!
//! A driver touches its PMU from a few places, again and again. So the vCPU is glanced at once for
//! each place, and later entries give only that place's slot. Entries wait for company; a full
//! batch is sent from the vCPU's own thread, so the guest waits for a slow reader and none is lost.

use std::collections::{HashMap, HashSet};

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_machine::Cpu;
use tprof_sampler::glance;
use tprof_sys::monotonic_ns;
use tprof_vpmu::{Check, Entry};

use super::client::Client;
use crate::link::{Note, Report};

const BATCH: usize = 256;
/// When this many places are known, all are forgotten.
const SLOTS: usize = 1 << 14;

/// An address and the code there, since another module or process may come to use the address.
type Key = (VirtAddr, Option<u64>);

pub(super) struct Scribe<'a> {
    index: u8,
    client: &'a Client,
    slots: HashMap<Key, usize>,
    reported: HashSet<Check>,
    waiting: Vec<Note>,
}

impl<'a> Scribe<'a> {
    pub(super) fn new(index: u8, client: &'a Client) -> Self {
        let (slots, reported, waiting) = Default::default();
        Self { index, client, slots, reported, waiting }
    }

    pub(super) fn note(&mut self, entry: &Entry, cpu: &mut Cpu) {
        let time_ns = monotonic_ns() - self.client.started_ns;
        let is_finding = match entry {
            Entry::Finding(finding) if !self.reported.insert(finding.check()) => return,
            other => matches!(other, Entry::Finding(_)),
        };
        let address = cpu.ip();
        let key = (address, cpu.memory().read_u64(address));
        if self.slots.len() == SLOTS {
            self.slots.clear();
        }
        let free = self.slots.len();
        let slot = *self.slots.entry(key).or_insert(free);
        // A finding needs its callers, which may not be those of the last visit.
        let is_new = slot == free || is_finding;
        let glance = is_new.then(|| glance(self.client.insight.guest(), cpu).to_bytes().into());
        self.waiting.push(Note { time_ns, entry: *entry, slot, glance });
        if is_finding || self.waiting.len() == BATCH {
            self.flush();
        }
    }

    pub(super) fn flush(&mut self) {
        if !self.waiting.is_empty() {
            let notes = std::mem::take(&mut self.waiting);
            self.client.reporter.send(&Report::Journal { cpu: self.index, notes });
        }
    }
}
