//! Entries are spelt in hexadecimal, by the bit fields of orc_types.h.

mod frame_pointers;
mod guest;
mod orc;
mod tracers;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

use super::KernelWalker;
use super::orc::Layout;
use crate::memory::VirtAddr;
use crate::unwind::{Code, MAX_FRAMES, OrcTables};
use guest::*;

/// Mostly words that keep a walk going.
fn word() -> impl Strategy<Value = u64> {
    prop_oneof![
        6 => (0..16u64).prop_map(within),
        3 => (0..128u64).prop_map(|slot| STACK + slot * 8),
        1 => select(&[0, 0x10, 0x18, 0x33, 0x2b, STACK + 1, u64::MAX][..]),
        1 => any::<u64>(),
    ]
}

fn entry() -> impl Strategy<Value = Entry> {
    let offset = || (-4..8i16).prop_map(|words| words * 8);
    let fields = select(&[0x005, 0x014, 0x105, 0x203, 0x205, 0x209, 0x214, 0x248, 0xb05][..]);
    prop_oneof![4 => (offset(), offset(), fields), 1 => any::<Entry>()]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(4),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn corrupt_stacks_and_tables_end_quickly(
        layout in select(&[Layout::End, Layout::SignalEnd, Layout::Typed, Layout::Renumbered][..]),
        entries in vec(entry(), 16),
        junk_ips in vec(any::<u8>(), 0..24),
        stack in vec(word(), 128),
        (ip, bp, count) in (word(), word(), any::<u32>()),
    ) {
        let mut guest = Guest::with_orc(layout, &entries);
        guest.rules.places.thunks.0.push(start(3) - BIAS..start(4) - BIAS);
        guest.write(TABLES, &junk_ips);
        guest.put(STACK, &stack);
        let wild = OrcTables { ips: VirtAddr(TABLES), entries: VirtAddr(bp), count };
        let code = |address: u64| match address >> 8 & 15 {
            13 => Code::Module(Some(wild)),
            14 => Code::Generated,
            15 => Code::Unknown,
            _ => Code::Image,
        };
        let mut walker = KernelWalker::new(&guest.rules);
        let (frames, _) = guest.walk_with(&mut walker, at(ip, STACK, bp), code);
        prop_assert!(frames.len() <= MAX_FRAMES);
        prop_assert!(frames.iter().all(|frame| frame.0 >= 0xffff_ffff_8000_0000));
        // A search takes up to 33 reads, and a thunk three for each of 18 words.
        prop_assert!(guest.reads.get() <= 64 * (frames.len() + 2));
    }
}
