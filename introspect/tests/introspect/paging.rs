//! Entries and indices are worked out from the figures in the Intel SDM's "Paging" chapter.

use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr, VirtualMemory};
use tprof_introspect::paging::x86_64::{AddressSpace, Paging};

const PG: u64 = 0x8000_0001;
const PSE: u64 = 0x10;
const PAE: u64 = 0x20;
const LA57: u64 = 0x1000;
const LMA: u64 = 0x500;
const NX: u64 = 1 << 63;

struct Ram(Vec<u8>);

impl Ram {
    /// Each entry is a table's address, an index in it and a value.
    fn with(width: usize, entries: &[(usize, usize, u64)]) -> Self {
        let mut bytes = vec![0; 0x10000];
        for &(table, index, value) in entries {
            crate::build::put(&mut bytes, table + width * index, &value.to_le_bytes()[..width]);
        }
        Self(bytes)
    }

    fn translate(&self, paging: Paging, address: u64) -> Option<u64> {
        paging.translate(self, VirtAddr(address)).map(|physical| physical.0)
    }
}

impl PhysicalMemory for Ram {
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.0.get(usize::try_from(at.0).ok()?..)?.get(..into.len())?);
        Some(())
    }
}

/// Four levels under 0x1000, and a fifth at 0x9000. Bit 12 of a large entry, and bit 7 of a small
/// one, is PAT.
fn long_tables() -> Ram {
    let entries = [
        (0x9000, 0x111, 0x1001),
        (0x1000, 511, 0x2001),
        (0x1000, 1, 0x81),
        (0x2000, 510, 0x3001),
        (0x2000, 509, 0x1_4000_1081),
        (0x2000, 508, 0x7000_0001),
        (0x3000, 8, 0x4001),
        (0x3000, 9, NX | 0x60_1081),
        (0x4000, 0, NX | 0x8081),
        (0x4000, 1, 0x6001),
        (0x4000, 2, 0x7000),
    ];
    Ram::with(8, &entries)
}

#[test]
fn without_paging_an_address_is_itself() {
    assert_eq!(Ram(Vec::new()).translate(Paging::new(1, 0x1000, PAE, 0), 0x1234), Some(0x1234));
}

#[test]
fn four_levels_map_three_page_sizes_whatever_the_pcid() {
    let (ram, paging) = (long_tables(), Paging::new(PG, NX | 0x1abc, PAE, LMA));
    assert_eq!(paging.root(), PhysAddr(0x1000));
    assert_eq!(ram.translate(paging, 0xffff_ffff_8100_0123), Some(0x8123));
    assert_eq!(ram.translate(paging, 0xffff_ffff_8121_2345), Some(0x61_2345));
    assert_eq!(ram.translate(paging, 0xffff_ffff_4123_4567), Some(0x1_4123_4567));
}

#[test]
fn what_would_fault_has_no_translation() {
    let (ram, paging) = (long_tables(), Paging::new(PG, 0x1000, PAE, LMA));
    let (absent, not_canonical) = (0xffff_ffff_8100_2000, 0x0000_ffff_8100_0000);
    let (table_outside_ram, large_top_level) = (0xffff_ffff_0000_0000, 0x80_0000_0000);
    for address in [absent, not_canonical, table_outside_ram, large_top_level] {
        assert_eq!(ram.translate(paging, address), None, "{address:#x}");
    }
}

#[test]
fn five_levels_widen_the_canonical_range() {
    let (ram, paging) = (long_tables(), Paging::new(PG, 0x9000, PAE | LA57, LMA));
    assert_eq!(ram.translate(paging, 0xff11_ffff_8100_0123), Some(0x8123));
    assert_eq!(ram.translate(paging, 0x0111_ffff_8100_0123), None);
}

#[test]
fn pae_starts_from_a_32_byte_aligned_table() {
    let entries =
        [(0x1020, 3, 0x2001), (0x2000, 0, 0x3001), (0x2000, 1, 0x2_0000_0081), (0x3000, 5, 0x8001)];
    let (ram, paging) = (Ram::with(8, &entries), Paging::new(PG, 0x1038, PAE, 0));
    assert_eq!(ram.translate(paging, 0xc000_5678), Some(0x8678));
    assert_eq!(ram.translate(paging, 0xc021_2345), Some(0x2_0001_2345));
    assert_eq!(ram.translate(paging, 0x1_c000_5678), None);
}

#[test]
fn plain_32_bit_paging_has_large_pages_only_with_pse() {
    let ram = Ram::with(4, &[(0x1000, 0x300, 0x2081), (0x2000, 0x205, 0x8001)]);
    assert_eq!(ram.translate(Paging::new(PG, 0x1000, 0, 0), 0xc020_5678), Some(0x8678));
    // Bit 13 of the entry is now bit 32 of the address.
    assert_eq!(ram.translate(Paging::new(PG, 0x1000, PSE, 0), 0xc020_5678), Some(0x1_0020_5678));
}

#[test]
fn a_read_follows_the_tables_across_pages() {
    let mut ram = long_tables();
    crate::build::put(&mut ram.0, 0x8ffd, &[1, 2, 3]);
    crate::build::put(&mut ram.0, 0x6000, &[4, 5, 6, 7, 8]);
    let space = AddressSpace::new(&ram, Paging::new(PG, 0x1000, PAE, LMA));
    assert_eq!(space.read_u64(VirtAddr(0xffff_ffff_8100_0ffd)), Some(0x0807_0605_0403_0201));
    assert_eq!(space.read_u8(VirtAddr(0xffff_ffff_8100_1fff)), Some(0));
    assert_eq!(space.read_u16(VirtAddr(0xffff_ffff_8100_1fff)), None);
}
