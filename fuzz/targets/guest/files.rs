//! Sound headers around any contents.

pub const X86_64: u8 = 62;
pub const AARCH64: u8 = 183;

pub fn put(file: &mut [u8], at: usize, bytes: &[u8]) {
    file[at..][..bytes.len()].copy_from_slice(bytes);
}

fn words(words: &[u64]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn halves(halves: &[usize]) -> Vec<u8> {
    halves.iter().flat_map(|&half| (half as u32).to_le_bytes()).collect()
}

/// An executable that maps itself at `base`. Each section has a name, an offset of 0x100 or more,
/// and contents; the offsets ascend.
pub fn elf(machine: u8, base: u64, sections: &[(&str, usize, &[u8])]) -> Vec<u8> {
    let (mut file, mut names, mut table) = (vec![0; 0x100], vec![0], vec![0; 64]);
    for &(name, at, bytes) in sections {
        file.resize(at, 0);
        file.extend(bytes);
        let (kind, flags) = (names.len() as u64 | 1 << 32, if name == ".text" { 6 } else { 2 });
        let (at, size) = (at as u64, bytes.len() as u64);
        table.extend(words(&[kind, flags, base + at, at, size, 0, 0, 0]));
        names.extend(name.bytes().chain([0]));
    }
    let loaded = file.len() as u64;
    table.extend(words(&[3 << 32, 0, 0, loaded, names.len() as u64, 0, 0, 0]));
    file.extend(names);
    let table_at = file.len().next_multiple_of(8);
    file.resize(table_at, 0);
    file.extend(table);

    let count = sections.len() as u8 + 2;
    put(&mut file, 0, b"\x7fELF\x02\x01\x01");
    put(&mut file, 16, &[2, 0, machine, 0, 1]);
    put(&mut file, 24, &words(&[base + 0x100, 0x40, table_at as u64]));
    put(&mut file, 52, &[64, 0, 56, 0, 1, 0, 64, 0, count, 0, count - 1]);
    put(&mut file, 0x40, &words(&[1 | 5 << 32, 0, base, 0x4000_0000, loaded, loaded]));
    file
}

pub fn bzimage(payload: &[u8]) -> Vec<u8> {
    let mut file = [&[0; 0x400], payload].concat();
    put(&mut file, 0x1f1, &[1]);
    put(&mut file, 0x202, b"HdrS\x0f\x02");
    put(&mut file, 0x230, &halves(&[2 << 20]));
    put(&mut file, 0x234, &[1, 21, 1]);
    put(&mut file, 0x24c, &halves(&[payload.len()]));
    put(&mut file, 0x258, &words(&[16 << 20, 2 << 20]));
    file
}

/// An arm64 Image with `contents` at offset 0x100.
pub fn arm64_image(contents: &[u8]) -> Vec<u8> {
    let mut file = [&[0; 0x100], contents].concat();
    put(&mut file, 0x10, &words(&[1 << 20, 0b1010]));
    put(&mut file, 0x38, b"ARM\x64");
    file
}

pub fn zboot(payload: &[u8]) -> Vec<u8> {
    [b"MZ\0\0zimg", &halves(&[0x40, payload.len()])[..], &[0; 0x30], payload].concat()
}

/// A zImage that is linked at 0xc0008000. `payload` ends with its unpacked length.
pub fn zimage(payload: &[u8]) -> Vec<u8> {
    let mut file = [&[0; 0x80], payload].concat();
    let end = file.len();
    put(&mut file, 0x24, &halves(&[0x016f_2818, 0, end, 0x0403_0201, 0x4545_4545, 0x40]));
    put(&mut file, 0x40, &halves(&[6, 0x5a53_4c4b, end - 4, 0x1000, 0x8000]));
    file
}

/// A payload that holds 15 or more `bytes` as one run of lz4's literals.
pub fn stored(bytes: &[u8]) -> Vec<u8> {
    let more = bytes.len() - 15;
    let block = [&[0xf0], &vec![0xff; more / 255][..], &[(more % 255) as u8], bytes].concat();
    [halves(&[0x184c_2102, block.len()]), block, halves(&[bytes.len()])].concat()
}
