//! The 32-bit Arm zImage (arch/arm/boot/compressed/vmlinux.lds.S).
//!
//! It unpacks itself, and is opened here only for its names. A table near its start tells where the
//! payload ends and how far into RAM the kernel goes. Nothing tells where the payload starts, so
//! each place that looks like the start of a compressed stream is tried.

use std::io::Read;

use crate::Arch;
use crate::bytes::u32_at;
use crate::image::error::check_length;
use crate::image::flat::Flat;
use crate::image::payload::MAX_UNPACKED;
use crate::image::{Compression, Decompressor, ImageError};
use crate::symbols::SymbolBudget;

const MAGIC: usize = 0x24;
const START: usize = 0x28;
const END: usize = 0x2c;
const BYTE_ORDER: usize = 0x30;
const TABLE_MAGIC: usize = 0x34;
const TABLE: usize = 0x38;

const ZIMAGE: u32 = 0x016f_2818;
const BIG_ENDIAN: u32 = 0x0102_0304;
const HAS_TABLE: u32 = 0x4545_4545;
const SIZES_TAG: u32 = 0x5a53_4c4b;
/// An older table ends before the text offset.
const SIZES_WORDS: u32 = 6;

/// The decompressor, with its EFI stub, has under 100 KiB.
const MAX_PAYLOAD_START: usize = 1 << 20;
/// The decompressor holds its own magic number, and chance adds a few.
const MAX_CANDIDATES: usize = 8;
/// For the decompressor's heap and stack.
const WORKING_ROOM: u64 = 1 << 20;
/// The choices of `CONFIG_PAGE_OFFSET`, the usual one first.
const PAGE_OFFSETS: [u64; 4] = [0xc000_0000, 0x8000_0000, 0xb000_0000, 0x4000_0000];

pub(super) fn has_magic(file: &[u8]) -> bool {
    u32_at(file, MAGIC).is_some_and(|magic| [ZIMAGE, ZIMAGE.swap_bytes()].contains(&magic))
}

pub(super) struct ZImage {
    /// `None` if it has no table of sizes or no kallsyms, or is packed in an unknown way.
    pub linux: Option<Flat>,
    pub memory_needed: u64,
}

impl ZImage {
    pub fn parse(file: &[u8], budget: SymbolBudget) -> Result<Self, ImageError> {
        let word = |at| u32_at(file, at).unwrap_or(0);
        if word(MAGIC) != ZIMAGE || word(BYTE_ORDER) == BIG_ENDIAN {
            return Err(ImageError::BigEndian);
        }
        check_length(file, word(END).saturating_sub(word(START)).into())?;
        let size = file.len() as u64;
        let Some(sizes) = Sizes::read(file) else {
            return Ok(Self { linux: None, memory_needed: size + WORKING_ROOM });
        };
        if sizes.unpacked > MAX_UNPACKED {
            return Err(ImageError::PayloadTooLarge(sizes.unpacked));
        }
        let in_memory = u64::from(sizes.unpacked) + sizes.bss;
        let linux = unpack(file, sizes.unpacked)?.and_then(|bytes| {
            let starts = PAGE_OFFSETS.into_iter().map(|base| base + sizes.text_offset);
            let mut tries =
                starts.map(|at| Flat::new(Arch::Arm, bytes.clone(), at, in_memory, budget));
            tries.find(|linux| !matches!(linux, Ok(Flat { kallsyms: None, .. })))
        });
        let linux = linux.transpose()?;
        // The decompressor moves itself to just past the unpacked kernel.
        Ok(Self { linux, memory_needed: sizes.text_offset + in_memory + size + WORKING_ROOM })
    }
}

struct Sizes {
    unpacked: u32,
    bss: u64,
    text_offset: u64,
}

impl Sizes {
    fn read(file: &[u8]) -> Option<Self> {
        (u32_at(file, TABLE_MAGIC)? == HAS_TABLE).then_some(())?;
        let table = u32_at(file, TABLE)? as usize;
        let word = |number: usize| u32_at(file, table + 4 * number);
        (word(0)? >= SIZES_WORDS && word(1)? == SIZES_TAG).then_some(())?;
        let unpacked = u32_at(file, word(2)? as usize)?;
        Some(Self { unpacked, bss: word(3)?.into(), text_offset: word(4)?.into() })
    }
}

/// The first stream in `file` that gives `length` bytes.
fn unpack(file: &[u8], length: u32) -> Result<Option<Vec<u8>>, ImageError> {
    Decompressor::for_kernel().charge(file.len(), length as usize)?;
    let streams = (0..MAX_PAYLOAD_START).map_while(|at| file.get(at..));
    let candidates = streams.filter_map(|stream| Some((Compression::of(stream)?, stream)));
    let mut decompressor = Decompressor::for_kernel();
    for (compression, mut stream) in candidates.take(MAX_CANDIDATES) {
        let mut bytes = Vec::new();
        let read = |decoder: &mut dyn Read| decoder.take(length.into()).read_to_end(&mut bytes);
        match decompressor.unpack(compression, &mut stream, read) {
            Ok(found) if found == length as usize => return Ok(Some(bytes)),
            Err(refusal @ ImageError::Bomb { .. }) => return Err(refusal),
            // Bytes that only look like a stream may be wrong in any other way.
            _ => {}
        }
    }
    Ok(None)
}
