//! Whatever the guest and the files hold, every call ends soon and none panics.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::{Index, select};
use proptest::test_runner::RngSeed;

use super::guest::*;
use crate::memory::VirtAddr;
use crate::os::linux::types::Types;
use crate::os::linux::{Layout, Module, Reader};
use crate::user::mapping::Mappings;

pub fn seeded() -> ProptestConfig {
    ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Default::default() }
}

pub fn damage(bytes: &mut [u8], changes: &[(Index, u8)]) {
    for (index, byte) in changes {
        *index.get_mut(bytes) = *byte;
    }
}

/// Asks every question, checks the answers against it, and bounds the reads that each took.
fn question(mut reader: Reader, guest: &Guest) {
    reader.task(guest, BIAS, VirtAddr(PER_CPU));
    for address in [TEXT, INIT_TEXT, BPF_TEXT, TEXT, u64::MAX] {
        let code = reader.code(guest, BIAS, VirtAddr(address));
        assert!(code.is_none_or(|code| code.range().contains(&address)));
        assert!(guest.reads.take() < 100);
    }
    reader.perf_map(guest, BIAS, VirtAddr(TASK)).map(|it| it.read(guest, 0xff0, &mut [0; 32]));
    // Two folders and five lists of mounts, each of 4,096 entries.
    assert!(guest.reads.take() < 2 * 4096 * 5 + 5 * 4096 * 2 + 1000);
    let Some(mappings) = reader.mappings(guest, VirtAddr(MM)) else { return };
    for address in [0x1000, 0x3000, 0x9000] {
        let Some(mapped) = mappings.find(VirtAddr(address)) else { continue };
        assert!(mapped.range.contains(&address));
        mapped.file.map(|file| mappings.path(&file));
    }
    // Three descents of 64 levels, and three paths of 256 steps.
    assert!(guest.reads.take() < 3 * (64 * 2 + 16) + 3 * 256 * 5);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 2000, ..seeded() })]

    /// Copying one live word over another makes the loops that random values would not.
    #[test]
    fn corrupt_records_are_survived(
        era in select(&ERAS[..]),
        changes in vec(any::<(Index, Index, Option<u64>)>(), 1..24),
    ) {
        let mut guest = Guest::new(era);
        let words = guest.bytes.as_chunks().0.iter().map(|&word| u64::from_le_bytes(word));
        let live: Vec<_> = (BASE..).step_by(8).zip(words).filter(|&(_, word)| word != 0).collect();
        for (to, from, random) in changes {
            guest.words(to.get(&live).0, &[random.unwrap_or(from.get(&live).1)]);
        }
        question(era.reader(), &guest);
    }

    #[test]
    fn corrupt_btf_is_survived(era in select(&ERAS[..]), changes in vec(any::<(Index, u8)>(), 1..4)) {
        let mut btf = era.btf();
        damage(&mut btf, &changes);
        let types = Types::from_btf(&btf).unwrap_or_default();
        let layout = Layout::from_types(VirtAddr(LINKED), &era.addresses(), &types);
        question(Reader::new(&layout), &Guest::new(era));
    }

    #[test]
    fn corrupt_symbols_stay_in_their_range(
        symtab in vec(select(&[0, 0, 0, 1, 2, 0xff][..]), 0..240),
        strtab in vec(any::<u8>(), 0..16),
        end: u64,
    ) {
        let functions = Module::functions(&(0..end), &symtab, &strtab);
        prop_assert!(functions.iter().all(|it| it.start + it.size <= end));
    }
}
