use super::guest::*;
use crate::memory::VirtAddr;
use crate::user::mapping::{Mapped, Mappings};

fn find(era: Era, guest: &Guest, address: u64) -> Option<Mapped> {
    era.reader().mappings(guest, VirtAddr(MM))?.find(VirtAddr(address))
}

fn path(guest: &Guest) -> String {
    let file = find(Era::New, guest, 0x1000).unwrap().file.unwrap();
    let path = Era::New.reader().mappings(guest, VirtAddr(MM)).unwrap().path(&file);
    String::from_utf8(path.to_vec()).unwrap()
}

#[test]
fn either_tree_gives_the_mapping_up_to_its_last_byte() {
    for era in ERAS {
        let guest = Guest::new(era);
        for range in [0x1000..0x3000, 0x3000..0x4000, 0x9000..0xa000] {
            for address in [range.start, range.end - 1] {
                assert_eq!(find(era, &guest, address).unwrap().range, range, "{era:?}");
            }
        }
        for gap in [0, 0xfff, 0x4000, 0x8fff, 0xa000, u64::MAX] {
            assert_eq!(find(era, &guest, gap), None, "{era:?}");
        }
    }
}

#[test]
fn only_a_file_has_an_offset() {
    let guest = Guest::new(Era::New);
    let mapped = find(Era::New, &guest, 0x1000).unwrap();
    let file = mapped.file.unwrap();
    assert_eq!((mapped.offset, file.inode, file.size), (2 * 4096, 42, 12_345));
    let anonymous = Mapped { range: 0x3000..0x4000, offset: 0, file: None };
    assert_eq!(find(Era::New, &guest, 0x3000), Some(anonymous));
}

#[test]
fn a_vma_of_another_process_is_refused() {
    let mut guest = Guest::new(Era::New);
    guest.words(VMA[0] + 16, &[MM + 64]);
    assert_eq!(find(Era::New, &guest, 0x1000), None);
}

#[test]
fn a_path_crosses_mount_points() {
    assert_eq!(path(&Guest::new(Era::New)), "/usr/lib/libc.so.6");
}

#[test]
fn a_backing_file_has_the_path_that_was_opened_and_its_neighbour_in_memory_gives_none() {
    let mut guest = Guest::new(Era::New);
    guest.words(FILE + 32, &[MOUNT[0] + 16, DENTRY[1]]);
    guest.words(MOUNT[0] + 24, &[BASE]);
    for (superblock, expected) in [(BASE, "/usr"), (BASE + 8, "/usr/lib/libc.so.6")] {
        guest.words(DENTRY[1] + 504, &[superblock]);
        assert_eq!(path(&guest), expected);
    }
}

#[test]
fn a_perf_map_is_found_by_the_processs_own_pid_and_mounts_until_it_is_removed() {
    for era in ERAS {
        let (mut guest, reader, mut bytes) = (Guest::new(era), era.reader(), [0; 0x1800]);
        let map = reader.perf_map(&guest, BIAS, VirtAddr(TASK)).unwrap();
        map.read(&guest, 0x800, &mut bytes).unwrap();
        assert_eq!((map.size, &bytes[..]), (0x2000, &guest.bytes[0x1800..0x3000]));
        assert_eq!(map.read(&guest, 0x2000, &mut [0]), None);
        guest.words(TMP[2] + 448, &[0]);
        assert!(reader.perf_map(&guest, BIAS, VirtAddr(TASK)).is_none());
    }
}

#[test]
fn frames_in_the_page_of_uprobes_stand_for_others() {
    let (guest, mut reader) = (Guest::new(Era::New), Era::New.reader());
    let task = reader.task(&guest, BIAS, VirtAddr(PER_CPU)).unwrap();
    let mappings = reader.mappings_of(&guest, &task).unwrap();
    for (offset, is_return, entry_sp, expected) in [
        (0, true, 0x9100, Some(0x1200)),
        (0, true, 0x9108, Some(0x1300)),
        (0, true, 0x9208, None),
        (8, true, 0x9100, None),
        (0x83, false, 0, Some(0x1103)),
        (0, false, 0, None),
    ] {
        let frame = crate::unwind::Frame { address: VirtAddr(UPROBES + offset), is_return };
        assert_eq!(mappings.undo_probe(frame, entry_sp), expected);
    }
}

#[test]
fn a_long_path_keeps_its_end() {
    let mut guest = Guest::new(Era::New);
    guest.dentry(DENTRY[3], DENTRY[2], format!("{}z", "a".repeat(254)).as_bytes());
    assert_eq!(path(&guest), format!("{}z/libc.so.6", "a".repeat(245)));
}

#[test]
fn a_file_in_no_folder_has_only_its_name() {
    let mut guest = Guest::new(Era::New);
    guest.dentry(DENTRY[4], DENTRY[4], b"memfd:jit");
    assert_eq!(path(&guest), "memfd:jit");
}

#[test]
fn a_path_that_loops_or_breaks_is_relative() {
    let mut guest = Guest::new(Era::New);
    guest.dentry(DENTRY[3], DENTRY[4], b"lib");
    assert!(path(&guest).ends_with("/libc.so.6/lib/libc.so.6"));
    guest.dentry(DENTRY[3], 0, b"lib");
    assert_eq!(path(&guest), "libc.so.6");
}
