//! Finds the address that an arm64 Image was linked at, and fills in its pointers.
//!
//! A relocatable kernel carries one of two tables. With RELR every pointer has its link-time value
//! in place. With RELA the places hold zero, and only the table has the values. Either way the file
//! is full of words that point into the kernel, and the block that most point to is the link
//! address.

use std::collections::BTreeMap;

use super::image::Image;

/// `KIMAGE_VADDR` has always been a multiple of this.
const BLOCK: u64 = 128 << 20;
const R_AARCH64_RELATIVE: u64 = 1027;
/// A kernel has tens of thousands of relocations. Data may look like a few by chance.
const MIN_RELOCATIONS: usize = 16;

type Word = [u8; 8];

/// The address of the first byte, unless nothing in `image` points into the upper range.
pub(super) fn address(image: &Image) -> Option<u64> {
    // The kernel lies within 4 GiB of where its range, or the upper half of that, starts.
    let may_point_into_kernel = |word: &u64| {
        let ones = word.leading_ones();
        (12..32).contains(&ones) && ones + (word >> 32).trailing_zeros() == 32
    };
    let mut votes = BTreeMap::<u64, u32>::new();
    let words = image.bytes.as_chunks().0.iter().copied().map(u64::from_le_bytes);
    for word in words.filter(may_point_into_kernel) {
        *votes.entry(word / BLOCK * BLOCK).or_default() += 1;
    }
    let (block, _) = votes.into_iter().max_by_key(|&(_, votes)| votes)?;
    (image.text_offset < BLOCK).then(|| block + image.text_offset)
}

/// `bytes` as they would be in a kernel that runs at `start`, its link address.
pub(super) fn relocated(bytes: &[u8], start: u64) -> Vec<u8> {
    let place = |&[address, kind, _]: &[Word; 3]| {
        (u64::from_le_bytes(kind) == R_AARCH64_RELATIVE).then_some(())?;
        let at = usize::try_from(u64::from_le_bytes(address).checked_sub(start)?).ok()?;
        (at <= bytes.len().checked_sub(size_of::<Word>())?).then_some(at)
    };
    let words: &[Word] = bytes.as_chunks().0;
    let mut relocated = bytes.to_vec();
    // The table is aligned to a word, but its entries have three.
    for phase in 0..3 {
        let entries = words.get(phase..).unwrap_or_default().as_chunks().0;
        let runs = entries.chunk_by(|a, b| place(a).is_some() == place(b).is_some());
        for entry in runs.filter(|run| run.len() >= MIN_RELOCATIONS).flatten() {
            if let (Some(at), [_, _, value]) = (place(entry), entry) {
                relocated[at..][..value.len()].copy_from_slice(value);
            }
        }
    }
    relocated
}
