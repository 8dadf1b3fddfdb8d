//! Unpacks the payload of a bzImage.
//!
//! The payload is the output of an ordinary compressor followed by the unpacked length in four
//! little-endian bytes; gzip's own trailer already ends that way. The length lets a bomb be refused
//! unopened, and a stream that outgrows it be stopped.

use std::io::{self, Read};

use super::ImageError;
use super::blocks::{Blocks, Lz4, Lzop};
use crate::elf;

pub(super) const MAX_UNPACKED: u32 = 1 << 30;
/// Kernels are packed with dictionaries of up to 128 MiB.
const MAX_DECODER_KIB: u32 = 256 << 10;

#[derive(Clone, Copy, Debug)]
pub(crate) enum Compression {
    Gzip,
    Xz,
    Lzma,
    Zstd,
    Lz4,
    Bzip2,
    Lzo,
}

impl Compression {
    pub fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x5d, 0, 0, ..] => Some(Self::Lzma),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            [0x02, 0x21, 0x4c, 0x18, ..] => Some(Self::Lz4),
            [b'B', b'Z', b'h', ..] => Some(Self::Bzip2),
            [0x89, b'L', b'Z', b'O', ..] => Some(Self::Lzo),
            _ => None,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Xz => "xz",
            Self::Lzma => "lzma",
            Self::Zstd => "zstd",
            Self::Lz4 => "lz4",
            Self::Bzip2 => "bzip2",
            Self::Lzo => "lzo",
        }
    }

    pub(super) fn corrupt(self, error: &io::Error) -> ImageError {
        let cause = error.to_string().replace('\n', " ");
        ImageError::CorruptPayload { compression: self.name(), cause }
    }

    /// Lets `read` have the unpacked bytes. If it takes them all, `stream` is left at what follows.
    pub fn decode<T>(
        self,
        stream: &mut &[u8],
        read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> io::Result<T> {
        match self {
            Self::Gzip => read(&mut flate2::bufread::GzDecoder::new(stream)),
            Self::Xz => {
                read(&mut lzma_rust2::XzReader::new_mem_limit(stream, false, MAX_DECODER_KIB))
            }
            Self::Lzma => {
                let mut reader =
                    lzma_rust2::LzmaReader::new_mem_limit(*stream, MAX_DECODER_KIB, None)?;
                let result = read(&mut reader)?;
                // The decoder reads ahead.
                let (unread, unused) = reader.into_parts();
                *stream = &stream[stream.len().saturating_sub(unread.len() + unused.len())..];
                Ok(result)
            }
            Self::Zstd => {
                let mut reader =
                    ruzstd::decoding::StreamingDecoder::new(stream).map_err(io::Error::other)?;
                let result = read(&mut reader)?;
                // The decoder computes the checksum but leaves the comparison to its caller.
                let frame = reader.into_frame_decoder();
                match frame.get_checksum_from_data() {
                    stored @ Some(_) if stored != frame.get_calculated_checksum() => {
                        Err(io::Error::other("wrong checksum"))
                    }
                    _ => Ok(result),
                }
            }
            Self::Lz4 => read(&mut Blocks::new(Lz4::new(stream)?)),
            Self::Bzip2 => read(&mut bzip2::bufread::BzDecoder::new(stream)),
            Self::Lzo => read(&mut Blocks::new(Lzop::new(stream)?)),
        }
    }
}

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
    let elf = compression.decode(&mut stream, |decoder| read_elf(decoder, length));
    elf.map(Some).map_err(|error| compression.corrupt(&error))
}

fn read_elf(mut decoder: impl Read, length: u32) -> io::Result<Vec<u8>> {
    let mut bytes = vec![0; elf::MAGIC.len()];
    decoder.read_exact(&mut bytes)?;
    if bytes != elf::MAGIC {
        return Err(io::Error::other("it holds no ELF"));
    }
    bytes.try_reserve_exact(length as usize)?;
    // Asking for more than is due makes the decoder reach its checksum, or shows an excess.
    decoder.take(length.into()).read_to_end(&mut bytes)?;
    if bytes.len() != length as usize {
        return Err(io::Error::other(format!("it is not the {length} bytes that it claims")));
    }
    Ok(bytes)
}
