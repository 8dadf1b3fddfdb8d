//! What is shared, and on what terms.

use std::ffi::{OsStr, OsString};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::{fs, io};

use rustix::fs::{Mode, OFlags};

use crate::nodes::FileId;

/// What the guest may do with an export's files.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// Read what every user of the host may.
    ReadPublic,
    /// Read what we may.
    Read,
    /// Read and write what we may.
    ReadWrite,
}

/// A host folder, or a part of one, that the guest can reach.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Export {
    /// The folder's real path on the host.
    pub host: PathBuf,
    /// Where the guest finds the folder, or else its one `file`.
    pub guest: PathBuf,
    /// The name in the folder, if a single file is shared.
    pub file: Option<OsString>,
    /// What the guest may do.
    pub access: Access,
    /// If there is such a list, only these relative paths are shared, with all that is below them.
    pub(crate) only: Option<Vec<PathBuf>>,
    /// A folder below it that is left out.
    pub(crate) hidden: Option<FileId>,
    /// Opened before the boot, so that nothing a guest does to the path changes what it gets.
    pub(crate) root: Arc<OwnedFd>,
}

/// A path that cannot be shared.
#[derive(Debug, thiserror::Error)]
#[error("cannot share {}: {cause}", path.display())]
pub struct ExportError {
    path: PathBuf,
    cause: io::Error,
}

impl Export {
    /// All of a folder, or a single file. Links in `host` are followed.
    pub fn new(host: &Path, guest: PathBuf, access: Access) -> Result<Self, ExportError> {
        Self::open(host, guest, access).map_err(|cause| ExportError { path: host.into(), cause })
    }

    fn open(host: &Path, guest: PathBuf, access: Access) -> io::Result<Self> {
        let mut host = fs::canonicalize(host)?;
        let mut file = None;
        if host.is_file() {
            file = host.file_name().map(OsString::from);
            host.pop();
        } else if !host.is_dir() {
            return Err(io::Error::other("it is neither a folder nor a regular file"));
        }
        let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
        let root = rustix::fs::open(&host, flags, Mode::empty())?;
        if is_kernel_interface(&root)? {
            return Err(io::Error::other("it is a part of the host's /proc or /sys"));
        }
        let only = file.as_ref().map(|name| vec![name.into()]);
        Ok(Self { host, guest, file, access, only, hidden: None, root: root.into() })
    }

    /// Shares only these relative paths of the folder.
    pub fn only(self, paths: Vec<PathBuf>) -> Self {
        Self { only: Some(paths), ..self }
    }

    /// The real path of the folder, or of its one file.
    pub fn host_path(&self) -> PathBuf {
        self.host.iter().chain(self.file.as_deref()).collect()
    }
}

/// Whether a folder is in procfs or sysfs, through which the guest could reach our own memory and
/// environment, or the host's settings.
pub(crate) fn is_kernel_interface(folder: &OwnedFd) -> io::Result<bool> {
    const SYSFS_MAGIC: rustix::fs::FsWord = 0x6265_6572;
    Ok([rustix::fs::PROC_SUPER_MAGIC, SYSFS_MAGIC].contains(&rustix::fs::fstatfs(folder)?.f_type))
}

/// A folder or file that the user asks to share.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Share {
    host: PathBuf,
    guest: Option<PathBuf>,
    access: Access,
}

impl Share {
    /// Reads `HOST[:/GUEST][,rw]`, split at the last `:/`.
    pub fn parse(text: &OsStr) -> Result<Self, &'static str> {
        let (bytes, access) = match text.as_bytes().strip_suffix(b",rw") {
            Some(rest) => (rest, Access::ReadWrite),
            None => (text.as_bytes(), Access::Read),
        };
        let path = |bytes| PathBuf::from(OsStr::from_bytes(bytes));
        let (host, guest) = match bytes.windows(2).rposition(|pair| pair == b":/") {
            Some(colon) => (&bytes[..colon], Some(path(&bytes[colon + 1..]))),
            None => (bytes, None),
        };
        if host.is_empty() {
            return Err("expected HOST[:/GUEST][,rw]");
        }
        Ok(Self { host: path(host), guest, access })
    }

    /// The path on the host, as it was given.
    pub fn host(&self) -> &Path {
        &self.host
    }

    /// Whether the guest's writes reach the host.
    pub fn is_writable(&self) -> bool {
        self.access == Access::ReadWrite
    }

    /// Opens it. A relative path keeps its meaning in the guest's `workdir`.
    pub fn export(&self, workdir: &Path) -> Result<Export, ExportError> {
        let guest = workdir.join(self.guest.as_ref().unwrap_or(&self.host));
        Export::new(&self.host, guest.components().collect(), self.access)
    }
}
