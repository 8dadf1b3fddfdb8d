//! The made-up kernel code of the tests, for the tests of other crates.

#![allow(dead_code, missing_docs, clippy::duplicate_mod, reason = "it is shared with the tests")]

#[path = "tests/guest.rs"]
mod guest;

pub use guest::{TEXT, at, within};

use super::orc::Layout;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Rules;

/// The rules of a kernel that runs where it was linked, and its code and tables from [`TEXT`] on.
/// Function `n` has the `n`th of the ORC `entries`, which are in the layout of Linux 6.4.
pub fn without_kaslr(entries: &[(i16, i16, u16)]) -> (Rules, Vec<u8>) {
    let mut guest = guest::Guest::with_orc(Layout::Typed, entries);
    let orc = guest.rules.orc.as_mut().expect("it has tables");
    (orc.ips, orc.entries) = (orc.ips + guest::BIAS, orc.entries + guest::BIAS);
    let byte = |offset| guest.read_u8(VirtAddr(TEXT + offset));
    let bytes = (0..).map_while(byte).collect();
    (guest.rules, bytes)
}
