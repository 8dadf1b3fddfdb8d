//! Appends batches to a profile.

use std::io::{self, Write};

use prost::{decode_length_delimiter, length_delimiter_len};

use crate::framing::{self, ChunkHeader};
use crate::{Batch, Validator, limits};

/// The Protocol Buffers tag of [`Batch::events`].
const EVENTS_TAG: usize = 2;

/// Writes a profile, one `write_all` to a chunk and with nothing held back. It checks each
/// batch as a [`Reader`](crate::Reader) will, so what it has written can always be read.
#[derive(Debug)]
pub struct Writer<W> {
    out: W,
    len: u64,
    validator: Validator,
    /// Records are numbered by position, so those after a missing batch would name the wrong ones.
    failed: bool,
}

impl<W: Write> Writer<W> {
    /// Writes the file's header.
    pub fn new(out: W) -> io::Result<Self> {
        let mut writer = Self { out, len: 0, validator: Validator::default(), failed: false };
        writer.append(&framing::file_header(framing::VERSION))?;
        Ok(writer)
    }

    /// Appends `batch`, as several batches if it passes [`limits::CHUNK_BYTES`].
    ///
    /// After an error the file is a profile that was cut short, and every later call fails.
    pub fn write(&mut self, batch: &Batch) -> io::Result<()> {
        if self.failed {
            return Err(io::Error::other("an earlier write to the profile failed"));
        }
        self.failed = true;
        self.validator.check(batch).map_err(|reason| {
            io::Error::new(io::ErrorKind::InvalidInput, format!("a batch is invalid: {reason}"))
        })?;
        let bytes = encode_with_end_last(batch);
        let mut rest = bytes.as_slice();
        while !rest.is_empty() {
            let (payload, later) = rest.split_at(first_chunk_len(rest)?);
            self.append(&ChunkHeader::new(framing::BATCH, payload).frame(payload))?;
            rest = later;
        }
        self.failed = false;
        Ok(())
    }

    /// The number of bytes written so far.
    #[expect(clippy::len_without_is_empty, reason = "there is always a header")]
    pub fn len(&self) -> u64 {
        self.len
    }

    fn append(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.out.write_all(bytes)?;
        self.len += bytes.len() as u64;
        self.out.flush()
    }
}

/// The end says that nothing is missing, so in a split batch it must follow higher tags too.
fn encode_with_end_last(batch: &Batch) -> Vec<u8> {
    if batch.end.is_none() {
        return batch.to_bytes();
    }
    let body = Batch { end: None, ..batch.clone() };
    let end = Batch { end: batch.end.clone(), ..Batch::default() };
    [body.to_bytes(), end.to_bytes()].concat()
}

/// How much of an encoded batch goes into its next chunk.
///
/// A batch is encoded as its records, each after a key and a length, in order of tag. Records refer
/// only to earlier ones, so a cut between any two leaves valid batches, unless it splits the
/// events: their list counts as a whole.
fn first_chunk_len(batch: &[u8]) -> io::Result<usize> {
    if batch.len() <= limits::CHUNK_BYTES {
        return Ok(batch.len());
    }
    let mut len = 0;
    loop {
        let mut record = &batch[len..];
        let key = decode_length_delimiter(&mut record)?;
        let body = decode_length_delimiter(&mut record)?;
        let next = len + length_delimiter_len(key) + length_delimiter_len(body) + body;
        if next <= limits::CHUNK_BYTES {
            len = next;
        } else if len > 0 && key >> 3 != EVENTS_TAG {
            return Ok(len);
        } else {
            let limit = limits::CHUNK_BYTES >> 20;
            let message = format!("a record of the profile passes the limit of {limit} MiB");
            return Err(io::Error::new(io::ErrorKind::InvalidInput, message));
        }
    }
}
