//! Writing to the tree. The guest can make regular files, folders and links, and nothing set-id.

use std::ffi::CStr;
use std::fs::File;
use std::sync::Arc;

use fuse_backend_rs::api::filesystem::Entry;
use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, RenameFlags, Stat, Timestamps};
use rustix::io::{Errno, Result};

use crate::export::Access;
use crate::folder::{Folder, OPEN_FLAGS, SET_ID, path_to};
use crate::tree::{OpenFile, Tree};

/// The removed files that stay usable. Any more answer `ESTALE`.
const MAX_UNLINKED: usize = 256;

fn without_set_id(mode: u32) -> Mode {
    Mode::from_raw_mode(mode) - SET_ID
}

fn is_set_id(status: &Stat) -> bool {
    Mode::from_raw_mode(status.st_mode).intersects(SET_ID)
}

impl Tree {
    pub(crate) fn file_to_write(&mut self, number: u64) -> Result<Arc<File>> {
        if let Some(open) = self.open_file(number).filter(|it| it.is_writable) {
            return Ok(open.file);
        }
        let (node, folder) = self.locate(number)?;
        let file = folder.open_to_write(&node, &self.protected)?;
        Ok(self.keep_writable(number, file))
    }

    fn keep_writable(&mut self, number: u64, file: File) -> Arc<File> {
        let (file, access) = (Arc::new(file), Access::ReadWrite);
        self.files.put(number, OpenFile { file: Arc::clone(&file), is_writable: true, access });
        file
    }

    /// Has `make` add the entry `name`, and looks it up.
    fn add<T>(
        &mut self,
        parent: u64,
        name: &CStr,
        make: impl FnOnce(&Folder) -> Result<T>,
    ) -> Result<(Entry, T)> {
        let folder = self.folder(parent)?;
        folder.check_entry(name, &self.protected)?;
        self.nodes.check_room()?;
        let made = make(&folder)?;
        Ok((self.look_up(parent, name)?, made))
    }

    /// The descriptor is kept, since it can write even if `mode` forbids that.
    pub(crate) fn create(&mut self, parent: u64, name: &CStr, mode: u32) -> Result<Entry> {
        let flags = OFlags::RDWR | OFlags::CREATE | OFlags::EXCL | OPEN_FLAGS;
        let create = |it: &Folder| fs::openat(&it.fd, name, flags, without_set_id(mode));
        let (entry, fd) = self.add(parent, name, create)?;
        self.keep_writable(entry.inode, fd.into());
        Ok(entry)
    }

    pub(crate) fn make_folder(&mut self, parent: u64, name: &CStr, mode: u32) -> Result<Entry> {
        Ok(self.add(parent, name, |it| fs::mkdirat(&it.fd, name, without_set_id(mode)))?.0)
    }

    pub(crate) fn make_symlink(
        &mut self,
        parent: u64,
        name: &CStr,
        target: &CStr,
    ) -> Result<Entry> {
        Ok(self.add(parent, name, |it| fs::symlinkat(target, &it.fd, name))?.0)
    }

    pub(crate) fn link(&mut self, number: u64, parent: u64, name: &CStr) -> Result<Entry> {
        let (node, from) = self.locate(number)?;
        let status = from.status_of(&node)?;
        from.check_change(&status, &self.protected)?;
        if !matches!(node.kind, FileType::RegularFile | FileType::Symlink) || is_set_id(&status) {
            return Err(Errno::PERM);
        }
        let link = |to: &Folder| {
            check_same_export(&from, to)?;
            fs::linkat(&from.fd, &*node.name, &to.fd, name, AtFlags::empty())
        };
        Ok(self.add(parent, name, link)?.0)
    }

    /// Has `remove` take the name away from whatever file has it.
    fn displace(
        &mut self,
        parent: u64,
        name: &CStr,
        remove: impl FnOnce() -> Result<()>,
    ) -> Result<()> {
        let mut open = None;
        if let Some(number) = self.nodes.find(parent, name)
            && self.unlinked.len() < MAX_UNLINKED
        {
            open = self.open_for_later(number).map(|file| (number, file));
        }
        remove()?;
        self.nodes.unlink(parent, name);
        self.unlinked.extend(open);
        Ok(())
    }

    /// Opens a file that is about to lose its name, in every way that the guest may have it open.
    fn open_for_later(&mut self, number: u64) -> Option<OpenFile> {
        if let Some(open) = self.open_file(number).filter(|it| it.is_writable) {
            return Some(open);
        }
        let (node, folder) = self.locate(number).ok()?;
        // Opening a set-id file to write would change it under its other names.
        let is_set_id = is_set_id(&folder.status_of(&node).ok()?);
        let writable =
            (!is_set_id).then(|| folder.open_to_write(&node, &self.protected).ok()).flatten();
        let is_writable = writable.is_some();
        let file = writable.or_else(|| folder.open_to_read(&node).ok())?;
        Some(OpenFile { file: file.into(), is_writable, access: folder.access })
    }

    pub(crate) fn remove(&mut self, parent: u64, name: &CStr, flags: AtFlags) -> Result<()> {
        let folder = self.folder(parent)?;
        folder.check_entry(name, &self.protected)?;
        self.displace(parent, name, || fs::unlinkat(&folder.fd, name, flags))
    }

    pub(crate) fn rename(
        &mut self,
        old: (u64, &CStr),
        new: (u64, &CStr),
        flags: RenameFlags,
    ) -> Result<()> {
        // A whiteout is a device.
        if flags.contains(RenameFlags::WHITEOUT) {
            return Err(Errno::INVAL);
        }
        let (from, to) = (self.folder(old.0)?, self.folder(new.0)?);
        from.check_entry(old.1, &self.protected)?;
        to.check_entry(new.1, &self.protected)?;
        check_same_export(&from, &to)?;
        let rename = || fs::renameat_with(&from.fd, old.1, &to.fd, new.1, flags);
        let swapped = if flags.contains(RenameFlags::EXCHANGE) {
            rename()?;
            self.nodes.unlink(new.0, new.1)
        } else {
            self.displace(new.0, new.1, rename)?;
            None
        };
        for (number, (parent, name)) in [(self.nodes.unlink(old.0, old.1), new), (swapped, old)] {
            if let Some(number) = number {
                self.nodes.link(number, parent, name);
            }
        }
        Ok(())
    }

    /// Calls `change` with a path that leads to the node's file, and cannot be made to lead further.
    fn change(&mut self, number: u64, change: impl FnOnce(&str) -> Result<()>) -> Result<()> {
        if let Some(open) = self.open_file(number).filter(|it| it.is_writable) {
            return change(&path_to(&*open.file));
        }
        if self.nodes.get(number).is_err() {
            let root = self.folder(number)?;
            root.check_writable()?;
            return change(&path_to(&*root.fd));
        }
        let (node, folder) = self.locate(number)?;
        let (fd, status) = folder.open(&node, OFlags::PATH)?;
        folder.check_change(&status, &self.protected)?;
        match node.kind {
            FileType::RegularFile | FileType::Directory | FileType::Symlink => {
                change(&path_to(&fd))
            }
            _ => Err(Errno::PERM),
        }
    }

    pub(crate) fn set_mode(&mut self, number: u64, mode: u32) -> Result<()> {
        self.change(number, |path| fs::chmod(path, without_set_id(mode)))
    }

    pub(crate) fn set_times(&mut self, number: u64, times: &Timestamps) -> Result<()> {
        self.change(number, |path| fs::utimensat(fs::CWD, path, times, AtFlags::empty()))
    }
}

fn check_same_export(one: &Folder, other: &Folder) -> Result<()> {
    if one.export == other.export { Ok(()) } else { Err(Errno::XDEV) }
}
