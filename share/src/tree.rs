//! The exports as one tree of nodes, and reading from it.
//!
//! The guest opens nothing: it reads and writes by node, and we keep the most recently used
//! descriptors. So it needs no request to open or close a file, and cannot use up our descriptors.

use std::collections::HashMap;
use std::ffi::{CStr, OsStr};
use std::fs::File;
use std::num::NonZeroUsize;
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use fuse_backend_rs::abi::fuse_abi::{Attr, ROOT_ID};
use fuse_backend_rs::api::filesystem::{DirEntry, Entry};
use lru::LruCache;
use rustix::fs::{self, FileType, Stat};
use rustix::io::{Errno, Result};

use crate::export::{Access, Export};
use crate::folder::{Folder, Protected, check_name};
use crate::nodes::{FileId, Node, Nodes, kind_of};
use crate::programs::MAX_PROGRAMS;

/// The folder at the root whose files [`Host::generate`] makes.
pub const GENERATED: &str = "generated";
const GENERATED_NODE: u64 = ROOT_ID + 1;
const FIRST_EXPORT_NODE: u64 = ROOT_ID + 2;

const OPEN_FOLDERS: NonZeroUsize = NonZeroUsize::new(64).unwrap();
const OPEN_FILES: NonZeroUsize = NonZeroUsize::new(128).unwrap();
const GENERATED_FILES: NonZeroUsize = NonZeroUsize::new(8).unwrap();
/// No path that Linux accepts has more names.
const MAX_DEPTH: usize = 2048;
/// For how long the guest may cache installed software, and the user's own files.
const SOFTWARE_TIMEOUT: Duration = Duration::from_secs(24 * 60 * 60);
const USER_TIMEOUT: Duration = Duration::from_secs(1);

/// What a [`FileServer`](crate::FileServer) asks of the program around it.
pub trait Host: Send {
    /// The contents of a file in [`GENERATED`], if it has one of this name.
    fn generate(&mut self, name: &OsStr) -> Option<Vec<u8>>;
}

#[derive(Clone)]
pub(crate) struct OpenFile {
    pub(crate) file: Arc<File>,
    pub(crate) is_writable: bool,
    pub(crate) access: Access,
}

pub(crate) struct Tree {
    exports: Vec<Export>,
    host: Box<dyn Host>,
    pub(crate) protected: Protected,
    pub(crate) nodes: Nodes,
    folders: LruCache<u64, Arc<Folder>>,
    pub(crate) files: LruCache<u64, OpenFile>,
    /// Files that the guest has removed and may still have open. No name leads to them.
    pub(crate) unlinked: HashMap<u64, OpenFile>,
    pub(crate) programs: LruCache<u64, ()>,
    generated: LruCache<Arc<CStr>, Arc<Vec<u8>>>,
    /// The host's devices, in the order in which they were met.
    devices: Vec<u64>,
}

impl Tree {
    pub(crate) fn new(exports: Vec<Export>, protected: Vec<FileId>, host: Box<dyn Host>) -> Self {
        // What is shared without `,rw` stays so where it lies in a share that has it.
        let read_only = exports.iter().filter(|it| it.access != Access::ReadWrite);
        let statuses = read_only.filter_map(|it| fs::stat(it.host_path()).ok());
        Self {
            protected: statuses.map(|it| FileId::of(&it)).chain(protected).collect(),
            nodes: Nodes::new(FIRST_EXPORT_NODE + exports.len() as u64),
            folders: LruCache::new(OPEN_FOLDERS),
            files: LruCache::new(OPEN_FILES),
            unlinked: HashMap::new(),
            programs: LruCache::new(MAX_PROGRAMS),
            generated: LruCache::new(GENERATED_FILES),
            devices: Vec::new(),
            exports,
            host,
        }
    }

    /// The index of the export whose root is this node.
    fn export_at(&self, number: u64) -> Option<usize> {
        let index = usize::try_from(number.checked_sub(FIRST_EXPORT_NODE)?).ok()?;
        (index < self.exports.len()).then_some(index)
    }

    /// The nodes from `number` up to, but without, the first that is an export's root or `is_known`.
    /// That one's number comes first.
    fn ancestry(&self, mut number: u64, is_known: impl Fn(u64) -> bool) -> Result<(u64, Vec<u64>)> {
        let mut below = Vec::new();
        while !is_known(number) && self.export_at(number).is_none() {
            if below.len() == MAX_DEPTH {
                return Err(Errno::NAMETOOLONG);
            }
            below.push(number);
            number = self.nodes.get(number)?.parent;
        }
        Ok((number, below))
    }

    pub(crate) fn folder(&mut self, number: u64) -> Result<Arc<Folder>> {
        let (top, below) = self.ancestry(number, |it| self.folders.contains(&it))?;
        let mut folder = match (self.folders.get(&top).cloned(), self.export_at(top)) {
            (Some(folder), _) => folder,
            (None, index) => {
                let index = index.ok_or(Errno::STALE)?;
                let root = Arc::new(Folder::root_of(&self.exports[index], index)?);
                self.folders.put(top, Arc::clone(&root));
                root
            }
        };
        for number in below.into_iter().rev() {
            folder = folder.open_folder(self.nodes.get(number)?, &self.protected)?.into();
            self.folders.put(number, Arc::clone(&folder));
        }
        Ok(folder)
    }

    /// A node, and the folder that it is in.
    pub(crate) fn locate(&mut self, number: u64) -> Result<(Node, Arc<Folder>)> {
        let node = self.nodes.get(number)?.clone();
        let folder = self.folder(node.parent)?;
        Ok((node, folder))
    }

    pub(crate) fn open_file(&mut self, number: u64) -> Option<OpenFile> {
        self.unlinked.get(&number).or_else(|| self.files.get(&number)).cloned()
    }

    pub(crate) fn file_to_read(&mut self, number: u64) -> Result<Arc<File>> {
        if let Some(open) = self.open_file(number) {
            return Ok(open.file);
        }
        let (node, folder) = self.locate(number)?;
        let file = Arc::new(folder.open_to_read(&node)?);
        let open = OpenFile { file: Arc::clone(&file), is_writable: false, access: folder.access };
        self.files.put(number, open);
        Ok(file)
    }

    /// A node's export, and its path there.
    pub(crate) fn path_of(&self, number: u64) -> Result<(&Export, PathBuf)> {
        let (root, nodes) = self.ancestry(number, |_| false)?;
        let export = &self.exports[self.export_at(root).ok_or(Errno::STALE)?];
        let name = |&it| Ok(OsStr::from_bytes(self.nodes.get(it)?.name.to_bytes()));
        Ok((export, nodes.iter().rev().map(name).collect::<Result<_>>()?))
    }

    /// The contents of a node in [`GENERATED`].
    pub(crate) fn generated_contents(&mut self, number: u64) -> Option<Arc<Vec<u8>>> {
        let node = self.nodes.get(number).ok().filter(|it| it.parent == GENERATED_NODE)?;
        self.generate(&Arc::clone(&node.name)).ok()
    }

    fn generate(&mut self, name: &CStr) -> Result<Arc<Vec<u8>>> {
        let generate = || Ok(self.host.generate(check_name(name)?).ok_or(Errno::NOENT)?.into());
        self.generated.try_get_or_insert(name.into(), generate).cloned()
    }

    pub(crate) fn look_up(&mut self, parent: u64, name: &CStr) -> Result<Entry> {
        let number = match parent {
            ROOT_ID if name.to_bytes() == GENERATED.as_bytes() => GENERATED_NODE,
            ROOT_ID => {
                let index = name.to_str().ok().and_then(|it| it.parse::<u32>().ok());
                let number = index.map(|it| FIRST_EXPORT_NODE + u64::from(it));
                number.filter(|&it| self.export_at(it).is_some()).ok_or(Errno::NOENT)?
            }
            GENERATED_NODE => {
                self.generate(name)?;
                self.nodes.look_up(parent, name, (FileId::default(), FileType::RegularFile))?
            }
            _ => {
                let folder = self.folder(parent)?;
                let timeout = timeout_for(folder.access);
                let status = match folder.status(name) {
                    // Node 0 lets the guest remember that the name is absent.
                    Err(Errno::NOENT) => return Ok(entry(0, Attr::default(), timeout)),
                    status => status?,
                };
                let file = (FileId::of(&status), kind_of(&status));
                let number = self.nodes.look_up(parent, name, file)?;
                return Ok(entry(number, self.as_seen_by_guest(&status), timeout));
            }
        };
        let (attributes, timeout) = self.attributes(number)?;
        Ok(entry(number, attributes, timeout))
    }

    pub(crate) fn forget(&mut self, number: u64, lookups: u64) {
        if self.nodes.forget(number, lookups) {
            self.folders.pop(&number);
            self.files.pop(&number);
            self.programs.pop(&number);
            self.unlinked.remove(&number);
        }
    }

    /// A node's attributes, and for how long they hold.
    pub(crate) fn attributes(&mut self, number: u64) -> Result<(Attr, Duration)> {
        let made_up = |kind: FileType, permissions, size: usize| {
            let (mode, size) = (kind.as_raw_mode() | permissions, size as u64);
            Ok((Attr { ino: number, mode, size, nlink: 1, ..Attr::default() }, SOFTWARE_TIMEOUT))
        };
        let (status, access) = if matches!(number, ROOT_ID | GENERATED_NODE) {
            return made_up(FileType::Directory, 0o555, 0);
        } else if let Some(contents) = self.generated_contents(number) {
            return made_up(FileType::RegularFile, 0o444, contents.len());
        } else if let Some(export) = self.export_at(number).map(|it| &self.exports[it]) {
            (fs::fstat(&export.root)?, export.access)
        } else if let Some(open) = self.open_file(number) {
            (fs::fstat(&open.file)?, open.access)
        } else {
            let (node, folder) = self.locate(number)?;
            (folder.status_of(&node)?, folder.access)
        };
        Ok((self.as_seen_by_guest(&status), timeout_for(access)))
    }

    /// Every file is root's, as the command runs as root.
    #[expect(clippy::cast_possible_truncation, clippy::cast_sign_loss, reason = "as FUSE has them")]
    #[allow(clippy::unnecessary_cast, reason = "the types differ between architectures")]
    fn as_seen_by_guest(&mut self, status: &Stat) -> Attr {
        Attr {
            ino: self.inode_number(FileId::of(status)),
            size: status.st_size as u64,
            blocks: status.st_blocks as u64,
            atime: status.st_atime as u64,
            mtime: status.st_mtime as u64,
            ctime: status.st_ctime as u64,
            atimensec: status.st_atime_nsec as u32,
            mtimensec: status.st_mtime_nsec as u32,
            ctimensec: status.st_ctime_nsec as u32,
            mode: status.st_mode,
            nlink: status.st_nlink as u32,
            blksize: status.st_blksize as u32,
            ..Attr::default()
        }
    }

    /// The guest sees one device, so files of different ones must differ in their inode numbers.
    fn inode_number(&mut self, FileId(device, inode): FileId) -> u64 {
        let index = self.devices.iter().position(|&it| it == device).unwrap_or_else(|| {
            self.devices.push(device);
            self.devices.len() - 1
        });
        inode ^ (index as u64) << 48
    }

    pub(crate) fn read_link(&mut self, number: u64) -> Result<Vec<u8>> {
        let (node, folder) = self.locate(number)?;
        folder.status_of(&node)?;
        Ok(fs::readlinkat(&folder.fd, &*node.name, Vec::new())?.into_bytes())
    }

    /// Gives `add` the entries after `offset`, until it has no more room.
    pub(crate) fn list(
        &mut self,
        number: u64,
        offset: u64,
        mut add: impl FnMut(&mut Self, &CStr, DirEntry) -> bool,
    ) -> Result<()> {
        // Listing nothing here keeps `find /` from meeting each export twice.
        if matches!(number, ROOT_ID | GENERATED_NODE) {
            return Ok(());
        }
        let folder = self.folder(number)?;
        let mut entries = folder.list()?;
        entries.seek(offset.cast_signed())?;
        for entry in entries {
            let entry = entry?;
            let name = entry.file_name();
            if check_name(name).is_ok_and(|it| !folder.shows(it)) {
                continue;
            }
            let type_ = match entry.file_type() {
                FileType::Unknown => 0,
                kind => kind.as_raw_mode() >> 12,
            };
            let ino = self.inode_number(FileId(folder.device, entry.ino()));
            let offset = entry.offset().cast_unsigned();
            if !add(self, name, DirEntry { ino, offset, type_, name: name.to_bytes() }) {
                break;
            }
        }
        Ok(())
    }
}

fn timeout_for(access: Access) -> Duration {
    if access == Access::ReadPublic { SOFTWARE_TIMEOUT } else { USER_TIMEOUT }
}

fn entry(inode: u64, attributes: Attr, timeout: Duration) -> Entry {
    let attr = attributes.into();
    Entry { inode, attr, attr_timeout: timeout, entry_timeout: timeout, ..Entry::default() }
}
