//! Does the work of a bzImage's decompressor, KASLR included, so that the guest need not.
//!
//! The payload is the kernel's ELF, followed by the addresses that depend on its virtual place.
//! Each is the low half of a link-time address, and a zero leads each list of them. The first list
//! is of 64-bit pointers and the last of 32-bit ones. Before Linux 6.15 a third lies between, of
//! 32-bit distances from the image to its per-CPU data, which does not move.

use serde::{Deserialize, Serialize};

use super::Kernel;
use super::bzimage::BzImage;
use super::elf::Elf;
use crate::Arch;

/// Linux 5.5. Older kernels may keep to a smaller window.
const LEAST_PROTOCOL: u16 = 0x020f;
const LEAST_ALIGNMENT: u64 = 2 << 20;
/// With these arguments the decompressor has more to do than is done here.
const DECOMPRESSORS_OWN: [&str; 5] = ["mem=", "memmap=", "hugepages", "efi_fake_mem=", "no5lvl"];

/// What it takes to start a kernel that [`Kernel::unpack`] has laid out.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unpacked {
    /// The first sectors of the bzImage, with its setup header.
    #[serde(with = "serde_bytes")]
    pub setup: Vec<u8>,
    /// The offset of the first instruction.
    pub entry: u64,
    /// If KASLR is on, a random number by which to choose the physical place.
    pub random: Option<u32>,
}

impl Kernel {
    /// The kernel in the bzImage `file`, as it lies in RAM from its first byte to its last that is
    /// not zero. Unless `arguments` forbid it, `random` chooses its virtual place.
    ///
    /// `None` if the file has no KASLR, or has anything else that only its decompressor is sure to
    /// get right.
    pub fn unpack(&self, file: &[u8], arguments: &str, random: u64) -> Option<(Unpacked, Vec<u8>)> {
        let words = || arguments.split_whitespace();
        let header = BzImage::parse(file).ok()?;
        let (base, alignment) = (header.preferred_address, header.alignment);
        let is_understood = header.relocatable
            && header.protocol >= LEAST_PROTOCOL
            && alignment >= LEAST_ALIGNMENT
            && alignment.is_power_of_two()
            && base.is_multiple_of(alignment)
            && !words().any(|word| DECOMPRESSORS_OWN.iter().any(|it| word.starts_with(it)));
        is_understood.then_some(())?;
        let window = Arch::X86.linux_window();
        let end = header.memory_needed.checked_next_multiple_of(alignment)?;
        let places = 1 + (window.end - window.start).checked_sub(end)? / alignment;
        let is_random = words().all(|word| word != "nokaslr");
        let slide = if is_random { (random >> 32) % places * alignment } else { 0 };

        let elf = Elf::parse(self.elf()).ok()?;
        let table = self.elf().get(usize::try_from(elf.end_of_section_table()).ok()?..)?;
        let mut image = lay_out(&elf, base, header.memory_needed)?;
        relocate(&mut image, window.start + base, table, slide)?;
        let entry =
            elf.physical_entry()?.checked_sub(base).filter(|&it| it < image.len() as u64)?;
        image.truncate(used_length(&image));
        let random = u32::try_from(random & u64::from(u32::MAX)).ok().filter(|_| is_random);
        Some((Unpacked { setup: header.setup.to_vec(), entry, random }, image))
    }
}

/// The RAM from `base` on, if that is where the first segment starts and all end by `end`.
fn lay_out(elf: &Elf<'_>, base: u64, end: u64) -> Option<Vec<u8>> {
    let segments = elf.segments().ok()?;
    let last = segments.iter().map(|it| it.physical.end).max().filter(|&it| it <= end)?;
    segments.first().filter(|it| it.physical.start == base)?;
    let mut image = vec![0; usize::try_from(last - base).ok()?];
    for segment in segments {
        let start = usize::try_from(segment.physical.start.checked_sub(base)?).ok()?;
        // The bss is in the file too. Left alone, its pages take no memory.
        let bytes = &segment.bytes[..used_length(segment.bytes)];
        image[start..][..bytes.len()].copy_from_slice(bytes);
    }
    Some(image)
}

/// The length of `bytes` without the pages of zeros at their end.
fn used_length(bytes: &[u8]) -> usize {
    const ZEROS: [u8; 4096] = [0; _];
    let unused = bytes.rchunks_exact(ZEROS.len()).take_while(|page| **page == ZEROS).count();
    bytes.len() - unused * ZEROS.len()
}

/// Moves an `image` that was linked at `linked` by `slide`.
fn relocate(image: &mut [u8], linked: u64, table: &[u8], slide: u64) -> Option<()> {
    let (entries, []) = table.as_chunks() else { return None };
    let lists: Vec<_> = entries.splitn(5, |&it| it == [0; 4]).collect();
    let (wide, inverse, narrow) = match lists[..] {
        [[], wide, inverse, narrow] => (wide, inverse, narrow),
        [[], wide, narrow] => (wide, &[][..], narrow),
        _ => return None,
    };
    let offset = |&entry: &[u8; 4]| {
        let address = i64::from(i32::from_le_bytes(entry)).cast_unsigned();
        usize::try_from(address.checked_sub(linked)?).ok()
    };
    for entry in wide {
        let word = image.get_mut(offset(entry)?..)?.first_chunk_mut()?;
        *word = u64::from_le_bytes(*word).wrapping_add(slide).to_le_bytes();
    }
    let slide = u32::try_from(slide).ok()?;
    for (list, distance) in [(narrow, slide), (inverse, slide.wrapping_neg())] {
        for entry in list {
            let word = image.get_mut(offset(entry)?..)?.first_chunk_mut()?;
            *word = u32::from_le_bytes(*word).wrapping_add(distance).to_le_bytes();
        }
    }
    Some(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// An image of four 32-bit words, after a slide of 2 MiB. The first two are one pointer.
    fn relocated(table: &[u32]) -> Option<Vec<u32>> {
        let bytes =
            |words: &[u32]| words.iter().flat_map(|it| it.to_le_bytes()).collect::<Vec<_>>();
        let mut image = bytes(&[0xfff0_0000, 7, 0x8100_0040, 0x7f00_0000]);
        relocate(&mut image, 0xffff_ffff_8100_0000, &bytes(table), 0x20_0000)?;
        Some(image.as_chunks().0.iter().map(|&it| u32::from_le_bytes(it)).collect())
    }

    #[test]
    fn tables_with_two_lists_and_with_three_are_applied() {
        let two = relocated(&[0, 0x8100_0000, 0, 0x8100_0008]);
        assert_eq!(two.unwrap(), [0x10_0000, 8, 0x8120_0040, 0x7f00_0000]);
        let three = relocated(&[0, 0, 0x8100_000c, 0, 0x8100_0008]);
        assert_eq!(three.unwrap(), [0xfff0_0000, 7, 0x8120_0040, 0x7ee0_0000]);
    }

    #[test]
    fn any_other_table_is_left_to_the_decompressor() {
        let outside: [&[u32]; 2] = [&[0, 0x8100_000c, 0], &[0, 0, 0x80ff_fffc]];
        let misshapen: [&[u32]; 4] = [&[], &[0], &[0x8100_0000, 0, 0], &[0, 0, 0, 0]];
        for table in outside.into_iter().chain(misshapen) {
            assert_eq!(relocated(table), None, "{table:x?}");
        }
    }
}
