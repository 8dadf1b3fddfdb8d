//! A process's mappings, which Linux calls virtual memory areas.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::files::Files;
use super::types::Types;
use super::uprobes::Uprobes;
use super::vma_tree::VmaTree;
use super::{in_kernel, pointer, read_name};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::Frame;
use crate::user::mapping::{FileId, GuestPath, Mapped, Mappings, VDSO};

/// Offsets in `vm_area_struct`, and the ways to and from one.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Vmas {
    tree: VmaTree,
    files: Files,
    start: u64,
    end: u64,
    mm: u64,
    page_offset: u64,
    /// The unit of `vm_pgoff`.
    pub page_size: u64,
    file: u64,
    /// Of `vm_private_data`, and of the name in the `vm_special_mapping` that it may point to.
    special_name: Option<(u64, u64)>,
}

impl Vmas {
    pub fn new(types: &Types) -> Option<Self> {
        let at = |member| types.get("vm_area_struct", member);
        Some(Self {
            tree: VmaTree::new(types)?,
            files: Files::new(types)?,
            start: at("vm_start")?,
            end: at("vm_end")?,
            mm: at("vm_mm")?,
            page_offset: at("vm_pgoff")?,
            page_size: 4096,
            file: at("vm_file")?,
            special_name: at("vm_private_data").zip(types.get("vm_special_mapping", "name")),
        })
    }
}

/// The mappings of the `mm_struct` at `mm`.
pub(super) struct Process<'a, M> {
    pub vmas: &'a Vmas,
    pub memory: &'a M,
    pub mm: VirtAddr,
    /// With the task whose frames are asked about.
    pub probed: Option<(&'a Uprobes, VirtAddr)>,
}

impl<M: VirtualMemory> Process<'_, M> {
    /// The `vm_area_struct` that holds `address`, and its addresses.
    fn vma(&self, address: VirtAddr) -> Option<(VirtAddr, Range<u64>)> {
        let Self { vmas, memory, mm, .. } = *self;
        let start_of = |vma| memory.read_u64(vma + vmas.start);
        let vma = vmas.tree.find(memory, mm, address, start_of)?;
        let range = start_of(vma)?..memory.read_u64(vma + vmas.end)?;
        // A VMA that was freed under us may already belong to another process.
        (range.contains(&address.0) && pointer(memory, vma + vmas.mm)? == mm)
            .then_some((vma, range))
    }

    /// The inode of the file that is mapped at `address`.
    pub fn inode(&self, address: VirtAddr) -> Option<VirtAddr> {
        let file = pointer(self.memory, self.vma(address)?.0 + self.vmas.file)?;
        pointer(self.memory, file + self.vmas.files.file_inode)
    }
}

impl<M: VirtualMemory> Mappings for Process<'_, M> {
    fn find(&self, address: VirtAddr) -> Option<Mapped> {
        let (vmas, memory, (vma, range)) = (self.vmas, self.memory, self.vma(address)?);
        // Without a file, `vm_pgoff` is not an offset.
        let Some(file) = in_kernel(memory.read_u64(vma + vmas.file)?) else {
            return Some(Mapped { range, offset: 0, file: None });
        };
        let offset = memory.read_u64(vma + vmas.page_offset)?.checked_mul(vmas.page_size)?;
        Some(Mapped { range, offset, file: Some(vmas.files.id(memory, file)?) })
    }

    fn path(&self, file: &FileId) -> GuestPath {
        self.vmas.files.path(self.memory, file)
    }

    fn is_vdso(&self, address: VirtAddr) -> bool {
        let name = || {
            let (private, name) = self.vmas.special_name?;
            let special = pointer(self.memory, self.vma(address)?.0 + private)?;
            read_name::<8>(self.memory, pointer(self.memory, special + name)?)
        };
        name().is_some_and(|it| *it == *VDSO.as_bytes())
    }

    fn undo_probe(&self, frame: Frame, entry_sp: u64) -> Option<u64> {
        let (uprobes, task) = self.probed?;
        uprobes.undo(self.memory, [task, self.mm], frame, entry_sp)
    }
}
