//! The text of source lines, from this machine's files.
//!
//! The paths come from the profile, so they may name anything: a private key, a device, a pipe, or
//! a file in /proc that never ends. Only regular files that are named like source code are opened,
//! and only as much is read as they claim to hold.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Read;
use std::path::Path;

use crate::text::{printable, shorten};

const MOST_FILE_BYTES: u64 = 16 << 20;
const MOST_FILES: usize = 64;
const LINE_CHARS: usize = 100;
/// Of languages that compile to machine code. Those of scripts, which hold passwords, are left out.
const SOURCE_ENDINGS: [&str; 23] = [
    "c", "h", "s", "asm", "inc", "cc", "cpp", "cxx", "c++", "hh", "hpp", "hxx", "inl", "tcc", "rs",
    "go", "zig", "d", "swift", "adb", "ads", "f", "f90",
];

/// The printable text of those of the `wanted` lines that can be read.
pub fn read<'p>(wanted: impl Iterator<Item = (&'p str, u32)>) -> BTreeMap<(&'p str, u32), String> {
    let mut files = BTreeMap::<_, BTreeSet<_>>::new();
    wanted.for_each(|(path, line)| _ = files.entry(path).or_default().insert(line));
    let readable = files.iter().filter_map(|(&path, lines)| Some((path, lines, content(path)?)));
    let mut found = BTreeMap::new();
    for (path, lines, content) in readable.take(MOST_FILES) {
        for (number, line) in (1..).zip(content.lines()).filter(|(it, _)| lines.contains(it)) {
            let mut line = line.trim().replace('\t', " ");
            shorten(&mut line, LINE_CHARS);
            found.insert((path, number), printable(&line).into_owned());
        }
    }
    found
}

fn is_source(path: &Path) -> bool {
    let is_known = |ending: &OsStr| SOURCE_ENDINGS.iter().any(|it| ending.eq_ignore_ascii_case(it));
    path.extension().is_some_and(is_known)
}

fn content(path: &str) -> Option<String> {
    // A profile may arrive with links of its own, so what a link leads to must be source code too.
    let path = Some(Path::new(path)).filter(|path| is_source(path))?;
    let path = fs::canonicalize(path).ok().filter(|path| is_source(path))?;
    let metadata = fs::metadata(&path).ok().filter(fs::Metadata::is_file)?;
    let length = Some(metadata.len()).filter(|length| (1..=MOST_FILE_BYTES).contains(length))?;
    let mut bytes = Vec::new();
    File::open(path).ok()?.take(length).read_to_end(&mut bytes).ok()?;
    Some(String::from_utf8_lossy(&bytes).into_owned())
}
