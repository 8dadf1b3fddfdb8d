//! Small files that would cost much. Each compression's bomb is in the end-to-end tests.

use std::path::Path;

use tprof_introspect::image::file;
use tprof_introspect::image::{ImageError, Kernel};
use tprof_introspect::os::linux::Layout;
use tprof_introspect::symbols::dwarf::DebugInfo;
use tprof_introspect::symbols::file::{Identity, SymbolFile};
use tprof_introspect::user::Program;

use crate::build::*;

const MIB: u64 = 1 << 20;

fn refusal(file: &[u8]) -> ImageError {
    Kernel::parse(file).unwrap_err()
}

/// A `vmlinux` with `count` symbols that all have one `name`.
fn with_namesakes(count: usize, name: &[u8]) -> Vec<u8> {
    let mut file = linux(&[]);
    file.resize(file.len().next_multiple_of(8), 0);
    let (table, size) = (file.len() as u64, 24 * count as u64);
    // A global function in section 1.
    file.extend([0x1_0012 << 32, TEXT, 0].map(u64::to_le_bytes).as_flattened().repeat(count));
    put_words(&mut file, 0x140, &[2 << 32, 0, 0, table, size, 2, 8, 24]);
    put_words(&mut file, 0x180, &[3 << 32, 0, 0, table + size, name.len() as u64 + 1]);
    [&file, name, &[0]].concat()
}

#[test]
fn a_kernel_may_hold_60_mib_of_zeros() {
    let elf = linux(&vec![0; 60 << 20]);
    assert_eq!(Kernel::parse(&bzimage(&payload("zstd -1", &elf))).unwrap().elf().len(), elf.len());
}

#[test]
fn the_windows_of_linuxs_build_are_the_largest() {
    let elf = linux(&[]);
    // The byte after zstd's frame descriptor is 8 times the window's logarithm, less 80.
    let zstd = |logarithm: u8| {
        let mut payload = payload("(cat | zstd)", &elf);
        payload[5] = 8 * logarithm - 80;
        payload
    };
    let lzma = |size: u32| {
        let mut payload = payload("xz --format=lzma -0", &elf);
        put(&mut payload, 1, &size.to_le_bytes());
        payload
    };
    let xz = |size| payload(&format!("xz --lzma2=preset=0,dict={size}MiB"), &elf);
    for (largest, past) in
        [(zstd(27), zstd(28)), (lzma(1 << 27), lzma(1 << 28)), (xz(128), xz(192))]
    {
        assert!(Kernel::parse(&bzimage(&largest)).unwrap().elf() == elf);
        assert_eq!(refusal(&bzimage(&past)), ImageError::WindowTooLarge);
    }
}

#[test]
fn kallsyms_may_not_expand_far_past_the_size_of_the_file() {
    let layout = kallsyms::layouts()[0];
    let mut entries = kallsyms::entries(8000, layout);
    // Each is 400 tokens, and together they are 27 MiB.
    entries.iter_mut().for_each(|entry| entry.name = "function_".repeat(400));
    let elf = linux(&kallsyms::write(&entries, layout));
    assert_eq!(Kernel::parse(&elf).unwrap().kallsyms().unwrap().len(), 8000);
    assert_eq!(refusal(&bzimage(&payload("zstd", &elf))), ImageError::TooManySymbols);
}

#[test]
fn symbols_may_not_share_a_long_or_costly_name_without_end() {
    for name in [&[b'a'; 4000][..], b"_Zwrong"] {
        assert!(Kernel::parse(&with_namesakes(1000, name)).is_ok());
        assert_eq!(refusal(&with_namesakes(10_000, name)), ImageError::TooManySymbols);
    }
}

#[test]
fn a_long_name_is_cut_between_two_characters() {
    let file = SymbolFile::parse(format!("1000 T a{}", "é".repeat(5000)).as_bytes()).unwrap();
    let table = file.fit(&Identity::new(&[], Vec::new())).unwrap();
    assert_eq!(table.lookup(0x1000).unwrap().name.len(), 4095);
}

#[test]
fn segments_may_not_load_the_file_over_and_over() {
    let mut file = linux(&[]);
    file.copy_within(0x40..0x78, 0x78);
    file.copy_within(0x40..0x78, 0xb0);
    assert!(refusal(&file).to_string().contains("limit of twice its size"));
}

/// A search that read each name to its end would read a terabyte.
#[test]
fn sections_that_share_one_huge_name_are_searched_in_passing() {
    let mut file = with_namesakes(0, &vec![b'a'; 16 << 20]);
    file.resize(file.len().next_multiple_of(8), 0);
    let table = file.len();
    file.extend_from_within(0x100..0x1c0);
    file.resize(table + 64 * 60_000, 0);
    put_words(&mut file, 40, &[table as u64]);
    put(&mut file, 60, &60_000_u16.to_le_bytes());
    let kernel = Kernel::parse(&file).unwrap();
    let symbols = SymbolFile::parse(b"1000 T main\n2000 D init_task").unwrap();
    let symbols = symbols.fit(&Identity::new(&[], Vec::new())).unwrap();
    assert!(DebugInfo::new(&file).is_none());
    assert!(!Layout::of(&kernel, &symbols, None).unwrap().knows_mappings());
}

#[test]
fn an_arm64_vmlinux_may_not_have_a_vast_gap() {
    let mut file = linux(&[]);
    put(&mut file, 18, &[183]);
    put_words(&mut file, 0x50, &[arm::TEXT_64]);
    put_words(&mut file, 0x88, &[arm::TEXT_64 + 1000 * MIB]);
    assert!(matches!(refusal(&file), ImageError::Bomb { grant_mib: 64, .. }));
}

#[test]
fn the_archives_of_an_initrd_share_one_allowance() {
    let zeros = run("head -c 100M /dev/zero | zstd -1", "unused", &[]);
    assert!(Program::try_in_initrd(&zeros.repeat(2)).unwrap().is_empty());
    let error = Program::try_in_initrd(&zeros.repeat(3)).unwrap_err();
    assert!(matches!(error, ImageError::Bomb { grant_mib: 256, .. }));
}

#[test]
fn an_initrd_may_not_hold_programs_without_end() {
    let fields = [0, 0o100_755, 0, 0, 1, 0, 4, 0, 0, 0, 0, 2, 0].map(|it| format!("{it:08x}"));
    let member = [b"070701", fields.concat().as_bytes(), b"a\0\x7fELF"].concat();
    let initrd = |count| run("zstd < cpio", "cpio", &member.repeat(count));
    assert!(Program::try_in_initrd(&initrd(10_000)).is_ok());
    assert_eq!(Program::try_in_initrd(&initrd(20_000)).unwrap_err(), ImageError::TooManyPrograms);
}

#[test]
fn a_file_may_reach_its_limit_but_not_pass_it() {
    let file = tempfile::NamedTempFile::new().unwrap();
    file.as_file().set_len(MIB).unwrap();
    assert_eq!(file::read(file.path(), MIB).unwrap().len() as u64, MIB);
    file.as_file().set_len(MIB + 1).unwrap();
    for path in [file.path(), Path::new("/dev/zero")] {
        assert_eq!(file::read(path, MIB).unwrap_err().to_string(), "it is over the limit of 1 MiB");
    }
}
