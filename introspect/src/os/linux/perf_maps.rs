//! Finds a process's `/tmp/perf-PID.map`, as the process itself would.
//!
//! It has its own root and its own mounts, and knows itself by the pid of its innermost namespace.
//! A file that it has written lately has its `dentry` in the list of its folder's, newest first.

use std::io::Write;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use super::files::Files;
use super::page_cache::PageCache;
use super::types::Types;
use super::{list, pointer};
use crate::memory::{VirtAddr, VirtualMemory};

/// How many of a folder's entries, and of a mount's submounts, are looked at.
const MAX_CHILDREN: usize = 4096;
/// How many mounts may cover one another.
const MAX_COVERS: usize = 4;
/// The longest is `perf-4294967295.map`.
const MAX_NAME: usize = 24;

/// Offsets, each in the struct that its name begins with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PerfMaps {
    files: Files,
    pub cache: PageCache,
    task_leader: u64,
    task_pid: u64,
    task_fs: u64,
    pid_level: u64,
    /// Of the outermost namespace. Each further one's is `upid_size` on.
    pid_number: u64,
    upid_size: u64,
    fs_root_vfsmount: u64,
    fs_root_dentry: u64,
    dentry_children: u64,
    dentry_sibling: u64,
    /// The second word of its link in the hash table, which is null once the file is removed.
    dentry_hashed: u64,
    dentry_inode: u64,
    mount_children: u64,
    mount_sibling: u64,
    inode_end: u64,
}

/// A file in the guest's memory, at the time of a sample.
pub struct CachedFile<'a> {
    pub(super) cache: &'a PageCache,
    pub(super) bias: u64,
    /// The kernel's record of it.
    pub inode: VirtAddr,
    /// Its length in bytes.
    pub size: u64,
}

impl CachedFile<'_> {
    /// Fills `into` from `offset`, or gives `None` if any of that is not in memory.
    pub fn read(&self, memory: &impl VirtualMemory, offset: u64, into: &mut [u8]) -> Option<()> {
        self.cache.read(memory, self.bias, self.inode, offset, into)
    }
}

impl PerfMaps {
    pub fn new(sections: VirtAddr, types: &Types) -> Option<Self> {
        let root = |member| types.get("fs_struct", "root")?.checked_add(types.get("path", member)?);
        let dentry = |member| types.get("dentry", member);
        Some(Self {
            files: Files::new(types)?,
            cache: PageCache::new(sections, types)?,
            task_leader: types.get("task_struct", "group_leader")?,
            task_pid: types.get("task_struct", "thread_pid")?,
            task_fs: types.get("task_struct", "fs")?,
            pid_level: types.get("pid", "level")?,
            pid_number: types.get("pid", "numbers")?.checked_add(types.get("upid", "nr")?)?,
            upid_size: types.size("upid")?,
            fs_root_vfsmount: root("mnt")?,
            fs_root_dentry: root("dentry")?,
            dentry_children: dentry("d_children").or_else(|| dentry("d_subdirs"))?,
            dentry_sibling: dentry("d_sib").or_else(|| dentry("d_child"))?,
            dentry_hashed: dentry("d_hash")?.checked_add(8)?,
            dentry_inode: dentry("d_inode")?,
            mount_children: types.get("mount", "mnt_mounts")?,
            mount_sibling: types.get("mount", "mnt_child")?,
            inode_end: types.size("inode")?,
        })
    }

    pub fn find(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        task: VirtAddr,
    ) -> Option<CachedFile<'_>> {
        let mut name = ArrayVec::<u8, MAX_NAME>::new();
        write!(name, "perf-{}.map", self.own_pid(memory, task)?).ok()?;
        let dentry = self.child(memory, self.temporary_folder(memory, task)?, &name)?;
        let mut inode = pointer(memory, dentry + self.dentry_inode)?;
        // An overlay has the contents in its upper layer, whose entry follows its own inode
        // (fs/overlayfs/ovl_entry.h). That is a module, so the kernel's types do not say so.
        if let Some(upper) = pointer(memory, inode + self.inode_end)
            && self.is_named(memory, upper, &name)
        {
            inode = pointer(memory, upper + self.dentry_inode)?;
        }
        let size = memory.read_u64(inode + self.files.inode_size)?;
        Some(CachedFile { cache: &self.cache, bias, inode, size })
    }

    fn own_pid(&self, memory: &impl VirtualMemory, task: VirtAddr) -> Option<u32> {
        let pid = pointer(memory, pointer(memory, task + self.task_leader)? + self.task_pid)?;
        let level = u64::from(memory.read_u32(pid + self.pid_level)?);
        memory.read_u32(pid + self.pid_number + level.wrapping_mul(self.upid_size))
    }

    /// The `dentry` of `/tmp`, or of the root of what is mounted there.
    fn temporary_folder(&self, memory: &impl VirtualMemory, task: VirtAddr) -> Option<VirtAddr> {
        let (files, fs) = (&self.files, pointer(memory, task + self.task_fs)?);
        let vfsmount = pointer(memory, fs + self.fs_root_vfsmount)?;
        let mut mount = list::container(vfsmount, files.mount_vfsmount);
        let mut folder = self.child(memory, pointer(memory, fs + self.fs_root_dentry)?, b"tmp")?;
        for _ in 0..=MAX_COVERS {
            let mut inner = children(memory, mount + self.mount_children, self.mount_sibling);
            let covers = |it: &VirtAddr| pointer(memory, *it + files.mount_point) == Some(folder);
            let Some(cover) = inner.find(covers) else { return Some(folder) };
            mount = cover;
            folder = pointer(memory, mount + files.mount_vfsmount + files.vfsmount_root)?;
        }
        None
    }

    fn child(
        &self,
        memory: &impl VirtualMemory,
        folder: VirtAddr,
        name: &[u8],
    ) -> Option<VirtAddr> {
        children(memory, folder + self.dentry_children, self.dentry_sibling).find(|&dentry| {
            self.is_named(memory, dentry, name)
                && pointer(memory, dentry + self.dentry_hashed).is_some()
        })
    }

    fn is_named(&self, memory: &impl VirtualMemory, dentry: VirtAddr, name: &[u8]) -> bool {
        let own = &mut [0; MAX_NAME][..name.len()];
        memory.read_u32(dentry + self.files.dentry_name_length) == name.len().try_into().ok()
            && pointer(memory, dentry + self.files.dentry_name)
                .is_some_and(|at| memory.read(at, own).is_some() && own == name)
    }
}

/// The structs on the list at `head`, be that circular or not, which have their links at `link`.
fn children(
    memory: &impl VirtualMemory,
    head: VirtAddr,
    link: u64,
) -> impl Iterator<Item = VirtAddr> {
    let nodes = list::chain(memory, head).take_while(move |&node| node != head);
    nodes.take(MAX_CHILDREN).map(move |node| list::container(node, link))
}
