use super::guest::*;
use crate::memory::VirtAddr;
use crate::os::linux::{Bpf, Code, Module, Reader};
use crate::unwind::OrcTables;

fn name(reader: &mut Reader, guest: &Guest, address: u64) -> Option<String> {
    let name = match reader.code(guest, BIAS, VirtAddr(address))? {
        Code::Module(module) => module.name.to_vec(),
        Code::Bpf(program) => program.name.to_vec(),
    };
    String::from_utf8(name).ok()
}

#[test]
fn a_module_is_described_in_either_layout() {
    for (era, strings_end) in [(Era::Old, TEXT + 0x2000), (Era::New, STRINGS + 0x80)] {
        let (guest, mut reader) = (Guest::new(era), era.reader());
        let (ips, entries) = (VirtAddr(TEXT + 0x1100), VirtAddr(TEXT + 0x1200));
        let core = Module {
            name: b"virtio_blk".iter().copied().collect(),
            build_id: Some([3; 20]),
            range: TEXT..TEXT + 0x1000,
            is_init: false,
            orc: Some(OrcTables { ips, entries, count: 5 }),
            symtab: TEXT + 0x1400..TEXT + 0x1400 + 10 * 24,
            strtab: STRINGS..strings_end,
        };
        let init = Module { range: INIT_TEXT..INIT_TEXT + 0x100, is_init: true, ..core.clone() };
        let mut code = |address| reader.code(&guest, BIAS, VirtAddr(address));
        assert_eq!(code(TEXT + 0xfff), Some(Code::Module(core)));
        assert_eq!(code(INIT_TEXT), Some(Code::Module(init)));
        assert_eq!(code(TEXT + 0x1000), None);
    }
}

#[test]
fn reused_init_text_gets_its_new_owner() {
    let (mut guest, mut reader) = (Guest::new(Era::New), Era::New.reader());
    assert_eq!(name(&mut reader, &guest, INIT_TEXT).unwrap(), "virtio_blk");
    guest.words(MODULE[1] + 160, &[0, 0]);
    guest.words(MODULE[0] + 160, &[INIT_TEXT, 0x80]);
    assert_eq!(name(&mut reader, &guest, INIT_TEXT).unwrap(), "loop");
}

#[test]
fn unlinked_records_are_forgotten_though_their_memory_is_intact() {
    let (mut guest, mut reader) = (Guest::new(Era::New), Era::New.reader());
    let program = Bpf {
        name: b"bpf_prog_0123_filter".iter().copied().collect(),
        range: BPF_TEXT..BPF_TEXT + 0x40,
    };
    assert_eq!(reader.code(&guest, BIAS, VirtAddr(BPF_TEXT + 1)), Some(Code::Bpf(program)));
    assert_eq!(name(&mut reader, &guest, TEXT).unwrap(), "virtio_blk");
    guest.link(&[MODULES, MODULE[0] + 8]);
    guest.link(&[PROGRAMS]);
    assert_eq!(name(&mut reader, &guest, TEXT), None);
    assert_eq!(name(&mut reader, &guest, BPF_TEXT), None);
}

#[test]
fn a_module_that_is_being_formed_is_skipped() {
    let mut guest = Guest::new(Era::New);
    guest.words(MODULE[1], &[3]);
    assert_eq!(name(&mut Era::New.reader(), &guest, TEXT), None);
}

#[test]
fn a_second_look_needs_no_search() {
    let (mut guest, mut reader) = (Guest::new(Era::New), Era::New.reader());
    name(&mut reader, &guest, TEXT).unwrap();
    guest.words(MODULES, &[0]);
    assert_eq!(name(&mut reader, &guest, TEXT + 8).unwrap(), "virtio_blk");
}

#[test]
fn a_huge_symbol_table_is_left_out() {
    let mut guest = Guest::new(Era::New);
    guest.words(MODULE[1] + 264, &[u32::MAX.into()]);
    let code = Era::New.reader().code(&guest, BIAS, VirtAddr(TEXT));
    assert!(matches!(code, Some(Code::Module(module)) if module.symtab.is_empty()));
}

#[test]
fn functions_are_read_wherever_the_type_letter_went() {
    let strings = b"\0probe\0init_module\0submit\0table\0";
    // Name, `st_info`, section, value, size and `nm`'s letter.
    let symbols: [(u32, u8, u8, u64, u64, u8); 6] = [
        (0, 0, 0, 0, 0, b'U'),
        (0, 0x03, 1, TEXT, 0, b't'),
        (7, 0x12, 1, TEXT, 0x10, b'T'),
        (1, 0x02, 1, TEXT, 0x10, b't'),
        (19, 0x12, 1, TEXT + 0x20, 0x30, b'T'),
        (26, 0x01, 2, TEXT + 0x100, 8, b'd'),
    ];
    for (in_info, in_size, ends) in
        [(false, false, [0x10, 0x50]), (true, false, [0x10, 0x50]), (false, true, [0x20, 0x100])]
    {
        let mut table = Vec::new();
        for (name, info, section, value, size, letter) in symbols {
            table.extend(name.to_le_bytes());
            table.extend([if in_info { letter } else { info }, 0, section, 0]);
            table.extend(value.to_le_bytes());
            table.extend(if in_size { letter.into() } else { size }.to_le_bytes());
        }
        let functions = Module::functions(&(TEXT..TEXT + 0x100), &table, strings);
        let found: Vec<_> =
            functions.iter().map(|it| (it.name, it.start, it.start + it.size)).collect();
        assert_eq!(found, [("probe", 0, ends[0]), ("submit", 0x20, ends[1])]);
    }
}
