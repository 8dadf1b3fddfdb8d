//! A unified kernel image (the UAPI Group's "UKI" specification).
//!
//! It is an EFI program, the stub, with Linux, its initrd and its command line as sections. There
//! is no firmware here to run the stub, so the sections are taken out.

use super::error::check_length;
use super::{ImageError, is_arm_image, is_bzimage, pe};
use crate::bytes::{c_string, slice_at};

/// The parts of a UKI. Those that it lacks are empty.
#[derive(Debug)]
pub struct Uki<'a> {
    /// A bzImage, an arm64 Image or a zImage.
    pub linux: &'a [u8],
    /// Its initrd.
    pub initrd: &'a [u8],
    /// Its command line, up to any NUL.
    pub command_line: &'a [u8],
}

/// Whether `file`, of which the first few KiB are enough, claims to be a UKI.
pub(crate) fn is_uki(file: &[u8]) -> bool {
    file.starts_with(b"MZ") && pe::sections(file).any(|it| it.name == b".linux")
}

impl<'a> Uki<'a> {
    /// `None` if `file` is something else. Of several profiles, this is the first.
    pub fn parse(file: &'a [u8]) -> Result<Option<Self>, ImageError> {
        if !is_uki(file) {
            return Ok(None);
        }
        let (mut uki, mut profiles) = (Self { linux: &[], initrd: &[], command_line: &[] }, 0);
        // Each `.profile` starts a group of sections that override those before the first.
        for section in pe::sections(file) {
            let part = match section.name {
                b".linux" => &mut uki.linux,
                b".initrd" => &mut uki.initrd,
                b".cmdline" => &mut uki.command_line,
                b".profile" if profiles > 0 => break,
                b".profile" => {
                    profiles += 1;
                    continue;
                }
                _ => continue,
            };
            let size = section.size_in_memory.min(section.size_in_file);
            check_length(file, section.offset + size)?;
            *part = slice_at(file, section.offset, size).unwrap_or_default();
        }
        if !(is_bzimage(uki.linux) || is_arm_image(uki.linux)) || is_uki(uki.linux) {
            return Err(ImageError::NotAKernel("a UKI with no x86-64 or Arm Linux in it"));
        }
        Ok(Some(Self { command_line: c_string(uki.command_line, usize::MAX), ..uki }))
    }
}
