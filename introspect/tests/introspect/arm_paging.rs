//! Indices and descriptors are worked out from the figures in the Arm ARM's chapters on the
//! virtual memory system architecture.

use std::collections::HashMap;

use proptest::prelude::*;
use tprof_introspect::memory::{PhysAddr, PhysicalMemory, VirtAddr};
use tprof_introspect::paging::arm::Paging;

const ON: u64 = 1;
const TABLE: u64 = 3;
/// With the access flag and UXN, which are no part of an address.
const PAGE: u64 = 1 << 54 | 0x403;
const BLOCK: u64 = 1 << 54 | 0x401;
const ASID: u64 = 0x2a << 48;
const TBI0: u64 = 1 << 37;
const IPS_52: u64 = 6 << 32;
const DS: u64 = 1 << 59;
const EAE: u64 = 1 << 31;

/// TG0 and TG1 for each granule.
const K4: u64 = 2 << 30;
const K16: u64 = 1 << 30 | 2 << 14;
const K64: u64 = 3 << 30 | 1 << 14;

fn sizes(bits: u64) -> u64 {
    (64 - bits) << 16 | (64 - bits)
}

/// Descriptors by their address. All else is zero.
struct Tables(HashMap<u64, u64>);

impl Tables {
    /// Each entry is a table's address, an index in it and a value.
    fn with(width: u64, entries: &[(u64, u64, u64)]) -> Self {
        Self(entries.iter().map(|&(table, index, value)| (table + width * index, value)).collect())
    }

    /// A table at each MiB from the first, with one entry at the index given for it.
    fn chain(indices: &[u64], leaf: u64) -> Self {
        let next = |n: u64| if n == indices.len() as u64 { leaf } else { (n + 1) << 20 | TABLE };
        let entries: Vec<_> = (1..).zip(indices).map(|(n, &at)| (n << 20, at, next(n))).collect();
        Self::with(8, &entries)
    }

    fn translate(&self, paging: Paging, address: u64) -> Option<u64> {
        paging.translate(self, VirtAddr(address)).map(|physical| physical.0)
    }
}

impl PhysicalMemory for Tables {
    fn read(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(&self.0.get(&at.0).unwrap_or(&0).to_le_bytes()[..into.len()]);
        Some(())
    }
}

#[test]
fn every_granule_and_size_maps_pages_and_blocks_in_both_ranges() {
    let cases: [(_, _, _, &[u64], _, _); 12] = [
        (K4, 48, 0x8040_6040_3abc, &[0x100, 0x101, 0x102, 3], PAGE, 0xabc),
        (K4, 48, 0x8040_6040_3abc, &[0x100, 0x101, 0x102], BLOCK, 0x3abc),
        (K4, 48, 0x8040_6040_3abc, &[0x100, 0x101], BLOCK, 0x2040_3abc),
        (K4, 39, 0x40_6040_3abc, &[0x101, 0x102, 3], PAGE, 0xabc),
        (K4 | DS, 52, 0x9_8040_6040_3abc, &[9, 0x100, 0x101, 0x102, 3], PAGE, 0xabc),
        (K16, 48, 0x8010_0400_fabc, &[1, 1, 2, 3], PAGE, 0x3abc),
        (K16, 47, 0x10_0400_fabc, &[1, 2], BLOCK, 0xfabc),
        (K16, 36, 0x0400_fabc, &[2, 3], PAGE, 0x3abc),
        (K16 | DS, 52, 0x8_8010_0400_fabc, &[0x11, 1], BLOCK, 0x0400_fabc),
        (K64, 42, 0x4003_fabc, &[2, 3], PAGE, 0xfabc),
        (K64, 48, 0x400_4003_fabc, &[1, 2], BLOCK, 0x3_fabc),
        (K64, 52, 0x8_0400_4003_fabc, &[0x201, 2, 3], PAGE, 0xfabc),
    ];
    for (granule, bits, address, indices, kind, offset) in cases {
        let (tcr, frame) = (granule | sizes(bits), 0x10_0000_0000);
        let tables = Tables::chain(indices, frame | kind);
        let lower = Paging::aarch64(ON, tcr, ASID | 1 << 20 | 1, 0);
        let upper = Paging::aarch64(ON, tcr, 0, ASID | 1 << 20);
        assert_eq!((lower.root().0, u64::from(lower.address_bits(true))), (1 << 20, bits));
        assert_eq!(tables.translate(lower, address), Some(frame + offset), "{address:#x}");
        assert_eq!(tables.translate(upper, !0 << bits | address), Some(frame + offset));
        assert_eq!(tables.translate(lower, 1 << bits | address), None);
        assert_eq!(tables.translate(upper, address), None);
    }
}

#[test]
fn the_top_of_a_52_bit_physical_address_comes_from_low_bits() {
    let paging = |tcr| Paging::aarch64(ON, tcr, 1 << 20, 0);
    let lpa = Tables::chain(&[0, 0], 0x5_a000 | PAGE);
    assert_eq!(lpa.translate(paging(K64 | IPS_52 | sizes(42)), 1), Some(0xa_0000_0005_0001));
    // Without LPA2, bits 9:8 are the shareability.
    let lpa2 = Tables::chain(&[0, 0, 0], 1 << 48 | 0x5200 | PAGE);
    assert_eq!(lpa2.translate(paging(K4 | DS | sizes(39)), 1), Some(0x9_0000_0000_5001));
    assert_eq!(lpa2.translate(paging(K4 | sizes(39)), 1), Some(0x5001));
    assert_eq!(Paging::aarch64(ON, K4 | DS | sizes(52), 0x1028, 0).root().0, 0xa_0000_0000_1000);
}

#[test]
fn a_block_is_no_mapping_at_a_level_that_has_none() {
    let paging = |granule| Paging::aarch64(ON, granule | sizes(48), 1 << 20, 0);
    for (granule, depth) in [(K4, 1), (K4, 4), (K16, 2), (K64, 1)] {
        assert_eq!(Tables::chain(&vec![0; depth], BLOCK).translate(paging(granule), 0), None);
    }
}

#[test]
fn a_tag_is_ignored_only_where_the_kernel_asks() {
    let (tables, tagged) = (Tables::chain(&[0], 0x4000_0000 | BLOCK), 0xf3 << 56 | 8);
    let paging = |tbi| Paging::aarch64(ON, K4 | sizes(39) | tbi, 1 << 20, 0);
    assert_eq!(tables.translate(paging(TBI0), tagged), Some(0x4000_0008));
    assert_eq!(tables.translate(paging(0), tagged), None);
}

#[test]
fn the_whole_kernel_is_two_pages_past_the_trampoline() {
    let paging = |ttbr1| Paging::aarch64(ON, K16 | sizes(47), 0, ttbr1);
    assert_eq!(paging(1 << 48 | 0x1_0000).without_isolation(), Some(paging(0x1_8000)));
    assert_eq!(paging(0x1_8000).without_isolation(), None);
}

#[test]
fn with_the_mmu_off_an_address_is_itself() {
    for paging in [Paging::aarch64(0, 0, 1 << 20, 0), Paging::aarch32(0, 0, 1 << 20, 0)] {
        assert_eq!(Tables::with(8, &[]).translate(paging, 0x4000_1234), Some(0x4000_1234));
    }
}

#[test]
fn short_descriptors_map_four_sizes() {
    let entries = [
        (0x4000, 0xc00, 0x4010_0402),
        (0x4000, 0xc12, 0x5534_0022),
        (0x4000, 0xc01, 0x8401),
        (0x8400, 0x23, 0x6000_1003),
        (0x8400, 0x34, 0x7001_8001),
        (0x1000, 0x001, 0x4020_0002),
    ];
    let (tables, paging) = (Tables::with(4, &entries), Paging::aarch32(ON, 0, 0x406a, 0));
    assert_eq!(tables.translate(paging, 0xc001_2345), Some(0x4011_2345));
    assert_eq!(tables.translate(paging, 0xc121_2345), Some(0x13_5521_2345));
    assert_eq!(tables.translate(paging, 0xc012_3456), Some(0x6000_1456));
    assert_eq!(tables.translate(paging, 0xc013_4567), Some(0x7001_4567));
    assert_eq!(tables.translate(paging, 0xc013_5000), None);
    // With N = 2, TTBR0 has the first GiB and a table of 4 KiB.
    let split = Paging::aarch32(ON, 2, 0x1000, 0x4000);
    assert_eq!(tables.translate(split, 0x10_0004), Some(0x4020_0004));
    assert_eq!(tables.translate(split, 0xc001_2345), Some(0x4011_2345));
}

#[test]
fn lpae_starts_the_top_gib_at_the_second_level() {
    let entries = [
        (0x1020, 2, 0x2000 | TABLE),
        (0x2000, 1, 0x3000 | TABLE),
        (0x3000, 2, 0x1_0000_5000 | PAGE),
        (0x4000, 1, 0x4020_0000 | BLOCK),
    ];
    let tables = Tables::with(8, &entries);
    let paging = Paging::aarch32(ON, EAE | 2 << 16, ASID | 0x1020, 0x4000);
    assert_eq!(tables.translate(paging, 0x8020_2abc), Some(0x1_0000_5abc));
    assert_eq!(tables.translate(paging, 0xc021_2345), Some(0x4021_2345));
}

/// RAM in which every descriptor is the same.
struct Uniform(u64);

impl PhysicalMemory for Uniform {
    fn read(&self, _: PhysAddr, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(&self.0.to_le_bytes()[..into.len()]);
        Some(())
    }
}

proptest! {
    #![proptest_config(crate::seeded(5000))]

    #[test]
    fn any_registers_and_tables_keep_the_offset_in_a_page(
        [control, ttbr0, ttbr1, descriptor, address]: [u64; 5],
        shift in 0..64_u32,
    ) {
        let address = address.cast_signed().wrapping_shr(shift).cast_unsigned();
        for decode in [Paging::aarch64, Paging::aarch32] {
            let paging = decode(ON, control, ttbr0, ttbr1);
            if let Some(found) = paging.translate(&Uniform(descriptor), VirtAddr(address)) {
                prop_assert_eq!(found.0 % 4096, address % 4096);
            }
        }
    }
}
