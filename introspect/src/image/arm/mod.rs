//! Kernel files for Arm.
//!
//! Linux for Arm is distributed *flat*: the bytes of memory from `_text` on, with no table of any
//! kind. Its link address, names, build id and types are all recognised by their content, and give
//! the same `Binary` that an ELF does.
//!
//! ```text
//! Image, packed or not -> link address, relocations -+
//! vmlinux -> Image ----------------^                 +-> kallsyms -> sections -> Binary
//! zImage -> its payload -----------------------------+
//! ```

mod image;
mod link;
pub(super) mod raw;
mod zimage;

use std::ops::Range;

use super::boot_methods::BootMethods;
use super::flat::Flat;
use super::{ImageError, Kernel};
use crate::Arch;
use crate::image::elf::Elf;
use crate::os::OsKind;
use crate::symbols::SymbolBudget;
use image::Image;
use zimage::ZImage;

/// Where an Arm guest's RAM starts.
const RAM_START: u64 = 0x4000_0000;

/// Whether `file`, of which the first few KiB are enough, claims to be a flat Arm kernel.
pub(crate) fn is_arm_image(file: &[u8]) -> bool {
    zimage::has_magic(file) || image::is_in(file)
}

impl Kernel {
    pub(super) fn from_arm_image(file: &[u8], budget: SymbolBudget) -> Result<Self, ImageError> {
        if !zimage::has_magic(file) {
            return Self::from_image(Image::unpack(file)?, budget);
        }
        let ZImage { linux, memory_needed } = ZImage::parse(file, budget)?;
        let kernel = Self::from_flat_linux(linux, budget)?;
        Ok(Self { arch: Arch::Arm, os: OsKind::Linux, memory_needed, ..kernel })
    }

    /// Nothing tells its code from its data, nor how much RAM it takes past its end.
    pub(super) fn from_raw_arm(file: &[u8], arch: Arch) -> Self {
        let (start, length) = (arch.raw_load_address(), file.len() as u64);
        Self {
            arch,
            text: start..start + length,
            memory_needed: start + length - RAM_START,
            loadable: Some(file.to_vec()),
            is_raw: true,
            code_in_file: std::iter::once(0..length).collect(),
            ..Self::default()
        }
    }

    /// Works out how to load this kernel, which was read from `elf`.
    pub(super) fn with_arm_loading(
        self,
        elf: &Elf<'_>,
        size_on_disk: usize,
    ) -> Result<Self, ImageError> {
        if self.is_linux() {
            let budget = SymbolBudget::for_file(size_on_disk);
            let flat = Self::from_image(Image::flatten(elf, size_on_disk)?, budget)?;
            if self.symbols.is_empty() {
                return Ok(flat);
            }
            let Self { arch, memory_needed, loadable, kallsyms, .. } = flat;
            let (start, length) = (self.text.start, loadable.as_ref().map_or(0, Vec::len));
            let loaded = |code: &Range<u64>| code.end.wrapping_sub(start) <= length as u64;
            let offsets =
                |it: Range<u64>| it.start.saturating_sub(start)..it.end.saturating_sub(start);
            let code = elf.code_sections().filter(loaded).map(offsets);
            let code_in_file = code.filter(|span| !span.is_empty()).collect();
            return Ok(Self { arch, memory_needed, loadable, kallsyms, code_in_file, ..self });
        }
        let lowest = elf.segments()?.iter().map(|segment| segment.physical.start).min();
        if let Some(address) = lowest.filter(|&address| address < RAM_START) {
            return Err(ImageError::BelowRam(address));
        }
        let mut code_in_file = elf.instructions_in_file();
        code_in_file.retain(|code| code.end <= self.elf().len() as u64);
        let (memory_needed, load_bias) = (self.memory_needed - RAM_START, elf.load_bias());
        let boot_methods = BootMethods::plain_entry();
        Ok(Self { memory_needed, load_bias, code_in_file, boot_methods, ..self })
    }

    fn from_image(image: Image, budget: SymbolBudget) -> Result<Self, ImageError> {
        let memory_needed = image.text_offset.saturating_add(image.size);
        let linux = link::address(&image).map(|start| {
            Flat::new(Arch::Arm64, link::relocated(&image.bytes, start), start, image.size, budget)
        });
        let mut kernel = Self::from_flat_linux(linux.transpose()?, budget)?;
        if kernel.is_linux() {
            kernel.code_in_file =
                kernel.binary.code_sections().map(|it| it.in_file.clone()).collect();
        } else {
            // A bare-metal program that borrows the header runs where it is loaded.
            let in_ram = |offset| RAM_START.saturating_add(offset);
            kernel =
                Self { text: in_ram(image.text_offset)..in_ram(memory_needed), ..Self::default() };
        }
        Ok(Self { arch: Arch::Arm64, memory_needed, loadable: Some(image.bytes), ..kernel })
    }
}
