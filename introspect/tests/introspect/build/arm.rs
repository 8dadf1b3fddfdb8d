//! Writers of Arm's kernel files.

use tprof_introspect::os::linux::kallsyms::Entry;

use super::kallsyms::{Encoding, Order, write};
use super::{BUILD_ID, payload, put, put_words};

/// Where Linux 6.12 links an arm64 kernel, and where Debian's `armmp` is linked.
pub const TEXT_64: u64 = 0xffff_8000_8000_0000;
pub const TEXT_32: u64 = 0xc020_8000;
pub const SIZE: u64 = 0x10_0000;
/// The header of Linux 7.1, with 4 bytes of types, 2 of strings and then 4 of layout.
pub const BTF: &[u8] = b"\x9f\xeb\x01\0\x20\0\0\0\0\0\0\0\x04\0\0\0\x04\0\0\0\x02\0\0\0\
    \x06\0\0\0\x04\0\0\0type\0\0kind";
/// Earlier kernels' header, with a string section of one byte and nothing else.
const SMALL_BTF: &[u8] = b"\x9f\xeb\x01\0\x18\0\0\0\0\0\0\0\0\0\0\0\0\0\0\0\x01\0\0\0\0";
const KALLSYMS: usize = 0x6000;

/// `.text` from offset 0x1000 to 0x3000, with a function in each 16 bytes; then a function of the
/// identity map, and `.init.text`.
pub fn entries(text: u64) -> Vec<Entry> {
    let functions = (0..0x200).map(|n| (0x1000 + 16 * n, format!("function_{n}")));
    let bounds = [
        (0x1000, "_stext"),
        (0x3000, "_etext"),
        (0x3100, "__idmap_text_start"),
        (0x3100, "cpu_resume"),
        (0x3200, "__idmap_text_end"),
        (0x3200, "weak_data"),
        (0x3800, "_sinittext"),
        (0x3900, "_einittext"),
    ];
    let mut all: Vec<_> = functions.chain(bounds.map(|(at, name)| (at, name.into()))).collect();
    all.sort();
    all.into_iter().map(|(at, name)| Entry { address: text + at, kind: 'T', name }).collect()
}

/// A kernel's memory: a vDSO with a build id of its own, then the banner, build id and tables.
fn flat(text: u64) -> Vec<u8> {
    let note = |id: &[u8]| [b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0", id].concat();
    let mut bytes = vec![0; KALLSYMS];
    put(&mut bytes, 0x4000, b"\x7fELF");
    put(&mut bytes, 0x4100, &note(&[7; 20]));
    put(&mut bytes, 0x5000, b"Linux version 6.5.4-arm (nobody@nowhere) #1\n");
    put(&mut bytes, 0x5100, &note(&BUILD_ID));
    put(&mut bytes, 0x5180, SMALL_BTF);
    put(&mut bytes, 0x5200, BTF);
    bytes.extend(write(&entries(text), (Order::AddressesLast, Encoding::BaseRelative)));
    bytes
}

/// An arm64 Image. With `rela`, kallsyms has no base until it is relocated.
pub fn image(rela: bool) -> Vec<u8> {
    let mut file = flat(TEXT_64);
    put_words(&mut file, 0x10, &[SIZE, 0b1010]);
    put(&mut file, 0x38, b"ARM\x64");
    if rela {
        let base = TEXT_64 + 0x1000;
        let at = file.chunks(8).position(|word| word == base.to_le_bytes()).unwrap() * 8;
        put_words(&mut file, at, &[0]);
        for place in (0x5800..0x5900).step_by(8).chain([at as u64]) {
            file.extend([TEXT_64 + place, 1027, base].map(u64::to_le_bytes).as_flattened());
        }
    }
    file
}

pub fn zboot(payload: &[u8]) -> Vec<u8> {
    let mut file = vec![0; 0x100];
    put(&mut file, 0, b"MZ\0\0zimg\0\x01\0\0");
    put(&mut file, 12, &u32::try_from(payload.len()).unwrap().to_le_bytes());
    [&file, payload, b"the stub's data"].concat()
}

/// A zImage whose decompressor holds a magic number of its own before the payload.
pub fn zimage(compressor: &str) -> Vec<u8> {
    let mut file = vec![0; 0x101];
    put(&mut file, 0x80, b"\xfd7zXZ\0");
    file.extend(payload(compressor, &flat(TEXT_32)));
    let end = u32::try_from(file.len()).unwrap();
    let header = [0x016f_2818, 0, end, 0x0403_0201, 0x4545_4545, 0x40, 0];
    let table = [6, 0x5a53_4c4b, end - 4, 0x1000, 0x20_8000, 0x1_0000, 0];
    put(
        &mut file,
        0x24,
        [header, table]
            .as_flattened()
            .iter()
            .flat_map(|it| it.to_le_bytes())
            .collect::<Vec<_>>()
            .as_slice(),
    );
    file
}
