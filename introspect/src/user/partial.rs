//! A program of which only some pages can be had, as from a guest's page cache.
//!
//! Nothing that runs reads the section table or `.symtab`, so those are the first to be missing.
//! The loader's own tables still lead to `.dynsym` and `.eh_frame`. Such a file gets a new section
//! table, which lists only what is whole: a hole would read as wrong names or rules.

use std::ops::Range;

use object::LittleEndian as LE;
use object::read::elf::ProgramHeader;

use super::PAGE_SIZE;
use crate::bytes::{has, slice_at, u32_at, u64_at};
use crate::image::elf::Elf;

// From <elf.h>.
const SECTION_TABLE_AT: usize = 0x28;
const SECTION_COUNTS_AT: usize = 0x3a;
const SECTION_SIZE: u16 = 64;
const SYMBOL_SIZE: usize = 24;
const DT_STRTAB: u64 = 5;
const DT_SYMTAB: u64 = 6;
const DT_STRSZ: u64 = 10;
const DT_VERSYM: u64 = 0x6fff_fff0;
/// The tags of the tables that linkers may put behind the symbols, which have no stated end:
/// hashes, strings, relocations and versions.
const NEIGHBOURS: [u64; 8] =
    [4, 0x6fff_fef5, DT_STRTAB, 7, 23, DT_VERSYM, 0x6fff_fffc, 0x6fff_fffe];

/// The new sections, from number 1 on: name, type and flags.
const SECTIONS: [(&str, u32, u64); 6] = [
    (".text", 8, 6),
    (".dynstr", 3, 2),
    (".dynsym", 11, 2),
    (".gnu.version", 0x6fff_ffff, 2),
    (".eh_frame", 1, 2),
    (".shstrtab", 3, 0),
];
const TEXT: u16 = 1;
const DYNSTR: u16 = 2;

/// A part of the file: its link-time address, and its offsets.
type Part = (u64, Range<usize>);

struct File<'a> {
    elf: Elf<'a>,
    bytes: &'a [u8],
    present: &'a [bool],
}

impl File<'_> {
    /// From `address` to the end of its segment, or to the first hole.
    fn from(&self, address: u64) -> Option<Part> {
        let mut loaded =
            self.elf.program_headers.iter().filter(|it| it.p_type(LE) == object::elf::PT_LOAD);
        let (start, length) = loaded.find_map(|it| {
            let (skipped, (offset, length)) =
                (address.checked_sub(it.p_vaddr(LE))?, it.file_range(LE));
            Some((offset.checked_add(skipped)?, length.checked_sub(skipped).filter(|&it| it > 0)?))
        })?;
        let (start, length) = (usize::try_from(start).ok()?, usize::try_from(length).ok()?);
        let pages = self.present.get(start / PAGE_SIZE..)?.iter().take_while(|&&it| it).count();
        let end = ((start / PAGE_SIZE + pages) * PAGE_SIZE).min(self.bytes.len());
        Some((address, start..end.min(start.checked_add(length)?))).filter(|it| !it.1.is_empty())
    }

    fn whole(&self, address: u64, length: u64) -> Option<Part> {
        let (known, length) = (self.from(address)?.1, usize::try_from(length).ok()?);
        (length <= known.len()).then(|| (address, known.start..known.start + length))
    }

    fn segment(&self, kind: object::elf::ProgramType) -> Option<(u64, &[u8])> {
        let segment = self.elf.program_headers.iter().find(|it| it.p_type(LE) == kind)?;
        let (address, known) = self.from(segment.p_vaddr(LE))?;
        let length = segment.p_filesz(LE).min(known.len() as u64);
        Some((address, slice_at(&self.bytes[known], 0, length)?))
    }

    /// `.dynstr`, `.dynsym` and `.gnu.version`.
    fn symbols(&self) -> Option<[Option<Part>; 3]> {
        let entries = self.segment(object::elf::PT_DYNAMIC)?.1.chunks_exact(16);
        let value = |tag| {
            entries.clone().find(|it| u64_at(it, 0) == Some(tag)).and_then(|it| u64_at(it, 8))
        };
        let start = value(DT_SYMTAB)?;
        let end = NEIGHBOURS.into_iter().filter_map(value).filter(|&it| it > start).min()?;
        let count = (end - start) / SYMBOL_SIZE as u64;
        let (strings, symbols) = (
            self.whole(value(DT_STRTAB)?, value(DT_STRSZ)?)?,
            self.whole(start, count * SYMBOL_SIZE as u64)?,
        );
        Some([
            Some(strings),
            Some(symbols),
            value(DT_VERSYM).and_then(|it| self.whole(it, 2 * count)),
        ])
    }

    /// Its entries are read in order, so any beginning of it will do.
    fn eh_frame(&self) -> Option<Part> {
        let (address, header) = self.segment(object::elf::PT_GNU_EH_FRAME)?;
        // Version 1, and a pointer of 32 bits that counts from itself.
        let distance = u32_at(header, 4).filter(|_| has(header, 0, &[1, 0x1b]))?.cast_signed();
        self.from(address.checked_add(4)?.checked_add_signed(distance.into())?)
    }
}

/// Gives a new section table to the 64-bit ELF in `bytes`, whose pages are zeros unless they are
/// `present`.
pub(super) fn list_whole_sections(bytes: &mut Vec<u8>, present: &[bool]) -> Option<()> {
    has(bytes, 0, b"\x7fELF\x02").then_some(())?;
    bytes.get_mut(SECTION_TABLE_AT..SECTION_TABLE_AT + 8)?.fill(0);
    bytes.get_mut(SECTION_COUNTS_AT..SECTION_COUNTS_AT + 6)?.fill(0);
    let file = File { elf: Elf::parse(bytes).ok()?, bytes, present };
    let code = file.elf.segments().ok()?.into_iter().find(|it| it.executable)?.span;
    let ([strings, symbols, versions], eh_frame) =
        (file.symbols().unwrap_or_default(), file.eh_frame());

    let all_symbols = symbols.as_ref().map_or(0..0, |it| it.1.clone());
    for symbol in bytes[all_symbols].chunks_exact_mut(SYMBOL_SIZE).filter(|it| it[6..8] != [0, 0]) {
        let section = if code.contains(&u64_at(symbol, 8)?) { TEXT } else { DYNSTR };
        symbol[6..8].copy_from_slice(&section.to_le_bytes());
    }
    let (names_at, mut name) = (bytes.len(), 1_u32);
    bytes.push(0);
    SECTIONS.iter().for_each(|it| bytes.extend(it.0.bytes().chain([0])));
    let (text, names) =
        ((code.start, 0..(code.end - code.start).try_into().ok()?), (0, names_at..bytes.len()));
    let table_at = bytes.len().next_multiple_of(8);
    bytes.resize(table_at + usize::from(SECTION_SIZE), 0);
    let parts = [Some(text), strings, symbols, versions, eh_frame, Some(names)];
    for ((own_name, kind, flags), part) in SECTIONS.into_iter().zip(parts) {
        let (address, Range { start, end }) = part.unwrap_or_default();
        let first = u64::from(name) | u64::from(kind) << 32;
        let words =
            [first, flags, address, start as u64, (end - start) as u64, DYNSTR.into(), 0, 0];
        bytes.extend(words.into_iter().flat_map(u64::to_le_bytes));
        name += u32::try_from(own_name.len() + 1).ok()?;
    }
    let last = u16::try_from(SECTIONS.len()).ok()?;
    bytes[SECTION_TABLE_AT..][..8].copy_from_slice(&(table_at as u64).to_le_bytes());
    let counts = [SECTION_SIZE, last + 1, last].map(u16::to_le_bytes);
    bytes[SECTION_COUNTS_AT..][..6].copy_from_slice(counts.as_flattened());
    Some(())
}
