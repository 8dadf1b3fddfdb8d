//! Finds the sections of a Linux that has lost its section headers.
//!
//! Code is bounded by the linker script's symbols, which kallsyms keeps. The build id and the BTF
//! are found by their headers, since a kernel without `CONFIG_KALLSYMS_ALL` names no data.

use std::ops::Range;

use memchr::memmem;

use crate::Arch;
use crate::bytes::has;
use crate::image::{Binary, Region, elf};
use crate::os::linux::btf::{self, Btf};
use crate::os::linux::kallsyms::{self, Entry};
use crate::symbols::{LINUX_CODE, SymbolBudget, TooManySymbols};

/// The header of a note that holds a SHA-1 build id, which is what the build asks for.
const BUILD_ID_NOTE: &[u8] = b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0";
const BUILD_ID_SIZE: usize = 20;
const PAGE_SIZE: usize = 4096;

pub(super) struct Flat {
    arch: Arch,
    bytes: Vec<u8>,
    /// The link-time address of the first byte.
    start: u64,
    /// The length in memory.
    size: u64,
    pub kallsyms: Option<Vec<Entry>>,
}

impl Flat {
    pub fn new(
        arch: Arch,
        bytes: Vec<u8>,
        start: u64,
        size: u64,
        budget: SymbolBudget,
    ) -> Result<Self, TooManySymbols> {
        let mut kallsyms = kallsyms::recover(&bytes, start, arch, budget)?;
        for entry in kallsyms.iter_mut().flatten() {
            if arch == Arch::Arm && entry.kind.eq_ignore_ascii_case(&'t') {
                entry.address &= !elf::THUMB_BIT;
            }
        }
        Ok(Self { arch, bytes, start, size, kallsyms })
    }

    /// One segment, and the sections that can be found.
    pub fn into_binary(self) -> (Binary, Option<Vec<Entry>>) {
        let region = |name: &str, span: Range<u64>, is_code| Region {
            name: name.as_bytes().into(),
            in_file: span.start - self.start..span.end - self.start,
            span,
            is_code,
        };
        let mut sections: Vec<_> =
            self.code().map(|(name, span)| region(name, span, true)).collect();
        sections.extend(self.btf().map(|span| region(".BTF", span, false)));
        sections.extend(self.data().map(|span| region(".data", span, false)));
        let whole = region("", self.start..self.start + self.size, true);
        let segments = vec![Region { in_file: 0..self.bytes.len() as u64, ..whole }];
        let build_id = self.build_id().unwrap_or_default().to_vec();
        let Self { arch, bytes, kallsyms, .. } = self;
        (Binary { arch, is_i386: false, bytes, segments, sections, build_id }, kallsyms)
    }

    /// The sections of code, which do not overlap: some kernels have the small ones in `.text`.
    fn code(&self) -> impl Iterator<Item = (&'static str, Range<u64>)> {
        let span = |(name, start, end)| Some((name, self.between(start, end)?));
        let mut code: Vec<_> = LINUX_CODE.into_iter().filter_map(span).collect();
        code.sort_by_key(|(_, span)| span.start);
        code.dedup_by(|(_, later), (_, earlier)| later.start < earlier.end);
        code.into_iter()
    }

    /// The writable data. The file ends with it, so without its bounds the last page is known.
    fn data(&self) -> Option<Range<u64>> {
        let last_page = || self.span(self.bytes.len().checked_sub(PAGE_SIZE)?, PAGE_SIZE);
        self.between("_sdata", "_edata").or_else(last_page)
    }

    /// The kernel's own. A vDSO has one too, in the page that starts with its ELF header.
    fn build_id(&self) -> Option<&[u8]> {
        let is_own = |at: &usize| !has(&self.bytes, at / PAGE_SIZE * PAGE_SIZE, elf::MAGIC);
        let at = memmem::find_iter(&self.bytes, BUILD_ID_NOTE).find(is_own)?;
        self.bytes[at + BUILD_ID_NOTE.len()..].get(..BUILD_ID_SIZE)
    }

    /// The kernel's own types. Built-in BPF programs have theirs too, but far fewer.
    fn btf(&self) -> Option<Range<u64>> {
        let blobs = memmem::find_iter(&self.bytes, btf::MAGIC)
            .filter_map(|at| self.span(at, Btf::parse(&self.bytes[at..])?.length));
        blobs.max_by_key(|span| span.end - span.start)
    }

    /// The addresses of `length` bytes from offset `at`, if the file has them all.
    fn span(&self, at: usize, length: usize) -> Option<Range<u64>> {
        self.bytes.get(at..)?.get(..length)?;
        Some(self.start + at as u64..self.start + (at + length) as u64)
    }

    fn between(&self, start: &str, end: &str) -> Option<Range<u64>> {
        let offset = |name| {
            let entry = self.kallsyms.as_ref()?.iter().find(|entry| entry.name == name)?;
            usize::try_from(entry.address.checked_sub(self.start)?).ok()
        };
        let at = offset(start)?;
        self.span(at, offset(end)?.checked_sub(at)?).filter(|span| !span.is_empty())
    }
}
