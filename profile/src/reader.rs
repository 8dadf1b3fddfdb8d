//! Reads a profile that may be cut short, damaged or hostile.
//!
//! Accidents (a killed run, a bad disk) show as a short chunk or a wrong checksum: reading stops
//! there, and [`Reader::ending`] says so. It never picks up again further on, because records are
//! numbered by position. A chunk with a right checksum and wrong contents is no accident, and is an
//! error.

use std::io::{self, Read};

use crate::framing::{self, CHUNK_HEADER_BYTES, ChunkHeader, FILE_HEADER_BYTES, MAGIC, VERSION};
use crate::{Batch, InvalidBatch, Validator, limits};

/// How a perf.data begins, in either byte order.
const PERF_MAGICS: [&[u8]; 2] = [b"PERFILE2", b"2ELIFREP"];

/// Why a file cannot be read as a profile.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum ReadError {
    /// Reading failed.
    #[error(transparent)]
    Io(#[from] io::Error),
    /// The file has no bytes.
    #[error("the file is empty; record a profile with `tprof-vmm monitor`")]
    Empty,
    /// The file is Linux perf's.
    #[error("this is a perf.data, not a tprof-vmm profile; open it with `perf report`")]
    PerfData,
    /// The file is something else.
    #[error("this is not a tprof-vmm profile; record one with `tprof-vmm monitor`")]
    NotAProfile,
    /// The file is of a later format.
    #[error("the profile has format {0} and this release reads up to {VERSION}; upgrade tprof-vmm")]
    NewerVersion(u32),
    /// The file ends within its header.
    #[error("the profile is cut short before its first record; copy or record it again")]
    CutShort,
    /// The damage comes before the first batch.
    #[error("the profile is damaged before its first record; copy or record it again")]
    Damaged,
    /// An intact chunk holds a batch that breaks the format's rules.
    #[error("the profile's chunk at byte {offset} is invalid: {reason}")]
    Invalid {
        /// Where the chunk starts.
        offset: u64,
        /// The rule that it breaks.
        reason: InvalidBatch,
    },
}

/// How a file ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Ending {
    /// With the end of the run.
    Complete,
    /// Before the end of the run, or within a chunk.
    CutShort,
    /// At a chunk whose checksum is wrong or whose length is past the limit.
    Damaged {
        /// Where that chunk starts.
        offset: u64,
    },
}

/// Reads a profile batch by batch, holding one chunk at a time.
#[derive(Debug)]
pub struct Reader<R> {
    input: R,
    /// Where the next chunk starts.
    offset: u64,
    buffer: Vec<u8>,
    validator: Validator,
    saw_batch: bool,
    ending: Ending,
    stopped: bool,
}

impl<R: Read> Reader<R> {
    /// Reads and checks the file's header.
    pub fn new(input: R) -> Result<Self, ReadError> {
        let mut reader = Self {
            input,
            offset: FILE_HEADER_BYTES as u64,
            buffer: Vec::new(),
            validator: Validator::default(),
            saw_batch: false,
            ending: Ending::CutShort,
            stopped: false,
        };
        check_header(reader.read_up_to(FILE_HEADER_BYTES)?)?;
        Ok(reader)
    }

    /// The next batch, which has passed a [`Validator`]: every number in it that refers to a record
    /// is in range. `None` after the last intact one, or after an error.
    pub fn next_batch(&mut self) -> Result<Option<Batch>, ReadError> {
        if self.stopped {
            return Ok(None);
        }
        let batch = self.read_batch();
        self.stopped = !matches!(batch, Ok(Some(_)));
        batch
    }

    /// How the file ends, once [`Reader::next_batch`] has given `None`.
    pub fn ending(&self) -> Ending {
        self.ending
    }

    /// The validator, ready for the batch that would follow those read.
    pub fn into_validator(self) -> Validator {
        self.validator
    }

    fn read_batch(&mut self) -> Result<Option<Batch>, ReadError> {
        loop {
            let offset = self.offset;
            let Some(kind) = self.read_chunk()? else { return Ok(None) };
            if kind != framing::BATCH {
                continue;
            }
            let invalid = |reason| ReadError::Invalid { offset, reason };
            let batch = Batch::from_bytes(&self.buffer).map_err(invalid)?;
            self.validator.check(&batch).map_err(invalid)?;
            self.saw_batch = true;
            if batch.end.is_some() {
                self.ending = Ending::Complete;
            }
            return Ok(Some(batch));
        }
    }

    /// Gives the next chunk's kind and leaves its payload in the buffer, if it is intact.
    fn read_chunk(&mut self) -> Result<Option<u32>, ReadError> {
        let bytes = self.read_up_to(CHUNK_HEADER_BYTES)?;
        if bytes.is_empty() {
            return Ok(None);
        }
        let Some(header) = ChunkHeader::parse(bytes) else { return self.cut_short() };
        let length = header.length as usize;
        if length > limits::CHUNK_BYTES {
            return self.damaged();
        }
        let payload = self.read_up_to(length)?;
        if payload.len() < length {
            return self.cut_short();
        }
        if header != ChunkHeader::new(header.kind, payload) {
            return self.damaged();
        }
        self.offset += (CHUNK_HEADER_BYTES + length) as u64;
        Ok(Some(header.kind))
    }

    fn cut_short(&mut self) -> Result<Option<u32>, ReadError> {
        self.ending = Ending::CutShort;
        Ok(None)
    }

    fn damaged(&mut self) -> Result<Option<u32>, ReadError> {
        self.ending = Ending::Damaged { offset: self.offset };
        if self.saw_batch { Ok(None) } else { Err(ReadError::Damaged) }
    }

    fn read_up_to(&mut self, len: usize) -> io::Result<&[u8]> {
        self.buffer.clear();
        self.input.by_ref().take(len as u64).read_to_end(&mut self.buffer)?;
        Ok(&self.buffer)
    }
}

fn check_header(header: &[u8]) -> Result<(), ReadError> {
    if header.is_empty() {
        return Err(ReadError::Empty);
    }
    if PERF_MAGICS.iter().any(|magic| header.starts_with(magic)) {
        return Err(ReadError::PerfData);
    }
    if !header.starts_with(MAGIC) && !MAGIC.starts_with(header) {
        return Err(ReadError::NotAProfile);
    }
    let (Some(version), FILE_HEADER_BYTES) = (framing::word(header, 2), header.len()) else {
        return Err(ReadError::CutShort);
    };
    match version {
        _ if header != framing::file_header(version) => Err(ReadError::Damaged),
        0 => Err(ReadError::NotAProfile),
        1..=VERSION => Ok(()),
        newer => Err(ReadError::NewerVersion(newer)),
    }
}
