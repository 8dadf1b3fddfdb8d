//! Page-table walkers, one for each architecture.

pub mod arm;
mod space;
pub mod x86_64;

pub use space::{AddressSpace, Translate};

/// A tree of 8-byte entries, for a walker that is not written in Rust. An entry is valid if its
/// lowest bit is set.
#[derive(Clone, Debug)]
pub struct TableFormat {
    /// The top table.
    pub root: u64,
    /// The bits of an address that choose the entry at each level, from the top.
    pub levels: Vec<std::ops::Range<u32>>,
    /// The bits of an entry that are an address.
    pub frame: u64,
    /// The bit that tells a large page from a table, and whether it is set for the page.
    pub large_page: (u32, bool),
}
