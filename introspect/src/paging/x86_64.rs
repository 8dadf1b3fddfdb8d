//! Translates addresses as an x86 processor would (Intel SDM volume 3, "Paging").
//!
//! Every mode is a radix tree whose root is in CR3. They differ in depth, in the width of an entry
//! and in the levels at which an entry may map a page instead of another table. The walk ignores
//! permissions and sets no accessed bit, so the guest cannot tell that it happened. It runs on the
//! vCPU thread for each sample, and so neither allocates nor locks.

use super::space::entry;
use super::{TableFormat, Translate};
use crate::memory::{PhysAddr, PhysicalMemory, VirtAddr};

const CR0_PG: u64 = 1 << 31;
const CR4_PSE: u64 = 1 << 4;
const CR4_PAE: u64 = 1 << 5;
const CR4_LA57: u64 = 1 << 12;
const EFER_LMA: u64 = 1 << 10;

const PRESENT: u64 = 1 << 0;
const LARGE_PAGE: u64 = 1 << 7;
/// Bits 51:12. The others hold flags or, in CR3, the PCID.
const FRAME: u64 = 0x000f_ffff_ffff_f000;
const PAGE_BITS: u32 = 12;
const PAGE_SIZE: u64 = 1 << PAGE_BITS;

/// Guest RAM seen through one set of x86 page tables.
pub type AddressSpace<'a, M> = super::AddressSpace<'a, M, Paging>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Mode {
    Off,
    Bits32 { large_pages: bool },
    Pae,
    Long { levels: u32 },
}

/// A vCPU's paging mode and root table.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Paging {
    mode: Mode,
    root: PhysAddr,
}

impl Paging {
    /// Decodes the registers that control paging.
    pub fn new(cr0: u64, cr3: u64, cr4: u64, efer: u64) -> Self {
        let (mode, root_mask) = if cr0 & CR0_PG == 0 {
            (Mode::Off, 0)
        } else if efer & EFER_LMA != 0 {
            (Mode::Long { levels: if cr4 & CR4_LA57 != 0 { 5 } else { 4 } }, FRAME)
        } else if cr4 & CR4_PAE != 0 {
            (Mode::Pae, 0xffff_ffe0)
        } else {
            (Mode::Bits32 { large_pages: cr4 & CR4_PSE != 0 }, 0xffff_f000)
        };
        Self { mode, root: PhysAddr(cr3 & root_mask) }
    }

    /// The top-level table, without CR3's PCID and flags. Zero while paging is off.
    pub fn root(&self) -> PhysAddr {
        self.root
    }

    /// The same mode with another [root](Self::root).
    pub fn with_root(&self, root: PhysAddr) -> Self {
        Self { root, ..*self }
    }

    /// The whole kernel's tables, if these may be the user's under Linux's page-table isolation.
    /// The kernel's root table is the page before the user's.
    pub fn without_isolation(&self) -> Option<Self> {
        let root = PhysAddr(self.root.0 & !PAGE_SIZE);
        (root != self.root).then_some(Self { root, ..*self })
    }

    /// The shape of its tables, if this is 64-bit mode.
    pub fn format(&self) -> Option<TableFormat> {
        let Mode::Long { levels } = self.mode else { return None };
        let levels = (0..levels).rev().map(|it| PAGE_BITS + 9 * it).map(|it| it..it + 9).collect();
        Some(TableFormat {
            root: self.root.0,
            levels,
            frame: FRAME,
            large_page: (LARGE_PAGE.ilog2(), true),
        })
    }

    /// Where `address` leads, or `None` if it is unmapped or no address in this mode.
    pub fn translate(&self, memory: &impl PhysicalMemory, address: VirtAddr) -> Option<PhysAddr> {
        let VirtAddr(address) = address;
        match self.mode {
            Mode::Long { levels } => {
                let sign = address.cast_signed() >> (PAGE_BITS + 9 * levels - 1);
                let canonical = sign == 0 || sign == -1;
                canonical.then(|| self.walk_wide(memory, address, levels, 2))?
            }
            _ if address > u32::MAX.into() => None,
            Mode::Pae => self.walk_wide(memory, address, 3, 1),
            Mode::Bits32 { large_pages } => self.walk_narrow(memory, address, large_pages),
            Mode::Off => Some(PhysAddr(address)),
        }
    }

    /// Walks tables of 8-byte entries. Level 0 maps 4 KiB, and none above `last_large` maps a page.
    fn walk_wide(
        &self,
        memory: &impl PhysicalMemory,
        address: u64,
        levels: u32,
        last_large: u32,
    ) -> Option<PhysAddr> {
        let mut frame = self.root;
        for level in (0..levels).rev() {
            let shift = PAGE_BITS + 9 * level;
            let entry = present_entry::<8>(memory, frame, (address >> shift) & 0x1ff)?;
            // At level 0 the same bit selects a memory type.
            if level > 0 && entry & LARGE_PAGE != 0 {
                let within = (1 << shift) - 1;
                let target = PhysAddr(entry & FRAME & !within) + (address & within);
                return (level <= last_large).then_some(target);
            }
            frame = PhysAddr(entry & FRAME);
        }
        Some(frame + address % PAGE_SIZE)
    }

    /// Walks the two levels of 4-byte entries.
    fn walk_narrow(
        &self,
        memory: &impl PhysicalMemory,
        address: u64,
        large_pages: bool,
    ) -> Option<PhysAddr> {
        let directory = present_entry::<4>(memory, self.root, address >> 22)?;
        if large_pages && directory & LARGE_PAGE != 0 {
            // PSE-36 keeps address bits 39:32 in the entry's bits 20:13.
            let frame = (directory & 0xffc0_0000) | ((directory >> 13) & 0xff) << 32;
            return Some(PhysAddr(frame) + (address & 0x3f_ffff));
        }
        let index = (address >> PAGE_BITS) & 0x3ff;
        let entry = present_entry::<4>(memory, PhysAddr(directory & FRAME), index)?;
        Some(PhysAddr(entry & FRAME) + address % PAGE_SIZE)
    }
}

impl Translate for Paging {
    fn translate(&self, memory: &impl PhysicalMemory, address: VirtAddr) -> Option<PhysAddr> {
        self.translate(memory, address)
    }
}

fn present_entry<const WIDTH: usize>(
    memory: &impl PhysicalMemory,
    table: PhysAddr,
    index: u64,
) -> Option<u64> {
    entry::<WIDTH>(memory, table, index).filter(|entry| entry & PRESENT != 0)
}
