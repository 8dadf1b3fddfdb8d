//! Kernels, initrds and symbol files that are huge, endless or oddly written.

use std::fs;

use libtest_mimic::Trial;

use crate::support::{Finished, Needs, Scratch, finish};
use crate::trials;

pub fn tests() -> Vec<Trial> {
    let mut tests = trials![Needs::Nothing;
        a_bomb_is_refused_in_each_compression_and_wrapping,
        an_initrd_that_is_a_bomb_is_refused,
        an_endless_file_is_refused,
    ];
    tests.extend(trials![Needs::Kvm; each_form_of_nm_names_a_stripped_guest]);
    tests
}

/// Over the 64 MiB that a kernel is granted, and the 14 that the weakest of these compressors earns.
const BOMB_SIZE: u32 = 90 << 20;
const COMPRESSORS: [&str; 7] =
    ["gzip -1", "xz -0", "xz --format=lzma -0", "zstd -1", "lz4 -l", "bzip2 -1", "lzop"];

/// Runs `script` with our binary as `vmm`, which has 1 GiB of memory. The cap on CPU time only ends
/// a run that has blown up.
fn capped(scratch: &Scratch, script: &str) -> Finished {
    let vmm = r#"vmm() (ulimit -v 1048576; ulimit -t 20; exec "$0" "$@")"#;
    let mut command = scratch.command("sh");
    command.args(["-c", &format!("{vmm}; {script}"), env!("CARGO_BIN_EXE_tprof-vmm")]);
    finish(command.spawn().unwrap(), b"")
}

/// `size` zeros, but for some little-endian words at their offsets.
fn header(size: usize, words: &[(usize, u32)]) -> Vec<u8> {
    let mut bytes = vec![0; size];
    for &(at, word) in words {
        bytes[at..][..4].copy_from_slice(&word.to_le_bytes());
    }
    bytes
}

fn magic(bytes: &[u8; 4]) -> u32 {
    u32::from_le_bytes(*bytes)
}

fn length(bytes: &[u8]) -> u32 {
    bytes.len().try_into().unwrap()
}

/// A 64-bit bzImage whose `stream` claims to unpack to `claim` bytes.
fn bzimage(stream: &[u8], claim: u32) -> Vec<u8> {
    let protocol = [(0x1f1, 1), (0x202, magic(b"HdrS")), (0x206, 0x20f), (0x211, 1), (0x236, 1)];
    // Where it loads, how high its initrd may go, and the lengths of its command line and payload.
    let sizes = [(0x214, 1 << 20), (0x22c, 1 << 30), (0x238, 2048), (0x24c, length(stream) + 4)];
    [&header(0x400, &[&protocol[..], &sizes].concat()), stream, &claim.to_le_bytes()].concat()
}

fn zboot(stream: &[u8]) -> Vec<u8> {
    let fields = [(0, magic(b"MZ\0\0")), (4, magic(b"zimg")), (8, 64), (12, length(stream))];
    [&header(64, &fields), stream].concat()
}

fn zimage(stream: &[u8], claim: u32) -> Vec<u8> {
    let start = [(0x24, 0x016f_2818), (0x34, 0x4545_4545), (0x38, 0x40)];
    let table = [(0x40, 6), (0x44, magic(b"KLSZ")), (0x48, 0x60), (0x60, claim)];
    [&header(0x80, &[&start[..], &table].concat()), stream].concat()
}

fn a_bomb_is_refused_in_each_compression_and_wrapping() {
    let scratch = Scratch::new();
    // It starts both as an ELF and as an arm64 Image of 1 GiB.
    let start = [(0, magic(b"\x7fELF")), (0x10, 1 << 30), (0x38, magic(b"ARM\x64"))];
    scratch.write("bomb", header(64, &start));
    scratch.sh(&format!("truncate -s {BOMB_SIZE} bomb"));
    let limit = "over the limit of 64 MiB plus 32 times its size";
    for (number, compressor) in COMPRESSORS.into_iter().enumerate() {
        scratch.sh(&format!("{compressor} <bomb >stream"));
        let stream = fs::read(scratch.path("stream")).unwrap();
        // With this, the file is large enough for what it claims, and only unpacking tells.
        let padded = [stream.clone(), vec![0; 32 << 20]].concat();
        let unpacked = match number % 4 {
            0 => bzimage(&padded, 1 << 30),
            1 => zboot(&stream),
            2 => zimage(&padded, 1 << 30),
            _ => stream.clone(),
        };
        let cases = [
            (unpacked, limit),
            (bzimage(&stream, BOMB_SIZE), limit),
            (bzimage(&stream, u32::MAX), "over the limit of 1 GiB"),
            (bzimage(&stream, 4096), "not the 4096 bytes that it claims"),
        ];
        for (file, cause) in cases {
            scratch.write("kernel", file);
            capped(&scratch, "vmm --kernel kernel").expect(125).says(cause);
        }
    }
}

fn an_initrd_that_is_a_bomb_is_refused() {
    let scratch = Scratch::new();
    scratch.write("kernel", bzimage(b"packed in an unknown way", 0));
    // One member, of mode 0100755 and 4 GiB, that starts as a program does.
    let fields =
        [0, 0o100_755, 0, 0, 1, 0, u32::MAX, 0, 0, 0, 0, 2, 0].map(|it| format!("{it:08x}"));
    scratch.write("member", format!("070701{}a\0\x7fELF", fields.concat()));
    scratch.sh("truncate -s 300M member; zstd -1 member -o initrd");
    capped(&scratch, "vmm --kernel kernel --initrd initrd")
        .expect(125)
        .says("initrd: it unpacks to over the limit of 256 MiB plus 32 times its size");
}

fn an_endless_file_is_refused() {
    let scratch = Scratch::new();
    let cases = [
        ("vmm --kernel /dev/zero", "over 512 MiB, the limit of a pipe or a device"),
        ("vmm --symbols /dev/zero", "line 1 is not"),
        ("yes 1000 T main | vmm --symbols /dev/stdin", "over the limit of 256 MiB"),
    ];
    for (script, cause) in cases {
        capped(&scratch, script).expect(125).says(cause);
    }
}

fn each_form_of_nm_names_a_stripped_guest() {
    let scratch = Scratch::new();
    scratch.bare_metal("busy", "-g");
    scratch.sh("strip busy -o stripped");
    scratch.run("monitor --kernel stripped --cpus 2 --timeout 1").expect(124);
    let names = |file: &str| {
        let report = scratch.report(&format!("--symbols {file}"));
        report.rows().iter().map(|row| row["symbol"].clone()).collect::<Vec<_>>()
    };
    let expected = names("busy");
    assert!(expected.contains(&"hot".into()), "{expected:?}");
    for form in ["-n", "-p", "-r", "-S", "-C", "-l", "-A", "-SClA"] {
        scratch.sh(&format!("nm {form} busy >listing"));
        assert_eq!(names("listing"), expected, "nm {form}");
    }
    scratch.sh("nm -t d busy >decimal");
    for command in ["analyze", "--kernel stripped"] {
        scratch.run(&format!("{command} --symbols decimal")).expect(125).says("not hexadecimal");
    }
}
