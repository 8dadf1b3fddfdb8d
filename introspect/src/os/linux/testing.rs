//! The made-up Linux of the tests, for fuzzers and for the tests of other crates.

#![allow(dead_code, missing_docs, clippy::duplicate_mod, reason = "it is shared with the tests")]

#[path = "tests/btf.rs"]
mod btf;
#[path = "tests/guest.rs"]
mod guest;

pub use guest::{BASE, BIAS, BPF_TEXT, MM, PER_CPU, TASK, TEXT};

use super::Layout;
use crate::memory::VirtAddr;

/// For each era of Linux, its layout and its memory from [`BASE`] on.
pub fn guests() -> [(Layout, Vec<u8>); 2] {
    guest::ERAS.map(|era| (era.layout(&era.addresses()), guest::Guest::new(era).bytes))
}

/// The same for the newer era, as if it had been linked where it runs.
pub fn without_kaslr() -> (Layout, Vec<u8>) {
    let mut addresses = guest::Era::New.addresses();
    addresses.modules = Some(VirtAddr(guest::MODULES));
    addresses.bpf_kallsyms = Some(VirtAddr(guest::PROGRAMS));
    let layout = Layout { data: VirtAddr(BASE), ..guest::Era::New.layout(&addresses) };
    (layout, guest::Guest::new(guest::Era::New).bytes)
}
