//! One step down from an open folder of an export. All the rules of access are here.

use std::collections::HashSet;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::os::fd::{AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;

use rustix::fs::{self, AtFlags, Dir, FileType, Mode, OFlags, Stat};
use rustix::io::{Errno, Result};

use crate::export::{Access, Export, is_kernel_interface};
use crate::nodes::{FileId, Node};

const MAX_NAME: usize = 255;
/// Opening must not follow a link, wait for a FIFO's other end, or take a terminal.
pub(crate) const OPEN_FLAGS: OFlags =
    OFlags::NOFOLLOW.union(OFlags::NONBLOCK).union(OFlags::NOCTTY).union(OFlags::CLOEXEC);
pub(crate) const SET_ID: Mode = Mode::SUID.union(Mode::SGID);

/// The files and folders that the guest may not change, although a writable export holds them.
pub(crate) type Protected = HashSet<FileId>;

pub(crate) struct Folder {
    pub(crate) fd: Arc<OwnedFd>,
    /// The index of its export.
    pub(crate) export: usize,
    pub(crate) access: Access,
    pub(crate) device: u64,
    mode: Mode,
    /// These two are as in [`Export`].
    only: Option<Vec<PathBuf>>,
    hidden: Option<FileId>,
}

/// A path that leads to an open file, and no further if that is a link.
pub(crate) fn path_to(fd: &impl AsRawFd) -> String {
    format!("/proc/self/fd/{}", fd.as_raw_fd())
}

/// Refuses all but the name of one entry.
pub(crate) fn check_name(name: &CStr) -> Result<&OsStr> {
    match name.to_bytes() {
        b"" | b"." | b".." => Err(Errno::INVAL),
        bytes if bytes.contains(&b'/') => Err(Errno::INVAL),
        bytes if bytes.len() > MAX_NAME => Err(Errno::NAMETOOLONG),
        bytes => Ok(OsStr::from_bytes(bytes)),
    }
}

impl Folder {
    pub(crate) fn root_of(export: &Export, index: usize) -> Result<Self> {
        let status = fs::fstat(&export.root)?;
        Ok(Self {
            fd: Arc::clone(&export.root),
            export: index,
            access: export.access,
            device: status.st_dev,
            mode: Mode::from_raw_mode(status.st_mode),
            only: export.only.clone(),
            hidden: export.hidden,
        })
    }

    pub(crate) fn shows(&self, name: &OsStr) -> bool {
        self.only.as_ref().is_none_or(|paths| paths.iter().any(|it| it.starts_with(name)))
    }

    /// Under [`Access::ReadPublic`], fails unless a `mode` gives every user this `right`.
    fn check_public(&self, mode: Mode, right: Mode) -> Result<()> {
        if self.access == Access::ReadPublic && !mode.contains(right) {
            return Err(Errno::ACCESS);
        }
        Ok(())
    }

    /// Every other use of an entry starts with this.
    pub(crate) fn status(&self, name: &CStr) -> Result<Stat> {
        if !self.shows(check_name(name)?) {
            return Err(Errno::NOENT);
        }
        self.check_public(self.mode, Mode::XOTH)?;
        let status = fs::statat(&self.fd, name, AtFlags::SYMLINK_NOFOLLOW)?;
        if self.hidden == Some(FileId::of(&status)) { Err(Errno::NOENT) } else { Ok(status) }
    }

    pub(crate) fn status_of(&self, node: &Node) -> Result<Stat> {
        let status = self.status(&node.name)?;
        node.check(&status).map(|()| status)
    }

    /// Opens an entry, and checks that it is the node's file both before and after.
    pub(crate) fn open(&self, node: &Node, flags: OFlags) -> Result<(OwnedFd, Stat)> {
        self.status_of(node)?;
        let fd = fs::openat(&self.fd, &*node.name, flags | OPEN_FLAGS, Mode::empty())?;
        let status = fs::fstat(&fd)?;
        node.check(&status).map(|()| (fd, status))
    }

    pub(crate) fn open_folder(&self, node: &Node, protected: &Protected) -> Result<Self> {
        let (fd, status) = self.open(node, OFlags::PATH | OFlags::DIRECTORY)?;
        if status.st_dev != self.device && is_kernel_interface(&fd).unwrap_or(true) {
            return Err(Errno::ACCESS);
        }
        let name = check_name(&node.name)?;
        let only = self.only.as_ref().map(|paths| {
            Vec::from_iter(paths.iter().filter_map(|it| it.strip_prefix(name).ok().map(Into::into)))
        });
        let is_protected = protected.contains(&FileId::of(&status));
        Ok(Self {
            fd: fd.into(),
            export: self.export,
            hidden: self.hidden,
            access: match self.access {
                Access::ReadWrite if is_protected => Access::Read,
                access => access,
            },
            device: status.st_dev,
            mode: Mode::from_raw_mode(status.st_mode),
            only: only.filter(|paths: &Vec<PathBuf>| !paths.contains(&PathBuf::new())),
        })
    }

    pub(crate) fn list(&self) -> Result<Dir> {
        self.check_public(self.mode, Mode::ROTH | Mode::XOTH)?;
        Dir::new(fs::openat(&self.fd, c".", OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?)
    }

    pub(crate) fn open_to_read(&self, node: &Node) -> Result<File> {
        check_regular(node)?;
        let (fd, status) = self.open(node, OFlags::RDONLY)?;
        self.check_public(Mode::from_raw_mode(status.st_mode), Mode::ROTH)?;
        Ok(fd.into())
    }

    pub(crate) fn open_to_write(&self, node: &Node, protected: &Protected) -> Result<File> {
        check_regular(node)?;
        self.check_change(&self.status_of(node)?, protected)?;
        let (fd, status) = match self.open(node, OFlags::RDWR) {
            Err(Errno::ACCESS) => self.open_despite_mode(node)?,
            opened => opened?,
        };
        // Linux would clear these at the first write, unless we are root.
        let mode = Mode::from_raw_mode(status.st_mode);
        if mode.intersects(SET_ID) {
            fs::fchmod(&fd, mode - SET_ID)?;
        }
        Ok(fd.into())
    }

    /// A program may go on writing to a file that it has made read-only, long after we closed it.
    fn open_despite_mode(&self, node: &Node) -> Result<(OwnedFd, Stat)> {
        let (held, status) = self.open(node, OFlags::PATH)?;
        let (path, mode) = (path_to(&held), Mode::from_raw_mode(status.st_mode));
        fs::chmod(&path, mode | Mode::RUSR | Mode::WUSR).map_err(|_| Errno::ACCESS)?;
        let opened = fs::open(&path, OFlags::RDWR | OFlags::CLOEXEC, Mode::empty());
        fs::chmod(&path, mode)?;
        Ok((opened?, status))
    }

    /// Fails unless the guest may change the entry that has this status.
    pub(crate) fn check_change(&self, status: &Stat, protected: &Protected) -> Result<()> {
        if self.access != Access::ReadWrite || protected.contains(&FileId::of(status)) {
            return Err(Errno::ROFS);
        }
        Ok(())
    }

    /// Fails unless the guest may change this folder itself.
    pub(crate) fn check_writable(&self) -> Result<()> {
        if self.access != Access::ReadWrite || self.only.is_some() {
            return Err(Errno::ROFS);
        }
        Ok(())
    }

    /// Fails unless the guest may add, remove or replace the entry `name`.
    pub(crate) fn check_entry(&self, name: &CStr, protected: &Protected) -> Result<()> {
        self.check_writable()?;
        match self.status(name) {
            Err(Errno::NOENT) => Ok(()),
            status => self.check_change(&status?, protected),
        }
    }
}

/// Opening a device has effects of its own.
fn check_regular(node: &Node) -> Result<()> {
    if node.kind == FileType::RegularFile { Ok(()) } else { Err(Errno::INVAL) }
}
