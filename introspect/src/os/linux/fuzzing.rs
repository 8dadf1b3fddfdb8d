//! The made-up Linux of the tests, for fuzzers to damage.

#![allow(dead_code, reason = "the tests use more of it")]

#[path = "tests/btf.rs"]
mod btf;
#[path = "tests/guest.rs"]
mod guest;

pub use guest::{BASE, BIAS, BPF_TEXT, MM, PER_CPU, TEXT};

use super::Layout;

/// For each era of Linux, its layout and its memory from [`BASE`] on.
pub fn guests() -> [(Layout, Vec<u8>); 2] {
    guest::ERAS.map(|era| (era.layout(&era.addresses()), guest::Guest::new(era).bytes))
}
