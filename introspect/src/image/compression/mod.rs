//! Decompresses kernels, initrds, modules and ELF sections, with limits that stop a bomb.

mod blocks;

use std::cell::Cell;
use std::io::{self, BufRead, Read};

use liblzma::bufread::XzDecoder;
use liblzma::stream::{Error as LzmaError, Stream};

use self::blocks::{Blocks, Lz4, Lzop};
use super::ImageError;
use super::budget::{ByteBudget, MAX_WINDOW};

/// Enough for the bss and the padding that a small kernel's payload holds as zeros.
const KERNEL_GRANT_MIB: u32 = 64;
/// Enough for an empty disk image that fills half of a guest's default memory.
const INITRD_GRANT_MIB: u32 = 256;
/// An LZMA decoder's limit counts its tables too. The next size of dictionary is half as large
/// again.
const MAX_LZMA_BYTES: u64 = (MAX_WINDOW + MAX_WINDOW / 8) as u64;
/// The crate passes zstd's errors on as text.
const ZSTD_WINDOW_ERROR: &str = "Frame requires too much memory for decoding";

/// A compression format.
#[derive(Clone, Copy, Debug)]
#[allow(missing_docs, reason = "each variant is its format's name")]
pub enum Compression {
    Gzip,
    /// Only in ELF sections, whose header names it.
    Zlib,
    Xz,
    Lzma,
    Zstd,
    /// The legacy frame, which is the one that Linux reads.
    Lz4,
    /// What `lz4` writes by default.
    Lz4Frame,
    Bzip2,
    Lzo,
}

/// Unpacks the streams of one file, which share a [`ByteBudget`].
pub(crate) struct Decompressor {
    grant_mib: u32,
    bytes_left: ByteBudget,
}

impl Compression {
    /// The format whose magic number `bytes` start with.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        match bytes {
            [0x1f, 0x8b, ..] => Some(Self::Gzip),
            [0xfd, b'7', b'z', b'X', b'Z', 0, ..] => Some(Self::Xz),
            [0x5d, 0, 0, ..] => Some(Self::Lzma),
            [0x28, 0xb5, 0x2f, 0xfd, ..] => Some(Self::Zstd),
            [0x02, 0x21, 0x4c, 0x18, ..] => Some(Self::Lz4),
            [0x04, 0x22, 0x4d, 0x18, ..] => Some(Self::Lz4Frame),
            [b'B', b'Z', b'h', ..] => Some(Self::Bzip2),
            [0x89, b'L', b'Z', b'O', ..] => Some(Self::Lzo),
            _ => None,
        }
    }

    /// The first `limit` bytes that `stream` decompresses to.
    pub fn decompress(self, stream: &[u8], limit: u64) -> io::Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.decode(Input(&Cell::new(stream)), |it| it.take(limit).read_to_end(&mut bytes))?;
        Ok(bytes)
    }

    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Gzip => "gzip",
            Self::Zlib => "zlib",
            Self::Xz => "xz",
            Self::Lzma => "lzma",
            Self::Zstd => "zstd",
            Self::Lz4 | Self::Lz4Frame => "lz4",
            Self::Bzip2 => "bzip2",
            Self::Lzo => "lzo",
        }
    }

    fn decode<T>(
        self,
        input: Input<'_, '_>,
        read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> io::Result<T> {
        match self {
            Self::Gzip => read(&mut flate2::bufread::GzDecoder::new(input)),
            Self::Zlib => read(&mut flate2::bufread::ZlibDecoder::new(input)),
            Self::Xz => {
                let stream = Stream::new_stream_decoder(MAX_LZMA_BYTES, 0)?;
                read(&mut Windowed(XzDecoder::new_stream(input, stream)))
            }
            Self::Lzma => {
                let stream = Stream::new_lzma_decoder(MAX_LZMA_BYTES)?;
                read(&mut Windowed(XzDecoder::new_stream(input, stream)))
            }
            Self::Zstd => {
                let mut decoder = zstd::Decoder::with_buffer(input)?.single_frame();
                decoder.window_log_max(MAX_WINDOW.ilog2())?;
                read(&mut Windowed(decoder))
            }
            Self::Lz4 => read(&mut Blocks::new(Lz4::new(input)?)),
            Self::Lz4Frame => read(&mut lz4_flex::frame::FrameDecoder::new(input.chain(Cut))),
            Self::Bzip2 => read(&mut bzip2::bufread::BzDecoder::new(input)),
            Self::Lzo => read(&mut Blocks::new(Lzop::new(input)?)),
        }
    }
}

/// Follows a stream whose decoder would take the end of its input for the stream's own.
struct Cut;

impl Read for Cut {
    fn read(&mut self, _: &mut [u8]) -> io::Result<usize> {
        Err(io::Error::other("it is cut short"))
    }
}

/// A decoder that may find, in any read, that its stream needs too large a window.
struct Windowed<R>(R);

impl<R: Read> Read for Windowed<R> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.0.read(into).map_err(|error| {
            let of_lzma = error.get_ref().and_then(|it| it.downcast_ref());
            match of_lzma == Some(&LzmaError::MemLimit) || error.to_string() == ZSTD_WINDOW_ERROR {
                true => io::Error::other(ImageError::WindowTooLarge),
                false => error,
            }
        })
    }
}

impl Decompressor {
    pub fn for_kernel() -> Self {
        Self::new(KERNEL_GRANT_MIB)
    }

    pub fn for_initrd() -> Self {
        Self::new(INITRD_GRANT_MIB)
    }

    fn new(grant_mib: u32) -> Self {
        Self { grant_mib, bytes_left: ByteBudget::new(u64::from(grant_mib) << 20) }
    }

    /// Lets `read` have the unpacked bytes. If it takes them all, `stream` is left at what follows.
    pub fn unpack<T>(
        &mut self,
        compression: Compression,
        stream: &mut &[u8],
        read: impl FnOnce(&mut dyn Read) -> io::Result<T>,
    ) -> Result<T, ImageError> {
        let (rest, unread) = (Cell::new(*stream), stream.len());
        let input = Input(&rest);
        let result = compression.decode(input, |decoder| {
            read(&mut BudgetedReader { decoder, input, unread, decompressor: self })
        });
        *stream = rest.get();
        result.map_err(|error| match error.downcast() {
            Ok(refusal) => refusal,
            Err(error) if error.kind() == io::ErrorKind::OutOfMemory => ImageError::OutOfMemory,
            Err(error) => ImageError::CorruptPayload {
                compression: compression.name(),
                cause: error.to_string().replace(char::is_control, " "),
            },
        })
    }

    /// Takes `unpacked` bytes from the budget, and adds what `packed` ones earn.
    pub fn charge(&mut self, packed: usize, unpacked: usize) -> Result<(), ImageError> {
        let left = self.bytes_left.earn(packed).spend(unpacked);
        self.bytes_left = left.ok_or(ImageError::Bomb { grant_mib: self.grant_mib })?;
        Ok(())
    }
}

/// Charges by the bytes that the decoder has taken, so that padding after a stream earns nothing.
struct BudgetedReader<'a, 'b> {
    decoder: &'a mut dyn Read,
    input: Input<'a, 'b>,
    unread: usize,
    decompressor: &'a mut Decompressor,
}

impl Read for BudgetedReader<'_, '_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        const STEP: usize = 1 << 20;
        let length = into.len().min(STEP);
        let unpacked = self.decoder.read(&mut into[..length])?;
        let packed = self.unread - self.input.rest().len();
        self.unread -= packed;
        self.decompressor.charge(packed, unpacked).map_err(io::Error::other)?;
        Ok(unpacked)
    }
}

/// The packed bytes that are left, which can be counted while a decoder has them.
#[derive(Clone, Copy)]
struct Input<'a, 'b>(&'a Cell<&'b [u8]>);

impl<'b> Input<'_, 'b> {
    pub fn rest(self) -> &'b [u8] {
        self.0.get()
    }

    pub fn bytes(self, length: usize) -> io::Result<&'b [u8]> {
        let (bytes, rest) =
            self.rest().split_at_checked(length).ok_or(io::ErrorKind::UnexpectedEof)?;
        self.0.set(rest);
        Ok(bytes)
    }

    pub fn array<const N: usize>(mut self) -> io::Result<[u8; N]> {
        let mut bytes = [0; N];
        self.read_exact(&mut bytes)?;
        Ok(bytes)
    }
}

impl Read for Input<'_, '_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        let length = self.rest().read(into)?;
        self.consume(length);
        Ok(length)
    }
}

impl BufRead for Input<'_, '_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        Ok(self.rest())
    }

    fn consume(&mut self, length: usize) {
        self.0.set(self.rest().get(length..).unwrap_or_default());
    }
}
