//! Which file a path leads to, however it is spelled.

use std::ffi::OsString;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::{fs, io, iter};

use rustix::fs::{FileType, Mode, OFlags, Stat};

/// How many symbolic links Linux follows (path_resolution(7)).
const MAX_LINKS: usize = 40;

/// A regular file or block device, or the place where a file would be created.
#[derive(Debug, PartialEq, Eq)]
pub(crate) enum Identity {
    File { device: u64, inode: u64 },
    BlockDevice(u64),
    Absent { folder: Box<Identity>, name: OsString },
}

impl Identity {
    /// None for a folder, and for a pipe, a terminal and the like, which any number may share.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        match rustix::fs::stat(path) {
            Ok(status) => Self::of_status(&status),
            Err(_) => Self::of_absent(path, MAX_LINKS),
        }
    }

    pub(crate) fn of_open(file: impl AsFd) -> Option<Self> {
        Self::of_status(&rustix::fs::fstat(file).ok()?)
    }

    fn of_status(status: &Stat) -> Option<Self> {
        match FileType::from_raw_mode(status.st_mode) {
            FileType::RegularFile => Some(Self::inode(status)),
            FileType::BlockDevice => Some(Self::BlockDevice(status.st_rdev)),
            _ => None,
        }
    }

    fn inode(status: &Stat) -> Self {
        Self::File { device: status.st_dev, inode: status.st_ino }
    }

    /// `levels` bounds the recursion through missing folders, since links can form a loop.
    fn of_absent(path: &Path, levels: usize) -> Option<Self> {
        let path = follow_links(path);
        let name = path.file_name()?.to_owned();
        let folder = match rustix::fs::stat(parent(&path)) {
            Ok(status) => Self::inode(&status),
            Err(_) => Self::of_absent(parent(&path), levels.checked_sub(1)?)?,
        };
        Some(Self::Absent { folder: Box::new(folder), name })
    }
}

/// Our standard output or error, if it is redirected to the file at `path`.
pub(crate) fn standard_stream_at(path: &Path) -> Option<BorrowedFd<'static>> {
    let identity = Identity::of(path)?;
    let streams = [rustix::stdio::stdout(), rustix::stdio::stderr()];
    streams.into_iter().find(|stream| Identity::of_open(stream).as_ref() == Some(&identity))
}

/// The final target of `path` if it is a symbolic link. The target need not exist.
pub fn follow_links(path: &Path) -> PathBuf {
    let links = iter::successors(Some(path.to_owned()), |link| {
        Some(link.with_file_name(fs::read_link(link).ok()?))
    });
    links.take(MAX_LINKS + 1).last().unwrap_or_default()
}

/// Where `path` leads, with no link on the way. What it names need not exist.
pub fn real_path(path: &Path) -> PathBuf {
    let path = Path::new(".").join(follow_links(path));
    let resolve =
        |part: &Path| Some(fs::canonicalize(part).ok()?.join(path.strip_prefix(part).ok()?));
    path.ancestors().find_map(resolve).unwrap_or_default()
}

pub(crate) fn parent(path: &Path) -> &Path {
    path.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."))
}

/// Opens a folder, to name files relative to it. The empty path is the working directory.
pub fn open_folder(path: &Path) -> io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
    Ok(rustix::fs::open(Path::new(".").join(path), flags, Mode::empty())?)
}

/// Opens the folder that `path` is in.
pub fn open_parent(path: &Path) -> io::Result<OwnedFd> {
    open_folder(parent(path))
}
