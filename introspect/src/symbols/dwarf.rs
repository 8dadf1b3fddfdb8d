//! Source lines and inlined functions, from the DWARF of an ELF file.
//!
//! An instruction belongs to one real function and to any number that were inlined into it. The
//! line table gives its place in the innermost; each inlined function's entry gives the place of
//! its call in the next. `addr2line` puts these together, one unit at a time as it is asked.

mod nesting;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use gimli::{
    AbbreviationsCacheStrategy, Dwarf, EndianArcSlice, LittleEndian, Reader as _, SectionId,
};
use object::{CompressionFormat, Object, ObjectSection};

use crate::image::Compression;
use crate::image::budget::ByteBudget;
use crate::image::elf::Elf;
use crate::symbols::{MAX_NAME_LENGTH, demangle};

/// The most locations that one address has. Of more, the outermost inlined ones are left out.
pub const MAX_LOCATIONS: usize = 64;
/// `addr2line` recurses into nested entries, so their depth must be bounded beforehand.
const MAX_NESTING: isize = 256;
/// It also keeps a record of each unit, which a dozen bytes can make. A source file makes one.
const MAX_UNITS: usize = 1 << 18;
/// The largest unpacked section. A distribution kernel's `.debug_info` has a few hundred MiB.
const MAX_SECTION_BYTES: u64 = 2 << 30;

/// The sections that lines and functions need. Location lists, macros and types are large, and
/// skipped.
const NEEDED: [SectionId; 10] = [
    SectionId::DebugAbbrev,
    SectionId::DebugAddr,
    SectionId::DebugAranges,
    SectionId::DebugInfo,
    SectionId::DebugLine,
    SectionId::DebugLineStr,
    SectionId::DebugRanges,
    SectionId::DebugRngLists,
    SectionId::DebugStr,
    SectionId::DebugStrOffsets,
];

type Section = EndianArcSlice<LittleEndian>;

/// The DWARF of one file.
pub struct DebugInfo {
    context: addr2line::Context<Section>,
    /// The size of its sections.
    pub(super) bytes: usize,
}

/// A place in the source.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Location {
    /// The function's demangled name.
    pub function: Option<String>,
    /// The file's path, as the compiler saw it.
    pub file: Option<String>,
    /// The line, counted from 1.
    pub line: Option<u32>,
}

impl DebugInfo {
    /// Copies the DWARF out of a linked ELF file. `None` if it has none that can be read.
    pub fn new(elf: &[u8]) -> Option<Self> {
        let file = object::File::parse(elf).ok()?;
        // This refuses an object file, whose DWARF is wrong until it has been relocated.
        let linked = Elf::parse(elf).ok()?;
        let mut bytes_left = ByteBudget::new(0).earn(elf.len());
        let mut total = 0;
        let mut dwarf = Dwarf::load(|id| {
            let index = if NEEDED.contains(&id) { linked.section_index(id.name()) } else { None };
            let bytes = match index
                .and_then(|index| file.section_by_index(object::SectionIndex(index)).ok())
            {
                Some(section) => unpack(&section, &mut bytes_left).ok_or(())?,
                None => Arc::default(),
            };
            total += bytes.len();
            Ok::<_, ()>(Section::new(bytes, LittleEndian))
        })
        .ok()?;
        if has_too_many_units(&dwarf) {
            return None;
        }
        dwarf.populate_abbreviations_cache(AbbreviationsCacheStrategy::Duplicates);
        // Indexing the units does not recurse, so it need not wait for the check.
        let dwarf = Arc::new(dwarf);
        let index = || addr2line::Context::from_arc_dwarf(Arc::clone(&dwarf));
        let (nesting, context) = nesting::measure_beside(&dwarf, index);
        (1..=MAX_NESTING).contains(&nesting.ok()?).then_some(())?;
        Some(Self { context: context.ok()?, bytes: total })
    }

    /// Where the instruction at this link-time address comes from: innermost first, and the real
    /// function last. Empty if the DWARF does not say.
    pub fn locate(&self, address: u64) -> Vec<Location> {
        self.try_locate(address).unwrap_or_default()
    }

    /// The MD5 of `file`, which the code at `address` comes from, as the compiler read it. Only
    /// DWARF 5 has a place for it, which Clang and rustc fill and GCC does not.
    pub fn md5(&self, address: u64, file: &str) -> Option<[u8; 16]> {
        address.checked_add(1)?;
        let unit = self.context.find_dwarf_and_unit(address).skip_all_loads()?;
        let header = unit.line_program.as_ref().map(|it| it.header())?;
        let text = |text: Section| Some(PathBuf::from(&*text.to_string_lossy().ok()?));
        let path_of = |entry: &gimli::FileEntry<Section>| {
            let mut path = unit.comp_dir.clone().and_then(text).unwrap_or_default();
            if entry.directory_index() != 0 {
                path.push(text(unit.attr_string(entry.directory(header)?).ok()?)?);
            }
            Some(path.join(text(unit.attr_string(entry.path_name()).ok()?)?))
        };
        let mut entries = header.file_names().iter().filter(|it| *it.md5() != [0; 16]);
        entries.find(|it| path_of(it).as_deref() == Some(Path::new(file))).map(|it| *it.md5())
    }

    fn try_locate(&self, address: u64) -> Option<Vec<Location>> {
        // `addr2line` searches from the address to the one after it.
        address.checked_add(1)?;
        let mut frames = self.context.find_frames(address).skip_all_loads().ok()?;
        let mut locations = Vec::new();
        while let Some(frame) = frames.next().ok()? {
            let name = frame.function.as_ref().and_then(|function| function.raw_name().ok());
            let place = frame.location.as_ref();
            locations.truncate(MAX_LOCATIONS - 1);
            locations.push(Location {
                function: name.map(|name| demangle(&name).unwrap_or_else(|| bounded(&name))),
                file: place.and_then(|place| place.file).map(bounded),
                line: place.and_then(|place| place.line),
            });
        }
        Some(locations)
    }
}

fn unpack<'a>(section: &impl ObjectSection<'a>, bytes_left: &mut ByteBudget) -> Option<Arc<[u8]>> {
    let packed =
        section.compressed_data().ok().filter(|it| it.uncompressed_size <= MAX_SECTION_BYTES)?;
    *bytes_left = bytes_left.spend(packed.uncompressed_size.try_into().ok()?)?;
    let compression = match packed.format {
        CompressionFormat::None => return Some(packed.data.into()),
        CompressionFormat::Zlib => Compression::Zlib,
        CompressionFormat::Zstandard => Compression::Zstd,
        _ => return None,
    };
    let bytes = compression.decompress(packed.data, packed.uncompressed_size).ok()?;
    (bytes.len() as u64 == packed.uncompressed_size).then(|| bytes.into())
}

fn has_too_many_units(dwarf: &Dwarf<Section>) -> bool {
    let mut units = dwarf.units();
    std::iter::from_fn(|| units.next().ok()?).nth(MAX_UNITS).is_some()
}

fn bounded(text: &str) -> String {
    text[..text.floor_char_boundary(MAX_NAME_LENGTH)].to_owned()
}

#[cfg(test)]
mod tests;
