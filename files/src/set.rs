//! The files that one command reads and writes, checked for conflicts.

use std::fs::{self, File};
use std::io::Read;
use std::os::fd::BorrowedFd;
use std::path::{Path, PathBuf};

use rustix::stdio;

use crate::identity::Identity;

/// What a command does with a file.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Usage {
    /// It is read. Of a folder, the programs, kernels and symbol listings in it count as read.
    Input,
    /// The same, for the guest, which may send a new version back.
    CopyIn,
    /// It is written, as a [`Log`](crate::Log) or a [`Replacement`](crate::Replacement). So it can
    /// share a file with our standard output or error.
    Report,
    /// It is written in any other way.
    Output,
    /// The guest's version replaces it.
    CopyOut,
}

impl Usage {
    /// Whether the command itself writes the file.
    pub fn is_result(self) -> bool {
        matches!(self, Self::Report | Self::Output)
    }

    fn writes(self) -> bool {
        self.is_result() || self == Self::CopyOut
    }
}

/// An output that is also an input, or another output.
#[derive(Debug, thiserror::Error)]
#[error("{output} is {what}: it clashes with {other}; name another file")]
pub struct Clash {
    output: String,
    other: String,
    what: &'static str,
}

#[derive(Clone, Debug)]
enum Location {
    Path(PathBuf),
    Stream(BorrowedFd<'static>),
}

#[derive(Clone, Debug)]
struct Entry {
    usage: Usage,
    role: &'static str,
    location: Location,
}

impl Entry {
    fn path(&self) -> Option<&Path> {
        match &self.location {
            Location::Path(path) => Some(path),
            Location::Stream(_) => None,
        }
    }

    fn identity(&self) -> Option<Identity> {
        match &self.location {
            Location::Path(path) => Identity::of(path),
            Location::Stream(stream) => Identity::of_open(stream),
        }
    }

    fn describe(&self) -> String {
        match self.path() {
            Some(path) => format!("{} {}", self.role, path.display()),
            None => self.role.to_owned(),
        }
    }

    /// Whether this output and `other` can be the same file without losing data.
    fn may_share_with(&self, other: &Self) -> bool {
        let Some(path) = self.path() else {
            // Between two outputs, the one with a path decides.
            return other.usage.writes() || other.path().is_none();
        };
        match (self.usage, other.usage, other.path()) {
            (Usage::Report, Usage::Output, None) => true,
            // `/dev/stdout` and its like ask for the stream itself.
            (Usage::Output, Usage::Output, None) => {
                path.parent() == Some("/dev".as_ref()) || path.starts_with("/dev/fd")
            }
            (Usage::CopyOut, Usage::CopyIn | Usage::CopyOut, _) => true,
            // The guest reads the old version from us, and sends the new one when it has ended.
            (Usage::CopyOut, Usage::Input, None) => true,
            _ => false,
        }
    }

    /// Whether this is an input folder, and `output` is one of the files that count as read.
    fn holds(&self, output: &Self) -> bool {
        let (Some(folder), Some(file)) = (self.path(), output.path()) else { return false };
        !self.usage.writes() && output.usage.is_result() && is_within(file, folder) && is_code(file)
    }
}

/// The files of one command, known by identity: by device and inode, and so through any link.
/// A file that does not exist yet is known by its folder and its name.
#[derive(Clone, Debug)]
pub struct FileSet(Vec<Entry>);

impl Default for FileSet {
    /// Only our standard streams, which may be redirected to files.
    fn default() -> Self {
        let streams = [
            (Usage::Input, "standard input", stdio::stdin()),
            (Usage::Output, "standard output", stdio::stdout()),
            (Usage::Output, "standard error", stdio::stderr()),
        ];
        let entry = |(usage, role, fd)| Entry { usage, role, location: Location::Stream(fd) };
        Self(streams.map(entry).into())
    }
}

impl FileSet {
    /// Adds files. In a message, `role` goes before the path: it is usually the option.
    pub fn add(
        &mut self,
        usage: Usage,
        role: &'static str,
        paths: impl IntoIterator<Item = impl AsRef<Path>>,
    ) -> &mut Self {
        let locations = paths.into_iter().map(|path| Location::Path(path.as_ref().into()));
        self.0.extend(locations.map(|location| Entry { usage, role, location }));
        self
    }

    /// Refuses an output that would destroy another file of the set. It changes nothing.
    pub fn check(&self) -> Result<(), Clash> {
        let known: Vec<_> = self.0.iter().map(|entry| (entry, entry.identity())).collect();
        for (output, identity) in known.iter().filter(|it| it.0.usage.writes() && it.1.is_some()) {
            for (other, its_identity) in known.iter().filter(|it| !std::ptr::eq(it.0, *output)) {
                let clashes = match its_identity {
                    Some(_) => its_identity == identity && !output.may_share_with(other),
                    None => other.holds(output),
                };
                if clashes {
                    let what = if other.usage.writes() { "written twice" } else { "an input" };
                    return Err(Clash { output: output.describe(), other: other.describe(), what });
                }
            }
        }
        Ok(())
    }

    /// How the command itself uses the file that is now at `path`, if it names that file.
    pub fn usage_of(&self, path: &Path) -> Option<Usage> {
        let identity = Identity::of(path)?;
        let is_own = |it: &&Entry| match it.usage {
            Usage::Input => it.path().is_some(),
            usage => usage.is_result(),
        };
        let mut own = self.0.iter().filter(is_own);
        own.find(|it| it.identity().as_ref() == Some(&identity)).map(|it| it.usage)
    }

    /// Each path as it was given.
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        self.0.iter().filter_map(Entry::path)
    }

    /// The device and inode of each regular file that the command itself reads or writes.
    pub fn own_inodes(&self) -> impl Iterator<Item = (u64, u64)> {
        let own = self.0.iter().filter(|it| it.usage == Usage::Input || it.usage.is_result());
        own.filter_map(|entry| match entry.identity()? {
            Identity::File { device, inode } => Some((device, inode)),
            _ => None,
        })
    }

    /// Whether `path` is a [`Usage::CopyIn`], or lies in one.
    pub fn is_copied_in(&self, path: &Path) -> bool {
        let copies = self.0.iter().filter(|it| it.usage == Usage::CopyIn);
        let Ok(path) = fs::canonicalize(path) else { return false };
        copies.filter_map(|it| fs::canonicalize(it.path()?).ok()).any(|it| path.starts_with(it))
    }
}

fn is_within(file: &Path, folder: &Path) -> bool {
    let [Ok(file), Ok(folder)] = [file, folder].map(fs::canonicalize) else { return false };
    file.starts_with(folder)
}

/// Whether `path` starts as a program, a kernel or a symbol listing does. No output of ours does,
/// so it is not one that an earlier run has left.
fn is_code(path: &Path) -> bool {
    const BZIMAGE_MAGIC_AT: usize = 0x202;
    let mut head = Vec::new();
    if path.is_file() {
        _ = File::open(path).and_then(|file| file.take(1024).read_to_end(&mut head));
    }
    let digits = head.iter().take_while(|it| it.is_ascii_hexdigit()).count();
    let is_listing = digits >= 8 && matches!(head[digits..], [b' ', _, b' ', ..]);
    let is_bzimage = head.get(BZIMAGE_MAGIC_AT..).is_some_and(|it| it.starts_with(b"HdrS"));
    head.starts_with(b"\x7fELF") || head.starts_with(b"#!") || is_bzimage || is_listing
}
