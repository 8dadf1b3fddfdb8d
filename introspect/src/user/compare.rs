//! Identifies a file by its code, when it has no build id.
//!
//! Headers, names and sizes only suggest a file: two builds that differ in a constant share them
//! all. So each suggestion is checked against the pages of code that the process has.

use super::program::fingerprint;
use super::programs::KnownProgram;
use super::{PAGE_SIZE, Programs, page_of};
use crate::memory::{VirtAddr, VirtualMemory};

/// How many pages on each side of an address are looked at.
const REACH: usize = 256;
/// As a number of pages to compare: all that are in reach.
pub(super) const ALL_PAGES: usize = usize::MAX;

/// What the present pages say of a known file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Pages {
    Equal,
    Different,
    Absent,
}

/// The code of a process around one address.
pub(super) struct CodeAt<'a, M> {
    pub memory: &'a M,
    pub address: u64,
}

impl<M: VirtualMemory> CodeAt<'_, M> {
    /// Compares the `most` nearest present pages with those of `known`, moved by `bias`.
    pub fn compare(&self, known: &KnownProgram, bias: u64, most: usize) -> Pages {
        let own = page_of(self.address.wrapping_sub(bias));
        let (below, above) = known.pages.split_at(known.pages.partition_point(|it| it.1 < own));
        let nearest_first = (0..REACH.min(known.pages.len()))
            .flat_map(|step| [above.get(step), below.iter().nth_back(step)])
            .flatten();
        let mut bytes = [0; PAGE_SIZE];
        let present = nearest_first.filter_map(|&(expected, linked)| {
            self.memory.read(VirtAddr(linked) + bias, &mut bytes)?;
            Some(fingerprint(&bytes) == Some(expected))
        });
        let mut pages = Pages::Absent;
        for is_equal in present.take(most) {
            if !is_equal {
                return Pages::Different;
            }
            pages = Pages::Equal;
        }
        pages
    }
}

/// Of the files that the code allows, the one whose path ends most like `path`. A tie gives none,
/// since files with equal code may have different names in them.
pub(super) fn choose(
    programs: &Programs,
    allowed: impl Iterator<Item = u32>,
    path: &[u8],
) -> Option<u32> {
    let (mut best, mut longest) = (None, None);
    for index in allowed {
        let known = programs.get(index)?.path.bytes();
        let shared = Some(known.rev().zip(path.iter().rev()).take_while(|(a, b)| a == *b).count());
        if shared >= longest {
            best = (shared > longest).then_some(index);
            longest = shared;
        }
    }
    best
}
