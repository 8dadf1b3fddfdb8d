//! The profile file of tprof-vmm: its records, writer and reader.
//!
//! A file is a header and then checksummed chunks, each holding one [`Batch`]. Chunks are only
//! ever appended, and a batch refers only to what came before it, so whatever precedes a cut or a
//! bad byte is still a true profile of the start of the run.
//!
//! ```
//! use tprof_profile::{Batch, End, Ending, Reader, Writer};
//!
//! let mut batch = Batch::default();
//! batch.end = Some(End::new(0, "the guest powered off"));
//! let mut file = Vec::new();
//! Writer::new(&mut file)?.write(&batch)?;
//!
//! let mut reader = Reader::new(file.as_slice())?;
//! assert_eq!(reader.next_batch()?, Some(batch));
//! assert_eq!(reader.next_batch()?, None);
//! assert_eq!(reader.ending(), Ending::Complete);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```

#![forbid(unsafe_code)]

mod decode;
mod event_name;
mod framing;
pub mod limits;
mod reader;
mod records;
mod validator;
mod writer;

pub use event_name::{Apart, without_mode};
pub use reader::{Ending, ReadError, Reader};
pub use records::*;
pub use validator::{InvalidBatch, Validator};
pub use writer::Writer;

use prost::Message;

impl Batch {
    /// The batch as one Protocol Buffers message, with no framing.
    pub fn to_bytes(&self) -> Vec<u8> {
        self.encode_to_vec()
    }

    /// The inverse of [`Batch::to_bytes`]. Cross-references are left to a [`Validator`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, InvalidBatch> {
        decode::batch(bytes).map_err(|_| InvalidBatch::Encoding)
    }
}
