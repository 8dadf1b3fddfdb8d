//! glibc's `ld.so.cache`, which `ldconfig` writes: a table of library names and their paths.
//!
//! Before glibc 2.32 a table in an older format came first. Both hold the same libraries.

use std::ffi::{CStr, OsStr};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

const OLD_MAGIC: &[u8] = b"ld.so-1.7.0";
const MAGIC: &[u8] = b"glibc-ld.so.cache1.1";

pub(super) struct Entry<'a> {
    pub(super) path: &'a Path,
    /// Whether it is a build for CPUs with some feature.
    pub(super) is_variant: bool,
}

/// The entries of this name, for all architectures, in the loader's order of preference.
pub(super) fn look_up<'a>(file: &'a [u8], name: &OsStr) -> Vec<Entry<'a>> {
    const HEADER_SIZE: usize = 48;
    const ENTRY_SIZE: usize = 24;
    let Some(table) = table(file) else { return Vec::new() };
    let string = |entry: &[u8], at| {
        let text = CStr::from_bytes_until_nul(table.get(number(entry, at)?..)?).ok()?;
        Some(OsStr::from_bytes(text.to_bytes()))
    };
    // An entry has flags, the offsets of its name and its path, a spare word, and the features.
    let entries = table.get(HEADER_SIZE..).unwrap_or_default().chunks_exact(ENTRY_SIZE);
    let entries = entries.take(number(table, MAGIC.len()).unwrap_or(0));
    let named = entries.filter(|entry| string(entry, 4) == Some(name));
    named
        .filter_map(|it| {
            Some(Entry { path: string(it, 8)?.as_ref(), is_variant: it[16..] != [0; 8] })
        })
        .collect()
}

fn table(file: &[u8]) -> Option<&[u8]> {
    let start = match file.starts_with(OLD_MAGIC) {
        true => (16 + 12 * number(file, 12)?).next_multiple_of(8),
        false => 0,
    };
    file.get(start..).filter(|table| table.starts_with(MAGIC))
}

fn number(bytes: &[u8], at: usize) -> Option<usize> {
    u32::from_le_bytes(*bytes.get(at..)?.first_chunk()?).try_into().ok()
}
