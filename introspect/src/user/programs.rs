//! The known files, indexed by each kind of evidence that a guest can give for one.

use std::collections::HashMap;
use std::hash::{BuildHasher, Hash};
use std::ops::Range;
use std::sync::{Arc, OnceLock};

use rustc_hash::FxBuildHasher;

use super::cfi::Cfi;
use super::mapping::VDSO;
use super::program::fingerprint;
use super::{Header, PAGE_SIZE, ProgramKey, Supplier, UnwindInfo};

/// How many files [`Programs::add`] takes.
pub const MAX_ADDED_PROGRAMS: usize = 4096;

/// One known file.
pub(super) struct KnownProgram {
    pub path: String,
    pub header: Header,
    pub entry_function: Option<Range<u64>>,
    pub cfi: Cfi,
    /// The fingerprint and the address of each page of code, by address.
    pub pages: Vec<(u64, u64)>,
    code_digest: Vec<u8>,
    content_hash: Option<u64>,
}

impl KnownProgram {
    fn new(file: UnwindInfo) -> Self {
        let UnwindInfo { path, header, mut pages, code_digest, content_hash, .. } = file;
        let cfi = Cfi::new(file.eh_frame, file.debug_frame);
        let entry_function = file.entry_function.or_else(|| cfi.function_at(header.entry));
        pages.sort_unstable_by_key(|&(_, address)| address);
        Self { path, header, entry_function, cfi, pages, code_digest, content_hash }
    }
}

/// A file that has come while the guest runs. Such files are few, so they are searched in turn.
struct Added {
    keys: [ProgramKey; 3],
    program: KnownProgram,
    /// Its pages, by fingerprint.
    pages: Vec<(u64, u64)>,
}

impl Added {
    /// The addresses of its pages that have this fingerprint.
    fn addresses_of(&self, fingerprint: u64) -> impl Iterator<Item = u64> {
        let rest = &self.pages[self.pages.partition_point(|it| it.0 < fingerprint)..];
        rest.iter().take_while(move |it| it.0 == fingerprint).map(|it| it.1)
    }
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
    supplier: Option<Arc<dyn Supplier>>,
    /// Filled from the front and never changed, so that walks need no lock. They are numbered
    /// after `all`.
    added: Vec<OnceLock<Box<Added>>>,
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
        Self { all: files.into_iter().map(KnownProgram::new).collect(), ..programs }
    }

    /// Has walks ask `supplier` for the files that they do not know.
    pub fn set_supplier(&mut self, supplier: Arc<dyn Supplier>) {
        self.supplier = Some(supplier);
        self.make_room();
    }

    /// Lets [`Self::add`] take files.
    pub fn make_room(&mut self) {
        self.added.resize_with(MAX_ADDED_PROGRAMS, OnceLock::new);
    }

    /// Adds a file, unless it is known or there is no more room. Walks may go on
    /// meanwhile, but only one thread may add.
    pub fn add(&self, file: UnwindInfo) {
        let path = file.path.as_bytes();
        let is_copy = |it| self.get(it).is_some_and(|it| it.content_hash == file.content_hash);
        let is_known = match file.header.build_id() {
            [] => self.with_name_and_size(path, file.size).any(is_copy),
            id => self.with_build_id(id).is_some_and(|it| self.holds_code(it)),
        };
        if !is_known && let Some(slot) = self.added.get(self.added().count()) {
            let keys = ProgramKey::all_of(path, file.size, &file.header);
            let mut pages = file.pages.clone();
            pages.sort_unstable();
            _ = slot.set(Box::new(Added { keys, program: KnownProgram::new(file), pages }));
        }
    }

    /// The path, build id and [code digest](super::Program::code_digest) of a file.
    pub fn identity(&self, index: u32) -> Option<(&str, &[u8], &[u8])> {
        self.get(index).map(|it| (it.path.as_str(), it.header.build_id(), &it.code_digest[..]))
    }

    #[inline]
    pub(super) fn get(&self, index: u32) -> Option<&KnownProgram> {
        let added = || Some(&self.added.get(index as usize - self.all.len())?.get()?.program);
        self.all.get(index as usize).or_else(added)
    }

    pub(super) fn supplier(&self) -> Option<&dyn Supplier> {
        self.supplier.as_deref()
    }

    /// Whether the file is a program, and not only its debug file.
    pub(super) fn holds_code(&self, index: u32) -> bool {
        self.get(index).is_some_and(|it| it.header.holds_code())
    }

    /// The header of the kernel's vDSO for programs whose addresses have `word_size` bytes.
    pub(super) fn vdso(&self, word_size: u8) -> Option<&Header> {
        let vdsos = self.all.iter().filter(|it| it.path == VDSO);
        vdsos.map(|it| &it.header).find(|it| it.machine.word_size() == word_size)
    }

    pub(super) fn with_build_id(&self, id: &[u8]) -> Option<u32> {
        let first = self.by_build_id.get(id).copied();
        let has_id = |&it: &u32| self.get(it).is_some_and(|it| it.header.build_id() == id);
        let added = || self.added_with(ProgramKey::build_id(id)).find(has_id);
        first.filter(|&it| self.holds_code(it)).or_else(added).or(first)
    }

    pub(super) fn with_header(&self, header: &Header) -> impl Iterator<Item = u32> + Clone {
        let first = self.by_digest.get(&header.digest).map_or(&[][..], Vec::as_slice);
        first.iter().copied().chain(self.added_with(ProgramKey::Header(header.digest)))
    }

    /// Folders are left out of the comparison, since links and mounts change them.
    pub(super) fn with_name_and_size(
        &self,
        path: &[u8],
        size: u64,
    ) -> impl Iterator<Item = u32> + Clone + use<'_> {
        let name = hash_of_name(path);
        let first = self.by_name_and_size.get(&(name, size)).map_or(&[][..], Vec::as_slice);
        first.iter().copied().chain(self.added_with(ProgramKey::Name(name, size)))
    }

    /// `None` if no known file has such a page.
    pub(super) fn with_page(&self, page: &[u8; PAGE_SIZE]) -> Option<Match<(u32, u64)>> {
        let Some(fingerprint) = fingerprint(page) else { return Some(Match::Several) };
        let added = self.added().flat_map(|(index, file)| {
            file.addresses_of(fingerprint).map(move |address| Match::One((index, address)))
        });
        let mut found = self.by_page.get(&fingerprint).copied().into_iter().chain(added);
        let first = found.next()?;
        Some(found.next().map_or(first, |_| Match::Several))
    }

    fn added(&self) -> impl Iterator<Item = (u32, &Added)> + Clone {
        let first = u32::try_from(self.all.len()).unwrap_or(u32::MAX);
        (first..u32::MAX).zip(self.added.iter().map_while(|it| it.get().map(Box::as_ref)))
    }

    fn added_with(&self, key: ProgramKey) -> impl Iterator<Item = u32> + Clone {
        self.added().filter(move |(_, file)| file.keys.contains(&key)).map(|(index, _)| index)
    }
}

pub(super) fn hash_of_name(path: &[u8]) -> u64 {
    FxBuildHasher.hash_one(path.rsplit(|&byte| byte == b'/').next())
}

fn list<K: Eq + Hash>(index: &mut HashMap<K, Vec<u32>>, key: K, program: u32) {
    let programs = index.entry(key).or_default();
    if !programs.contains(&program) {
        programs.push(program);
    }
}
