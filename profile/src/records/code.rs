//! The machine code of sampled functions.
//!
//! A kernel patches and relocates itself, and frees its init text and its modules, so no file says
//! what it ran. A profile therefore keeps the bytes of the functions that have samples of their
//! own.

use prost::Message;

use crate::Symbol;

/// A stretch of machine code. Where two of one object overlap, the later counts.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct Code {
    /// The mapping that it was sampled in.
    #[prost(uint32, tag = "1")]
    pub mapping: u32,
    /// The link-time address of its first byte.
    #[prost(fixed64, tag = "2")]
    pub start: u64,
    /// The code. It need not start or end with an instruction.
    #[prost(bytes = "vec", tag = "3")]
    pub bytes: Vec<u8>,
    /// Whether it was read from the object's file, and not from the guest's memory.
    #[prost(bool, tag = "4")]
    pub is_from_file: bool,
    /// Functions that it may call or jump to, unless earlier code has named them. They name no
    /// frames.
    #[prost(message, repeated, tag = "5")]
    pub targets: Vec<Symbol>,
}

impl Code {
    /// The `bytes` that the guest had in `mapping`, from the link-time address `start` on.
    pub fn new(mapping: u32, start: u64, bytes: Vec<u8>) -> Self {
        Self { mapping, start, bytes, ..Self::default() }
    }
}
