//! The setup header of a bzImage (Documentation/arch/x86/boot.rst).
//!
//! A bzImage is a few sectors of real-mode setup code, with the header in the first two, and then
//! the protected-mode part: a decompressor wrapped around the payload, which is the kernel's ELF.

use super::ImageError;
use crate::bytes::{has, slice_at, u16_at, u32_at, u64_at};

const SETUP_SECTS: usize = 0x1f1;
const SYSSIZE: usize = 0x1f4;
const HEADER: usize = 0x202;
const VERSION: usize = 0x206;
const KERNEL_VERSION: usize = 0x20e;
const KERNEL_ALIGNMENT: usize = 0x230;
const RELOCATABLE_KERNEL: usize = 0x234;
const XLOADFLAGS: usize = 0x236;
const PAYLOAD_OFFSET: usize = 0x248;
const PAYLOAD_LENGTH: usize = 0x24c;
const PREF_ADDRESS: usize = 0x258;
const INIT_SIZE: usize = 0x260;
pub(super) const HEADER_END: usize = 0x264;

const SECTOR: u64 = 512;
/// The first protocol that has `xloadflags`.
const PROTOCOL_2_12: u16 = 0x020c;
const XLF_KERNEL_64: u16 = 1 << 0;

pub(crate) fn is_bzimage(file: &[u8]) -> bool {
    has(file, HEADER, b"HdrS")
}

pub(super) struct BzImage<'a> {
    /// The sectors that hold the header.
    pub setup: &'a [u8],
    pub protocol: u16,
    pub payload: &'a [u8],
    pub preferred_address: u64,
    pub alignment: u64,
    pub relocatable: bool,
    pub memory_needed: u64,
    /// The bytes from the start of the version string, if there is one.
    pub version: Option<&'a [u8]>,
}

impl<'a> BzImage<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, ImageError> {
        let size = file.len() as u64;
        let truncated = |expected| ImageError::Truncated { size, expected };
        let no_header = || truncated(HEADER_END as u64);
        let byte = |at: usize| file.get(at).copied().ok_or_else(no_header);
        let half = |at| u16_at(file, at).ok_or_else(no_header);
        let word = |at| u32_at(file, at).map(u64::from).ok_or_else(no_header);

        if half(VERSION)? < PROTOCOL_2_12 || half(XLOADFLAGS)? & XLF_KERNEL_64 == 0 {
            return Err(ImageError::Not64Bit);
        }
        let setup_sectors = match byte(SETUP_SECTS)? {
            0 => 4,
            sectors => u64::from(sectors),
        };
        let protected_mode = (1 + setup_sectors) * SECTOR;
        // `syssize` is rounded up to 16 bytes.
        let expected = protected_mode + 16 * word(SYSSIZE)?;
        if size.next_multiple_of(16) < expected {
            return Err(truncated(expected));
        }
        let (start, length) = (protected_mode + word(PAYLOAD_OFFSET)?, word(PAYLOAD_LENGTH)?);
        let preferred = u64_at(file, PREF_ADDRESS).ok_or_else(no_header)?;
        Ok(Self {
            setup: slice_at(file, 0, 2 * SECTOR).ok_or_else(no_header)?,
            protocol: half(VERSION)?,
            preferred_address: preferred,
            alignment: word(KERNEL_ALIGNMENT)?,
            payload: slice_at(file, start, length).ok_or(truncated(start + length))?,
            relocatable: byte(RELOCATABLE_KERNEL)? != 0,
            memory_needed: preferred.saturating_add(word(INIT_SIZE)?),
            version: match half(KERNEL_VERSION)? {
                0 => None,
                offset => file.get(0x200 + usize::from(offset)..),
            },
        })
    }
}
