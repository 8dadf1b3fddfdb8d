use proptest::prelude::*;
use tprof_introspect::image::{Boot, ImageError, Kernel, LoadPlan};

use crate::build::*;

const MAGIC: u32 = 0x1bad_b002;
const MIB: u32 = 1 << 20;

fn bytes(words: &[u32]) -> Vec<u8> {
    words.iter().flat_map(|word| word.to_le_bytes()).collect()
}

fn header(flags: u32) -> Vec<u8> {
    bytes(&[MAGIC, flags, (MAGIC + flags).wrapping_neg()])
}

/// 256 bytes that count up, but for a header at offset 64.
fn flat(addresses: [u32; 5]) -> Vec<u8> {
    let mut file: Vec<u8> = (0..=255).collect();
    put(&mut file, 64, &[header(1 << 16), bytes(&addresses)].concat());
    file
}

/// An ELF32 that is loaded at 1 MiB and linked at 3 GiB, with its entry 12 bytes in.
fn elf32() -> Vec<u8> {
    let source = b"	.long 0x1badb002, 0, -0x1badb002\n	.globl _start\n_start: mov %eax, %ebx\n";
    let script = "SECTIONS { .text 0xc0000000 : AT(1M) { *(.text) } }";
    let command = format!("echo '{script}' > script; as --32 a.s -o a.o");
    run(&format!("{command}; ld -m elf_i386 -n -T script a.o && cat a.out"), "a.s", source)
}

#[test]
fn the_default_way_in_follows_the_documented_order() {
    let with_note = |mut file: Vec<u8>| {
        // The build id's note becomes Xen's note 18.
        let note = SEGMENT_OFFSET + TEXT_SIZE + 0x80;
        put(&mut file, note, &bytes(&[4, 4, 18, u32::from_le_bytes(*b"Xen\0"), 17 * MIB]));
        file
    };
    let boot = |file: &[u8], asked| Kernel::parse(file).unwrap().boot(asked);
    let mut file = with_note(linux(&[]));
    assert_eq!(boot(&file, None), Ok(Some(Boot::Elf)));
    assert_eq!(boot(&file, Some(Boot::Pvh)), Ok(Some(Boot::Pvh)));
    assert_eq!(LoadPlan::pvh(&file).unwrap().entry, 17 * MIB);
    let refusal = boot(&file, Some(Boot::Multiboot)).unwrap_err().to_string();
    assert_eq!(refusal, "it does not boot by multiboot; it offers --boot elf or pvh");

    let packed = bzimage(&file);
    assert_eq!(boot(&packed, None), Ok(None));
    assert!(boot(&packed, Some(Boot::Pvh)).unwrap_err().to_string().contains("bzImage"));

    // Without its banner it is no longer Linux.
    put(&mut file, SEGMENT_OFFSET + TEXT_SIZE, &[0; 0x40]);
    assert_eq!(boot(&file, None), Ok(Some(Boot::Pvh)));
    put(&mut file, 8192 - 8, &header(0));
    assert_eq!(boot(&file, None), Ok(Some(Boot::Pvh)), "the header must end within 8192 bytes");
    put(&mut file, 8192 - 12, &header(0));
    assert_eq!(boot(&file, None), Ok(Some(Boot::Multiboot)));
}

#[test]
fn address_fields_select_a_part_of_the_file() {
    let file = flat([MIB + 16, MIB, MIB + 100, MIB + 5000, MIB + 48]);
    let plan = LoadPlan::multiboot(&file).unwrap();
    let [piece] = &plan.pieces[..] else { panic!("{plan:?}") };
    assert_eq!((piece.at.0, &piece.bytes[..], piece.size), (MIB.into(), &file[48..148], 5000));
    assert_eq!(plan.entry, MIB + 48);
    assert_eq!(Kernel::parse(&file).unwrap().memory_needed(), u64::from(MIB) + 5000);
}

#[test]
fn address_fields_that_contradict_each_other_are_named() {
    for (addresses, cause) in [
        ([MIB, MIB + 4, 0, 0, MIB], "past header_addr"),
        ([MIB + 65, MIB, 0, 0, MIB], "start of the file"),
        ([MIB, MIB, MIB - 1, 0, MIB], "load_end_addr"),
        ([MIB, MIB, MIB + 193, 0, MIB], "truncated"),
        ([MIB, MIB, 0, MIB + 191, MIB], "bss_end_addr"),
    ] {
        let message = Kernel::parse(&flat(addresses)).unwrap_err().to_string();
        assert!(message.contains(cause), "{cause:?} is not in {message:?}");
    }
}

#[test]
fn a_virtual_entry_point_is_entered_where_it_is_loaded() {
    let mut file = elf32();
    put(&mut file, 24, &0xc000_000c_u32.to_le_bytes());
    assert_eq!(LoadPlan::multiboot(&file).unwrap().entry, MIB + 12);
    assert_eq!(Kernel::parse(&file).unwrap().symbols().address_of("_start"), Some(0xc000_000c));
}

#[test]
fn a_damaged_elf32_or_flat_image_gives_one_line_or_a_plan() {
    let one_line = |error: ImageError| !error.to_string().contains('\n');
    for whole in [elf32(), flat([MIB, MIB, 0, 0, MIB])] {
        let byte = prop_oneof![Just(0xff), any::<u8>()];
        let damage = prop::collection::vec((0..whole.len(), byte), 1..12);
        proptest!(crate::seeded(3000), |(damage in damage)| {
            let mut file = whole.clone();
            for (at, byte) in damage {
                file[at] = byte;
            }
            prop_assert!(Kernel::parse(&file).err().is_none_or(one_line));
            match LoadPlan::multiboot(&file) {
                Ok(plan) => prop_assert!(plan.pieces.iter().all(|it| it.bytes.len() as u64 <= it.size)),
                Err(error) => prop_assert!(one_line(error)),
            }
        });
    }
}
