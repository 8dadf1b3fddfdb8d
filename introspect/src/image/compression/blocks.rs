//! The two containers that the decompression crates leave to us: lz4's legacy frame and lzop's
//! file. Each is a header and a series of blocks that are compressed on their own.

use std::io::{self, Cursor, Read};

use super::Input;
use crate::bytes::u32_at;

/// A series of compressed blocks.
pub(super) trait Container {
    /// Unpacks the next block into `buffer`, which it may grow, and gives the block's length.
    /// Zero is the end.
    fn next_block(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize>;
}

/// Reads a container as one stream.
pub(super) struct Blocks<C> {
    container: C,
    block: io::Take<Cursor<Vec<u8>>>,
}

impl<C> Blocks<C> {
    pub fn new(container: C) -> Self {
        Self { container, block: Cursor::new(Vec::new()).take(0) }
    }
}

impl<C: Container> Read for Blocks<C> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.block.limit() == 0 {
            let length = self.container.next_block(self.block.get_mut().get_mut())?;
            self.block.get_mut().set_position(0);
            self.block.set_limit(length as u64);
        }
        self.block.read(into)
    }
}

/// The legacy frame of lz4 (doc/lz4_Frame_format.md): each block follows its packed length.
/// Nothing marks its end but a length that no block can have.
pub(super) struct Lz4<'a, 'b>(Input<'a, 'b>);

impl<'a, 'b> Lz4<'a, 'b> {
    const MAGIC_SIZE: usize = 4;
    const BLOCK_SIZE: usize = 8 << 20;
    const MAX_PACKED_SIZE: usize = Self::BLOCK_SIZE + Self::BLOCK_SIZE / 255 + 16;

    pub fn new(stream: Input<'a, 'b>) -> io::Result<Self> {
        stream.bytes(Self::MAGIC_SIZE)?;
        Ok(Self(stream))
    }
}

impl Container for Lz4<'_, '_> {
    fn next_block(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let length = u32_at(self.0.rest(), 0).unwrap_or(0) as usize;
        if !(1..=Self::MAX_PACKED_SIZE).contains(&length) {
            return Ok(0);
        }
        self.0.bytes(size_of::<u32>())?;
        let packed = self.0.bytes(length)?;
        buffer.resize(Self::BLOCK_SIZE, 0);
        lz4_flex::block::decompress_into(packed, buffer).map_err(io::Error::other)
    }
}

/// The file format of lzop 0.94 and later. Like Linux's decompressor, we skip its checksums.
pub(super) struct Lzop<'a, 'b> {
    rest: Input<'a, 'b>,
    flags: u32,
}

impl<'a, 'b> Lzop<'a, 'b> {
    /// The flags that each add a checksum of a block's unpacked bytes: Adler-32 and CRC-32.
    const UNPACKED_CHECKSUMS: u32 = 0x001 | 0x100;
    /// The same for its packed bytes, if packing made it smaller.
    const PACKED_CHECKSUMS: u32 = 0x002 | 0x200;
    const HAS_FILTER: u32 = 0x800;
    const MAX_BLOCK_SIZE: usize = 64 << 20;

    pub fn new(rest: Input<'a, 'b>) -> io::Result<Self> {
        // The magic number, three versions, the method and the level.
        rest.bytes(9 + 3 * 2 + 1 + 1)?;
        let flags = u32::from_be_bytes(rest.array()?);
        if flags & Self::HAS_FILTER != 0 {
            return Err(io::Error::other("it uses a filter, which Linux cannot undo"));
        }
        // The file's mode and time, then its name and the header's checksum.
        rest.bytes(4 + 8)?;
        let [name_length] = rest.array()?;
        rest.bytes(usize::from(name_length) + 4)?;
        Ok(Self { rest, flags })
    }

    fn take_length(&mut self) -> io::Result<usize> {
        match u32::from_be_bytes(self.rest.array()?) as usize {
            length @ ..=Self::MAX_BLOCK_SIZE => Ok(length),
            _ => Err(io::Error::other("a block is too large")),
        }
    }
}

impl Container for Lzop<'_, '_> {
    fn next_block(&mut self, buffer: &mut Vec<u8>) -> io::Result<usize> {
        let length = self.take_length()?;
        if length == 0 {
            return Ok(0);
        }
        let packed_length = self.take_length()?;
        let stored = packed_length == length;
        let checksums = Self::UNPACKED_CHECKSUMS | if stored { 0 } else { Self::PACKED_CHECKSUMS };
        self.rest.bytes(4 * (self.flags & checksums).count_ones() as usize)?;
        let packed = self.rest.bytes(packed_length)?;
        buffer.resize(length, 0);
        if stored {
            buffer.copy_from_slice(packed);
        } else if lzokay::decompress::decompress(packed, buffer).ok() != Some(length) {
            return Err(io::Error::other("a block does not unpack"));
        }
        Ok(length)
    }
}
