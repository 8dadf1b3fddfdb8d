//! The ways into a kernel that is not a bzImage, and what a loader must copy for them.
//!
//! One file may offer several: a `vmlinux` has Linux's 64-bit entry and often a PVH note.

use std::fmt;
use std::str::FromStr;

use super::{ImageError, multiboot};
use crate::bytes::{u32_at, u64_at};
use crate::image::elf::{self, Elf, MAX_SEGMENTS, Segment};
use crate::memory::PhysAddr;

/// A way into a kernel.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Boot {
    /// By its Multiboot 1 header.
    Multiboot,
    /// At the entry point of a 64-bit ELF: Linux's 64-bit entry, or a bare-metal program's.
    Elf,
    /// At the address in its Xen PVH note.
    Pvh,
}

impl Boot {
    const ALL: [Self; 3] = [Self::Multiboot, Self::Elf, Self::Pvh];

    fn name(self) -> &'static str {
        match self {
            Self::Multiboot => "multiboot",
            Self::Elf => "elf",
            Self::Pvh => "pvh",
        }
    }
}

impl fmt::Display for Boot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A word that names no [`Boot`].
#[derive(Debug, PartialEq, Eq, thiserror::Error)]
#[error("not a way to boot; give multiboot, elf or pvh")]
#[non_exhaustive]
pub struct UnknownBoot;

impl FromStr for Boot {
    type Err = UnknownBoot;

    fn from_str(word: &str) -> Result<Self, UnknownBoot> {
        Self::ALL.into_iter().find(|boot| boot.name() == word).ok_or(UnknownBoot)
    }
}

/// The ways into one file.
#[derive(Default)]
pub(super) struct BootMethods {
    /// The best first.
    offered: Vec<Boot>,
    /// Its entry point is then 32-bit code, which only looks like a plain entry.
    is_multiboot_2_only: bool,
}

impl BootMethods {
    /// `elf` is `file` parsed, if it is an ELF.
    pub fn of(file: &[u8], elf: Option<&Elf<'_>>, is_linux: bool) -> Self {
        let multiboot = multiboot::Header::find(file).map(|_| Boot::Multiboot);
        let pvh = elf.and_then(pvh_entry).map(|_| Boot::Pvh);
        let entry = (elf.is_some() && elf::is_64_bit(file)).then_some(Boot::Elf);
        let order = if is_linux { [multiboot, entry, pvh] } else { [multiboot, pvh, entry] };
        Self {
            offered: order.into_iter().flatten().collect(),
            is_multiboot_2_only: !is_linux
                && multiboot.or(pvh).is_none()
                && multiboot::has_version_2(file),
        }
    }

    /// An ELF that starts at its entry point, and in no other way.
    pub fn plain_entry() -> Self {
        Self { offered: vec![Boot::Elf], ..Self::default() }
    }

    /// Refuses an ELF that cannot be started in any way.
    pub fn check(&self) -> Result<(), ImageError> {
        match (self.offered.is_empty(), self.is_multiboot_2_only) {
            (true, true) => Err(ImageError::Multiboot2),
            (true, false) => Err(ImageError::No32BitEntry),
            (false, _) => Ok(()),
        }
    }

    pub fn choose(&self, asked: Option<Boot>) -> Result<Option<Boot>, ImageError> {
        match asked {
            None if self.is_multiboot_2_only => Err(ImageError::Multiboot2),
            None => Ok(self.offered.first().copied()),
            Some(asked) if self.offered.contains(&asked) => Ok(Some(asked)),
            Some(asked) => Err(ImageError::NotOffered { asked, offered: self.offered.clone() }),
        }
    }
}

/// Each segment may name the whole file, which a loader would then copy thousands of times.
pub(super) fn check_copying(segments: &[Segment<'_>], file: &[u8]) -> Result<(), ImageError> {
    match segments.iter().map(|segment| segment.bytes.len()).sum::<usize>() > 2 * file.len() {
        true => Err(elf::malformed("its segments load over the limit of twice its size")),
        false => Ok(()),
    }
}

/// The note has 4 bytes, or 8 if the kernel wrote it as a pointer.
fn pvh_entry(elf: &Elf<'_>) -> Option<u32> {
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
}

impl<'a> ElfImage<'a> {
    /// Reads an ELF of either class.
    pub fn parse(file: &'a [u8]) -> Result<Self, ImageError> {
        let elf = Elf::parse(file)?;
        let (segments, entry) = (elf.segments()?, elf.entry());
        check_copying(&segments, file)?;
        Ok(Self { segments, entry, physical_entry: elf.physical_entry().unwrap_or(entry) })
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
    /// Goes by the Multiboot header's address fields if it has them, else by the ELF.
    pub fn multiboot(file: &[u8]) -> Result<Self, ImageError> {
        let header = multiboot::Header::find(file);
        let header = header.ok_or(ImageError::MalformedMultiboot("it is missing"))?;
        header.check_demands()?;
        match header.plan(file)? {
            Some(plan) => Ok(plan),
            None => Self::of_elf(file, |elf| elf.physical_entry()?.try_into().ok()),
        }
    }

    /// Goes by the ELF and its PVH note.
    pub fn pvh(file: &[u8]) -> Result<Self, ImageError> {
        Self::of_elf(file, pvh_entry)
    }

    /// The address just past the highest piece.
    pub fn end(&self) -> u64 {
        self.pieces.iter().map(|piece| piece.at.0.saturating_add(piece.size)).max().unwrap_or(0)
    }

    fn of_elf(file: &[u8], entry: fn(&Elf<'_>) -> Option<u32>) -> Result<Self, ImageError> {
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
