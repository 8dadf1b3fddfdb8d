//! The known files, indexed by each kind of evidence that a guest can give for one.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::ops::Range;

use rustc_hash::FxBuildHasher;

use super::cfi::Cfi;
use super::program::fingerprint;
use super::{Header, PAGE_SIZE, UnwindInfo};

/// One known file.
pub(super) struct KnownProgram {
    pub path: String,
    pub header: Header,
    pub entry_function: Option<Range<u64>>,
    pub cfi: Cfi,
    /// The fingerprint and the address of each page of code, by address.
    pub pages: Vec<(u64, u64)>,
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
    all: Vec<KnownProgram>,
    by_build_id: HashMap<Vec<u8>, u32>,
    by_digest: HashMap<u64, Vec<u32>>,
    by_name_and_size: HashMap<(u64, u64), Vec<u32>>,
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
        let mut first_without_id = HashMap::new();
        for (index, file) in numbered {
            let index = match file.header.build_id() {
                [] => *first_without_id.entry(file.content_hash).or_insert(index),
                id => *programs.by_build_id.entry(id.to_vec()).or_insert(index),
            };
            list(&mut programs.by_digest, file.header.digest, index);
            let key = (hash_of_name(file.path.as_bytes()), file.size);
            list(&mut programs.by_name_and_size, key, index);
            for &(fingerprint, address) in &file.pages {
                let found = Match::One((index, address));
                let known = programs.by_page.entry(fingerprint).or_insert(found);
                if *known != found {
                    *known = Match::Several;
                }
            }
        }
        let known = |file: UnwindInfo| {
            let cfi = Cfi::new(file.eh_frame, file.debug_frame);
            let entry_function = file.entry_function.or_else(|| cfi.function_at(file.header.entry));
            let mut pages = file.pages;
            pages.sort_unstable_by_key(|&(_, address)| address);
            KnownProgram { path: file.path, header: file.header, entry_function, cfi, pages }
        };
        Self { all: files.into_iter().map(known).collect(), ..programs }
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> Option<&KnownProgram> {
        self.all.get(index as usize)
    }

    pub(super) fn with_build_id(&self, id: &[u8]) -> Option<u32> {
        self.by_build_id.get(id).copied()
    }

    pub(super) fn with_header(&self, header: &Header) -> &[u32] {
        self.by_digest.get(&header.digest).map_or(&[], Vec::as_slice)
    }

    /// Folders are left out of the comparison, since links and mounts change them.
    pub(super) fn with_name_and_size(&self, path: &[u8], size: u64) -> &[u32] {
        self.by_name_and_size.get(&(hash_of_name(path), size)).map_or(&[], Vec::as_slice)
    }

    /// `None` if no known file has such a page.
    pub(super) fn with_page(&self, page: &[u8; PAGE_SIZE]) -> Option<Match<(u32, u64)>> {
        fingerprint(page).map_or(Some(Match::Several), |it| self.by_page.get(&it).copied())
    }
}

fn hash_of_name(path: &[u8]) -> u64 {
    FxBuildHasher.hash_one(path.rsplit(|&byte| byte == b'/').next())
}

fn list<K: Eq + Hash>(index: &mut HashMap<K, Vec<u32>>, key: K, program: u32) {
    let programs = index.entry(key).or_default();
    if !programs.contains(&program) {
        programs.push(program);
    }
}
