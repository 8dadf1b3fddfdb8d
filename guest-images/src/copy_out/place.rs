//! Writing on the host for a hostile guest.
//!
//! No path from the guest is ever opened. A [`Place`] is an open folder and one checked name in
//! it, and nothing here follows a link, so the guest cannot lead us out of a destination.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, Mode, OFlags};
use rustix::io::Errno;

const FOLDER: OFlags = OFlags::PATH.union(OFlags::DIRECTORY).union(OFlags::CLOEXEC);

/// An open folder on the host.
#[derive(Clone, Debug)]
pub(super) struct Folder {
    fd: Arc<OwnedFd>,
    path: PathBuf,
}

impl Folder {
    /// Opens a folder that the user named, through the user's own links.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        let fd = fs::open(Path::new(".").join(path), FOLDER, Mode::empty())?;
        Ok(Self { fd: Arc::new(fd), path: path.into() })
    }

    /// The place of `name` in this folder, unless the name would lead anywhere else.
    pub(super) fn place(&self, name: &OsStr) -> Option<Place> {
        let bytes = name.as_bytes();
        let plain = !matches!(bytes, b"" | b"." | b"..") && !bytes.contains(&b'/');
        plain.then(|| Place { folder: self.clone(), name: name.into() })
    }
}

/// A name in an open folder.
#[derive(Clone, Debug)]
pub(super) struct Place {
    folder: Folder,
    name: OsString,
}

impl Place {
    /// For messages only.
    pub(super) fn path(&self) -> PathBuf {
        self.folder.path.join(&self.name)
    }

    /// Makes a folder here, or opens the one that there is.
    pub(super) fn make_folder(&self, mode: u32) -> io::Result<Folder> {
        match fs::mkdirat(&self.folder.fd, &self.name, permissions(mode) | Mode::RWXU) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let fd = fs::openat(&self.folder.fd, &self.name, FOLDER | OFlags::NOFOLLOW, Mode::empty())?;
        Ok(Folder { fd: Arc::new(fd), path: self.path() })
    }

    pub(super) fn make_link(&self, target: &OsStr) -> io::Result<()> {
        let draft = Draft::beside(self);
        fs::symlinkat(target, &self.folder.fd, &draft.name)?;
        draft.publish()
    }

    pub(super) fn start_file(&self, mode: u32) -> io::Result<NewFile> {
        let draft = Draft::beside(self);
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = fs::openat(&self.folder.fd, &draft.name, flags, permissions(mode))?.into();
        Ok(NewFile { file, draft })
    }
}

/// Drops the set-id and sticky bits. The umask applies too.
fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & 0o777)
}

/// Whether a link `depth` folders below the top of a copy points into that copy. `..` may only
/// lead the target: after a name, which may be another link, it could go anywhere.
pub(super) fn stays_inside(target: &Path, depth: usize) -> bool {
    let parts = || target.components().filter(|&part| part != Component::CurDir);
    let ups = parts().take_while(|&part| part == Component::ParentDir).count();
    ups <= depth && parts().skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

/// A temporary name, which is removed unless it is published.
#[derive(Debug)]
struct Draft {
    name: String,
    place: Place,
}

impl Draft {
    fn beside(place: &Place) -> Self {
        Self { name: format!(".tprof-{:016x}", fastrand::u64(..)), place: place.clone() }
    }

    /// Renaming replaces a file in one step, and a link without following it.
    fn publish(self) -> io::Result<()> {
        let folder = &self.place.folder.fd;
        Ok(fs::renameat(folder, &self.name, folder, &self.place.name)?)
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        // Once published, the name is gone already.
        let _ = fs::unlinkat(&self.place.folder.fd, &self.name, AtFlags::empty());
    }
}

/// A file that takes its place only when it is complete.
#[derive(Debug)]
pub(super) struct NewFile {
    file: File,
    draft: Draft,
}

impl NewFile {
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.file.write_all(bytes)
    }

    pub(super) fn complete(self) -> io::Result<()> {
        self.draft.publish()
    }
}
