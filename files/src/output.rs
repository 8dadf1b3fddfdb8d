//! The two ways to write a file that the user has named.
//!
//! Both write to a pipe or a device as it is. If our standard output or error is redirected to the
//! same file, they write through that descriptor, so that neither overwrites the other.

use std::env;
use std::ffi::OsString;
use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::path::Path;

use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

use crate::Draft;
use crate::identity::{Identity, follow_links, open_folder, open_parent, standard_stream_at};

const NEW_FILE_MODE: u32 = 0o666;
const PRIVATE_MODE: u32 = 0o600;

/// A file that can be read as it grows. Its old content stays until [`Log::begin`].
#[derive(Debug)]
pub struct Log {
    file: File,
    has_old_content: bool,
}

impl Log {
    /// Opens or creates the file.
    pub fn open(path: &Path) -> io::Result<Self> {
        Self::open_with(path, true)
    }

    fn open_with(path: &Path, create: bool) -> io::Result<Self> {
        if let Some(stream) = standard_stream_at(path) {
            return Ok(Self { file: stream.try_clone_to_owned()?.into(), has_old_content: false });
        }
        let file = File::options().write(true).create(create).truncate(false).open(path)?;
        Ok(Self { has_old_content: file.metadata()?.is_file(), file })
    }

    /// Empties the file, unless it has been begun. The first write does so too.
    pub fn begin(&mut self) -> io::Result<()> {
        if std::mem::take(&mut self.has_old_content) { self.file.set_len(0) } else { Ok(()) }
    }

    /// Overwrites the file with `new`, once the file system has set room aside for all of it.
    fn overwrite(&mut self, new: &File) -> io::Result<()> {
        let length = new.metadata()?.len();
        match fallocate(&self.file, FallocateFlags::KEEP_SIZE, 0, length.max(1)) {
            Ok(()) | Err(Errno::OPNOTSUPP) => {}
            Err(error) => return Err(error.into()),
        }
        // `io::copy` would make system calls that a confined process may not.
        let (mut buffer, mut offset) = (vec![0; 64 << 10], 0);
        while let count @ 1.. = new.read_at(&mut buffer, offset)? {
            self.file.write_all(&buffer[..count])?;
            offset += count as u64;
        }
        self.has_old_content = false;
        self.file.set_len(length)
    }
}

impl Write for Log {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.begin()?;
        self.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

/// A file that takes the place and the mode of the old one when it is committed, and not before.
#[derive(Debug)]
pub struct Replacement(State);

#[derive(Debug)]
enum State {
    Drafting {
        draft: Draft,
        /// None if the draft is in another folder, because we may not write to the file's own.
        name: Option<OsString>,
        old: Option<Log>,
    },
    Direct(Log),
}

impl Replacement {
    /// Checks that `path` can be written. If it is a link, its target gets replaced.
    pub fn open(path: &Path) -> io::Result<Self> {
        let old = match Log::open_with(path, false) {
            Ok(stream) if !stream.has_old_content => return Ok(Self(State::Direct(stream))),
            Ok(file) => Some(file),
            Err(error) if error.kind() == ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let real = follow_links(path);
        let beside = || {
            let is_folder = real.as_os_str().as_bytes().ends_with(b"/");
            let name = if is_folder { None } else { real.file_name() }.ok_or(Errno::ISDIR)?;
            // A link in /proc can lead to a file that has no name.
            if Identity::of(&real) != Identity::of(path) {
                return Err(io::Error::from(Errno::PERM));
            }
            Ok((Draft::replacing(open_parent(&real)?, name, NEW_FILE_MODE)?, Some(name.into())))
        };
        let (draft, name) = match beside() {
            Err(error) if old.is_some() && forbids_renaming(&error) => {
                (Draft::new(open_folder(&env::temp_dir())?, PRIVATE_MODE)?, None)
            }
            drafted => drafted?,
        };
        Ok(Self(State::Drafting { draft, name, old }))
    }

    /// Puts what has been written in place. Any later write is appended there.
    pub fn commit(&mut self) -> io::Result<()> {
        let State::Drafting { draft, name, old } = &mut self.0 else { return Ok(()) };
        let published = name.as_ref().map_or(Err(Errno::PERM.into()), |name| draft.publish(name));
        let file = match (published, old) {
            (Ok(()), _) => draft.file().try_clone()?,
            (Err(error), Some(old)) if forbids_renaming(&error) => {
                old.overwrite(draft.file())?;
                old.file.try_clone()?
            }
            (Err(error), _) => return Err(error),
        };
        self.0 = State::Direct(Log { file, has_old_content: false });
        Ok(())
    }
}

/// Whether the file may still be writable: it is in another's folder, or is a mount of its own.
fn forbids_renaming(error: &io::Error) -> bool {
    use ErrorKind::{PermissionDenied, ReadOnlyFilesystem, ResourceBusy};
    matches!(error.kind(), PermissionDenied | ReadOnlyFilesystem | ResourceBusy)
}

impl Write for Replacement {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        match &mut self.0 {
            State::Drafting { draft, .. } => draft.file().write(bytes),
            State::Direct(log) => log.write(bytes),
        }
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
