//! The pages of known programs in which earlier walks have had frames.
//!
//! The kernel's records of a mapping lie on a dozen pages, and reading them is most of the cost of a
//! user stack. They are not needed while the same page of RAM is at the same address, and the
//! process still shows the file's build id in its place.

use arrayvec::ArrayVec;

use super::page_of;
use super::place::SeenFile;
use crate::image::elf::MAX_BUILD_ID;
use crate::memory::{PhysAddr, VirtAddr, VirtualMemory};

/// A prime, so that pages which share their alignment are spread.
const PAGES: usize = 1021;
const MAPPINGS: usize = 64;

#[derive(Clone, Copy)]
struct Page {
    address: u64,
    frame: PhysAddr,
    /// The number of its mapping, among all that have been added.
    mapping: usize,
}

struct Mapping {
    number: usize,
    build_id_at: VirtAddr,
    file: SeenFile,
}

pub(super) struct RecentPages {
    pages: Vec<Option<Page>>,
    /// A mapping's place is its number modulo their count.
    mappings: Vec<Option<Mapping>>,
    added: usize,
    /// The places of those that this walk has found to be unchanged.
    confirmed: ArrayVec<usize, 16>,
}

fn slot(page: u64) -> usize {
    usize::try_from(page % PAGES as u64).unwrap_or_default()
}

impl RecentPages {
    pub fn new() -> Self {
        let (pages, mappings) = (vec![None; PAGES], (0..MAPPINGS).map(|_| None).collect());
        Self { pages, mappings, added: 0, confirmed: ArrayVec::new() }
    }

    /// Starts a walk, which may be of another process.
    pub fn begin(&mut self) {
        self.confirmed.clear();
    }

    /// The files that this walk has confirmed. If one has made way for another since, this walk has
    /// seen that too.
    #[inline]
    pub fn confirmed(&self) -> impl Iterator<Item = &SeenFile> {
        self.confirmed.iter().filter_map(|&place| Some(&self.mappings[place].as_ref()?.file))
    }

    /// Confirms the file at `address`, if it is still the one that was added.
    #[inline]
    pub fn confirm(&mut self, memory: &impl VirtualMemory, address: u64) -> Option<()> {
        let address = page_of(address);
        let page = self.pages[slot(address)].filter(|it| it.address == address)?;
        let mapping = self.mappings[page.mapping % MAPPINGS].as_ref()?;
        let (expected, mut room) = (&mapping.file.placed.build_id[..], [0; MAX_BUILD_ID]);
        let is_same = mapping.number == page.mapping
            && memory.to_physical(VirtAddr(address)) == Some(page.frame)
            && memory.read(mapping.build_id_at, &mut room[..expected.len()]).is_some();
        (is_same && room[..expected.len()] == *expected).then_some(())?;
        self.confirmed.try_push(page.mapping % MAPPINGS).ok()
    }

    /// Remembers that `file` is at `address`. Its build id must not be empty.
    pub fn add(
        &mut self,
        memory: &impl VirtualMemory,
        address: u64,
        file: &SeenFile,
        build_id_at: VirtAddr,
    ) {
        let address = page_of(address);
        // A child that has not run the file's header lacks its page, and would never find the file.
        let frame = memory.to_physical(build_id_at).and(memory.to_physical(VirtAddr(address)));
        let Some(frame) = frame else { return };
        let is_same = |it: &&Mapping| it.file.range == file.range && it.file.placed == file.placed;
        let known = self.mappings.iter().flatten().find(is_same).map(|it| it.number);
        let mapping = known.unwrap_or_else(|| {
            let number = self.added;
            self.added += 1;
            self.mappings[number % MAPPINGS] =
                Some(Mapping { number, build_id_at, file: file.clone() });
            number
        });
        self.pages[slot(address)] = Some(Page { address, frame, mapping });
    }
}
