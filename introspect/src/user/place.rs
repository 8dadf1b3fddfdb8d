//! From an address in a process to the file whose code is there.
//!
//! The best evidence is the build id in the file's header, which the process maps. But a file may
//! have none, and we see only what is in the page tables: `fork` does not copy the entries of file
//! mappings, so a child has none but those of the pages that it has run since. Then the kernel's
//! record of the file gives a name and a size, or failing that the header or a page of code
//! suggests a known file. Such a file names a frame only if the code in memory is the same.
//!
//! A program may move its code to other memory, to have it in huge pages. A page there is a known
//! file's if it has the very bytes of one of that file's pages.
//!
//! An address alone proves nothing, since static programs all lie at the same one. So what is
//! remembered by address is only a hint of where to look, and is checked at every use.

use std::hash::BuildHasher;
use std::ops::Range;

use arrayvec::ArrayVec;
use rustc_hash::FxBuildHasher;

use super::compare::{ALL_PAGES, CodeAt, Pages, choose};
use super::programs::Match;
use super::recent::RecentPages;
use super::supply::Requests;
use super::{Header, PAGE, PAGE_SIZE, ProgramKey, Programs, page_of};
use crate::image::elf::MAX_BUILD_ID;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::user::mapping::{FileId, GuestPath, Mapped, Mappings};

const CACHED_FILES: usize = 251;
const CACHED_HINTS: usize = 64;
/// How far behind its header a file's build id is looked for. Linkers put it within a kilobyte.
const BUILD_ID_REACH: usize = 2048;
/// How many mappings may lie between a file's header and its code.
const MAX_MAPPINGS_BACK: usize = 4;
/// How many pages one walk may try in its searches for headers: 32 MiB.
const MAX_PAGES_BACK: u32 = 8192;
/// How far from an address to look for present pages, and how many of them to compare.
const MAX_PAGES_AROUND: u64 = 256;
const MAX_PAGES_COMPARED: usize = 8;
/// How many pages are compared for each frame in a file that has neither a build id nor a name.
const NEAR_PAGES: usize = 4;

/// A file of code, as one process has loaded it.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Placed {
    /// Its index in [`Programs`], if it is one of them.
    pub program: Option<u32>,
    /// A run-time address minus its link-time address, wrapping. If the file is unknown and its
    /// header is not present, minus its offset in the file.
    pub bias: u64,
    /// Its path, from the guest or else from [`Programs`]; empty if neither has one.
    pub path: GuestPath,
    /// Its build id; empty if it has none, or if that is not known.
    pub build_id: ArrayVec<u8, MAX_BUILD_ID>,
}

impl Placed {
    /// Whether it is no program, but memory that Linux gives the form of a file so that it can be
    /// shared or mapped twice.
    pub fn is_in_memory(&self) -> bool {
        let names: [&[u8]; 3] = [b"memfd:", b"dev/zero", b"anon_hugepage"];
        self.program.is_none()
            && self.build_id.is_empty()
            && names.iter().any(|name| self.path.starts_with(name))
    }
}

#[derive(Clone)]
struct File {
    id: FileId,
    path: GuestPath,
    /// As it was last seen in memory.
    header: Option<Header>,
    /// How far its build id lies behind its header, in memory.
    build_id_at: Option<u64>,
    by_code: ByCode,
}

/// What its code has shown of a file whose build id has not been seen.
#[derive(Clone, Copy)]
enum ByCode {
    Undecided,
    Known { program: u32, checks: u32 },
    Foreign,
}

/// The bias that `header` implies, if `mapped` has code of its file at `address`.
fn bias(header: &Header, mapped: &Mapped, address: u64) -> Option<u64> {
    let offset = address.wrapping_sub(mapped.range.start).wrapping_add(mapped.offset);
    Some(address.wrapping_sub(header.code_address(offset)?))
}

impl File {
    /// Whether this process shows the same build id, which spares reading the header again.
    fn is_unchanged(&self, memory: &impl VirtualMemory, mapped: &Mapped, address: u64) -> bool {
        let compare = || {
            let (header, distance) = self.header.as_ref().zip(self.build_id_at)?;
            let mut room = [0; MAX_BUILD_ID];
            let seen = room.get_mut(..header.build_id().len())?;
            memory
                .read(VirtAddr(header.base?) + bias(header, mapped, address)? + distance, seen)?;
            Some(seen == header.build_id())
        };
        compare() == Some(true)
    }

    /// Takes its header from `start`, if one is present there.
    fn read_header(&mut self, memory: &impl VirtualMemory, start: u64) {
        let Some(header) = Header::in_memory(memory, start) else { return };
        let (id, mut bytes) = (header.build_id(), [0; BUILD_ID_REACH]);
        let is_read = !id.is_empty() && memory.read(VirtAddr(start), &mut bytes).is_some();
        // Notes are aligned to four bytes.
        let find = || (0..).zip(bytes.windows(id.len())).step_by(4).find(|it| it.1 == id);
        self.build_id_at = is_read.then(find).flatten().map(|(distance, _)| distance);
        if self.header.as_ref() != Some(&header) {
            (self.header, self.by_code) = (Some(header), ByCode::Undecided);
        }
    }

    /// The known file that has this one's name, size, header and code.
    fn identify(
        &mut self,
        programs: &Programs,
        mapped: &Mapped,
        code: &CodeAt<'_, impl VirtualMemory>,
    ) -> Option<u32> {
        let compare = |program, most| {
            let known = programs.get(program)?;
            let fits = self.header.as_ref().is_none_or(|it| it.digest == known.header.digest);
            Some(match bias(&known.header, mapped, code.address) {
                Some(bias) if fits => code.compare(known, bias, most),
                _ => Pages::Different,
            })
        };
        self.by_code = match self.by_code {
            ByCode::Foreign => ByCode::Foreign,
            // More of its pages come to be present, so all are compared again, less and less often.
            ByCode::Known { program, checks } => {
                match compare(program, if checks.is_power_of_two() { ALL_PAGES } else { 1 })? {
                    Pages::Different => ByCode::Foreign,
                    _ => ByCode::Known { program, checks: checks.wrapping_add(1) },
                }
            }
            ByCode::Undecided => {
                let has_id = |program: &u32| {
                    programs.get(*program).is_some_and(|it| !it.header.build_id().is_empty())
                };
                let namesakes = programs.with_name_and_size(&self.path, self.id.size);
                let has_namesakes = namesakes.clone().next().is_some();
                let mut all_differ = has_namesakes;
                let allowed = namesakes.filter(|program| {
                    let pages = compare(*program, ALL_PAGES);
                    all_differ &= pages == Some(Pages::Different);
                    // A build id will settle it, as soon as any process shows the header.
                    pages == Some(Pages::Equal) || pages == Some(Pages::Absent) && has_id(program)
                });
                let mut chosen = choose(programs, allowed, &self.path);
                if !has_namesakes && self.header.is_none() {
                    chosen = recognise(programs, code.memory, code.address)
                        .filter(|it| bias(&it.header, mapped, code.address) == Some(it.bias))
                        .and_then(|it| programs.with_build_id(it.header.build_id()));
                }
                match chosen {
                    Some(program) => ByCode::Known { program, checks: 1 },
                    None if all_differ => ByCode::Foreign,
                    None => ByCode::Undecided,
                }
            }
        };
        match self.by_code {
            ByCode::Known { program, .. } => Some(program),
            _ => None,
        }
    }
}

/// A header and the distance that its file has moved.
#[derive(Clone, PartialEq)]
struct Loaded {
    header: Header,
    bias: u64,
}

impl Loaded {
    fn at(memory: &impl VirtualMemory, address: u64) -> Option<Self> {
        let header = Header::in_memory(memory, address)?;
        Some(Self { bias: address.wrapping_sub(header.base?), header })
    }

    #[inline]
    fn covers(&self, address: u64) -> bool {
        self.header.has_code_at(address.wrapping_sub(self.bias))
    }

    /// The known file that this is, when the kernel gives no name for it.
    fn identify(
        &self,
        programs: &Programs,
        requests: &mut Requests,
        code: &CodeAt<'_, impl VirtualMemory>,
    ) -> Option<u32> {
        if let id @ [_, ..] = self.header.build_id() {
            return requests.with_build_id(programs, id);
        }
        requests.ask(programs, ProgramKey::Header(self.header.digest), ());
        let candidates = programs.with_header(&self.header);
        let most = if candidates.clone().count() > 1 { ALL_PAGES } else { NEAR_PAGES };
        let is_equal = |program: &u32| {
            programs.get(*program).map(|it| code.compare(it, self.bias, most)) == Some(Pages::Equal)
        };
        choose(programs, candidates.filter(is_equal), &[])
    }

    fn placed(
        &self,
        programs: &Programs,
        program: Option<u32>,
        path: Option<&GuestPath>,
    ) -> Placed {
        let known_path = || {
            let path = programs.get(program?)?.path.as_bytes();
            path.rchunks(GuestPath::new().capacity()).next()?.try_into().ok()
        };
        Placed {
            program,
            bias: self.bias,
            path: path.cloned().or_else(known_path).unwrap_or_default(),
            build_id: self.header.build_id().try_into().unwrap_or_default(),
        }
    }
}

/// A file that the current walk has seen.
#[derive(Clone)]
pub(super) struct SeenFile {
    loaded: Loaded,
    pub placed: Placed,
    /// Where this holds: in one mapping, or in one page if the file was told by its code.
    pub range: Range<u64>,
}

/// What one vCPU remembers of the files that it has seen.
pub(super) struct FileFinder {
    files: Vec<Option<File>>,
    /// Where files were found by searching, the latest first.
    hints: Box<ArrayVec<Loaded, CACHED_HINTS>>,
    recent: RecentPages,
    /// The files of this walk, which need no second check.
    current: Box<ArrayVec<SeenFile, 16>>,
    /// The anonymous mapping in which this walk has last found code of no known file.
    foreign: Range<u64>,
    pages_left: u32,
    /// The bytes in an address of this walk's process.
    word_size: u8,
    requests: Requests,
}

impl FileFinder {
    pub fn new() -> Self {
        let files = vec![None; CACHED_FILES];
        let (requests, recent) = (Requests::new(), RecentPages::new());
        let (hints, current, foreign, pages_left, word_size) = Default::default();
        Self { files, hints, recent, current, foreign, pages_left, word_size, requests }
    }

    /// Starts a walk, which may be of another process.
    pub fn begin(&mut self, word_size: u8) {
        self.word_size = word_size;
        self.current.clear();
        self.recent.begin();
        self.foreign = 0..0;
        self.pages_left = MAX_PAGES_BACK;
    }

    /// The file at `address`, if this walk has seen it, or an earlier one has and it is unchanged.
    #[inline]
    pub fn find_seen(&mut self, memory: &impl VirtualMemory, address: u64) -> Option<&Placed> {
        let holds = |it: &&SeenFile| it.range.contains(&address) && it.loaded.covers(address);
        if let Some(seen) = self.current.iter().find(holds) {
            return Some(&seen.placed);
        }
        if self.recent.confirmed().find(holds).is_none() {
            self.recent.confirm(memory, address)?;
        }
        self.recent.confirmed().find(holds).map(|it| &it.placed)
    }

    /// `None` for anonymous code, and for what is not code.
    pub fn place(
        &mut self,
        programs: &Programs,
        memory: &impl VirtualMemory,
        mappings: Option<&impl Mappings>,
        address: u64,
    ) -> Option<Placed> {
        if let Some(placed) = self.find_seen(memory, address) {
            return Some(placed.clone());
        }
        if self.foreign.contains(&address) {
            return None;
        }
        let code = CodeAt { memory, address };
        let Some(mappings) = mappings else {
            let loaded = self.search(programs, memory, address)?;
            return Some(self.place_nameless(programs, loaded, &code, 0..u64::MAX));
        };
        let mapped = mappings.find(VirtAddr(address))?;
        let Some(id) = mapped.file else {
            // The vDSO has no file. It starts with its header, which a process may never touch.
            let start = mapped.range.start;
            let vdso = || {
                // x32 programs run as 64-bit code, and have a third vDSO at a low address.
                let is_usual = (self.word_size == 4) == (start <= u32::MAX.into());
                (is_usual && mappings.is_vdso(VirtAddr(address))).then_some(())?;
                let header = programs.vdso(self.word_size)?.clone();
                Some(Loaded { bias: start.wrapping_sub(header.base?), header })
            };
            return match Loaded::at(memory, start).or_else(vdso).filter(|it| it.covers(address)) {
                Some(loaded) => Some(self.place_nameless(programs, loaded, &code, mapped.range)),
                None => match moved(programs, &code) {
                    Some(Match::One(seen)) => Some(self.keep(seen)),
                    Some(Match::Several) => None,
                    None => {
                        self.foreign = mapped.range;
                        None
                    }
                },
            };
        };

        let slot = usize::try_from(FxBuildHasher.hash_one(id)).ok()? % CACHED_FILES;
        let slot = self.files.get_mut(slot)?;
        slot.take_if(|file| file.id != id);
        let file = slot.get_or_insert_with(|| File {
            id,
            path: mappings.path(&id),
            header: None,
            build_id_at: None,
            by_code: ByCode::Undecided,
        });
        // A header that is present always decides, since a file can be rewritten in place.
        if !file.is_unchanged(memory, &mapped, address)
            && let Some(start) = header_address(mappings, &mapped)
        {
            file.read_header(memory, start);
        }
        let (program, range) = match file.header.as_ref().map(Header::build_id) {
            Some(id @ [_, ..]) => (self.requests.with_build_id(programs, id), mapped.range.clone()),
            _ => {
                self.requests.ask(programs, ProgramKey::name(&file.path, id.size), id);
                let program = file.identify(programs, &mapped, &code);
                // At the same offset, the page may be of another build with other names.
                if program.is_none()
                    && file.header.is_none()
                    && let Some(Match::One(seen)) = moved(programs, &code)
                    && bias(&seen.loaded.header, &mapped, address) != Some(seen.loaded.bias)
                {
                    return Some(self.keep(seen));
                }
                (program, program.map_or(mapped.range.clone(), |_| page_around(address)))
            }
        };

        let known_header = || Some(&programs.get(program?)?.header);
        let Some(header) = file.header.as_ref().or_else(known_header).cloned() else {
            let file_start = mapped.range.start.wrapping_sub(mapped.offset);
            let (path, build_id) = (file.path.clone(), ArrayVec::new());
            return Some(Placed { program: None, bias: file_start, path, build_id });
        };
        let loaded = Loaded { bias: bias(&header, &mapped, address)?, header };
        let placed = loaded.placed(programs, program, Some(&file.path));
        let build_id_at = (loaded.header.base.zip(file.build_id_at))
            .map(|(base, distance)| VirtAddr(base) + loaded.bias + distance);
        let seen = SeenFile { loaded, placed, range };
        if let Some(at) = build_id_at.filter(|_| program.is_some_and(|it| programs.holds_code(it)))
        {
            self.recent.add(memory, address, &seen, at);
        }
        Some(self.keep(seen))
    }

    fn place_nameless(
        &mut self,
        programs: &Programs,
        loaded: Loaded,
        code: &CodeAt<'_, impl VirtualMemory>,
        mapping: Range<u64>,
    ) -> Placed {
        let program = loaded.identify(programs, &mut self.requests, code);
        let placed = loaded.placed(programs, program, None);
        let is_by_code = placed.program.is_some() && placed.build_id.is_empty();
        let range = if is_by_code { page_around(code.address) } else { mapping };
        self.keep(SeenFile { loaded, placed, range })
    }

    fn keep(&mut self, met: SeenFile) -> Placed {
        let placed = met.placed.clone();
        if !self.current.is_full() {
            self.current.push(met);
        }
        placed
    }

    /// Finds the file at `address` with no help from the kernel.
    fn search(
        &mut self,
        programs: &Programs,
        memory: &impl VirtualMemory,
        address: u64,
    ) -> Option<Loaded> {
        let covers = |loaded: &Loaded| loaded.covers(address);
        let mut hints = self.hints.iter().filter(|hint| covers(hint));
        let hinted = hints.clone().find_map(|hint| {
            Loaded::at(memory, hint.bias.wrapping_add(hint.header.base?)).filter(covers)
        });
        let found = hinted.or_else(|| {
            let recognised = recognise(programs, memory, address);
            if hints.any(|hint| Some(hint) == recognised.as_ref()) {
                return recognised;
            }
            header_before(memory, address, &mut self.pages_left).filter(covers).or(recognised)
        })?;
        if !self.hints.contains(&found) {
            self.hints.truncate(CACHED_HINTS - 1);
            self.hints.insert(0, found.clone());
        }
        Some(found)
    }
}

fn page_around(address: u64) -> Range<u64> {
    page_of(address)..page_of(address).saturating_add(PAGE)
}

/// The known file that has the very page that `code` is in. `None` if none has.
fn moved(programs: &Programs, code: &CodeAt<'_, impl VirtualMemory>) -> Option<Match<SeenFile>> {
    let (range, mut bytes) = (page_around(code.address), [0; PAGE_SIZE]);
    code.memory.read(VirtAddr(range.start), &mut bytes)?;
    let Match::One((program, linked)) = programs.with_page(&bytes)? else {
        return Some(Match::Several);
    };
    let header = programs.get(program)?.header.clone();
    let loaded = Loaded { header, bias: range.start.wrapping_sub(linked) };
    let placed = loaded.placed(programs, Some(program), None);
    loaded.covers(code.address).then_some(Match::One(SeenFile { loaded, placed, range }))
}

/// Where the file of `mapped` has its header: in this mapping, or one of those just below it.
fn header_address(mappings: &impl Mappings, mapped: &Mapped) -> Option<u64> {
    let below = |above: &Mapped| {
        let find = |distance| {
            let found = mappings.find(VirtAddr(above.range.start.checked_sub(distance)?));
            found.filter(|it| it.file == mapped.file)
        };
        // Segments aligned to more than a page leave gaps.
        (above.offset != 0).then(|| find(above.offset).or_else(|| find(1)))?
    };
    let mut chain = std::iter::successors(Some(mapped.clone()), below).take(MAX_MAPPINGS_BACK);
    Some(chain.find(|it| it.offset == 0)?.range.start)
}

/// The nearest header at or below `address`.
fn header_before(
    memory: &impl VirtualMemory,
    address: u64,
    pages_left: &mut u32,
) -> Option<Loaded> {
    let mut page = page_of(address);
    loop {
        *pages_left = pages_left.checked_sub(1)?;
        if let Some(loaded) = Loaded::at(memory, page) {
            return Some(loaded);
        }
        page = page.checked_sub(PAGE)?;
    }
}

/// The known file that has the very code that is in the present pages nearest to `address`.
fn recognise(programs: &Programs, memory: &impl VirtualMemory, address: u64) -> Option<Loaded> {
    let own = page_of(address);
    let around = (1..=MAX_PAGES_AROUND)
        .flat_map(|pages| [own.wrapping_sub(pages * PAGE), own.wrapping_add(pages * PAGE)]);
    let mut bytes = [0; PAGE_SIZE];
    let present = std::iter::once(own).chain(around).filter_map(|page| {
        memory.read(VirtAddr(page), &mut bytes)?;
        Some((page, programs.with_page(&bytes)))
    });
    let compared: ArrayVec<_, MAX_PAGES_COMPARED> = present.take(MAX_PAGES_COMPARED).collect();
    let loaded = compared.iter().find_map(|&(page, found)| {
        let Match::One((program, linked)) = found? else { return None };
        let header = programs.get(program)?.header.clone();
        Some(Loaded { header, bias: page.wrapping_sub(linked) }).filter(|it| it.covers(address))
    })?;
    // Another build may share a page with it, but will not share them all.
    let mut foreign = compared.iter().filter(|(_, found)| found.is_none());
    (!foreign.any(|&(page, _)| page == own || loaded.covers(page))).then_some(loaded)
}
