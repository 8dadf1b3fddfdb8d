//! The arm64 `Image` (Documentation/arch/arm64/booting.rst), in each of its wrappings.
//!
//! It has no decompressor of its own. A packed one is either the plain output of a compressor, or
//! the same behind the header of an EFI program that unpacks it ("zboot").

use std::io::{self, Read};

use crate::Arch;
use crate::bytes::{has, slice_at, u32_at, u64_at};
use crate::image::elf::{Elf, MAX_SEGMENTS, malformed};
use crate::image::error::check_length;
use crate::image::payload::MAX_UNPACKED;
use crate::image::{Compression, Decompressor, ImageError, packed, pe};

const TEXT_OFFSET: usize = 0x08;
const IMAGE_SIZE: usize = 0x10;
const FLAGS: usize = 0x18;
const MAGIC: usize = 0x38;
const HEADER_SIZE: usize = 0x40;
const FLAG_BIG_ENDIAN: u64 = 1 << 0;

const ZBOOT_PAYLOAD_OFFSET: usize = 8;
const ZBOOT_PAYLOAD_SIZE: usize = 12;

pub(super) struct Image {
    pub bytes: Vec<u8>,
    /// How far past a 2 MiB boundary it is loaded.
    pub text_offset: u64,
    /// Its length in memory, with the bss.
    pub size: u64,
}

/// Whether `file` starts as an Image does, in any wrapping.
pub(super) fn is_in(file: &[u8]) -> bool {
    has_magic(file) || is_zboot(file) || packed_header(file).is_ok_and(|it| it.is_some())
}

fn has_magic(bytes: &[u8]) -> bool {
    has(bytes, MAGIC, b"ARM\x64")
}

fn is_zboot(file: &[u8]) -> bool {
    file.starts_with(b"MZ") && has(file, 4, b"zimg")
}

/// The compression of `stream`, and the header of the Image in it.
fn packed_header(stream: &[u8]) -> Result<Option<(Compression, Vec<u8>)>, ImageError> {
    let header = packed::head(stream, HEADER_SIZE as u64)?;
    Ok(Compression::of(stream).zip(Some(header).filter(|it| has_magic(it))))
}

impl Image {
    pub fn unpack(file: &[u8]) -> Result<Self, ImageError> {
        let truncated = |expected| ImageError::Truncated { size: file.len() as u64, expected };
        if has_magic(file) {
            check_length(file, length_by_pe_header(file).unwrap_or(0).max(HEADER_SIZE as u64))?;
            return Self::new(file.to_vec());
        }
        let mut stream = file;
        if is_zboot(file) {
            let word = |at| u32_at(file, at).map(u64::from).ok_or(truncated(HEADER_SIZE as u64));
            let (start, length) = (word(ZBOOT_PAYLOAD_OFFSET)?, word(ZBOOT_PAYLOAD_SIZE)?);
            stream = slice_at(file, start, length).ok_or(truncated(start + length))?;
        }
        let (compression, header) = packed_header(stream)?.ok_or(ImageError::OtherArchitecture(
            "another architecture (it is an EFI zboot image with no arm64 kernel in it)",
        ))?;
        // No file is longer than the memory that it asks for.
        let limit = Self::new(header)?.size;
        let bytes = Decompressor::for_kernel().unpack(compression, &mut stream, |decoder| {
            let mut bytes = Vec::new();
            match decoder.take(limit + 1).read_to_end(&mut bytes)? as u64 {
                length if length > limit => Err(io::Error::other("it outgrows its header's size")),
                _ => Ok(bytes),
            }
        });
        Self::new(bytes?)
    }

    /// Lays a `vmlinux` out in memory, as its build does to make the Image. Its file has `length`
    /// bytes.
    pub fn flatten(elf: &Elf<'_>, length: usize) -> Result<Self, ImageError> {
        if elf.arch() == Arch::Arm {
            return Err(ImageError::ArmVmlinux);
        }
        let segments = elf.segments()?;
        let start = segments.iter().map(|segment| segment.span.start).min().unwrap_or(0);
        let too_wide = || malformed("it has over 32 segments, or they span over 1 GiB");
        let mut bytes = Vec::new();
        for (number, segment) in segments.iter().enumerate() {
            if number == MAX_SEGMENTS || segment.span.end - start > MAX_UNPACKED.into() {
                return Err(too_wide());
            }
            let at = usize::try_from(segment.span.start - start).map_err(|_| too_wide())?;
            Decompressor::for_kernel().charge(length, at)?;
            bytes.resize(bytes.len().max(at + segment.bytes.len()), 0);
            bytes[at..][..segment.bytes.len()].copy_from_slice(segment.bytes);
        }
        match has_magic(&bytes) {
            true => Self::new(bytes),
            false => Err(malformed("it does not start with the header of an Image")),
        }
    }

    fn new(bytes: Vec<u8>) -> Result<Self, ImageError> {
        let field = |at| u64_at(&bytes, at).unwrap_or(0);
        if field(FLAGS) & FLAG_BIG_ENDIAN != 0 {
            return Err(ImageError::BigEndian);
        }
        let (text_offset, size) = (field(TEXT_OFFSET), field(IMAGE_SIZE).max(bytes.len() as u64));
        if size > MAX_UNPACKED.into() {
            return Err(ImageError::PayloadTooLarge(size.try_into().unwrap_or(u32::MAX)));
        }
        Ok(Self { bytes, text_offset, size })
    }
}

/// Where the last section of an Image with an EFI stub ends. Nothing else tells the file's length.
fn length_by_pe_header(file: &[u8]) -> Option<u64> {
    pe::sections(file).last().map(|last| last.offset + last.size_in_file)
}
