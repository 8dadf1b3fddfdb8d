//! What a loader must copy to RAM, and where the kernel then starts.

use super::ImageError;
use super::elf::{self, Elf, MAX_SEGMENTS, Segment};
use crate::bytes::{u32_at, u64_at};
use crate::memory::PhysAddr;

/// Each segment may name the whole file, which a loader would then copy thousands of times.
pub(super) fn check_copying(segments: &[Segment<'_>], file: &[u8]) -> Result<(), ImageError> {
    match segments.iter().map(|segment| segment.bytes.len()).sum::<usize>() > 2 * file.len() {
        true => Err(elf::malformed("its segments load over the limit of twice its size")),
        false => Ok(()),
    }
}

/// The note has 4 bytes, or 8 if the kernel wrote it as a pointer.
pub(super) fn pvh_entry(elf: &Elf<'_>) -> Option<u32> {
    let note = elf.note(b"Xen\0", elf::XEN_PHYS32_ENTRY)?;
    u64_at(note, 0).map_or(u32_at(note, 0), |wide| wide.try_into().ok())
}

/// How to load an ELF that starts at its entry point.
#[derive(Debug)]
pub struct ElfImage<'a> {
    /// What goes where.
    pub segments: Vec<Segment<'a>>,
    /// The link-time address of the first instruction.
    pub entry: u64,
    /// Where that is loaded.
    pub physical_entry: u64,
    /// The bytes of `.symtab` and of its strings. Empty if it is stripped.
    pub symbol_table: [&'a [u8]; 2],
}

impl<'a> ElfImage<'a> {
    /// Reads an ELF of either class.
    pub fn parse(file: &'a [u8]) -> Result<Self, ImageError> {
        let elf = Elf::parse(file)?;
        let (segments, entry) = (elf.segments()?, elf.entry());
        check_copying(&segments, file)?;
        let (physical_entry, symbol_table) =
            (elf.physical_entry().unwrap_or(entry), elf.symbol_table_bytes().unwrap_or_default());
        Ok(Self { segments, entry, physical_entry, symbol_table })
    }
}

/// A part of a kernel in RAM.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Piece {
    /// Where it starts.
    pub at: PhysAddr,
    /// Its first bytes. Zeros follow.
    pub bytes: Vec<u8>,
    /// Its length with those zeros.
    pub size: u64,
}

/// How to load a kernel that starts with paging off.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct LoadPlan {
    /// What goes where.
    pub pieces: Vec<Piece>,
    /// The physical address of the first instruction.
    pub entry: u32,
}

impl LoadPlan {
    /// Goes by the ELF and its PVH note.
    pub fn pvh(file: &[u8]) -> Result<Self, ImageError> {
        Self::of_elf(file, pvh_entry)
    }

    /// The address just past the highest piece.
    pub fn end(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.at.0.saturating_add(piece.size)).max().unwrap_or(0)
    }

    pub(super) fn of_elf(
        file: &[u8],
        entry: fn(&Elf<'_>) -> Option<u32>,
    ) -> Result<Self, ImageError> {
        let elf = Elf::parse(file)?;
        let segments = elf.segments()?;
        if segments.len() > MAX_SEGMENTS {
            return Err(elf::malformed("it has over 32 segments"));
        }
        check_copying(&segments, file)?;
        let pieces = segments.iter().map(|segment| Piece {
            at: PhysAddr(segment.physical.start),
            bytes: segment.bytes.to_vec(),
            size: segment.physical.end - segment.physical.start,
        });
        let entry = entry(&elf).ok_or_else(|| elf::malformed("it has no entry below 4 GiB"))?;
        Ok(Self { pieces: pieces.collect(), entry })
    }
}
