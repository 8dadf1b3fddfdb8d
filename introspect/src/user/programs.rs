//! The known files, indexed by each kind of evidence that a guest can give for one.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use super::cfi::Cfi;
use super::header::Mark;
use super::{Header, PAGE_SIZE, UnwindInfo};

/// One known file.
pub(super) struct Known {
    pub path: String,
    pub header: Header,
    pub entry_function: Option<Range<u64>>,
    pub cfi: Cfi,
}

/// What a piece of evidence points to.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Match<T> {
    One(T),
    Several,
}

/// The files whose frames can be walked by their call frame information. One serves all vCPUs.
#[derive(Default)]
pub struct Programs {
    all: Vec<Known>,
    by_mark: HashMap<Mark, u32>,
    by_name_and_size: HashMap<(u64, u64), Match<u32>>,
    /// From a page's fingerprint to its program and link-time address.
    by_page: HashMap<u64, Match<(u32, u64)>>,
}

impl Programs {
    /// Indexes the files. Of several of one build, walks give the first that has call frame
    /// information.
    pub fn new(files: Vec<UnwindInfo>) -> Self {
        let mut programs = Self::default();
        let mut numbered: Vec<_> = (0..).zip(&files).collect();
        numbered.sort_by_key(|(_, it)| it.eh_frame.bytes.len() + it.debug_frame.bytes.len() == 0);
        for (index, file) in numbered {
            let index = *programs.by_mark.entry(file.header.mark.clone()).or_insert(index);
            let key = (hash_of_name(file.path.as_bytes()), file.size);
            note(&mut programs.by_name_and_size, key, index);
            for &(fingerprint, address) in &file.pages {
                note(&mut programs.by_page, fingerprint, (index, address));
            }
        }
        let known = |file: UnwindInfo| {
            let cfi = Cfi::new(file.eh_frame, file.debug_frame);
            let entry_function = file.entry_function.or_else(|| cfi.function_at(file.header.entry));
            Known { path: file.path, header: file.header, entry_function, cfi }
        };
        Self { all: files.into_iter().map(known).collect(), ..programs }
    }

    pub(super) fn get(&self, index: u32) -> Option<&Known> {
        self.all.get(index as usize)
    }

    pub(super) fn with_header(&self, header: &Header) -> Option<u32> {
        self.by_mark.get(&header.mark).copied()
    }

    /// Folders are left out of the comparison, since links and mounts change them.
    pub(super) fn with_name_and_size(&self, path: &[u8], size: u64) -> Option<u32> {
        match self.by_name_and_size.get(&(hash_of_name(path), size))? {
            Match::One(index) => Some(*index),
            Match::Several => None,
        }
    }

    pub(super) fn with_page(&self, page: &[u8; PAGE_SIZE]) -> Option<Match<(u32, u64)>> {
        self.by_page.get(&fingerprint(page)?).copied()
    }
}

/// A page of padding says nothing about its file, and has none.
pub(super) fn fingerprint(page: &[u8; PAGE_SIZE]) -> Option<u64> {
    page.iter().any(|&byte| byte != page[0]).then(|| FxBuildHasher.hash_one(page))
}

fn hash_of_name(path: &[u8]) -> u64 {
    FxBuildHasher.hash_one(path.rsplit(|&byte| byte == b'/').next())
}

fn note<K: Eq + Hash, T: Copy + Eq>(index: &mut HashMap<K, Match<T>>, key: K, value: T) {
    let entry = index.entry(key).or_insert(Match::One(value));
    if *entry != Match::One(value) {
        *entry = Match::Several;
    }
}
