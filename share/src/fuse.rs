//! FUSE's operations in terms of the tree. Those that are left out answer `ENOSYS`.
//!
//! Linux then keeps locks to itself, and asks no more for extended attributes.

use std::ffi::CStr;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::sync::Arc;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{CreateIn, stat64, statvfs64};
use fuse_backend_rs::api::filesystem::{
    Context, DirEntry, Entry, FileSystem, FsOptions, OpenOptions, SetattrValid, ZeroCopyReader,
    ZeroCopyWriter,
};
use parking_lot::Mutex;
use rustix::fs::{self, AtFlags, FileType, RenameFlags, Timespec, Timestamps};
use rustix::io::Errno;

use crate::tree::Tree;

pub(crate) struct Operations(pub(crate) Arc<Mutex<Tree>>);

/// Has only the trait's defaults.
struct Empty;

impl FileSystem for Empty {
    type Inode = u64;
    type Handle = u64;
}

impl FileSystem for Operations {
    type Inode = u64;
    type Handle = u64;

    fn init(&self, _: FsOptions) -> io::Result<FsOptions> {
        Ok(FsOptions::ASYNC_READ
            | FsOptions::BIG_WRITES
            | FsOptions::AUTO_INVAL_DATA
            | FsOptions::DO_READDIRPLUS
            | FsOptions::PARALLEL_DIROPS
            | FsOptions::CACHE_SYMLINKS)
    }

    fn lookup(&self, _: &Context, parent: u64, name: &CStr) -> io::Result<Entry> {
        Ok(self.0.lock().look_up(parent, name)?)
    }

    fn forget(&self, _: &Context, node: u64, lookups: u64) {
        self.0.lock().forget(node, lookups);
    }

    fn getattr(&self, _: &Context, node: u64, _: Option<u64>) -> io::Result<(stat64, Duration)> {
        let (attributes, timeout) = self.0.lock().attributes(node)?;
        Ok((attributes.into(), timeout))
    }

    /// A change of owner succeeds and does nothing: every file stays ours, and looks like root's.
    fn setattr(
        &self,
        context: &Context,
        node: u64,
        new: stat64,
        _: Option<u64>,
        valid: SetattrValid,
    ) -> io::Result<(stat64, Duration)> {
        let mut tree = self.0.lock();
        if valid.contains(SetattrValid::SIZE) {
            tree.file_to_write(node)?.set_len(new.st_size.cast_unsigned())?;
        }
        if valid.contains(SetattrValid::MODE) {
            tree.set_mode(node, new.st_mode)?;
        }
        let time = |given, now, tv_sec, tv_nsec| match (valid.contains(given), valid.contains(now))
        {
            (_, true) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_NOW },
            (true, false) => Timespec { tv_sec, tv_nsec },
            (false, false) => Timespec { tv_sec: 0, tv_nsec: fs::UTIME_OMIT },
        };
        if valid.intersects(SetattrValid::ATIME | SetattrValid::MTIME) {
            use SetattrValid as Valid;
            let last_access = time(Valid::ATIME, Valid::ATIME_NOW, new.st_atime, new.st_atime_nsec);
            let last_modification =
                time(Valid::MTIME, Valid::MTIME_NOW, new.st_mtime, new.st_mtime_nsec);
            tree.set_times(node, &Timestamps { last_access, last_modification })?;
        }
        drop(tree);
        self.getattr(context, node, None)
    }

    fn readlink(&self, _: &Context, node: u64) -> io::Result<Vec<u8>> {
        Ok(self.0.lock().read_link(node)?)
    }

    fn symlink(&self, _: &Context, target: &CStr, parent: u64, name: &CStr) -> io::Result<Entry> {
        Ok(self.0.lock().make_symlink(parent, name, target)?)
    }

    fn mknod(
        &self,
        _: &Context,
        parent: u64,
        name: &CStr,
        mode: u32,
        _: u32,
        _: u32,
    ) -> io::Result<Entry> {
        if FileType::from_raw_mode(mode) != FileType::RegularFile {
            return Err(Errno::PERM.into());
        }
        Ok(self.0.lock().create(parent, name, mode)?)
    }

    fn mkdir(&self, _: &Context, parent: u64, name: &CStr, mode: u32, _: u32) -> io::Result<Entry> {
        Ok(self.0.lock().make_folder(parent, name, mode)?)
    }

    fn unlink(&self, _: &Context, parent: u64, name: &CStr) -> io::Result<()> {
        Ok(self.0.lock().remove(parent, name, AtFlags::empty())?)
    }

    fn rmdir(&self, _: &Context, parent: u64, name: &CStr) -> io::Result<()> {
        Ok(self.0.lock().remove(parent, name, AtFlags::REMOVEDIR)?)
    }

    fn rename(
        &self,
        _: &Context,
        old_parent: u64,
        old: &CStr,
        new_parent: u64,
        new: &CStr,
        flags: u32,
    ) -> io::Result<()> {
        let flags = RenameFlags::from_bits_truncate(flags);
        Ok(self.0.lock().rename((old_parent, old), (new_parent, new), flags)?)
    }

    fn link(&self, _: &Context, node: u64, parent: u64, name: &CStr) -> io::Result<Entry> {
        Ok(self.0.lock().link(node, parent, name)?)
    }

    /// Linux takes this answer to mean that files need no opening, and that it may cache them.
    fn open(
        &self,
        _: &Context,
        _: u64,
        _: u32,
        _: u32,
    ) -> io::Result<(Option<u64>, OpenOptions, Option<u32>)> {
        Err(Errno::NOSYS.into())
    }

    fn opendir(&self, _: &Context, _: u64, _: u32) -> io::Result<(Option<u64>, OpenOptions)> {
        Err(Errno::NOSYS.into())
    }

    fn create(
        &self,
        _: &Context,
        parent: u64,
        name: &CStr,
        how: CreateIn,
    ) -> io::Result<(Entry, Option<u64>, OpenOptions, Option<u32>)> {
        Ok((self.0.lock().create(parent, name, how.mode)?, None, OpenOptions::KEEP_CACHE, None))
    }

    /// A short answer tells Linux that the file ends there.
    fn read(
        &self,
        _: &Context,
        node: u64,
        _: u64,
        reply: &mut dyn ZeroCopyWriter,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: u32,
    ) -> io::Result<usize> {
        let (mut tree, size) = (self.0.lock(), size as usize);
        if size > reply.available_bytes() {
            return Err(Errno::INVAL.into());
        }
        if let Some(contents) = tree.generated_contents(node) {
            let rest = usize::try_from(offset).ok().and_then(|it| contents.get(it..));
            return reply.write(rest.map_or(&[], |it| &it[..size.min(it.len())]));
        }
        let (file, mut bytes, mut done) = (tree.file_to_read(node)?, vec![0; size], 0);
        while done < size {
            match file.read_at(&mut bytes[done..], offset.saturating_add(done as u64))? {
                0 => break,
                length => done += length,
            }
        }
        tree.note_contents(node, offset, &bytes[..done]);
        reply.write(&bytes[..done])
    }

    fn write(
        &self,
        _: &Context,
        node: u64,
        _: u64,
        request: &mut dyn ZeroCopyReader,
        size: u32,
        offset: u64,
        _: Option<u64>,
        _: bool,
        _: u32,
        _: u32,
    ) -> io::Result<usize> {
        let (file, mut bytes) = (self.0.lock().file_to_write(node)?, Vec::new());
        request.take(size.into()).read_to_end(&mut bytes)?;
        self.0.lock().note_contents(node, offset, &bytes);
        file.write_all_at(&bytes, offset).map(|()| bytes.len())
    }

    fn fsync(&self, _: &Context, node: u64, is_data_only: bool, _: u64) -> io::Result<()> {
        let file = self.0.lock().file_to_read(node)?;
        if is_data_only { file.sync_data() } else { file.sync_all() }
    }

    fn fsyncdir(&self, _: &Context, node: u64, _: bool, _: u64) -> io::Result<()> {
        Ok(fs::fsync(self.0.lock().folder(node)?.list()?.fd()?)?)
    }

    fn readdir(
        &self,
        _: &Context,
        node: u64,
        _: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry) -> io::Result<usize>,
    ) -> io::Result<()> {
        Ok(self.0.lock().list(node, offset, |_, _, entry| add(entry).is_ok_and(|it| it > 0))?)
    }

    /// A listing that looks each entry up spares `ls -l`, `find` and `git` a request for each.
    fn readdirplus(
        &self,
        _: &Context,
        node: u64,
        _: u64,
        _: u32,
        offset: u64,
        add: &mut dyn FnMut(DirEntry, Entry) -> io::Result<usize>,
    ) -> io::Result<()> {
        let add = |tree: &mut Tree, name: &CStr, listed: DirEntry| {
            // With node 0, Linux takes only the name.
            let entry = tree.nodes.has_spare_room().then(|| tree.look_up(node, name).ok());
            let entry = entry.flatten().unwrap_or_default();
            let is_added = add(listed, entry).is_ok_and(|length| length > 0);
            if !is_added {
                tree.forget(entry.inode, 1);
            }
            is_added
        };
        Ok(self.0.lock().list(node, offset, add)?)
    }

    fn statfs(&self, context: &Context, node: u64) -> io::Result<statvfs64> {
        // Safe code has no other way to a value of this type.
        let mut answer = Empty.statfs(context, node)?;
        let mut tree = self.0.lock();
        if let Ok(folder) = tree.folder(node).or_else(|_| tree.locate(node).map(|it| it.1)) {
            let host = fs::fstatvfs(&folder.fd)?;
            (answer.f_bsize, answer.f_frsize) = (host.f_bsize, host.f_frsize);
            (answer.f_blocks, answer.f_bfree) = (host.f_blocks, host.f_bfree);
            (answer.f_bavail, answer.f_files) = (host.f_bavail, host.f_files);
            answer.f_ffree = host.f_ffree;
        }
        Ok(answer)
    }
}
