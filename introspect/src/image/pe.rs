//! The section table of an EFI program (Microsoft's "PE Format").

use crate::bytes::{c_string, has, u16_at, u32_at};

const HEADER_POINTER: usize = 0x3c;
const SECTION_COUNT: usize = 6;
const OPTIONAL_HEADER_SIZE: usize = 20;
const FILE_HEADER_END: usize = 24;
const SECTION_SIZE: usize = 40;

pub(super) struct Section<'a> {
    pub name: &'a [u8],
    pub size_in_memory: u64,
    /// With the padding.
    pub size_in_file: u64,
    pub offset: u64,
}

/// The sections whose entries `file` holds; none if it is no EFI program.
pub(super) fn sections(file: &[u8]) -> impl Iterator<Item = Section<'_>> {
    let (entries, count) = table(file).unwrap_or_default();
    entries.chunks_exact(SECTION_SIZE).take(count).filter_map(|entry| {
        Some(Section {
            name: c_string(entry, 8),
            size_in_memory: u32_at(entry, 8)?.into(),
            size_in_file: u32_at(entry, 16)?.into(),
            offset: u32_at(entry, 20)?.into(),
        })
    })
}

/// The bytes from the first entry on, and the number of entries.
fn table(file: &[u8]) -> Option<(&[u8], usize)> {
    let header = file.get(u32_at(file, HEADER_POINTER)? as usize..)?;
    has(header, 0, b"PE\0\0").then_some(())?;
    let start = FILE_HEADER_END + usize::from(u16_at(header, OPTIONAL_HEADER_SIZE)?);
    Some((header.get(start..)?, u16_at(header, SECTION_COUNT)?.into()))
}
