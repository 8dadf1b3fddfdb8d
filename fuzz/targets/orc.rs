//! ORC tables in each layout, and walks of x86-64 kernel stacks by them or by frame pointers.

#![no_main]

mod guest;

use std::fmt::Write;

use arbitrary::Arbitrary;
use guest::memory::{Damage, Memory, Word};
use guest::{BANNER, TEXT, files};
use tprof_introspect::image::Kernel;
use tprof_introspect::memory::VirtAddr;
use tprof_introspect::os::linux::entry;
use tprof_introspect::symbols::file::{Identity, SymbolFile};
use tprof_introspect::unwind::x86_64::KernelWalker;
use tprof_introspect::unwind::{Code, Frame, KprobeSlot, MAX_FRAMES, OrcTables, Rules};

/// Offsets in the kernel. Each function has 16 bytes and one entry.
const CODE: usize = 0x100;
const IPS: usize = 0x400;
const ENTRIES: usize = 0x500;
const FUNCTIONS: usize = 32;
const STACK: u64 = 0xffff_c900_0000_0000;

/// How each layout spells the entry at a function's start, and an entry of no layout.
const STARTS: [u16; 4] = [0x005, 0x205, 0x203, 0];
/// The functions that a walk treats in a way of their own.
const NAMES: [&str; 12] = [
    "startup_64",
    "__x86_return_thunk",
    "__x86_indirect_thunk_rax",
    "clear_bhb_loop",
    "__entry_text_start",
    "entry_SYSCALL_64",
    "ret_from_fork",
    "__entry_text_end",
    "return_to_handler",
    "arch_rethook_trampoline",
    "syscall_return_via_sysret",
    "last",
];

#[derive(Arbitrary, Debug)]
struct Input {
    layout: u8,
    registers: [Word; 4],
    entries: Vec<(i16, i16, u16)>,
    frames: Vec<Owner>,
    damage: Damage,
}

#[derive(Arbitrary, Clone, Copy, Debug)]
enum Owner {
    Image,
    Module(Option<(Word, Word, u32)>),
    Generated,
    Copy(Word),
    KprobeSlot(u8, Word),
    Unknown,
}

libfuzzer_sys::fuzz_target!(|input: Input| {
    let file = kernel(input.entries, STARTS[usize::from(input.layout) % STARTS.len()]);
    let mut listing = String::new();
    for (name, address) in NAMES.iter().zip((TEXT + CODE as u64..).step_by(32)) {
        writeln!(listing, "{address:x} T {name}").unwrap();
    }
    let symbols = SymbolFile::parse(listing.as_bytes()).unwrap();
    let symbols = symbols.fit(&Identity::new(&[], Vec::new())).unwrap();
    let rules = Rules::of(&Kernel::parse(&file).unwrap(), &symbols);

    let memory = Memory::new(vec![(TEXT, file), (STACK, vec![0; 0x400])], input.damage);
    let (registers, mut frames) = (memory.x86(input.registers), 0);
    entry::caller(&memory, registers);
    KernelWalker::new(&rules).walk(&memory, 0, &registers, |_: Frame| {
        frames += 1;
        let address = |word| VirtAddr(memory.word(word));
        match *input.frames.get(frames - 1).unwrap_or(&Owner::Image) {
            Owner::Image => Code::Image,
            Owner::Module(tables) => Code::Module(tables.map(|(ips, entries, count)| OrcTables {
                ips: address(ips),
                entries: address(entries),
                count,
            })),
            Owner::Generated => Code::Generated,
            Owner::Copy(linked) => Code::Copy(memory.word(linked)),
            Owner::KprobeSlot(template_left, original) => Code::KprobeSlot(KprobeSlot {
                template_left: template_left.into(),
                original: address(original),
            }),
            Owner::Unknown => Code::Unknown,
        }
    });
    assert!(frames <= MAX_FRAMES);
});

/// A Linux whose code is all calls. Its table has `entries`, and then those that tell the layout.
fn kernel(mut entries: Vec<(i16, i16, u16)>, start: u16) -> Vec<u8> {
    entries.resize(FUNCTIONS, (8, 0, start));
    let encode = |(sp, bp, fields): (i16, i16, u16)| {
        [sp.to_le_bytes(), bp.to_le_bytes(), fields.to_le_bytes()].concat()
    };
    let distance = |number| ((CODE + 16 * number) as i32 - (IPS + 4 * number) as i32).to_le_bytes();
    let sections = [
        (".text", CODE, &[0xe8; 16 * FUNCTIONS][..]),
        (".rodata", 0x300, BANNER),
        (".orc_unwind_ip", IPS, &(0..FUNCTIONS).flat_map(distance).collect::<Vec<_>>()),
        (".orc_unwind", ENTRIES, &entries.into_iter().flat_map(encode).collect::<Vec<_>>()),
    ];
    files::elf(files::X86_64, TEXT, &sections)
}
