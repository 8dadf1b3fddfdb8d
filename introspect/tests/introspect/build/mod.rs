//! Writers of the formats under test, from their specifications.

pub mod arm;
pub mod kallsyms;

use std::fs;
use std::process::Command;

/// Where x86-64 Linux links its text, and where that is loaded.
pub const TEXT: u64 = 0xffff_ffff_8100_0000;
pub const PHYSICAL: u64 = 0x100_0000;
pub const TEXT_SIZE: usize = 0x4000;
/// The address of the bytes that [`linux`] is given.
pub const RODATA: u64 = TEXT + TEXT_SIZE as u64 + 0x100;
pub const IMAGE_SIZE: u64 = 0x60_0000;
pub const INIT_SIZE: u32 = 0x80_0000;
/// The file offset of the segment that [`linux`] loads at [`TEXT`].
pub const SEGMENT_OFFSET: usize = 0x400;
pub const BUILD_ID: [u8; 20] = *b"twenty bytes of hash";

pub fn put(file: &mut [u8], at: usize, bytes: &[u8]) {
    file[at..][..bytes.len()].copy_from_slice(bytes);
}

pub fn put_words(file: &mut [u8], at: usize, words: &[u64]) {
    put(file, at, &words.iter().flat_map(|word| word.to_le_bytes()).collect::<Vec<_>>());
}

/// A stripped `vmlinux`: text, a banner, a build id, `rodata`, bss and a per-CPU segment.
pub fn linux(rodata: &[u8]) -> Vec<u8> {
    let mut file = vec![0; SEGMENT_OFFSET];
    file.resize(SEGMENT_OFFSET + TEXT_SIZE, 0xcc);
    let banner = file.len();
    let note = banner + 0x80;
    file.resize(banner + 0x100, 0);
    put(&mut file, banner, b"Linux version %s\0Linux version 5.4.3-test (nobody@nowhere) #1\n");
    put(&mut file, note, b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0");
    put(&mut file, note + 16, &BUILD_ID);
    file.extend(rodata);
    let (offset, size) = (SEGMENT_OFFSET as u64, (file.len() - SEGMENT_OFFSET) as u64);

    put(&mut file, 0, b"\x7fELF\x02\x01\x01");
    put(&mut file, 16, &[2, 0, 62, 0, 1, 0, 0, 0]);
    put_words(&mut file, 24, &[PHYSICAL, 0x40, 0x100]);
    put(&mut file, 52, &[64, 0, 56, 0, 3, 0, 64, 0, 3, 0, 2, 0]);
    // Type and flags, offset, virtual and physical address, size in the file and in memory.
    put_words(&mut file, 0x40, &[1 | 5 << 32, offset, TEXT, PHYSICAL, size, IMAGE_SIZE]);
    put_words(&mut file, 0x78, &[1 | 6 << 32, 0, 0, PHYSICAL + IMAGE_SIZE, 0, 0x1000]);
    put_words(&mut file, 0xb0, &[4, note as u64, 0, 0, 36, 36, 4]);
    // Name and type, flags, address, offset, size.
    put_words(&mut file, 0x140, &[1 | 1 << 32, 6, TEXT, offset, TEXT_SIZE as u64]);
    put_words(&mut file, 0x180, &[7 | 3 << 32, 0, 0, 0x200, 17]);
    put(&mut file, 0x200, b"\0.text\0.shstrtab\0");
    file
}

/// A relocatable 64-bit bzImage of boot protocol 2.15.
pub fn bzimage(payload: &[u8]) -> Vec<u8> {
    let mut file = vec![0; 0x400 + 0x20];
    file.extend(payload);
    file.resize(file.len().next_multiple_of(16) + 0x40, 0);
    let word = |length: usize| u32::try_from(length).unwrap().to_le_bytes();
    let paragraphs = word((file.len() - 0x400) / 16);
    put(&mut file, 0, b"MZ");
    put(&mut file, 0x1f1, &[1]);
    put(&mut file, 0x1f4, &paragraphs);
    put(&mut file, 0x202, b"HdrS\x0f\x02");
    put(&mut file, 0x20e, &[0, 1]);
    put(&mut file, 0x234, &[1, 21, 1, 0]);
    put(&mut file, 0x248, &[word(0x20), word(payload.len())].concat());
    put(&mut file, 0x258, &PHYSICAL.to_le_bytes());
    put(&mut file, 0x260, &INIT_SIZE.to_le_bytes());
    put(&mut file, 0x300, b"5.4.3-header (nobody@nowhere)\0");
    file
}

/// Runs `command` in a folder that holds `input` under `name`, and gives its output.
pub fn run(command: &str, name: &str, input: &[u8]) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), input).unwrap();
    let output = Command::new("sh").args(["-c", command]).current_dir(&folder).output().unwrap();
    let complaint = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "`{command}` failed (has tools/setup run?): {complaint}");
    output.stdout
}

/// Compresses `elf` and appends its length, as Linux's build does.
pub fn payload(compressor: &str, elf: &[u8]) -> Vec<u8> {
    let mut payload = run(&format!("{compressor} < vmlinux"), "vmlinux", elf);
    if !compressor.starts_with("gzip") {
        payload.extend(u32::try_from(elf.len()).unwrap().to_le_bytes());
    }
    payload
}
