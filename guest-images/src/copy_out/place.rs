//! Creates files on the host under names from an untrusted guest.
//!
//! No path from the guest is ever opened. A [`Place`] is an open folder and one checked name in
//! it, and nothing here follows a link, so the guest cannot lead us out of a destination.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use rustix::fs::{self, AtFlags, Mode, OFlags, XattrFlags};
use rustix::io::Errno;
use tprof_files::{Draft, hidden_name, rename_to_new};

/// The extended attribute in which a copied file has its size and time, as we left them.
const STAMP: &str = "user.tprof-vmm.copied-out";
/// How many numbered versions one name can have.
const MAX_VERSIONS: u32 = 10_000;

/// An open folder on the host.
#[derive(Clone, Debug)]
pub(super) struct Folder {
    fd: Arc<OwnedFd>,
    path: PathBuf,
}

impl Folder {
    /// Opens a folder that the user named, through the user's own links.
    pub(super) fn open(path: &Path) -> io::Result<Self> {
        Ok(Self { fd: Arc::new(tprof_files::open_folder(path)?), path: path.into() })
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
    /// For messages, and to look at what is there. Nothing is written through it.
    pub(super) fn path(&self) -> PathBuf {
        self.folder.path.join(&self.name)
    }

    /// Makes a folder here, or opens the one that there is.
    pub(super) fn make_folder(&self, mode: u32) -> io::Result<Folder> {
        // This drops the set-id and sticky bits. The umask applies too.
        let mode = Mode::from_raw_mode(mode & 0o777) | Mode::RWXU;
        match fs::mkdirat(&self.folder.fd, &self.name, mode) {
            Ok(()) | Err(Errno::EXIST) => {}
            Err(error) => return Err(error.into()),
        }
        let fd = self.open(OFlags::PATH | OFlags::DIRECTORY)?.into();
        Ok(Folder { fd: Arc::new(fd), path: self.path() })
    }

    pub(super) fn start_file(&self, mode: u32) -> io::Result<NewFile> {
        Draft::replacing(&self.folder.fd, &self.name, mode).map(NewFile)
    }

    /// The file, link or FIFO that is here. A folder cannot be replaced, so it is an error.
    pub(super) fn existing(&self) -> io::Result<Option<Metadata>> {
        match self.open(OFlags::PATH).and_then(|it| it.metadata()) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
            Ok(it) if it.is_dir() => Err(Errno::ISDIR.into()),
            found => found.map(Some),
        }
    }

    /// Whether the file here came from a guest, and is as we left it.
    pub(super) fn is_earlier_copy(&self) -> bool {
        let Some(file) = self.regular_file() else { return false };
        let mut found = [0; 64];
        let length = fs::fgetxattr(&file, STAMP, &mut found[..]).unwrap_or(0);
        stamp(&file).is_ok_and(|it| it.as_bytes() == &found[..length])
    }

    /// Gives what is here a numbered name, and returns its path.
    pub(super) fn move_aside(&self) -> io::Result<PathBuf> {
        self.with_numbered_name(|name| rename_to_new(&self.folder.fd, &self.name, name))
    }

    /// Tries `NAME.~1~`, `NAME.~2~` and so on, until `take` finds one free.
    fn with_numbered_name(
        &self,
        mut take: impl FnMut(&OsStr) -> io::Result<()>,
    ) -> io::Result<PathBuf> {
        for number in 1..=MAX_VERSIONS {
            let mut name = self.name.clone();
            name.push(format!(".~{number}~"));
            match take(&name) {
                Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
                taken => return taken.map(|()| self.folder.path.join(name)),
            }
        }
        Err(Errno::EXIST.into())
    }

    fn regular_file(&self) -> Option<File> {
        let is_regular = self.existing().ok()??.is_file();
        is_regular.then(|| self.open(OFlags::RDONLY | OFlags::NONBLOCK).ok())?
    }

    fn open(&self, flags: OFlags) -> io::Result<File> {
        let flags = flags | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        Ok(fs::openat(&self.folder.fd, &self.name, flags, Mode::empty())?.into())
    }
}

fn stamp(file: &File) -> io::Result<String> {
    file.metadata().map(|it| format!("{} {}.{:09}", it.len(), it.mtime(), it.mtime_nsec()))
}

/// Whether a link `depth` folders below the top of a copy points into that copy. `..` may only
/// lead the target: after a name, which may be another link, it could go anywhere.
pub(super) fn stays_inside(target: &Path, depth: usize) -> bool {
    let parts = || target.components().filter(|&part| part != Component::CurDir);
    let ups = parts().take_while(|&part| part == Component::ParentDir).count();
    ups <= depth && parts().skip(ups).all(|part| matches!(part, Component::Normal(_)))
}

/// A file that is still arriving.
#[derive(Debug)]
pub(super) struct NewFile(Draft);

impl NewFile {
    pub(super) fn write(&mut self, bytes: &[u8]) -> io::Result<()> {
        self.0.file().write_all(bytes)
    }

    pub(super) fn complete(self) -> io::Result<NewEntry<'static>> {
        let file = self.0.file();
        // Without the stamp the next copy keeps this version too, which loses nothing.
        _ = fs::fsetxattr(file, STAMP, stamp(file)?.as_bytes(), XattrFlags::empty());
        Ok(NewEntry::File(self.0))
    }
}

/// A whole file, or a link's target, that has no name yet.
pub(super) enum NewEntry<'a> {
    File(Draft),
    Link(&'a OsStr),
}

impl NewEntry<'_> {
    /// Whether `place` has the same content or target.
    pub(super) fn equals(&self, place: &Place) -> bool {
        match self {
            Self::File(new) => (place.regular_file())
                .is_some_and(|old| have_same_bytes(new.file(), &old).unwrap_or(false)),
            Self::Link(target) => fs::readlinkat(&place.folder.fd, &place.name, [])
                .is_ok_and(|old| old.as_bytes() == target.as_bytes()),
        }
    }

    pub(super) fn replace(self, place: &Place) -> io::Result<()> {
        let (folder, name) = (&place.folder.fd, &place.name);
        match self {
            Self::File(mut draft) => draft.publish(name),
            // A link can replace something in one step only by way of another name.
            Self::Link(target) => {
                let hidden = hidden_name();
                fs::symlinkat(target, folder, &hidden)?;
                let renamed = fs::renameat(folder, &hidden, folder, name);
                Ok(renamed.inspect_err(|_| _ = fs::unlinkat(folder, &hidden, AtFlags::empty()))?)
            }
        }
    }

    /// Takes a numbered name beside `place`, and returns its path.
    pub(super) fn put_beside(mut self, place: &Place) -> io::Result<PathBuf> {
        place.with_numbered_name(|name| match &mut self {
            Self::File(draft) => draft.publish_new(name),
            Self::Link(target) => Ok(fs::symlinkat(*target, &place.folder.fd, name)?),
        })
    }
}

fn have_same_bytes(a: &File, b: &File) -> io::Result<bool> {
    if a.metadata()?.len() != b.metadata()?.len() {
        return Ok(false);
    }
    let (mut ours, mut theirs, mut offset) = (vec![0; 64 << 10], vec![0; 64 << 10], 0);
    while let count @ 1.. = a.read_at(&mut ours, offset)? {
        b.read_exact_at(&mut theirs[..count], offset)?;
        if ours[..count] != theirs[..count] {
            return Ok(false);
        }
        offset += count as u64;
    }
    Ok(true)
}
