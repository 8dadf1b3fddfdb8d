//! The contents of a file, as far as Linux has them in memory.
//!
//! An inode has a tree from page numbers to *folios*, each of which is one or more pages in a row
//! (Documentation/core-api/xarray.rst). A folio's place in the array of all `struct page`s is its
//! place in RAM (Documentation/mm/memory-model.rst, "SPARSEMEM").

use serde::{Deserialize, Serialize};

use super::types::Types;
use super::{in_kernel, pointer};
use crate::memory::{PhysAddr, VirtAddr, VirtualMemory};

/// In each node of the tree.
const SLOTS: u64 = 64;
/// Enough for any page number.
const MAX_HEIGHT: usize = 11;
/// The low bits of an entry that points to a node, or that has the number of a slot beside it.
const INTERNAL: u64 = 0b10;
/// How many sections are searched for one that has RAM.
const MAX_SECTIONS: u64 = 256;
/// A section's pointer has flags in these bits.
const SECTION_FLAGS: u64 = 0xfff;

/// Offsets, each in the struct that its name begins with.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct PageCache {
    inode_mapping: u64,
    mapping_root: u64,
    node_shift: u64,
    node_slots: u64,
    folio_mapping: u64,
    folio_index: u64,
    /// The bit of a folio's first word that is set once it has been read from its file.
    is_filled: Option<u64>,
    section_pages: u64,
    section_size: u64,
    /// Of a `struct page`.
    record_size: u64,
    /// The link-time address of `mem_section`.
    sections: VirtAddr,
    pub page_size: u64,
}

impl PageCache {
    pub fn new(sections: VirtAddr, types: &Types) -> Option<Self> {
        let folio = |member| types.get("folio", member).or_else(|| types.get("page", member));
        let root = types.get("xarray", "xa_head")?;
        Some(Self {
            inode_mapping: types.get("inode", "i_mapping")?,
            mapping_root: types.get("address_space", "i_pages")?.checked_add(root)?,
            node_shift: types.get("xa_node", "shift")?,
            node_slots: types.get("xa_node", "slots")?,
            folio_mapping: folio("mapping")?,
            folio_index: folio("index")?,
            is_filled: types.get("pageflags", "PG_uptodate").filter(|&bit| bit < 64),
            section_pages: types.get("mem_section", "section_mem_map")?,
            section_size: types.size("mem_section")?,
            record_size: types.size("page").filter(|&size| size > 0)?,
            sections,
            page_size: 4096,
        })
    }

    /// Fills `into` from `offset` in the file of `inode`.
    pub fn read(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        inode: VirtAddr,
        mut offset: u64,
        mut into: &mut [u8],
    ) -> Option<()> {
        let mapping = pointer(memory, inode + self.inode_mapping)?;
        let records = self.page_records(memory, bias)?;
        while !into.is_empty() {
            let (index, within) = (offset / self.page_size, offset % self.page_size);
            let folio = self.folio(memory, mapping, index)?;
            if let Some(bit) = self.is_filled {
                memory.read_u64(folio).filter(|flags| flags >> bit & 1 == 1)?;
            }
            let first = folio.0.wrapping_sub(records) / self.record_size;
            let further = index.checked_sub(memory.read_u64(folio + self.folio_index)?)?;
            let page = PhysAddr(first.checked_add(further)?.checked_mul(self.page_size)?);
            let length = usize::try_from(self.page_size - within).ok()?.min(into.len());
            memory.read_physical(page + within, into.split_off_mut(..length)?)?;
            // Another vCPU may have given the folio to another file.
            (pointer(memory, folio + self.folio_mapping)? == mapping).then_some(())?;
            offset = offset.checked_add(length as u64)?;
        }
        Some(())
    }

    /// Where the `struct page` of address 0 is, or would be. Every section with RAM says the same.
    fn page_records(&self, memory: &impl VirtualMemory, bias: u64) -> Option<u64> {
        let first = pointer(memory, pointer(memory, self.sections + bias)?)?;
        let pages = |index: u64| first + index.wrapping_mul(self.section_size) + self.section_pages;
        let found = (0..MAX_SECTIONS).find_map(|index| pointer(memory, pages(index)))?;
        Some(found.0 & !SECTION_FLAGS)
    }

    fn folio(
        &self,
        memory: &impl VirtualMemory,
        mapping: VirtAddr,
        index: u64,
    ) -> Option<VirtAddr> {
        let (mut entry, mut rest) = (memory.read_u64(mapping + self.mapping_root)?, index);
        for depth in 0..MAX_HEIGHT {
            if entry & 0b11 != INTERNAL {
                // A lone entry at the root is the first page's.
                return in_kernel(entry).filter(|_| entry & 1 == 0 && (depth > 0 || index == 0));
            }
            let node = in_kernel(entry - INTERNAL)?;
            let shift = u32::from(memory.read_u8(node + self.node_shift)?);
            let number = rest.checked_shr(shift).filter(|&number| number < SLOTS)?;
            let slot = |number: u64| memory.read_u64(node + self.node_slots + 8 * number);
            (entry, rest) = (slot(number)?, rest - (number << shift));
            // A large folio is in the first of its slots.
            if entry & 0b11 == INTERNAL && entry >> 2 < SLOTS {
                entry = slot(entry >> 2)?;
            }
        }
        None
    }
}
