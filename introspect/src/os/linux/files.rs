//! Open files and their paths.
//!
//! A `dentry` holds one component of a path and points to its folder's. At the root of a mounted
//! file system the path goes on from the mount point, in the parent mount (fs/d_path.c).
//!
//! What a process maps from an overlay is the file in the layer below, with that layer's inode.
//! Since Linux 6.7 its path is the layer's too, and the one that was opened lies behind it, in a
//! `backing_file` (fs/file_table.c).

use serde::{Deserialize, Serialize};

use super::types::Types;
use super::{list, pointer};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::user::mapping::{FileId, GuestPath};

/// A path is full after 128 components. This leaves as many steps for mounts.
const MAX_STEPS: usize = 256;

/// Offsets, each in the struct that its name begins with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Files {
    file_dentry: u64,
    file_vfsmount: u64,
    pub file_inode: u64,
    inode_number: u64,
    pub inode_size: u64,
    dentry_parent: u64,
    pub dentry_name: u64,
    pub dentry_name_length: u64,
    pub vfsmount_root: u64,
    pub mount_vfsmount: u64,
    mount_parent: u64,
    pub mount_point: u64,
    user_path: Option<UserPath>,
}

/// Offsets of the two parts of a `backing_file`'s second path, and of their superblocks.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct UserPath {
    dentry: u64,
    vfsmount: u64,
    dentry_superblock: u64,
    vfsmount_superblock: u64,
}

impl UserPath {
    fn new(types: &Types) -> Option<Self> {
        let path = types.get("backing_file", "user_path")?;
        Some(Self {
            dentry: path.checked_add(types.get("path", "dentry")?)?,
            vfsmount: path.checked_add(types.get("path", "mnt")?)?,
            dentry_superblock: types.get("dentry", "d_sb")?,
            vfsmount_superblock: types.get("vfsmount", "mnt_sb")?,
        })
    }

    /// The dentry and the vfsmount, if `file` is a backing file. The flag that says so is in no
    /// type and has moved, so the path is checked instead: its parts are of one file system.
    fn of(&self, memory: &impl VirtualMemory, file: VirtAddr) -> Option<(VirtAddr, VirtAddr)> {
        let vfsmount = pointer(memory, file + self.vfsmount)?;
        let dentry = pointer(memory, file + self.dentry)?;
        let superblock = pointer(memory, dentry + self.dentry_superblock)?;
        (pointer(memory, vfsmount + self.vfsmount_superblock)? == superblock)
            .then_some((dentry, vfsmount))
    }
}

impl Files {
    pub fn new(types: &Types) -> Option<Self> {
        let path = |member| types.get("file", "f_path")?.checked_add(types.get("path", member)?);
        let name = |member| types.get("dentry", "d_name")?.checked_add(types.get("qstr", member)?);
        Some(Self {
            file_dentry: path("dentry")?,
            file_vfsmount: path("mnt")?,
            file_inode: types.get("file", "f_inode")?,
            inode_number: types.get("inode", "i_ino")?,
            inode_size: types.get("inode", "i_size")?,
            dentry_parent: types.get("dentry", "d_parent")?,
            dentry_name: name("name")?,
            dentry_name_length: name("len")?,
            vfsmount_root: types.get("vfsmount", "mnt_root")?,
            mount_vfsmount: types.get("mount", "mnt")?,
            mount_parent: types.get("mount", "mnt_parent")?,
            mount_point: types.get("mount", "mnt_mountpoint")?,
            user_path: UserPath::new(types),
        })
    }

    /// The identity of a `struct file`.
    pub fn id(&self, memory: &impl VirtualMemory, file: VirtAddr) -> Option<FileId> {
        let inode = pointer(memory, file + self.file_inode)?;
        let own = || {
            pointer(memory, file + self.file_dentry).zip(pointer(memory, file + self.file_vfsmount))
        };
        let (dentry, vfsmount) =
            self.user_path.as_ref().and_then(|it| it.of(memory, file)).or_else(own)?;
        Some(FileId {
            dentry,
            mount: list::container(vfsmount, self.mount_vfsmount),
            inode: memory.read_u64(inode + self.inode_number)?,
            size: memory.read_u64(inode + self.inode_size)?,
        })
    }

    /// A path that could not be followed to the root is relative.
    pub fn path(&self, memory: &impl VirtualMemory, file: &FileId) -> GuestPath {
        let mut reversed = GuestPath::new();
        if self.write_reversed_path(memory, file, &mut reversed).is_none()
            && reversed.ends_with(b"/")
        {
            reversed.pop();
        }
        reversed.reverse();
        reversed
    }

    /// Writes the path backwards, as far as it can be read and fits. Succeeds at the root.
    fn write_reversed_path(
        &self,
        memory: &impl VirtualMemory,
        file: &FileId,
        out: &mut GuestPath,
    ) -> Option<()> {
        let (mut dentry, mut mount) = (file.dentry, file.mount);
        for _ in 0..MAX_STEPS {
            if dentry == pointer(memory, mount + self.mount_vfsmount + self.vfsmount_root)? {
                let parent = pointer(memory, mount + self.mount_parent)?;
                if parent == mount {
                    return Some(());
                }
                (dentry, mount) = (pointer(memory, mount + self.mount_point)?, parent);
                continue;
            }
            let parent = pointer(memory, dentry + self.dentry_parent)?;
            // A file in no folder, such as a memfd, is its own parent and has only a name.
            if parent == dentry {
                if out.is_empty() {
                    self.push_name(memory, dentry, out)?;
                }
                return None;
            }
            self.push_name(memory, dentry, out)?;
            out.try_push(b'/').ok()?;
            dentry = parent;
        }
        None
    }

    /// Adds as much of the end of a dentry's name as fits, backwards.
    fn push_name(
        &self,
        memory: &impl VirtualMemory,
        dentry: VirtAddr,
        out: &mut GuestPath,
    ) -> Option<()> {
        let length = memory.read_u32(dentry + self.dentry_name_length)? as usize;
        let kept = length.min(out.remaining_capacity());
        let start = pointer(memory, dentry + self.dentry_name)? + (length - kept) as u64;
        let mut name: GuestPath = std::iter::repeat_n(0, kept).collect();
        memory.read(start, &mut name)?;
        out.extend(name.into_iter().rev());
        Some(())
    }
}
