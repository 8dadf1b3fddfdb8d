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

    fn translate(&self, address: VirtAddr) -> Option<PhysAddr> {
        let (page, offset) = (address.0 / SMALLEST_PAGE, address.0 % SMALLEST_PAGE);
        let slot = &self.recent[(page % 16) as usize];
        if slot.get().is_none_or(|(known, _)| known != page) {
            let frame = self.paging.translate(self.memory, VirtAddr(page * SMALLEST_PAGE))?;
            slot.set(Some((page, frame)));
        }
        slot.get().map(|(_, frame)| frame + offset)
    }
}

impl<M: PhysicalMemory, P: Translate> VirtualMemory for AddressSpace<'_, M, P> {
    fn read(&self, mut at: VirtAddr, mut into: &mut [u8]) -> Option<()> {
        while !into.is_empty() {
            let left_in_page = usize::try_from(SMALLEST_PAGE - at.0 % SMALLEST_PAGE).ok()?;
            let piece = into.split_off_mut(..left_in_page.min(into.len()))?;
            self.memory.read(self.translate(at)?, piece)?;
            at = at + piece.len() as u64;
        }
        Some(())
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
