use proptest::prelude::*;
use proptest::sample::Index;
use tprof_introspect::Arch;
use tprof_introspect::image::machine_code;
use tprof_introspect::image::{ImageError, Kernel};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::symbols::file::SymbolFile;

use crate::build::arm::*;
use crate::build::{BUILD_ID, put, run};

fn name(kernel: &Kernel, address: u64) -> Option<&str> {
    kernel.symbols().lookup(address).map(|symbol| symbol.name)
}

fn packed(compressor: &str, image: &[u8]) -> Vec<u8> {
    run(&format!("{compressor} < Image"), "Image", image)
}

/// Links `source` at `address` with the tools that have this prefix.
fn link(tools: &str, address: u64, source: &str) -> Vec<u8> {
    let ld = format!("{tools}-ld -N -Ttext={address:#x} -e {address:#x} -o out a.o");
    run(&format!("{tools}-as -o a.o a.s && {ld} && cat out"), "a.s", source.as_bytes())
}

#[test]
fn an_image_gives_the_same_kernel_in_every_wrapping() {
    for image in [image(true), image(false)] {
        let (gzip, zstd) = (packed("gzip", &image), packed("zstd", &image));
        let bytes: String = image.iter().map(|byte| format!(".byte {byte}\n")).collect();
        let vmlinux = link("aarch64-linux-gnu", TEXT_64, &bytes);
        let vmlinux = run("aarch64-linux-gnu-strip vmlinux && cat vmlinux", "vmlinux", &vmlinux);
        for file in [&image, &gzip, &zboot(&gzip), &zboot(&zstd), &vmlinux] {
            let kernel = Kernel::parse(file).unwrap();
            assert_eq!((kernel.arch(), kernel.version()), (Arch::Arm64, Some("6.5.4-arm")));
            assert!(kernel.loadable() == Some(&image));
            assert!(kernel.kallsyms() == Some(&entries(TEXT_64)));
            assert_eq!((kernel.build_id(), kernel.memory_needed()), (&BUILD_ID[..], SIZE));
            assert_eq!(kernel.text(), TEXT_64..TEXT_64 + SIZE);
            assert_eq!(kernel.code_in_file(), [0x1000..0x3000, 0x3100..0x3200, 0x3800..0x3900]);
            assert_eq!(name(&kernel, TEXT_64 + 0x3104), Some("cpu_resume"));
            assert_eq!(name(&kernel, TEXT_64 + 0x3204), None);
        }
    }
}

#[test]
fn the_types_and_the_code_of_an_image_are_found() {
    let kernel = Kernel::parse(&image(true)).unwrap();
    assert_eq!(kernel.section(".BTF").unwrap(), BTF);
    assert!(kernel.code(TEXT_64 + 0x1000, 16).is_some());
}

#[test]
fn a_zimage_is_unpacked_for_its_names_and_loaded_as_it_is() {
    for compressor in ["gzip", "xz --check=crc32 --arm --lzma2", "lzma", "lz4 -l", "lzop"] {
        let kernel = Kernel::parse(&zimage(compressor)).unwrap();
        assert_eq!((kernel.arch(), kernel.loadable()), (Arch::Arm, None));
        assert_eq!(name(&kernel, TEXT_32 + 0x1014), Some("function_1"), "{compressor}");
        assert_eq!((kernel.version(), kernel.build_id()), (Some("6.5.4-arm"), &BUILD_ID[..]));
    }
}

#[test]
fn mapping_symbols_and_the_thumb_bit_name_nothing() {
    let source = "
        .syntax unified
        first: nop
        .word 0xee190f1c
        nop
        .thumb
        .type second, %function
        second: bx lr
        bx lr";
    let file = link("arm-linux-gnueabihf", 0x4000_0000, source);
    let kernel = Kernel::parse(&file).unwrap();
    assert_eq!((kernel.arch(), kernel.is_linux()), (Arch::Arm, false));
    let listing = run("arm-linux-gnueabihf-nm --special-syms elf", "elf", &file);
    let listed = SymbolFile::parse(&listing).unwrap().fit(&kernel.identity()).unwrap();
    for symbols in [kernel.symbols(), &listed] {
        let functions: Vec<_> = symbols.iter().take(2).map(|it| (it.name, it.start)).collect();
        assert_eq!(functions, [("first", 0x4000_0000), ("second", 0x4000_000c)]);
    }
    let lengths: Vec<_> = kernel.code_in_file().iter().map(|it| it.end - it.start).collect();
    assert_eq!(lengths.iter().sum::<u64>(), 12, "the word of data is left out");
}

#[test]
fn direct_branches_are_followed_as_the_assembler_wrote_them() {
    let source = "back: nop\n bl ahead\n b back\n ahead: nop\n";
    for (arch, tools) in [(Arch::Arm64, "aarch64-linux-gnu"), (Arch::Arm, "arm-linux-gnueabihf")] {
        let kernel = Kernel::parse(&link(tools, 0x4008_0000, source)).unwrap();
        let code = machine_code::in_file(kernel.elf(), 0x4008_0000, 16).unwrap();
        assert_eq!(machine_code::branch_targets(arch, 0x100, code), [0x10c, 0x100]);
        assert_eq!(kernel.memory_needed(), 0x8_0010);
    }
}

#[test]
fn what_cannot_boot_is_refused_by_name() {
    let patched = |mut file: Vec<u8>, at, bytes: &[u8]| {
        put(&mut file, at, bytes);
        file
    };
    let (bare, zimage) = (link("aarch64-linux-gnu", 0x8_0000, "nop\n"), zimage("gzip"));
    let cases = [
        (patched(image(true), 0x18, &[1]), "big-endian"),
        (patched(zimage.clone(), 0x30, &[4, 3, 2, 1]), "big-endian"),
        (patched(bare.clone(), 5, &[2]), "big-endian"),
        (bare, "0x80000, below"),
        (link("arm-linux-gnueabihf", TEXT_32, ".asciz \"Linux version 6\"\n"), "boot its zImage"),
        (zimage[..0x200].to_vec(), "truncated"),
        (packed("gzip", &image(true))[..0x200].to_vec(), "gzip payload is corrupt"),
        (packed("gzip", &patched(image(true), 0x10, &[0, 1, 0])), "outgrows"),
        (patched(image(true), 0x14, &[1]), "limit of 1 GiB"),
        (zboot(&packed("gzip", &[0; 100])), "another architecture"),
    ];
    for (file, cause) in cases {
        let message =
            Kernel::parse(&file).map(drop).as_ref().map_err(ImageError::to_string).unwrap_err();
        assert!(message.contains(cause), "{cause:?} is not in {message:?}");
    }
}

/// Stretches of bytes, each at its address.
struct Mapped(Vec<(u64, Vec<u8>)>);

impl VirtualMemory for Mapped {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        let found = self.0.iter().find_map(|(start, bytes)| {
            bytes.get(usize::try_from(at.0.checked_sub(*start)?).ok()?..)?.get(..into.len())
        });
        into.copy_from_slice(found?);
        Some(())
    }
}

#[test]
fn an_arm64_kernel_is_found_from_its_code_or_from_the_trampoline() {
    let locator = Kernel::parse(&image(true)).unwrap().locator().unwrap();
    let trampoline = 0xffff_ffff_ff5f_0000;
    for start in [TEXT_64, 0xffff_d123_4560_0000, 0xffff_d123_4567_0000, 0x4020_0000] {
        let pointer = (start + 0x1800).to_le_bytes().to_vec();
        let memory = Mapped(vec![(start, image(true)), (trampoline + 0x3000, pointer)]);
        let found = |ip| locator.find_around(&memory, VirtAddr(ip));
        let bias = Some(start.wrapping_sub(TEXT_64));
        for offset in [0, 0x1800, 0x3104, 0x38fc] {
            assert_eq!(found(start + offset), bias);
        }
        assert_eq!(found(start + 0x5000), None);
        assert_eq!(found(trampoline + 0x800), bias.filter(|_| start >= TEXT_64));
        assert_eq!(locator.find(&memory), bias.filter(|&bias| bias == 0));
    }
}

#[test]
fn damaged_files_give_one_line_or_code_that_is_in_them() {
    let bare = |tools| link(tools, 0x4000_0000, "f: nop\n.word 1\nnop\n");
    let (bare_64, bare_32) = (bare("aarch64-linux-gnu"), bare("arm-linux-gnueabihf"));
    for whole in [image(true), zimage("gzip"), bare_64, bare_32] {
        proptest!(crate::seeded(300), |(damage: [(Index, bool, u8); 4])| {
            let mut file = whole.clone();
            for (at, in_header, byte) in damage {
                file[at.index(if in_header { 0x60 } else { whole.len() })] = byte;
            }
            match Kernel::parse(&file) {
                Ok(kernel) => {
                    let length = kernel.loadable().unwrap_or(&file).len() as u64;
                    prop_assert!(kernel.code_in_file().iter().all(|code| code.end <= length));
                }
                Err(error) => prop_assert!(!error.to_string().contains('\n')),
            }
        });
    }
}
