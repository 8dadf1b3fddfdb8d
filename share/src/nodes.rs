//! The files that the guest knows by number.
//!
//! A node is a name in a parent node, and holds no descriptor. It lasts from the guest's first
//! lookup until the guest forgets it, and its number is never used again.

use std::collections::HashMap;
use std::ffi::CStr;
use std::sync::Arc;

use rustix::fs::{FileType, Stat};
use rustix::io::{Errno, Result};

/// The memory that nodes may take: enough for about a million.
const MAX_BYTES: usize = 256 << 20;
/// A node's entries in both tables, with their spare room, but without its name.
const NODE_BYTES: usize = 232;

/// A host file's device and inode number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct FileId(pub u64, pub u64);

impl FileId {
    pub(crate) fn of(status: &Stat) -> Self {
        Self(status.st_dev, status.st_ino)
    }
}

#[derive(Clone)]
pub(crate) struct Node {
    pub(crate) parent: u64,
    pub(crate) name: Arc<CStr>,
    pub(crate) kind: FileType,
    id: FileId,
    lookups: u64,
}

impl Node {
    /// Fails if the host has put another file in this one's place.
    pub(crate) fn check(&self, status: &Stat) -> Result<()> {
        let is_same = (self.id, self.kind) == (FileId::of(status), kind_of(status));
        if is_same { Ok(()) } else { Err(Errno::STALE) }
    }
}

pub(crate) fn kind_of(status: &Stat) -> FileType {
    FileType::from_raw_mode(status.st_mode)
}

pub(crate) struct Nodes {
    by_number: HashMap<u64, Node>,
    by_name: HashMap<(u64, Arc<CStr>), u64>,
    next: u64,
    bytes: usize,
}

impl Nodes {
    /// The numbers below `first` are the caller's.
    pub(crate) fn new(first: u64) -> Self {
        Self { by_number: HashMap::new(), by_name: HashMap::new(), next: first, bytes: 0 }
    }

    pub(crate) fn get(&self, number: u64) -> Result<&Node> {
        self.by_number.get(&number).ok_or(Errno::STALE)
    }

    /// Counts a lookup of `name`, which is now this file, and gives its node's number.
    pub(crate) fn look_up(
        &mut self,
        parent: u64,
        name: &CStr,
        (id, kind): (FileId, FileType),
    ) -> Result<u64> {
        let key = (parent, Arc::from(name));
        if let Some(&number) = self.by_name.get(&key)
            && let Some(node) = self.by_number.get_mut(&number)
            && (node.id, node.kind) == (id, kind)
        {
            node.lookups += 1;
            return Ok(number);
        }
        self.check_room()?;
        let (number, name) = (self.next, Arc::clone(&key.1));
        self.next += 1;
        self.bytes += NODE_BYTES + name.count_bytes();
        self.by_number.insert(number, Node { parent, name, kind, id, lookups: 1 });
        self.by_name.insert(key, number);
        Ok(number)
    }

    pub(crate) fn check_room(&self) -> Result<()> {
        if self.bytes < MAX_BYTES { Ok(()) } else { Err(Errno::NFILE) }
    }

    /// Whether there is room for nodes that the guest has not asked for.
    pub(crate) fn has_spare_room(&self) -> bool {
        self.bytes < MAX_BYTES / 4
    }

    /// Takes lookups back, and says whether the node is gone.
    pub(crate) fn forget(&mut self, number: u64, lookups: u64) -> bool {
        let Some(node) = self.by_number.get_mut(&number) else { return false };
        node.lookups = node.lookups.saturating_sub(lookups);
        if node.lookups > 0 {
            return false;
        }
        let key = (node.parent, Arc::clone(&node.name));
        self.bytes -= NODE_BYTES + key.1.count_bytes();
        self.by_number.remove(&number);
        if self.by_name.get(&key) == Some(&number) {
            self.by_name.remove(&key);
        }
        true
    }

    pub(crate) fn find(&self, parent: u64, name: &CStr) -> Option<u64> {
        self.by_name.get(&(parent, name.into())).copied()
    }

    /// Frees a name. Its node lasts until it is forgotten.
    pub(crate) fn unlink(&mut self, parent: u64, name: &CStr) -> Option<u64> {
        self.by_name.remove(&(parent, name.into()))
    }

    /// Gives an unlinked node a name.
    pub(crate) fn link(&mut self, number: u64, parent: u64, name: &CStr) {
        let Some(node) = self.by_number.get_mut(&number) else { return };
        self.bytes = self.bytes + name.count_bytes() - node.name.count_bytes();
        (node.parent, node.name) = (parent, name.into());
        self.by_name.insert((parent, Arc::clone(&node.name)), number);
    }
}
