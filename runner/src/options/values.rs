//! The values that options take, and their parsers.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use regex_lite::Regex;

/// A source of KVM.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Accel {
    /// This machine's.
    Kvm,
    /// That of a Linux which runs on QEMU's emulated CPU.
    Emulated,
}

/// Where the kernel's console, or the PMU's trace, is written.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum LogTarget {
    /// Standard error.
    Stderr,
    /// A file.
    File(PathBuf),
}

/// What a mistake of the guest's PMU driver leads to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Strictness {
    /// It is reported.
    Warn,
    /// It also fails the run, and so does a guest that never uses its PMU.
    Deny,
}

/// A file that the loader puts in memory beside the kernel.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct BootModule {
    /// The file.
    pub path: PathBuf,
    /// What follows the file's name in the module's string.
    pub arguments: String,
}

impl BootModule {
    /// Reads `FILE [ARGS]`. FILE may have spaces: it is the longest prefix that exists.
    pub fn parse(text: &OsStr) -> Self {
        let bytes = text.as_bytes();
        let ends = (0..=bytes.len()).filter(|&end| bytes.get(end).is_none_or(|&it| it == b' '));
        let path = |end: usize| Path::new(OsStr::from_bytes(&bytes[..end]));
        let end = ends.rev().find(|&end| path(end).exists()).unwrap_or(bytes.len());
        let arguments = String::from_utf8_lossy(&bytes[end..]).trim().to_owned();
        Self { path: path(end).into(), arguments }
    }
}

/// A raw image, to be a disk of the guest.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct DiskFile {
    /// The image.
    pub path: PathBuf,
    /// Whether the guest's writes reach it. If not, they are thrown away after the run.
    pub keeps_writes: bool,
}

impl DiskFile {
    /// Reads `FILE[,rw]`. Any other comma belongs to the path.
    pub fn parse(text: &OsStr) -> Self {
        let before = text.as_bytes().strip_suffix(b",rw");
        Self { path: before.map_or(text, OsStr::from_bytes).into(), keeps_writes: before.is_some() }
    }
}

/// A regular expression that is searched for in each line.
#[derive(Clone, Debug)]
pub struct Pattern(pub(crate) Regex);

impl FromStr for Pattern {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if text.is_empty() {
            return Err("an empty pattern would match any line".to_owned());
        }
        Regex::new(text).map(Self).map_err(|error| error.to_string())
    }
}

/// A moment in a run.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub enum When {
    /// As a start, the guest's first instruction. As a stop, the start of the built-in init's work.
    Boot,
    /// This long after the command has started, or the guest if it has none.
    After(Duration),
    /// When a line of the console, or of the command's output, matches.
    Console(Regex),
    /// When a vCPU first enters the kernel's function of this name.
    Symbol(String),
}

impl When {
    pub(crate) fn symbol(&self) -> Option<String> {
        if let Self::Symbol(name) = self { Some(name.clone()) } else { None }
    }
}

impl FromStr for When {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        if let Some(pattern) = text.strip_prefix("console:") {
            return Regex::new(pattern).map(Self::Console).map_err(|error| error.to_string());
        }
        if let Some(name) = text.strip_prefix("symbol:").filter(|it| !it.is_empty()) {
            return Ok(Self::Symbol(name.to_owned()));
        }
        let seconds = text.trim_end_matches('s').parse().ok();
        match seconds.and_then(|it| Duration::try_from_secs_f64(it).ok()) {
            Some(time) => Ok(Self::After(time)),
            None if text == "boot" => Ok(Self::Boot),
            None => Err("write boot, a number of seconds, console:REGEX or symbol:NAME".to_owned()),
        }
    }
}
