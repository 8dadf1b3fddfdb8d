//! The pages that one kind of access has recently been allowed to.

use vm_memory::VolatileSlice;

use super::paging::PAGE;

const ENTRIES: usize = 4096;

// A tag is a page's address, and these in its low bits.
const USER: u64 = 1;
const GUARDED: u64 = 2;
const GENERATION: u64 = 4;

#[derive(Clone, Copy)]
pub(super) struct Page<'m> {
    pub(super) bytes: VolatileSlice<'m>,
    pub(super) frame: u64,
}

#[derive(Clone, Copy)]
struct Entry<'m> {
    tag: u64,
    page: Page<'m>,
}

pub(super) struct Tlb<'m> {
    entries: Box<[Entry<'m>; ENTRIES]>,
    /// The low bits of the tags that hold now. A flush only starts a new generation.
    stamp: u64,
}

impl<'m> Tlb<'m> {
    pub(super) fn new() -> Self {
        let page = Page { bytes: VolatileSlice::from(&mut [][..]), frame: 0 };
        Self { entries: Box::new([Entry { tag: 0, page }; ENTRIES]), stamp: GENERATION }
    }

    pub(super) fn set_mode(&mut self, is_user: bool) {
        self.stamp = self.stamp & !USER | u64::from(is_user);
    }

    pub(super) fn flush(&mut self) {
        self.stamp += GENERATION;
        if self.stamp >= PAGE {
            self.entries.iter_mut().for_each(|entry| entry.tag = 0);
            self.stamp = self.stamp % PAGE + GENERATION;
        }
    }

    /// A page that is guarded holds code or a watched address.
    #[inline(always)]
    pub(super) fn get(&self, address: u64, is_guarded: bool) -> Option<&Page<'m>> {
        let entry = &self.entries[index(address)];
        (entry.tag == self.tag(address, is_guarded)).then_some(&entry.page)
    }

    pub(super) fn put(&mut self, address: u64, is_guarded: bool, page: Page<'m>) {
        self.entries[index(address)] = Entry { tag: self.tag(address, is_guarded), page };
    }

    #[inline(always)]
    fn tag(&self, address: u64, is_guarded: bool) -> u64 {
        address & !(PAGE - 1) | self.stamp | if is_guarded { GUARDED } else { 0 }
    }
}

#[inline(always)]
fn index(address: u64) -> usize {
    (address / PAGE) as usize % ENTRIES
}
