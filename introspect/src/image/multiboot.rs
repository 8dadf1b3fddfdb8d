//! The Multiboot header (Multiboot Specification 0.6.96, 3.1).
//!
//! Three words near the start of a file, which sum to zero, make it a Multiboot kernel. An ELF
//! needs no more. Any other file says in five further words which of its bytes go where.

use super::{ImageError, LoadPlan, Piece};
use crate::bytes::{slice_at, u32_at};
use crate::memory::PhysAddr;

const MAGIC: u32 = 0x1bad_b002;
const SEARCHED: usize = 8192;
const VERSION_2_MAGIC: u32 = 0xe852_50d6;
const VERSION_2_SEARCHED: usize = 32768;

/// The flags that a loader must understand, less those that are defined: aligned modules, memory
/// sizes, and a preferred video mode.
const UNDEFINED_REQUIRED_FLAGS: u32 = 0xfff8;
const HAS_ADDRESSES: u32 = 1 << 16;

pub(super) struct Header {
    offset: usize,
    flags: u32,
}

impl Header {
    pub fn find(file: &[u8]) -> Option<Self> {
        let (offset, [_, flags, _]) = search(file, MAGIC, SEARCHED, 4)?;
        Some(Self { offset, flags })
    }

    /// What the address fields say, if there are any.
    pub fn plan(&self, file: &[u8]) -> Result<Option<LoadPlan>, ImageError> {
        if self.flags & HAS_ADDRESSES == 0 {
            return Ok(None);
        }
        let bad = ImageError::MalformedMultiboot;
        let [header, load, load_end, bss_end, entry] =
            words(file, self.offset + 12).ok_or(bad("the file ends in its address fields"))?;
        let before_header = header.checked_sub(load).ok_or(bad("load_addr is past header_addr"))?;
        let start = (self.offset as u64).checked_sub(before_header.into());
        let start = start.ok_or(bad("load_addr is before the start of the file"))?;
        let length = match load_end {
            0 => file.len() as u64 - start,
            end => end.checked_sub(load).ok_or(bad("load_end_addr is before load_addr"))?.into(),
        };
        let cut = ImageError::Truncated { size: file.len() as u64, expected: start + length };
        let bytes = slice_at(file, start, length).ok_or(cut)?.to_vec();
        let size = match bss_end {
            0 => Some(length),
            end => end.checked_sub(load).map(u64::from).filter(|&size| size >= length),
        };
        let size = size.ok_or(bad("bss_end_addr is before the end of what is loaded"))?;
        Ok(Some(LoadPlan { pieces: vec![Piece { at: PhysAddr(load.into()), bytes, size }], entry }))
    }
}

impl LoadPlan {
    /// Goes by the Multiboot header's address fields if it has them, else by the ELF.
    pub fn multiboot(file: &[u8]) -> Result<Self, ImageError> {
        let header = Header::find(file);
        let header = header.ok_or(ImageError::MalformedMultiboot("it is missing"))?;
        if header.flags & UNDEFINED_REQUIRED_FLAGS != 0 {
            return Err(ImageError::MalformedMultiboot(
                "it sets one of the undefined flags 3 to 15",
            ));
        }
        match header.plan(file)? {
            Some(plan) => Ok(plan),
            None => Self::of_elf(file, |elf| elf.physical_entry()?.try_into().ok()),
        }
    }
}

/// Version 2 has four words: the magic number, an architecture, a length and the checksum.
pub(super) fn has_version_2(file: &[u8]) -> bool {
    search::<4>(file, VERSION_2_MAGIC, VERSION_2_SEARCHED, 8).is_some()
}

/// The first `N` words that open with `magic`, sum to zero and lie `within` so many bytes.
fn search<const N: usize>(
    file: &[u8],
    magic: u32,
    within: usize,
    alignment: usize,
) -> Option<(usize, [u32; N])> {
    let head = file.get(..within).unwrap_or(file);
    let candidates = (0..head.len()).step_by(alignment);
    candidates.filter_map(|at| Some((at, words::<N>(head, at)?))).find(|(_, words)| {
        words.first() == Some(&magic) && words.iter().fold(0, |sum, it| it.wrapping_add(sum)) == 0
    })
}

fn words<const N: usize>(file: &[u8], at: usize) -> Option<[u32; N]> {
    let mut words = [0; N];
    for (index, word) in words.iter_mut().enumerate() {
        *word = u32_at(file, at + 4 * index)?;
    }
    Some(words)
}
