//! A guest's RAM, in the memory of its VMM.
//!
//! Reading a page that the guest has never touched, or that is swapped out, would make the host
//! find room for it. So only pages that are present are read. Our own guest's RAM is read in place.

use std::cell::RefCell;
use std::ops::Range;

use rustc_hash::FxHashMap;
use tprof_introspect::memory::{PhysAddr, PhysicalMemory};
use tprof_sys::{Process, ProcessMapping, monotonic_ns};

const PAGE_BYTES: usize = 4096;
const PAGE: u64 = PAGE_BYTES as u64;
/// A sample reads some 40 pages. A prime spreads those that share their alignment.
const CACHED_PAGES: usize = 251;
/// A page that was present is believed to be so for this long.
const PRESENCE_NS: u64 = 1_000_000_000;

/// Guest-physical addresses that lie in a row in the VMM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Slot {
    pub(super) guest: Range<u64>,
    /// The VMM's address of the first.
    pub(super) host: u64,
}

impl Slot {
    /// Whether all of it is still among the VMM's `mappings`.
    pub(super) fn is_in(&self, mappings: &[ProcessMapping]) -> bool {
        let extend = |end, it: &ProcessMapping| {
            if it.is_data && it.range.contains(&end) { it.range.end } else { end }
        };
        mappings.iter().fold(self.host, extend) - self.host >= self.guest.end - self.guest.start
    }
}

/// The RAM of a guest that this process runs.
pub(super) type OwnRam = dyn PhysicalMemory + Send + Sync;

/// One thread's view. It keeps the pages that it has read until it is told to [`Self::forget`].
pub(super) struct Ram<'a> {
    process: &'a Process,
    slots: &'a [Slot],
    own: Option<&'a OwnRam>,
    cache: RefCell<Cache>,
}

struct Cache {
    /// The guest's address of each of `pages`.
    addresses: [Option<u64>; CACHED_PAGES],
    pages: Vec<[u8; PAGE_BYTES]>,
    /// For each 64 of the host's pages, which are present.
    present: FxHashMap<u64, u64>,
    present_since_ns: u64,
}

impl<'a> Ram<'a> {
    pub(super) fn new(process: &'a Process, slots: &'a [Slot], own: Option<&'a OwnRam>) -> Self {
        let (addresses, pages) = ([None; CACHED_PAGES], vec![[0; PAGE_BYTES]; CACHED_PAGES]);
        let cache = Cache { addresses, pages, present: FxHashMap::default(), present_since_ns: 0 };
        Self { process, slots, own, cache: RefCell::new(cache) }
    }

    /// Makes later reads see what the guest has written by now.
    pub(super) fn forget(&self) {
        let (mut cache, now) = (self.cache.borrow_mut(), monotonic_ns());
        cache.addresses.fill(None);
        if now - cache.present_since_ns > PRESENCE_NS {
            cache.present.clear();
            cache.present_since_ns = now;
        }
    }

    fn fetch(&self, present: &mut FxHashMap<u64, u64>, at: u64, into: &mut [u8]) -> Option<()> {
        let last = at.checked_add(into.len() as u64 - 1)?;
        let slot =
            self.slots.iter().find(|it| it.guest.contains(&at) && it.guest.contains(&last))?;
        let [first, last] = [at, last].map(|it| slot.host + (it - slot.guest.start));
        for page in first / Process::page_size()..=last / Process::page_size() {
            let bits = present.entry(page / 64).or_default();
            if *bits >> (page % 64) & 1 == 0 {
                *bits = self.process.present_pages(page / 64 * 64);
            }
            (*bits >> (page % 64) & 1 == 1).then_some(())?;
        }
        self.process.read(first, into).ok()
    }
}

impl PhysicalMemory for Ram<'_> {
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        if let Some(own) = self.own {
            return own.read(at, into);
        }
        let Cache { addresses, pages, present, .. } = &mut *self.cache.borrow_mut();
        let (page, within) = (at.0 / PAGE * PAGE, usize::try_from(at.0 % PAGE).ok()?);
        if within + into.len() > PAGE_BYTES {
            return self.fetch(present, at.0, into);
        }
        let index = usize::try_from(at.0 / PAGE).ok()? % CACHED_PAGES;
        if addresses[index] != Some(page) {
            addresses[index] = None;
            self.fetch(present, page, &mut pages[index])?;
            addresses[index] = Some(page);
        }
        into.copy_from_slice(&pages[index][within..][..into.len()]);
        Some(())
    }
}
