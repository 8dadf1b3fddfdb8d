//! AArch32's two levels of 4-byte descriptors.
//!
//! The first level has one for each MiB and the second one for each 4 KiB. Supersections and large
//! pages repeat theirs 16 times.

use super::{field, keep, small_field};
use crate::memory::{PhysAddr, PhysicalMemory};
use crate::paging::space::entry;

const SUPERSECTION: u64 = 1 << 18;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Tables {
    pub lower: PhysAddr,
    upper: PhysAddr,
    /// TTBR0 maps the addresses that fit in this many bits.
    lower_bits: u32,
}

impl Tables {
    pub fn new(ttbcr: u64, ttbr0: u64, ttbr1: u64) -> Self {
        let n = small_field(ttbcr, 0, 3);
        Self {
            lower: PhysAddr(keep(ttbr0, 31, 14 - n)),
            upper: PhysAddr(keep(ttbr1, 31, 14)),
            lower_bits: 32 - n,
        }
    }

    pub fn walk(&self, memory: &impl PhysicalMemory, address: u64) -> Option<PhysAddr> {
        let leaf =
            |descriptor, bits| PhysAddr(keep(descriptor, 31, bits) | field(address, 0, bits));
        let root = if address >> self.lower_bits == 0 { self.lower } else { self.upper };
        let first = entry::<4>(memory, root, address >> 20)?;
        match first & 0b11 {
            0b00 => None,
            0b01 => {
                let table = PhysAddr(keep(first, 31, 10));
                let second = entry::<4>(memory, table, field(address, 12, 8))?;
                match second & 0b11 {
                    0b00 => None,
                    0b01 => Some(leaf(second, 16)),
                    _ => Some(leaf(second, 12)),
                }
            }
            _ if first & SUPERSECTION == 0 => Some(leaf(first, 20)),
            _ => Some(leaf(first, 24) + (field(first, 20, 4) << 32 | field(first, 5, 4) << 36)),
        }
    }
}
