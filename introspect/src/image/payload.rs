//! Unpacks the payload of a bzImage.
//!
//! The payload is the output of an ordinary compressor followed by the unpacked length in four
//! little-endian bytes; gzip's own trailer already ends that way. A length that is too large is
//! refused before decompression, and a stream that outgrows its length is stopped.

use std::io::{self, Read};

use super::ImageError;
use super::compression::{Compression, Decompressor};
use crate::image::elf;

pub(super) const MAX_UNPACKED: u32 = 1 << 30;
/// The most memory that is reserved in advance for the length that a payload claims.
const MAX_RESERVED: u32 = 256 << 20;

/// A payload that is packed in a way that we know.
pub(super) struct Packed<'a> {
    compression: Compression,
    stream: &'a [u8],
    /// What it claims to unpack to.
    length: u32,
}

impl<'a> Packed<'a> {
    pub fn recognise(payload: &'a [u8]) -> Result<Option<Self>, ImageError> {
        let (Some(compression), Some((stream, &length))) =
            (Compression::of(payload), payload.split_last_chunk())
        else {
            return Ok(None);
        };
        let length = u32::from_le_bytes(length);
        if length > MAX_UNPACKED {
            return Err(ImageError::PayloadTooLarge(length));
        }
        Decompressor::for_kernel().charge(payload.len(), length as usize)?;
        let stream = if matches!(compression, Compression::Gzip) { payload } else { stream };
        Ok(Some(Self { compression, stream, length }))
    }
}

/// The ELF in `payload`, or `None` if it is packed in a way that we do not know.
pub(super) fn unpack(payload: &[u8]) -> Result<Option<Vec<u8>>, ImageError> {
    if payload.starts_with(elf::MAGIC) {
        return Ok(Some(payload.to_vec()));
    }
    let Some(Packed { compression, mut stream, length }) = Packed::recognise(payload)? else {
        return Ok(None);
    };
    Decompressor::for_kernel()
        .unpack(compression, &mut stream, |decoder| read_elf(decoder, length))
        .map(Some)
}

fn read_elf(mut decoder: impl Read, length: u32) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; elf::MAGIC.len()];
    decoder.read_exact(&mut bytes)?;
    if bytes != elf::MAGIC {
        return Err(io::Error::other("it holds no ELF"));
    }
    bytes.try_reserve_exact(length.min(MAX_RESERVED) as usize)?;
    // Asking for more than is due makes the decoder reach its checksum, or shows an excess.
    decoder.take(length.into()).read_to_end(&mut bytes)?;
    if bytes.len() != length as usize {
        return Err(io::Error::other(format!("it is not the {length} bytes that it claims")));
    }
    Ok(bytes)
}
