//! The bytes around the records. Every number is a little-endian `u32`.
//!
//! ```text
//! file:   "TPROFVMM"  version  CRC-32 of the 12 bytes before it   chunk...
//! chunk:  kind        length   CRC-32 of kind, length and payload  payload
//! ```
//!
//! The file header has a checksum of its own so that a damaged version number does not pass for a
//! newer one.

pub const MAGIC: &[u8; 8] = b"TPROFVMM";
/// Raised only by a change that older readers would misread.
pub const VERSION: u32 = 2;
pub const FILE_HEADER_BYTES: usize = 16;
pub const CHUNK_HEADER_BYTES: usize = 12;
/// The kind of chunk that holds a `Batch`.
pub const BATCH: u32 = 1;

/// The header of a file of this `version`.
pub fn file_header(version: u32) -> Vec<u8> {
    let mut bytes = [MAGIC.as_slice(), &version.to_le_bytes()].concat();
    bytes.extend(crc32fast::hash(&bytes).to_le_bytes());
    bytes
}

/// The `index`th number of `header`, if it is that long.
pub fn word(header: &[u8], index: usize) -> Option<u32> {
    header.as_chunks().0.get(index).copied().map(u32::from_le_bytes)
}

/// What precedes a chunk's payload.
#[derive(Clone, Copy, PartialEq)]
pub struct ChunkHeader {
    pub kind: u32,
    pub length: u32,
    checksum: u32,
}

impl ChunkHeader {
    /// The header for `payload`, which is within the chunk limit.
    pub fn new(kind: u32, payload: &[u8]) -> Self {
        let length = u32::try_from(payload.len()).expect("the chunk limit is below 4 GiB");
        let mut crc = crc32fast::Hasher::new();
        crc.update(&kind.to_le_bytes());
        crc.update(&length.to_le_bytes());
        crc.update(payload);
        Self { kind, length, checksum: crc.finalize() }
    }

    /// `None` if `bytes` are too few.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        Some(Self { kind: word(bytes, 0)?, length: word(bytes, 1)?, checksum: word(bytes, 2)? })
    }

    /// This header and then `payload`.
    pub fn frame(self, payload: &[u8]) -> Vec<u8> {
        let words = [self.kind, self.length, self.checksum].map(u32::to_le_bytes);
        [words.as_flattened(), payload].concat()
    }
}
