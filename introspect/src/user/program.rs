//! A file of code: its names, and the part of it that stack walks need.

use std::borrow::Cow;
use std::fs::File;
use std::hash::BuildHasher;
use std::io::Read;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::OnceLock;
use std::time::SystemTime;
use std::{fmt, iter};

use memchr::memmem;
use rustc_hash::FxBuildHasher;
use serde::{Deserialize, Serialize};

use super::cfi::Section;
use super::go::GoTable;
use super::header::Machine;
use super::mapping::VDSO;
use super::{Header, PAGE, PAGE_SIZE, page_of, partial, plt};
use crate::bytes::slice_at;
use crate::image::Kernel;
use crate::image::elf::{self, Elf};
use crate::symbols::SymbolTable;

/// A kernel holds ELF's magic number a dozen times: in its vDSOs and in its loaders' code.
const MAX_VDSO_CANDIDATES: usize = 256;
/// The second is that of 32-bit x86.
const VDSO_NAMES: [&[u8]; 2] = [b"linux-vdso.so.1\0", b"linux-gate.so.1\0"];
/// Of a file with more code, the rest is not recognised by its content.
const MAX_FINGERPRINTS: usize = 1 << 16;

/// A linked x86 or Arm ELF: an executable, a library, a debug file or a bare-metal kernel.
pub struct Program {
    path: String,
    header: Header,
    size: u64,
    /// Where the bytes are until they are needed.
    on_disk: Option<PathBuf>,
    bytes: OnceLock<Vec<u8>>,
    symbols: OnceLock<SymbolTable>,
    code_digest: OnceLock<Vec<u8>>,
    /// When the file was last written, if that is known.
    pub modified: Option<SystemTime>,
}

/// What it takes to recognise a [`Program`] in a guest and to walk through its frames.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct UnwindInfo {
    pub(super) path: String,
    pub(super) size: u64,
    pub(super) header: Header,
    pub(super) code_digest: Vec<u8>,
    /// Of the whole file, if it has no build id.
    pub(super) content_hash: Option<u64>,
    /// The function that holds the entry point, if the symbols tell.
    pub(super) entry_function: Option<Range<u64>>,
    /// The fingerprint and the address of each page of code.
    pub(super) pages: Vec<(u64, u64)>,
    pub(super) eh_frame: Section,
    pub(super) debug_frame: Section,
}

impl Program {
    /// Checks the headers of the file that the guest has at `path`, and leaves the rest for later.
    pub fn parse(path: impl Into<String>, bytes: Vec<u8>) -> Option<Self> {
        let header = Header::of(&bytes)?;
        let size = bytes.len() as u64;
        Some(Self { bytes: bytes.into(), ..Self::unread(path.into(), header, None, size) })
    }

    /// Like [`Self::parse`], for a file of `size` bytes of which `read` may give only some pages.
    pub fn from_pages(
        path: String,
        size: u64,
        read: impl Fn(u64, &mut [u8]) -> Option<()>,
    ) -> Option<Self> {
        Header::in_file(&read)?;
        let mut bytes = vec![0; size.try_into().ok()?];
        let fill = |(offset, page): (u64, &mut [u8])| {
            read(offset, page)
                .or_else(|| {
                    page.fill(0);
                    None
                })
                .is_some()
        };
        let present: Vec<_> =
            (0..).step_by(PAGE_SIZE).zip(bytes.chunks_mut(PAGE_SIZE)).map(fill).collect();
        if present.contains(&false) {
            partial::list_whole_sections(&mut bytes, &present)?;
        }
        Some(Self { size, ..Self::parse(path, bytes)? })
    }

    /// A bare-metal kernel, which may be 64-bit code in a 32-bit ELF.
    pub(crate) fn of_bare_kernel(name: &str, kernel: &Kernel) -> Option<Self> {
        let file = kernel.elf();
        let header = if elf::is_32_bit(file) { Header::of_32_bit(file) } else { Header::of(file) }?;
        let unread = Self::unread(name.into(), header, None, file.len() as u64);
        Some(Self { bytes: file.to_vec().into(), ..unread })
    }

    /// A program of `size` bytes that is not read from `file` until it is needed.
    pub(crate) fn unread(path: String, header: Header, file: Option<PathBuf>, size: u64) -> Self {
        let (bytes, symbols, code_digest, modified) = Default::default();
        Self { path, header, size, on_disk: file, bytes, symbols, code_digest, modified }
    }

    /// The vDSOs in a Linux image, for 64-bit and 32-bit programs. Their code is patched at boot,
    /// but their build ids are not.
    pub fn vdsos(kernel: &Kernel) -> Vec<Self> {
        let image = &kernel.binary.bytes;
        let embedded = memmem::find_iter(image, elf::MAGIC).filter(|&at| at > 0);
        let found = embedded.take(MAX_VDSO_CANDIDATES).filter_map(|at| {
            let rest = image.get(at..)?;
            let head = rest.get(..PAGE_SIZE).unwrap_or(rest);
            VDSO_NAMES.iter().find_map(|name| memmem::find(head, name))?;
            let bytes = slice_at(rest, 0, Elf::parse(rest).ok()?.end_of_section_table())?;
            Self::parse(VDSO, bytes.to_vec())
        });
        found.take(VDSO_NAMES.len()).collect()
    }

    /// Its path in the guest.
    pub fn path(&self) -> &str {
        &self.path
    }

    /// The GNU build id; empty if there is none.
    pub fn build_id(&self) -> &[u8] {
        self.header.build_id()
    }

    /// The link-time address of the code at `offset` in the file.
    pub fn code_address(&self, offset: u64) -> Option<u64> {
        self.header.code_address(offset)
    }

    /// What stands in for a missing build id: a hash of the code, which `strip` does not change.
    /// Empty if there is a build id, or no code.
    pub fn code_digest(&self) -> &[u8] {
        self.code_digest.get_or_init(|| match self.build_id() {
            [] => Elf::parse(&self.peek()).map(|elf| elf.code_digest()).unwrap_or_default(),
            _ => Vec::new(),
        })
    }

    /// The whole file. It is empty for one that was found in a folder and has changed since.
    pub fn bytes(&self) -> &[u8] {
        self.bytes.get_or_init(|| self.read().unwrap_or_default())
    }

    /// The names from `.symtab`, else from `.dynsym`, of PLT stubs and from Go's table; empty if
    /// they are damaged.
    pub fn symbols(&self) -> &SymbolTable {
        self.symbols.get_or_init(|| {
            let (Ok(elf), machine) = (Elf::parse(self.bytes()), self.header.machine) else {
                return SymbolTable::default();
            };
            let go = GoTable::find(&elf, machine);
            let more = plt::stubs(&elf, machine).chain(go.iter().flat_map(GoTable::definitions));
            elf.program_symbols(more).unwrap_or_default()
        })
    }

    /// Copies out what stack walks need. A separate debug file gives little but its identity.
    pub fn unwind_info(&self) -> UnwindInfo {
        let bytes = self.peek();
        let elf = Elf::parse(&bytes).ok();
        let machine = self.header.machine;
        let is_32_bit = machine.word_size() == 4;
        // 32-bit Arm is walked by its code alone.
        let section = |name| {
            let (address, bytes) =
                elf.as_ref().filter(|_| machine != Machine::Arm)?.contents(name)?;
            Some(Section { address, bytes: bytes.to_vec(), is_32_bit })
        };
        let go = elf.as_ref().and_then(|elf| GoTable::find(elf, machine)?.debug_frame());
        let go = go.map(|bytes| Section { address: 0, bytes, is_32_bit });
        UnwindInfo {
            path: self.path.clone(),
            size: self.size,
            header: self.header.clone(),
            code_digest: self.code_digest().to_vec(),
            content_hash: self.build_id().is_empty().then(|| FxBuildHasher.hash_one(&bytes)),
            entry_function: elf.as_ref().and_then(|elf| elf.function_at(self.header.entry)),
            pages: self.pages(&bytes),
            eh_frame: section(".eh_frame").unwrap_or_default(),
            debug_frame: go.or_else(|| section(".debug_frame")).unwrap_or_default(),
        }
    }

    /// The bytes of a file that holds code, for what is asked of every program in a folder. They
    /// are not kept.
    fn peek(&self) -> Cow<'_, [u8]> {
        match self.bytes.get() {
            Some(bytes) => bytes.into(),
            None if self.header.holds_code() => self.read().unwrap_or_default().into(),
            None => Cow::default(),
        }
    }

    /// A mapping shows whole pages of the file, and zeros past its end.
    fn pages(&self, file: &[u8]) -> Vec<(u64, u64)> {
        let pages = self.header.code.iter().flat_map(|code| {
            let end = code.offset.saturating_add(code.size_in_file).min(file.len() as u64);
            let addresses =
                iter::successors(Some(page_of(code.address)), |it| it.checked_add(PAGE));
            (page_of(code.offset)..end).step_by(PAGE_SIZE).zip(addresses)
        });
        let mark = |(offset, address): (u64, u64)| {
            let bytes = slice_at(file, offset, PAGE.min(file.len() as u64 - offset))?;
            let mut page = [0; PAGE_SIZE];
            page[..bytes.len()].copy_from_slice(bytes);
            Some((fingerprint(&page)?, address))
        };
        pages.take(MAX_FINGERPRINTS).filter_map(mark).collect()
    }

    fn read(&self) -> Option<Vec<u8>> {
        let mut bytes = Vec::new();
        File::open(self.on_disk.as_ref()?).ok()?.take(self.size).read_to_end(&mut bytes).ok()?;
        let now = Header::of(&bytes)?;
        let unchanged = now.digest == self.header.digest
            && (self.build_id().is_empty() || now.build_id() == self.build_id());
        unchanged.then_some(bytes)
    }
}

/// Leaves out the contents.
impl fmt::Debug for Program {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Program").field("path", &self.path).finish_non_exhaustive()
    }
}

/// A page of padding says nothing about its file, and has none.
pub(super) fn fingerprint(page: &[u8; PAGE_SIZE]) -> Option<u64> {
    page.iter().any(|&byte| byte != page[0]).then(|| FxBuildHasher.hash_one(page))
}
