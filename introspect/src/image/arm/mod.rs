//! Kernel files for Arm.
//!
//! Linux for Arm is distributed *flat*: the bytes of memory from `_text` on, with no table of any
//! kind. Its link address, names, build id and types are all recognised by their content, and an
//! ELF is then written around the bytes, so that the rest of the crate reads one kind of kernel.
//!
//! ```text
//! Image, packed or not -> link address, relocations -+
//! vmlinux -> Image ----------------^                 +-> kallsyms -> sections -> an ELF
//! zImage -> its payload -----------------------------+
//! ```

mod flat;
mod image;
mod link;
mod synthesis;
mod zimage;

use std::ops::Range;

use super::boot::Ways;
use super::{Contents, Format, ImageError, Kernel};
use crate::Arch;
use crate::image::elf::Elf;
use crate::symbols::Room;
use flat::Flat;
use image::Image;
use zimage::ZImage;

/// Where an Arm guest's RAM starts.
const RAM_START: u64 = 0x4000_0000;

/// Whether `file`, of which the first few KiB are enough, claims to be a flat Arm kernel.
pub(crate) fn is_arm_image(file: &[u8]) -> bool {
    zimage::has_magic(file) || image::is_in(file)
}

impl Kernel {
    pub(super) fn from_arm_image(file: &[u8], room: Room) -> Result<Self, ImageError> {
        match zimage::has_magic(file) {
            true => Self::from_zimage(ZImage::parse(file, room)?, room),
            false => Self::from_image(Image::unpack(file)?, room),
        }
    }

    /// `file` has been given 64-bit tables. Before that it had `length` bytes.
    pub(super) fn from_arm_elf(
        file: Vec<u8>,
        length: usize,
        room: Room,
    ) -> Result<Self, ImageError> {
        let (elf, contents) = (Elf::parse(&file)?, Contents::read(&file, room, |_| Ok(None))?);
        if contents.is_linux {
            let image = Image::flatten(&elf, length)?;
            let flat = Self { format: Format::Elf, ..Self::from_image(image, room)? };
            if contents.symbols.is_empty() {
                return Ok(flat);
            }
            let (start, length) = (contents.text.start, flat.loadable().map_or(0, <[u8]>::len));
            let loaded = |code: &Range<u64>| code.end.wrapping_sub(start) <= length as u64;
            let code_in_file = offsets(elf.code_sections().filter(loaded), start);
            let contents = Contents { kallsyms: flat.contents.kallsyms, ..contents };
            return Ok(Self { elf: file, contents, code_in_file, ..flat });
        }
        let lowest = elf.segments()?.iter().map(|segment| segment.physical.start).min();
        if let Some(address) = lowest.filter(|&address| address < RAM_START) {
            return Err(ImageError::BelowRam(address));
        }
        let (arch, mut code_in_file) = (elf.arch(), elf.instructions_in_file());
        code_in_file.retain(|code| code.end <= length as u64);
        let kernel = Self::new(Format::Elf, contents.physical_end - RAM_START, file, contents);
        Ok(Self { arch, code_in_file, ways: Ways::plain_entry(), ..kernel })
    }

    fn from_image(image: Image, room: Room) -> Result<Self, ImageError> {
        let memory_needed = image.text_offset.saturating_add(image.size);
        let linux = link::address(&image).map(|start| {
            Flat::new(Arch::Arm64, link::relocated(&image.bytes, start), start, image.size, room)
        });
        let linux = linux.transpose()?;
        let mut kernel = Self::from_flat_linux(linux.as_ref(), memory_needed, room)?;
        if let Some(linux) = linux {
            kernel.code_in_file = offsets(linux.code().map(|(_, span)| span), linux.start);
        }
        if !kernel.is_linux() {
            // A bare-metal program that borrows the header runs where it is loaded.
            let in_ram = |offset| RAM_START.saturating_add(offset);
            let text = in_ram(image.text_offset)..in_ram(memory_needed);
            let contents = Contents { text, ..Contents::default() };
            kernel = Self::new(Format::BzImage, memory_needed, Vec::new(), contents);
        }
        Ok(Self { arch: Arch::Arm64, loadable: Some(image.bytes), ..kernel })
    }

    fn from_zimage(image: ZImage, room: Room) -> Result<Self, ImageError> {
        let mut kernel = Self::from_flat_linux(image.linux.as_ref(), image.memory_needed, room)?;
        kernel.contents.is_linux = true;
        Ok(Self { arch: Arch::Arm, ..kernel })
    }

    fn from_flat_linux(
        linux: Option<&Flat>,
        memory_needed: u64,
        room: Room,
    ) -> Result<Self, ImageError> {
        let elf = linux.map(synthesis::elf).unwrap_or_default();
        let read = |linux: &Flat| Contents::read(&elf, room, |_| Ok(linux.kallsyms.clone()));
        let contents = linux.map(read).transpose()?.unwrap_or_default();
        Ok(Self::new(Format::BzImage, memory_needed, elf, contents))
    }
}

/// `spans` as distances from `start`.
fn offsets(spans: impl Iterator<Item = Range<u64>>, start: u64) -> Vec<Range<u64>> {
    let offsets = spans.map(|it| it.start.saturating_sub(start)..it.end.saturating_sub(start));
    offsets.filter(|span| !span.is_empty()).collect()
}
