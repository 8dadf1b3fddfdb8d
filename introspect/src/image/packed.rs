//! Files that are compressed whole, such as `vmlinux.xz`, `System.map.gz` or `xfs.ko.zst`.

use std::io::Read;

use super::elf::Elf;
use super::{Compression, Decompressor, ImageError};

/// A decoder may set up megabytes for a stream of a few bytes, so each stream is charged this.
const STREAM_COST: usize = 64 << 10;

/// The first `length` bytes that `file` unpacks to, or as many as can be had of a file that is cut
/// or damaged. Empty if it is not compressed.
pub(crate) fn head(mut file: &[u8], length: u64) -> Result<Vec<u8>, ImageError> {
    let mut head = Vec::new();
    let Some(compression) = Compression::of(file) else { return Ok(head) };
    let read = |it: &mut dyn Read| it.take(length).read_to_end(&mut head);
    match Decompressor::for_kernel().unpack(compression, &mut file, read) {
        // A checksum may fail for being taken of a part.
        Err(ImageError::CorruptPayload { .. }) if !head.is_empty() => Ok(head),
        result => result.map(|_| head),
    }
}

/// All that `file` unpacks to. Parallel compressors write several streams, one after the other.
pub(crate) fn unpack(mut file: &[u8], limit_mib: u64) -> Result<Vec<u8>, ImageError> {
    let (mut bytes, mut decompressor) = (Vec::new(), Decompressor::for_kernel());
    while let Some(compression) = Compression::of(file) {
        decompressor.charge(0, STREAM_COST)?;
        let room = (limit_mib << 20) - bytes.len() as u64;
        let read = |it: &mut dyn Read| it.take(room + 1).read_to_end(&mut bytes);
        if decompressor.unpack(compression, &mut file, read)? as u64 > room {
            return Err(ImageError::UnpacksTooLarge { limit_mib });
        }
    }
    // Sections that are compressed too would otherwise earn the ratio a second time.
    for size in Elf::parse(&bytes).iter().flat_map(Elf::unpacked_sizes) {
        decompressor.charge(0, size.try_into().unwrap_or(usize::MAX))?;
    }
    Ok(bytes)
}
