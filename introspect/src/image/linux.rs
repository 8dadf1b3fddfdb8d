//! What an ELF tells about the Linux in it, even when stripped.

use memchr::memmem;

use crate::Arch;
use crate::image::elf::{Elf, Segment};
use crate::memory::VirtAddr;
use crate::os::linux::kallsyms::{self, Entry};
use crate::os::linux::kaslr::{Anchor, Locator};
use crate::symbols::{Room, TooManySymbols};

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

pub(super) struct Linux<'a> {
    elf: &'a Elf<'a>,
    segments: &'a [Segment<'a>],
    /// The line that opens the kernel's log. Builds from 6.1 have two that differ in the build
    /// number; both are constant, so the first will do.
    banner: Anchor,
}

impl<'a> Linux<'a> {
    /// Linux is whatever has a version banner inside the kernel's window.
    pub fn recognise(elf: &'a Elf<'a>, segments: &'a [Segment<'a>]) -> Option<Self> {
        let banner = searched(elf, segments).find_map(|segment| {
            memmem::find_iter(segment.bytes, BANNER).find_map(|at| {
                let rest = segment.bytes.get(at..)?;
                rest.get(BANNER.len()).filter(|byte| byte.is_ascii_digit())?;
                let line = rest.iter().take(MAX_BANNER).take_while(|&&byte| byte != 0);
                let address = VirtAddr(segment.span.start) + at as u64;
                Some(Anchor { address, bytes: line.copied().collect() })
            })
        })?;
        Some(Self { elf, segments, banner })
    }

    pub fn release(&self) -> Option<String> {
        release(self.banner.bytes.strip_prefix(BANNER)?)
    }

    pub fn kallsyms(&self, room: Room) -> Result<Option<Vec<Entry>>, TooManySymbols> {
        let recover = |it: &Segment<'_>| {
            kallsyms::recover(it.bytes, it.span.start, self.elf.arch(), room).transpose()
        };
        searched(self.elf, self.segments).find_map(recover).transpose()
    }

    pub fn locator(&self) -> Locator {
        let id = self.elf.build_id();
        let build_id =
            searched(self.elf, self.segments).filter(|_| !id.is_empty()).find_map(|segment| {
                let at = memmem::find(segment.bytes, id)?;
                Some(Anchor {
                    address: VirtAddr(segment.span.start) + at as u64,
                    bytes: id.to_vec(),
                })
            });
        let mut code: Vec<_> = self.elf.code_sections().take(MAX_CODE_SPANS).collect();
        if code.is_empty() {
            code.extend(
                searched(self.elf, self.segments)
                    .filter(|it| it.executable)
                    .map(|it| it.span.clone()),
            );
        }
        if self.elf.arch() != Arch::X86 {
            // The first instructions, in `.head.text`, come before any section that was recognised.
            let first = code.iter().map(|span| span.start).min();
            code.extend(self.segments.first().zip(first).map(|(it, end)| it.span.start..end));
        }
        Locator { arch: self.elf.arch(), banner: self.banner.clone(), build_id, code }
    }

    /// The symbols that can be told from the section headers alone.
    pub fn section_bounds(&self) -> Vec<(&'static str, u64)> {
        let bounds = |(section, start, end)| {
            self.elf.section(section).map(|span| [(start, span.start), (end, span.end)])
        };
        NAMED_SECTIONS.into_iter().filter_map(bounds).flatten().collect()
    }
}

fn searched<'a>(
    elf: &Elf<'_>,
    segments: &'a [Segment<'a>],
) -> impl Iterator<Item = &'a Segment<'a>> + use<'a> {
    let window = elf.arch().linux_window();
    segments.iter().filter(move |it| window.contains(&it.span.start)).take(SEGMENTS_SEARCHED)
}

/// The first word of a version string.
pub(super) fn release(version: &[u8]) -> Option<String> {
    let word = version.iter().take(MAX_RELEASE).take_while(|byte| byte.is_ascii_graphic());
    Some(word.copied().map(char::from).collect::<String>()).filter(|word| !word.is_empty())
}
