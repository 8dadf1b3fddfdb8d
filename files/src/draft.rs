//! A new file that gets its name only when it is ready.
//!
//! Until then it has none (`O_TMPFILE`), so not even `kill -9` leaves it behind. A file system
//! without such files, as NFS is, gets a hidden name instead.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, CWD, FileType, Gid, Mode, OFlags, RenameFlags, Uid};
use rustix::io::Errno;

/// A file that goes away unless it is published.
#[derive(Debug)]
pub struct Draft {
    file: File,
    folder: OwnedFd,
    hidden_name: Option<String>,
}

impl Draft {
    /// An empty file in `folder`. The umask applies to `mode`.
    pub fn new(folder: impl AsFd, mode: u32) -> io::Result<Self> {
        let (folder, mode) = (folder.as_fd().try_clone_to_owned()?, permissions(mode));
        let flags = OFlags::RDWR | OFlags::CLOEXEC;
        if let Ok(file) = fs::openat(&folder, ".", flags | OFlags::TMPFILE, mode)
            && path_in_proc(&file).exists()
        {
            return Ok(Self { file: file.into(), folder, hidden_name: None });
        }
        let name = hidden_name();
        let file = fs::openat(&folder, &name, flags | OFlags::CREATE | OFlags::EXCL, mode)?;
        Ok(Self { file: file.into(), folder, hidden_name: Some(name) })
    }

    /// The same, but with the permissions of the regular file `name` if there is one, and with its
    /// owner and group as far as we may give them.
    pub fn replacing(folder: impl AsFd, name: &OsStr, mode: u32) -> io::Result<Self> {
        let old = fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW).ok();
        let Some(old) = old.filter(|it| FileType::from_raw_mode(it.st_mode).is_file()) else {
            return Self::new(folder, mode);
        };
        let draft = Self::new(folder, old.st_mode)?;
        _ = fs::fchown(&draft.file, None, Some(Gid::from_raw(old.st_gid)));
        // This undoes the umask. A file system without modes refuses it.
        _ = fs::fchmod(&draft.file, permissions(old.st_mode));
        if rustix::process::geteuid().is_root() {
            _ = fs::fchown(&draft.file, Some(Uid::from_raw(old.st_uid)), None);
        }
        Ok(draft)
    }

    /// The file, open for reading and writing.
    pub fn file(&self) -> &File {
        &self.file
    }

    /// Gives the file `name`, or fails with `AlreadyExists` if that is taken.
    pub fn publish_new(&mut self, name: &OsStr) -> io::Result<()> {
        match &self.hidden_name {
            None => {
                let path = path_in_proc(&self.file);
                fs::linkat(CWD, path, &self.folder, name, AtFlags::SYMLINK_FOLLOW)?;
            }
            Some(hidden) => rename_to_new(&self.folder, hidden.as_ref(), name)?,
        }
        self.hidden_name = None;
        Ok(())
    }

    /// Gives the file `name`, in one step. A link of that name is replaced, and not followed.
    pub fn publish(&mut self, name: &OsStr) -> io::Result<()> {
        match self.publish_new(name) {
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => {}
            published => return published,
        }
        // Some file systems report a full disk only on a sync.
        self.file.sync_data()?;
        let hidden = match self.hidden_name.take() {
            Some(hidden) => hidden,
            None => {
                let hidden = hidden_name();
                self.publish_new(hidden.as_ref())?;
                hidden
            }
        };
        fs::renameat(&self.folder, &*self.hidden_name.insert(hidden), &self.folder, name)?;
        self.hidden_name = None;
        Ok(())
    }
}

impl Drop for Draft {
    fn drop(&mut self) {
        if let Some(name) = &self.hidden_name {
            _ = fs::unlinkat(&self.folder, name, AtFlags::empty());
        }
    }
}

/// Renames an entry of `folder`, or fails with `AlreadyExists` if the new name is taken.
pub fn rename_to_new(folder: impl AsFd, old: &OsStr, new: &OsStr) -> io::Result<()> {
    Ok(match fs::renameat_with(&folder, old, &folder, new, RenameFlags::NOREPLACE) {
        // Some file systems have no rename that refuses to replace.
        Err(Errno::INVAL | Errno::NOSYS) => {
            match fs::statat(&folder, new, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(_) => Err(Errno::EXIST),
                Err(_) => fs::renameat(&folder, old, &folder, new),
            }
        }
        renamed => renamed,
    }?)
}

/// Drops the file's type, and the set-id and sticky bits.
fn permissions(mode: u32) -> Mode {
    Mode::from_raw_mode(mode & 0o777)
}

/// A random name, for an entry that is about to be renamed.
pub fn hidden_name() -> String {
    format!(".tprof-{:016x}", fastrand::u64(..))
}

/// Without privilege, only this path lets a file that has no name be linked (open(2)).
fn path_in_proc(file: &impl AsRawFd) -> PathBuf {
    Path::new("/proc/self/fd").join(file.as_raw_fd().to_string())
}
