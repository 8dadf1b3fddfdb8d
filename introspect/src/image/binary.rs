//! A kernel's segments and sections, whatever kind of file they came from.

use std::ops::Range;

use crate::Arch;
use crate::bytes::slice_at;

/// A segment or a section.
pub(crate) struct Region {
    /// Empty for a segment.
    pub name: Box<[u8]>,
    /// Its link-time addresses, with the part that is zeroed.
    pub span: Range<u64>,
    /// The offsets of its contents in [`Binary::bytes`]. Empty if they are absent or compressed.
    pub in_file: Range<u64>,
    pub is_code: bool,
}

/// A linked kernel, decompressed. An ELF lists its regions; those of a flat Arm image are found by
/// their content.
#[derive(Default)]
pub(crate) struct Binary {
    pub arch: Arch,
    /// Whether its code is 32-bit x86.
    pub is_i386: bool,
    pub bytes: Vec<u8>,
    pub segments: Vec<Region>,
    pub sections: Vec<Region>,
    /// Empty if there is none.
    pub build_id: Vec<u8>,
}

impl Binary {
    pub fn contents(&self, region: &Region) -> &[u8] {
        let Range { start, end } = region.in_file;
        slice_at(&self.bytes, start, end - start).unwrap_or_default()
    }

    pub fn section(&self, name: &str) -> Option<&Region> {
        self.sections.iter().find(|section| *section.name == *name.as_bytes())
    }

    pub fn code_sections(&self) -> impl Iterator<Item = &Region> {
        self.sections.iter().filter(|section| section.is_code)
    }

    /// The contents of the segment that holds `address`, from there on.
    pub fn bytes_from(&self, address: u64) -> Option<&[u8]> {
        let segment = self.segments.iter().find(|segment| segment.span.contains(&address))?;
        self.contents(segment).get(usize::try_from(address - segment.span.start).ok()?..)
    }
}
