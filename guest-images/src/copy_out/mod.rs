//! Brings files back from the guest.
//!
//! Init sends them as a stream of records (`stream`), and a [`Receiver`] follows it with a stack
//! of open folders (`place`). The guest chooses names only inside a folder that was asked for.
//! An entry that the guest cannot read is noted, and the rest is still copied. Where the
//! host already has a file, `merge` decides.

mod merge;
mod place;
mod stream;
#[cfg(test)]
mod tests;

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::time::SystemTime;
use std::{fs, io, mem};

use tprof_files::FileSet;

use crate::error::ParseError;
use merge::Merger;
use place::{Folder, NewEntry, NewFile, Place};
use stream::Record;

const MAX_BYTES: u64 = 16 << 30;
const MAX_ENTRIES: u32 = 1_000_000;
const MAX_DEPTH: usize = 128;

/// A guest file or folder to bring back.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CopyOut {
    pub(crate) guest: PathBuf,
    host: Option<PathBuf>,
}

impl CopyOut {
    /// The path in the guest. A relative one starts at its working directory.
    pub fn guest(&self) -> &Path {
        &self.guest
    }

    /// Reads `GUEST[:HOST]`, split at the first colon. In `GUEST`, `\:` stands for a colon.
    pub fn parse(text: &OsStr) -> Result<Self, ParseError> {
        let (mut guest, mut rest) = (Vec::new(), text.as_bytes());
        let host = loop {
            match rest {
                [] => break None,
                [b':', host @ ..] => break Some(OsStr::from_bytes(host)),
                [b'\\', byte @ b':', more @ ..] | [byte, more @ ..] => {
                    guest.push(*byte);
                    rest = more;
                }
            }
        };
        if guest.is_empty() || host.is_some_and(OsStr::is_empty) {
            return Err(ParseError("GUEST or GUEST:HOST"));
        }
        Ok(Self { guest: OsStr::from_bytes(&guest).into(), host: host.map(PathBuf::from) })
    }

    /// Where the copy goes. Unless the user says so, that is never outside our working directory.
    pub fn destination(&self) -> &Path {
        let inward = |part| matches!(part, Component::Normal(_) | Component::CurDir);
        match &self.host {
            Some(host) => host,
            None if self.guest.components().all(inward) => &self.guest,
            None => Path::new(self.guest.file_name().unwrap_or(".".as_ref())),
        }
    }
}

/// Why files did not come back. Paths that the guest had a say in are shown escaped.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum CopyOutError {
    #[error("cannot copy out to {path:?}: {error}; name another place with GUEST:HOST")]
    Write { path: PathBuf, error: io::Error },
    #[error("cannot copy out {path:?} from the guest: {error}")]
    Unreadable { path: PathBuf, error: io::Error },
    #[error("the guest stopped before {0:?} was copied out")]
    CutShort(PathBuf),
    #[error(
        "the link {0:?} points outside its copy and was left out; use tar in the guest to keep it"
    )]
    EscapingLink(PathBuf),
    #[error("the guest passed the copy-out limit of 16 GiB, a million entries or 128 levels")]
    TooLarge,
    #[error("the guest sent a malformed copy-out stream")]
    Malformed,
}

fn writing(path: &Path) -> impl Fn(io::Error) -> CopyOutError {
    move |error| CopyOutError::Write { path: path.into(), error }
}

/// Where one [`CopyOut`] goes.
#[derive(Debug)]
struct Destination {
    guest: PathBuf,
    place: Place,
    /// The folder that the user named, if it exists. A file goes in it; a folder merges with it.
    existing: Option<Folder>,
}

impl Destination {
    fn open(copy: &CopyOut) -> io::Result<Self> {
        let host = copy.destination();
        let parent = host.parent().unwrap_or(host);
        if host.as_os_str().as_bytes().ends_with(b"/") {
            fs::create_dir_all(host)?;
        } else if copy.host.is_none() {
            fs::create_dir_all(parent)?;
        }

        let existing = host.is_dir().then(|| Folder::open(host)).transpose()?;
        let place = match &existing {
            // A path with no last name, such as `.`, is a folder and will not use this place.
            Some(folder) => folder.place(copy.guest.file_name().unwrap_or("copy".as_ref())),
            None if host.symlink_metadata().is_ok_and(|metadata| !metadata.is_file()) => {
                return Err(io::Error::other("it is a link, device, socket or FIFO"));
            }
            None => Folder::open(parent)?.place(host.file_name().unwrap_or_default()),
        };
        let place = place.ok_or(io::ErrorKind::NotFound)?;
        // Only trying tells whether a file can be made; dropping it takes it away again.
        place.start_file(0o600)?;
        Ok(Self { guest: copy.guest.clone(), place, existing })
    }
}

/// Writes the copy-out stream of an untrusted guest to the host.
#[derive(Debug)]
pub struct Receiver {
    /// The copies that have not begun.
    waiting: VecDeque<Destination>,
    /// The folders being received, outermost first, with their paths in the guest.
    folders: Vec<(PathBuf, Folder)>,
    file: Option<(PathBuf, Place, NewFile)>,
    /// The start of a record whose end has not arrived.
    partial: Vec<u8>,
    bytes: u64,
    entries: u32,
    first_omission: Option<CopyOutError>,
    failed: bool,
    merger: Merger,
}

impl Receiver {
    /// Opens the destinations, and checks that they can be written. No copy will replace one of
    /// the run's own `files`, or a file that has changed since the run `began`.
    pub fn new(
        copies: &[CopyOut],
        files: FileSet,
        began: SystemTime,
    ) -> Result<Self, CopyOutError> {
        let open = |copy: &CopyOut| Destination::open(copy).map_err(writing(copy.destination()));
        Ok(Self {
            waiting: copies.iter().map(open).collect::<Result<_, _>>()?,
            folders: Vec::new(),
            file: None,
            partial: Vec::new(),
            bytes: 0,
            entries: 0,
            first_omission: None,
            failed: false,
            merger: Merger::new(files, began),
        })
    }

    /// The run's own files, to add to.
    pub fn files(&mut self) -> &mut FileSet {
        &mut self.merger.files
    }

    /// What the user must be told of files that were in the way.
    pub fn notices(&self) -> impl Iterator<Item = String> {
        self.merger.notices()
    }

    /// Takes the next piece of the stream, cut anywhere. After an error nothing more is written.
    pub fn feed(&mut self, piece: &[u8]) -> Result<(), CopyOutError> {
        if mem::replace(&mut self.failed, true) {
            return Err(CopyOutError::Malformed);
        }
        let mut buffer = mem::take(&mut self.partial);
        buffer.extend_from_slice(piece);
        let mut rest = &buffer[..];
        while let Some(record) = Record::take(&mut rest)? {
            self.apply(record)?;
        }
        buffer.drain(..buffer.len() - rest.len());
        self.partial = buffer;
        self.failed = false;
        Ok(())
    }

    /// Ends the stream. The error names the first thing that did not arrive whole.
    pub fn finish(mut self) -> Result<(), CopyOutError> {
        let unfinished = (self.file.map(|(path, ..)| path))
            .or(self.folders.pop().map(|(path, _)| path))
            .or(self.waiting.pop_front().map(|destination| destination.guest));
        let malformed =
            (self.failed || !self.partial.is_empty()).then_some(CopyOutError::Malformed);
        self.first_omission
            .or(unfinished.map(CopyOutError::CutShort))
            .or(malformed)
            .map_or(Ok(()), Err)
    }

    fn apply(&mut self, record: Record) -> Result<(), CopyOutError> {
        match record {
            Record::Folder { name, mode } => {
                if self.folders.len() == MAX_DEPTH {
                    return Err(CopyOutError::TooLarge);
                }
                let Destination { guest, place, existing } = self.begin(name)?;
                let folder = existing.map_or_else(|| place.make_folder(mode), Ok);
                self.folders.push((guest, folder.map_err(writing(&place.path()))?));
            }
            Record::File { name, mode } => {
                let Destination { guest, place, .. } = self.begin(name)?;
                let file = place.start_file(mode).map_err(writing(&place.path()))?;
                self.file = Some((guest, place, file));
            }
            Record::Data(bytes) => {
                let (_, place, file) = self.file.as_mut().ok_or(CopyOutError::Malformed)?;
                self.bytes += bytes.len() as u64;
                if self.bytes > MAX_BYTES {
                    return Err(CopyOutError::TooLarge);
                }
                file.write(bytes).map_err(writing(&place.path()))?;
            }
            Record::End(error) => self.end(error.map(io::Error::from))?,
            Record::Link { name, target } => {
                // Init follows a link that was itself asked for.
                let depth = self.folders.len().checked_sub(1).ok_or(CopyOutError::Malformed)?;
                let Destination { guest, place, .. } = self.begin(name)?;
                if place::stays_inside(Path::new(target), depth) {
                    let put = self.merger.put(NewEntry::Link(target), &place, false);
                    put.map_err(writing(&place.path()))?;
                } else {
                    self.omit(CopyOutError::EscapingLink(guest));
                }
            }
            Record::Unreadable { name, error } => {
                let path = self.begin(name)?.guest;
                self.omit(CopyOutError::Unreadable { path, error: error.into() });
            }
        }
        Ok(())
    }

    /// Where the entry that starts now goes. At the top, the guest's name for it is ignored.
    fn begin(&mut self, name: &OsStr) -> Result<Destination, CopyOutError> {
        self.entries += 1;
        if self.entries > MAX_ENTRIES {
            return Err(CopyOutError::TooLarge);
        }
        let destination = match self.folders.last() {
            _ if self.file.is_some() => None,
            None => self.waiting.pop_front(),
            Some((path, folder)) => (folder.place(name)).map(|place| Destination {
                guest: path.join(name),
                place,
                existing: None,
            }),
        };
        destination.ok_or(CopyOutError::Malformed)
    }

    fn end(&mut self, error: Option<io::Error>) -> Result<(), CopyOutError> {
        let path = match self.file.take() {
            Some((_, place, file)) if error.is_none() => {
                let is_named = self.folders.is_empty();
                let put = file.complete().and_then(|file| self.merger.put(file, &place, is_named));
                return put.map_err(writing(&place.path()));
            }
            Some((path, ..)) => path,
            None => self.folders.pop().ok_or(CopyOutError::Malformed)?.0,
        };
        if let Some(error) = error {
            self.omit(CopyOutError::Unreadable { path, error });
        }
        Ok(())
    }

    fn omit(&mut self, why: CopyOutError) {
        self.first_omission.get_or_insert(why);
    }
}
