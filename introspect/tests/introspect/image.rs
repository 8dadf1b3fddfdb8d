use proptest::prelude::*;
use proptest::sample::Index;
use tprof_introspect::image::{Boot, ImageError, Kernel};

use crate::build::*;

/// With the options of Linux's scripts/Makefile.lib, but for smaller dictionaries.
const COMPRESSORS: [&str; 7] = [
    "gzip -n -9",
    "xz --check=crc32 --x86 --lzma2=dict=1MiB",
    "xz --format=lzma -1",
    "zstd -3",
    "lz4 -l -9",
    "bzip2 -9",
    "lzop -9",
];

/// Calls for the BCJ filter to rewrite, then noise that lzop must store as it is.
fn varied_linux() -> Vec<u8> {
    let mut state = 1_u64;
    let noise = std::iter::repeat_with(|| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        state.to_be_bytes()[0]
    });
    linux(
        &b"\xe8\x10\0\0\0".repeat(1000).into_iter().chain(noise.take(600_000)).collect::<Vec<_>>(),
    )
}

fn refusal(file: &[u8]) -> ImageError {
    let error = Kernel::parse(file).unwrap_err();
    assert!(!error.to_string().contains('\n'));
    error
}

#[test]
fn a_bare_vmlinux_describes_itself() {
    let kernel = Kernel::parse(&linux(&[])).unwrap();
    assert_eq!((kernel.boot(None), kernel.is_linux()), (Ok(Some(Boot::Elf)), true));
    assert_eq!(kernel.version(), Some("5.4.3-test"));
    assert_eq!(kernel.build_id(), BUILD_ID);
    assert_eq!(kernel.text(), TEXT..TEXT + IMAGE_SIZE);
    assert_eq!(kernel.memory_needed(), PHYSICAL + IMAGE_SIZE + 0x1000);
    assert_eq!(kernel.landmarks(), [("_text", TEXT), ("_etext", TEXT + 0x4000)]);
    assert!(kernel.symbols().is_empty() && kernel.locator().is_some_and(|it| !it.is_relocatable()));
}

#[test]
fn every_compression_unpacks() {
    let elf = varied_linux();
    for compressor in COMPRESSORS {
        let kernel = Kernel::parse(&bzimage(&payload(compressor, &elf))).expect(compressor);
        assert!(kernel.elf() == elf, "{compressor}");
        assert_eq!(kernel.boot(None), Ok(None));
        assert_eq!(kernel.memory_needed(), PHYSICAL + u64::from(INIT_SIZE));
    }
}

#[test]
fn lz4_unpacks_past_its_first_block() {
    let elf = linux(&b"0123456".repeat(1_300_000));
    assert!(Kernel::parse(&bzimage(&payload("lz4 -l", &elf))).unwrap().elf() == elf);
}

#[test]
fn a_payload_that_is_cut_or_outgrows_its_length_is_corrupt() {
    let elf = linux(&[7; 5000]);
    for compressor in COMPRESSORS {
        let whole = payload(compressor, &elf);
        let (stream, length) = whole.split_at(whole.len() - 4);
        let cut = [&stream[..stream.len() / 2], length].concat();
        let bomb = [stream, &100_u32.to_le_bytes()].concat();
        for damaged in [cut, bomb] {
            let error = refusal(&bzimage(&damaged));
            assert!(matches!(error, ImageError::CorruptPayload { .. }), "{compressor}: {error}");
        }
        let huge = [stream, &0x4000_0001_u32.to_le_bytes()].concat();
        assert_eq!(refusal(&bzimage(&huge)), ImageError::PayloadTooLarge(0x4000_0001));
    }
}

#[test]
fn a_wrong_zstd_checksum_is_noticed() {
    let mut payload = payload("zstd --check", &linux(&[]));
    let checksum = payload.len() - 8;
    payload[checksum] ^= 1;
    assert!(refusal(&bzimage(&payload)).to_string().contains("match checksum"));
}

#[test]
fn an_unknown_compression_parses_without_names() {
    let kernel = Kernel::parse(&bzimage(b"packed in some new way")).unwrap();
    assert_eq!(kernel.version(), Some("5.4.3-header"));
    assert!(kernel.is_linux() && kernel.symbols().is_empty() && kernel.locator().is_none());
}

#[test]
fn skimming_reads_a_bzimage_s_header_and_leaves_its_payload_packed() {
    let garbled = |length: u32| bzimage(&[b"\x1f\x8bnot gzip", &length.to_le_bytes()[..]].concat());
    assert!(matches!(refusal(&garbled(1000)), ImageError::CorruptPayload { .. }));
    let kernel = Kernel::parse_header(&garbled(1000)).unwrap().unwrap();
    assert!(kernel.is_linux() && kernel.elf().is_empty());
    assert_eq!(kernel.memory_needed(), PHYSICAL + u64::from(INIT_SIZE));

    assert!(matches!(
        Kernel::parse_header(&garbled(u32::MAX)),
        Err(ImageError::PayloadTooLarge(_))
    ));
    assert!(Kernel::parse_header(&linux(&[])).unwrap().is_none());
}

#[test]
fn a_cut_file_is_called_truncated() {
    let elf = linux(&[]);
    for file in [bzimage(&elf), elf] {
        for length in [4, 63, 0x100, 0x210, 0x400, file.len() / 2, file.len() - 16] {
            let error = refusal(&file[..length]);
            assert!(matches!(error, ImageError::Truncated { .. }), "{length}: {error}");
        }
    }
}

#[test]
fn other_files_are_refused_as_what_they_are() {
    let patched = |mut file: Vec<u8>, at, bytes: &[u8]| {
        put(&mut file, at, bytes);
        file
    };
    let cases = [
        (Vec::new(), "empty"),
        (b"CONFIG_SMP=y\n".into(), "but text"),
        (b"07070100000001".into(), "cpio"),
        (payload("gzip", b"07070100000001"), "gzip data; an initrd"),
        (b"!<arch>\ndebian-binary   ".into(), "Debian package"),
        (vec![0; 4096], "unknown kind"),
        (patched(vec![0; 4096], 0x38, b"RSC\x05"), "RISC-V"),
        (patched(linux(&[]), 18, &[243]), "RISC-V"),
        (patched(linux(&[]), 18, &[3]), "32-bit x86"),
        (patched(bzimage(&[]), 0x236, &[0]), "32-bit x86"),
        (patched(linux(&[]), 16, &[1]), "object file"),
        // The second segment becomes PT_INTERP.
        (patched(linux(&[]), 0x78, &[3]), "user program"),
    ];
    for (file, cause) in cases {
        let message = refusal(&file).to_string();
        assert!(message.contains(cause), "{cause:?} is not in {message:?}");
    }
}

#[test]
fn a_damaged_payload_gives_one_line_or_an_elf_of_the_right_length() {
    let elf = linux(&(0..4000_u32).flat_map(|n| (n * n).to_le_bytes()).collect::<Vec<_>>());
    for compressor in COMPRESSORS {
        let whole = payload(compressor, &elf);
        proptest!(crate::seeded(100), |(at: Index, byte: u8)| {
            let mut payload = whole.clone();
            *at.get_mut(&mut payload) = byte;
            match Kernel::parse(&bzimage(&payload)) {
                Ok(kernel) => prop_assert!([0, elf.len()].contains(&kernel.elf().len())),
                Err(error) => prop_assert!(!error.to_string().contains('\n')),
            }
        });
    }
}

proptest! {
    #![proptest_config(crate::seeded(3000))]

    #[test]
    fn damaged_headers_give_one_line_or_a_sound_kernel(
        packed: bool,
        damage in prop::collection::vec((0..0x270_usize, prop_oneof![Just(0xff), any::<u8>()]), 1..12),
    ) {
        let mut file = if packed { bzimage(&linux(&[])) } else { linux(&[]) };
        for (at, byte) in damage {
            file[at] = byte;
        }
        match Kernel::parse(&file) {
            Ok(kernel) => prop_assert!(kernel.text().start <= kernel.text().end),
            Err(error) => prop_assert!(!error.to_string().contains('\n')),
        }
    }
}
