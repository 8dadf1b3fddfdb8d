//! Reads a symbol file, which may be compressed whole.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use super::{is_image, listing};
use crate::image::{Compression, elf, file, is_arm_image, packed};

/// A `vmlinux` with DWARF can pass 1 GiB.
pub(super) const MAX_IMAGE_MIB: u64 = 4096;
const MAX_LISTING_MIB: u64 = 256;
/// Enough to tell an image from a listing.
const HEAD_SIZE: u64 = 4096;
/// zstd gives its first byte only once it has filled its window, of up to 128 MiB.
const PACKED_HEAD_SIZE: u64 = 64 << 20;

pub(super) struct Contents {
    pub bytes: Vec<u8>,
    pub size_on_disk: usize,
}

impl Contents {
    /// Of a file that is neither an image nor text, only the start is read.
    pub fn read(path: &Path) -> io::Result<Self> {
        let file = File::open(path)?;
        let mut bytes = Vec::new();
        (&file).take(HEAD_SIZE).read_to_end(&mut bytes)?;
        let limit = Compression::of(&bytes).map_or(limit_mib(&bytes), |_| Some(MAX_IMAGE_MIB));
        if let Some(limit) = limit {
            bytes = file::read_rest(&file, bytes, limit << 20)?;
        }
        let size_on_disk = bytes.len();
        // A packed Image has limits of its own.
        if Compression::of(&bytes).is_some() && !is_arm_image(&bytes) {
            let head = packed::head(&bytes, HEAD_SIZE).map_err(io::Error::other)?;
            bytes = match limit_mib(&head) {
                Some(limit) => packed::unpack(&bytes, limit).map_err(io::Error::other)?,
                None => head,
            };
        }
        Ok(Self { bytes, size_on_disk })
    }
}

/// Whether `file`, which has no ELF header that we can use, starts as a symbol file does.
pub(super) fn may_have_names(file: &File) -> Option<bool> {
    let mut head = Vec::new();
    file.take(HEAD_SIZE).read_to_end(&mut head).ok()?;
    if head.starts_with(elf::MAGIC) {
        return Some(false);
    }
    if Compression::of(&head).is_some() {
        file.take(PACKED_HEAD_SIZE).read_to_end(&mut head).ok()?;
        head = packed::head(&head, HEAD_SIZE).ok()?;
    }
    Some(is_image(&head) || listing::begins(&head))
}

/// No listing holds a NUL, so the head is enough to have an initrd or a disk refused.
fn limit_mib(head: &[u8]) -> Option<u64> {
    if is_image(head) {
        Some(MAX_IMAGE_MIB)
    } else {
        (!head.contains(&0)).then_some(MAX_LISTING_MIB)
    }
}
