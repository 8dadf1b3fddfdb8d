//! What tracers keep: return addresses with a task, and instructions in slots.

use super::guest::*;
use crate::memory::VirtAddr;
use crate::os::linux::Reader;

const RECORDS: u64 = BASE + 0x1000;

fn saved(reader: &Reader, guest: &Guest) -> Vec<(u64, u64)> {
    reader.saved_returns(guest, VirtAddr(TASK)).iter().map(|it| (it.frame, it.address)).collect()
}

#[test]
fn both_forms_of_the_graph_stack_give_their_entries_and_the_last_popped() {
    let (expected, mut guest) = ([(10, 1), (20, 2), (30, 3)], Guest::empty());
    guest.words(TASK + 256, &[0, RECORDS, 1]);
    guest.words(RECORDS, &[1, 0, 10, 2, 0, 20, 3, 0, 30, 4, 0, 40]);
    assert_eq!(saved(&Era::Old.reader(), &guest), expected);
    // Each entry has a word above it, and the first also a word of data and one above that.
    guest.words(TASK + 256, &[0, RECORDS, 10]);
    guest.words(RECORDS, &[1, 0, 10, 0x1403, 99, 0x805, 2, 0, 20, 0x1403, 3, 0, 30, 0x1403]);
    assert_eq!(saved(&Era::New.reader(), &guest), expected);
}

#[test]
fn endless_records_are_read_only_so_far() {
    let mut guest = Guest::empty();
    guest.words(TASK + 256, &[RECORDS + 8, RECORDS, 0x400]);
    guest.words(RECORDS + 8, &[RECORDS + 8, 1, 10]);
    guest.words(KPROBE_TABLE, &[RECORDS + 8; 64]);
    for reader in [Era::Old.reader(), Era::New.reader()] {
        assert_eq!(saved(&reader, &guest)[..2], [(10, 1); 2]);
        assert_eq!(reader.kprobe_slot(&guest, BIAS, VirtAddr(TEXT)), None);
        assert!(guest.reads.take() < 5000);
    }
}

#[test]
fn a_slot_stands_for_the_instructions_that_it_holds() {
    let (mut guest, probed, plain, optimized) = (Guest::empty(), BASE + 7, TEXT, TEXT + 0x1000);
    guest.words(KPROBE_TABLE + 63 * 8, &[RECORDS]);
    guest.words(RECORDS, &[0, probed, plain, 3, optimized, 6]);
    for (address, expected) in [
        (plain, Some((0, 0))),
        (plain + 4, Some((0, 3))),
        (plain + 5, None),
        (optimized + 40, Some((60, 0))),
        (optimized + 106, Some((0, 6))),
        (optimized + 107, None),
    ] {
        let slot = Era::New.reader().kprobe_slot(&guest, BIAS, VirtAddr(address));
        assert_eq!(slot.map(|it| (it.template_left, it.original.0 - probed)), expected);
    }
}
