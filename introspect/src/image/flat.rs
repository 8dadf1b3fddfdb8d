//! Finds the sections of a Linux that has lost its section headers.
//!
//! Code is bounded by the linker script's symbols, which kallsyms keeps. The build id and the BTF
//! are found by their headers, since a kernel without `CONFIG_KALLSYMS_ALL` names no data.

use std::ops::Range;

use memchr::memmem;

use crate::Arch;
use crate::bytes::has;
use crate::image::{Binary, ImageError, Kernel, Region, elf};
use crate::os::linux::btf::{self, Btf};
use crate::os::linux::kallsyms::{self, Entry};
use crate::symbols::{Definitions, LINUX_CODE, SymbolBudget, SymbolTable, TooManySymbols};

/// The header of a note that holds a SHA-1 build id, which is what the build asks for.
const BUILD_ID_NOTE: &[u8] = b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0";
const BUILD_ID_SIZE: usize = 20;
const PAGE_SIZE: usize = 4096;

/// Where `_stext` is linked, unless a kernel's configuration says otherwise.
const X86_TEXT: u64 = 0xffff_ffff_8100_0000;
/// On arm64 it lies behind the modules, which Linux 6.5 gave more room, and this function.
const ARM64_TEXT: [u64; 2] = [0xffff_8000_0801_0000, 0xffff_8000_8001_0000];
const SIGN_OF_MORE_ROOM: &str = "module_init_limits";
/// x86's `KERNEL_IMAGE_SIZE`.
const MAX_IMAGE: u64 = 1 << 30;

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

    /// Takes a kernel that was read from memory back to where it was most likely linked, and gives
    /// the distance. `None` if it has no kallsyms.
    pub fn undo_slide(&mut self) -> Option<u64> {
        let text = self.between("_stext", "_etext")?;
        let linked = match self.arch {
            Arch::X86 => X86_TEXT,
            _ => ARM64_TEXT[usize::from(self.address_of(SIGN_OF_MORE_ROOM).is_some())],
        };
        let (step, slide) = (self.arch.slide_alignment(), text.start.wrapping_sub(linked));
        let slide = slide / step * step;
        // x86 frees the padding after its code, which may hold anything by now.
        let padding = usize::try_from(text.end - self.start).ok()?;
        if self.arch == Arch::X86 {
            let length = padding.next_multiple_of(step.try_into().ok()?) - padding;
            self.bytes[padding..].iter_mut().take(length).for_each(|byte| *byte = 0);
        }
        // Start-up code has been freed too, but the first task keeps frames of it.
        let ends = ["_einittext", "_end"].into_iter().filter_map(|it| self.address_of(it));
        let size = ends.map(|end| end.wrapping_sub(self.start)).filter(|&it| it < MAX_IMAGE);
        self.size = size.fold(self.size, u64::max);
        let window = self.arch.linux_window();
        for entry in self.kallsyms.iter_mut().flatten().filter(|it| it.address >= window.start) {
            entry.address = entry.address.wrapping_sub(slide);
        }
        self.start = self.start.wrapping_sub(slide);
        window.contains(&self.start).then_some(slide)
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

    fn address_of(&self, name: &str) -> Option<u64> {
        Some(self.kallsyms.as_ref()?.iter().find(|entry| entry.name == name)?.address)
    }

    fn between(&self, start: &str, end: &str) -> Option<Range<u64>> {
        let offset = |name| usize::try_from(self.address_of(name)?.checked_sub(self.start)?).ok();
        let at = offset(start)?;
        self.span(at, offset(end)?.checked_sub(at)?).filter(|span| !span.is_empty())
    }
}

impl Kernel {
    pub(super) fn from_flat_linux(
        linux: Option<Flat>,
        budget: SymbolBudget,
    ) -> Result<Self, ImageError> {
        let Some(linux) = linux else { return Ok(Self::default()) };
        let (binary, kallsyms) = linux.into_binary();
        let code_ends = binary.code_sections().map(|section| section.span.end).collect();
        let no_symbols = SymbolTable::new(Definitions::new(budget), code_ends);
        Self::from_binary(binary, no_symbols, kallsyms, budget)
    }
}
