//! The payload, which travels as a disk so that QEMU puts it straight into the program's memory.
//!
//! Each part starts at a block's start.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;

use rustix::fs::{MemfdFlags, memfd_create};

pub(crate) const MAX_BYTES: usize = 1536 << 20;
/// A snapshot remembers the disk's size. That is a multiple of this, so that launches can share one.
const SIZE_STEP: u64 = 64 << 20;
/// Direct I/O needs its offsets, lengths and buffers aligned to this.
const BLOCK: usize = 512;

/// The size of the disk for `parts`.
pub(crate) fn disk_bytes(parts: &[Vec<u8>]) -> u64 {
    let used: usize = parts.iter().map(|part| part.len().next_multiple_of(BLOCK)).sum();
    (used as u64).max(1).next_multiple_of(SIZE_STEP)
}

/// A disk of zeros, which has no name and takes no memory yet.
pub(crate) fn blank_disk(bytes: u64) -> io::Result<File> {
    let disk = File::from(memfd_create("payload", MemfdFlags::CLOEXEC)?);
    disk.set_len(bytes).map(|()| disk)
}

pub(crate) fn write(disk: &File, parts: Vec<Vec<u8>>) -> io::Result<()> {
    let mut offset = 0;
    for part in parts {
        disk.write_all_at(&part, offset)?;
        offset += part.len().next_multiple_of(BLOCK) as u64;
    }
    Ok(())
}

/// Reads parts of these `lengths` from a `disk` that is open for direct I/O.
pub(crate) fn read(disk: &File, lengths: &[usize]) -> io::Result<Vec<Vec<u8>>> {
    let mut offset = 0;
    let read = |&length: &usize| {
        let padded = length.next_multiple_of(BLOCK);
        let mut part = vec![0; padded + BLOCK];
        let start = part.as_ptr().addr().wrapping_neg() % BLOCK;
        disk.read_exact_at(&mut part[start..][..padded], offset)?;
        offset += padded as u64;
        part.truncate(start + length);
        part.drain(..start);
        Ok(part)
    };
    lengths.iter().map(read).collect()
}
