//! Virtual memory, from RAM and the tables of any architecture.

use std::cell::Cell;

use crate::memory::{PhysAddr, PhysicalMemory, VirtAddr, VirtualMemory};

/// No architecture maps anything smaller, so this much is always contiguous.
const SMALLEST_PAGE: u64 = 4096;

/// A vCPU's way from virtual addresses to physical ones.
pub trait Translate {
    /// Where `address` leads, or `None` if it is unmapped.
    fn translate(&self, memory: &impl PhysicalMemory, address: VirtAddr) -> Option<PhysAddr>;
}

/// Guest RAM seen through one set of page tables. It remembers a few translations, so make a new
/// one whenever the guest has run.
#[derive(Debug)]
pub struct AddressSpace<'a, M: PhysicalMemory, P> {
    memory: &'a M,
    paging: P,
    recent: [Cell<Option<(u64, PhysAddr)>>; 16],
}

impl<'a, M: PhysicalMemory, P: Translate> AddressSpace<'a, M, P> {
    /// Views `memory` through `paging`.
    pub fn new(memory: &'a M, paging: P) -> Self {
        Self { memory, paging, recent: Default::default() }
    }

    #[inline]
    fn translate(&self, address: VirtAddr) -> Option<PhysAddr> {
        let (page, offset) = (address.0 / SMALLEST_PAGE, address.0 % SMALLEST_PAGE);
        match self.slot(page).get() {
            Some((known, frame)) if known == page => Some(frame + offset),
            _ => Some(self.walk(page)? + offset),
        }
    }

    fn slot(&self, page: u64) -> &Cell<Option<(u64, PhysAddr)>> {
        &self.recent[(page % 16) as usize]
    }

    #[inline(never)]
    fn walk(&self, page: u64) -> Option<PhysAddr> {
        let frame = self.paging.translate(self.memory, VirtAddr(page * SMALLEST_PAGE))?;
        self.slot(page).set(Some((page, frame)));
        Some(frame)
    }

    #[cold]
    fn read_pieces(&self, mut at: VirtAddr, mut into: &mut [u8]) -> Option<()> {
        while !into.is_empty() {
            let left_in_page = usize::try_from(SMALLEST_PAGE - at.0 % SMALLEST_PAGE).ok()?;
            let piece = into.split_off_mut(..left_in_page.min(into.len()))?;
            self.memory.read(self.translate(at)?, piece)?;
            at = at + piece.len() as u64;
        }
        Some(())
    }
}

impl<M: PhysicalMemory, P: Translate> VirtualMemory for AddressSpace<'_, M, P> {
    /// Nearly every read is short, of a length that the caller knows, and within one page.
    #[inline]
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        if into.is_empty() || at.0 % SMALLEST_PAGE + into.len() as u64 > SMALLEST_PAGE {
            return self.read_pieces(at, into);
        }
        self.memory.read(self.translate(at)?, into)
    }

    fn read_physical(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        self.memory.read(at, into)
    }

    fn to_physical(&self, at: VirtAddr) -> Option<PhysAddr> {
        self.translate(at)
    }
}

/// Entry number `index` of a table whose entries have `WIDTH` bytes.
pub(super) fn entry<const WIDTH: usize>(
    memory: &impl PhysicalMemory,
    table: PhysAddr,
    index: u64,
) -> Option<u64> {
    let mut bytes = [0; 8];
    memory.read(table + index * WIDTH as u64, &mut bytes[..WIDTH])?;
    Some(u64::from_le_bytes(bytes))
}
