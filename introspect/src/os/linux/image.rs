//! Recognises Linux in a kernel file, even a stripped one.

use memchr::memmem;

use super::kallsyms::{self, Entry};
use super::kaslr::{Locator, Marker};
use crate::Arch;
use crate::image::{Binary, Region};
use crate::memory::VirtAddr;
use crate::symbols::{SymbolBudget, SymbolTable, TooManySymbols};

const BANNER: &[u8] = b"Linux version ";
const MAX_BANNER: usize = 256;
/// `uname` has room for this much.
const MAX_RELEASE: usize = 64;
/// Read-only data is in the first segment or the second. Searching every one would let a file with
/// thousands of overlapping segments stall us.
const SEGMENTS_SEARCHED: usize = 2;
/// Linux has about five executable sections.
const MAX_CODE_SPANS: usize = 16;

/// Sections whose bounds the linker script has named in every version
/// (arch/x86/kernel/vmlinux.lds.S, include/asm-generic/vmlinux.lds.h).
const NAMED_SECTIONS: [(&str, &str, &str); 3] = [
    (".text", "_text", "_etext"),
    (".init.text", "_sinittext", "_einittext"),
    ("__ex_table", "__start___ex_table", "__stop___ex_table"),
];

/// Code that has no symbols: the tests of CPU features that x86 runs until it has patched them out.
const UNNAMED_CODE: &str = ".altinstr_aux";

pub(crate) struct LinuxImage<'a> {
    binary: &'a Binary,
    /// The line that opens the kernel's log. Builds from 6.1 have two that differ in the build
    /// number; both are constant, so the first will do.
    banner: Marker,
}

impl<'a> LinuxImage<'a> {
    /// Linux is whatever has a version banner inside the kernel's address range.
    pub fn recognise(binary: &'a Binary) -> Option<Self> {
        let banner = searched(binary).find_map(|segment| {
            let bytes = binary.contents(segment);
            memmem::find_iter(bytes, BANNER).find_map(|at| {
                let rest = bytes.get(at..)?;
                rest.get(BANNER.len()).filter(|byte| byte.is_ascii_digit())?;
                let line = rest.iter().take(MAX_BANNER).take_while(|&&byte| byte != 0);
                let address = VirtAddr(segment.span.start) + at as u64;
                Some(Marker { address, bytes: line.copied().collect() })
            })
        })?;
        Some(Self { binary, banner })
    }

    pub fn release(&self) -> Option<String> {
        release(self.banner.bytes.strip_prefix(BANNER)?)
    }

    pub fn kallsyms(&self, budget: SymbolBudget) -> Result<Option<Vec<Entry>>, TooManySymbols> {
        let binary = self.binary;
        let recover = |it: &Region| {
            kallsyms::recover(binary.contents(it), it.span.start, binary.arch, budget).transpose()
        };
        searched(binary).find_map(recover).transpose()
    }

    pub fn locator(&self) -> Locator {
        let (binary, span) = (self.binary, |it: &Region| it.span.clone());
        let mut code: Vec<_> = binary.code_sections().take(MAX_CODE_SPANS).map(span).collect();
        if code.is_empty() {
            code.extend(searched(binary).filter(|it| it.is_code).map(span));
        }
        if binary.arch != Arch::X86 {
            // The first instructions, in `.head.text`, come before any section that was recognised.
            let first = code.iter().map(|span| span.start).min();
            code.extend(binary.segments.first().zip(first).map(|(it, end)| it.span.start..end));
        }
        let (banner, build_id) = (self.banner.clone(), self.build_id());
        Locator { arch: binary.arch, banner, build_id, code, is_relocatable: true }
    }

    fn build_id(&self) -> Option<Marker> {
        let id = Some(&self.binary.build_id).filter(|id| !id.is_empty())?;
        searched(self.binary).find_map(|segment| {
            let at = memmem::find(self.binary.contents(segment), id)?;
            Some(Marker { address: VirtAddr(segment.span.start) + at as u64, bytes: id.clone() })
        })
    }

    /// The symbols that can be told from the section headers alone.
    pub fn section_bounds(&self) -> Vec<(&'static str, u64)> {
        let bounds = |(section, start, end)| {
            self.binary.section(section).map(|it| [(start, it.span.start), (end, it.span.end)])
        };
        NAMED_SECTIONS.into_iter().filter_map(bounds).flatten().collect()
    }
}

/// The section of code that has no symbols, as one function.
pub(crate) fn unnamed_code(binary: &Binary) -> Option<SymbolTable> {
    let span = &binary.section(UNNAMED_CODE)?.span;
    Some(SymbolTable::of_one("[alternatives]", span.clone()))
}

fn searched(binary: &Binary) -> impl Iterator<Item = &Region> {
    let window = binary.arch.linux_window();
    let segments = binary.segments.iter();
    segments.filter(move |it| window.contains(&it.span.start)).take(SEGMENTS_SEARCHED)
}

/// The first word of a version string.
pub(crate) fn release(version: &[u8]) -> Option<String> {
    let word = version.iter().take(MAX_RELEASE).take_while(|byte| byte.is_ascii_graphic());
    Some(word.copied().map(char::from).collect::<String>()).filter(|word| !word.is_empty())
}
