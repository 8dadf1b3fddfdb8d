//! Trees of 8-byte descriptors: AArch64's, and those of AArch32 with LPAE.
//!
//! A table fills one granule, so each level resolves three bits fewer than a granule has. The top
//! table takes the bits that are left, and so the size of the range sets the depth.

use super::{field, keep};
use crate::memory::{PhysAddr, PhysicalMemory};
use crate::paging::space::entry;

const BLOCK: u64 = 0b01;
/// A page at the last level.
const TABLE: u64 = 0b11;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Granule {
    K4,
    K16,
    K64,
}

impl Granule {
    pub fn bits(self) -> u32 {
        match self {
            Self::K4 => 12,
            Self::K16 => 14,
            Self::K64 => 16,
        }
    }
}

/// Where a descriptor keeps the top of a physical address.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Output {
    /// There are at most 48 bits.
    Plain,
    /// FEAT_LPA, for 64 KiB: bits 51:48 in 15:12.
    Lpa,
    /// FEAT_LPA2, for the others: bits 49:48 in place, and 51:50 in 9:8.
    Lpa2,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tree {
    pub root: PhysAddr,
    /// The range has two to the power of this many bytes, which is more than a granule.
    pub bits: u32,
    pub granule: Granule,
    output: Output,
}

impl Tree {
    pub fn new(ttbr: u64, bits: u32, granule: Granule, output: Output) -> Self {
        // The top table is aligned to its own size, which may be far less than a page.
        let top_bits = (bits - granule.bits() - 1) % (granule.bits() - 3) + 1;
        let root = match output {
            Output::Plain => keep(ttbr, 47, top_bits + 3),
            _ => keep(ttbr, 47, (top_bits + 3).max(6)) | field(ttbr, 2, 4) << 48,
        };
        Self { root: PhysAddr(root), bits, granule, output }
    }

    pub fn walk(&self, memory: &impl PhysicalMemory, address: u64) -> Option<PhysAddr> {
        let (page, stride) = (self.granule.bits(), self.granule.bits() - 3);
        let address = field(address, 0, self.bits);
        let mut table = self.root;
        for height in (0..(self.bits - page).div_ceil(stride)).rev() {
            let shift = page + height * stride;
            let descriptor = entry::<8>(memory, table, field(address, shift, stride))?;
            let leaf = || self.target(descriptor, shift) + field(address, 0, shift);
            match (descriptor & 0b11, height) {
                (TABLE, 0) => return Some(leaf()),
                (TABLE, _) => table = self.target(descriptor, page),
                (BLOCK, 1..) if height <= self.highest_block() => return Some(leaf()),
                _ => break,
            }
        }
        None
    }

    /// How many levels above the last a descriptor may map a block.
    fn highest_block(&self) -> u32 {
        1 + u32::from(self.granule == Granule::K4) + u32::from(self.output != Output::Plain)
    }

    fn target(&self, descriptor: u64, lowest: u32) -> PhysAddr {
        PhysAddr(match self.output {
            Output::Plain => keep(descriptor, 47, lowest),
            Output::Lpa => keep(descriptor, 47, lowest) | field(descriptor, 12, 4) << 48,
            Output::Lpa2 => keep(descriptor, 49, lowest) | field(descriptor, 8, 2) << 50,
        })
    }
}
