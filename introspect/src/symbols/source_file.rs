//! Reads the source files that DWARF names.
//!
//! Such a path may name anything: a private key, a device, a pipe, or a file in /proc that never
//! ends. Only regular files that are named like source code are opened, and only as much is read as
//! they claim to hold.

use std::ffi::OsStr;
use std::fs;
use std::io::Read;
use std::path::Path;
use std::time::SystemTime;

use md5::{Digest, Md5};

use crate::image::file::open_without_links;

const MAX_BYTES: u64 = 16 << 20;
/// Of languages that compile to machine code. Those of scripts, which hold passwords, are left out.
const ENDINGS: [&str; 23] = [
    "c", "h", "s", "asm", "inc", "cc", "cpp", "cxx", "c++", "hh", "hpp", "hxx", "inl", "tcc", "rs",
    "go", "zig", "d", "swift", "adb", "ads", "f", "f90",
];

/// A file of source code on this machine.
#[derive(Debug)]
#[non_exhaustive]
pub struct SourceFile {
    /// Its contents.
    pub bytes: Vec<u8>,
    /// When it was last written.
    pub modified: SystemTime,
}

impl SourceFile {
    /// `None` unless both `path` and what it leads to are named like source code.
    pub fn read(path: &Path) -> Option<Self> {
        let real = fs::canonicalize(path).ok()?;
        let about = fs::metadata(&real).ok()?;
        let has_size = (1..=MAX_BYTES).contains(&about.len());
        if !(is_source(path) && is_source(&real) && about.is_file() && has_size) {
            return None;
        }
        let mut bytes = Vec::new();
        open_without_links(&real)?.take(about.len()).read_to_end(&mut bytes).ok()?;
        Some(Self { bytes, modified: about.modified().ok()? })
    }

    /// The checksum that DWARF 5 uses.
    pub fn md5(&self) -> [u8; 16] {
        Md5::digest(&self.bytes).into()
    }
}

fn is_source(path: &Path) -> bool {
    let is_known = |ending: &OsStr| ENDINGS.iter().any(|it| ending.eq_ignore_ascii_case(it));
    path.extension().is_some_and(is_known)
}
