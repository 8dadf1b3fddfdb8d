//! The search for kallsyms, in a file and in a running guest's memory. The arrays prove each other,
//! so an input damages a sound table.

#![no_main]

mod guest;

use std::sync::LazyLock;

use arbitrary::Arbitrary;
use guest::kallsyms::{Encoding, Order, entries, layouts, write};
use guest::{BANNER, RODATA, TEXT, check_message, check_table, files};
use tprof_introspect::Arch;
use tprof_introspect::image::Kernel;
use tprof_introspect::memory::{PhysAddr, VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::kallsyms::Entry;

const SYMBOLS: u64 = 260;
const ARM64_TEXT: u64 = 0xffff_8000_8000_0000;
const ARM_TEXT: u64 = 0xc000_8000;

#[derive(Arbitrary, Debug)]
enum Change {
    Overwrite(u16, Vec<u8>),
    Word(u16, u64),
    Insert(u16, Vec<u8>),
    Remove(u16, u8),
    Repeat { from: u16, length: u16, to: u16 },
    Cut(u16),
}

/// Where a kernel is linked, and its table.
static TABLES: LazyLock<Vec<(u64, Vec<u8>)>> = LazyLock::new(|| {
    let table = |text: u64, layout| {
        let mut entries = entries(SYMBOLS, layout);
        let bounds = ["_stext", "_etext", "_sinittext", "_einittext", "_sdata", "_edata"];
        for (entry, name) in entries[3..].iter_mut().step_by(40).zip(bounds) {
            entry.name = name.to_owned();
        }
        let moved = |it: Entry| Entry { address: it.address.wrapping_sub(TEXT - text), ..it };
        (text, write(&entries.into_iter().map(moved).collect::<Vec<_>>(), layout))
    };
    // The writer's pointers have 8 bytes, which pass for 32-bit ones only in this layout.
    let on_arm =
        [ARM64_TEXT, ARM_TEXT].map(|it| table(it, (Order::AddressesLast, Encoding::BaseRelative)));
    layouts().into_iter().map(|it| table(TEXT, it)).chain(on_arm).collect()
});

libfuzzer_sys::fuzz_target!(|input: (u8, Vec<Change>)| {
    let (text, mut table) = TABLES[usize::from(input.0) % TABLES.len()].clone();
    let is_sound = input.1.is_empty();
    input.1.into_iter().take(16).for_each(|change| apply(&mut table, change));
    table.extend(BANNER);
    let file = match text {
        TEXT => files::elf(files::X86_64, TEXT, &[(".rodata", 0x100, &table)]),
        ARM64_TEXT => files::arm64_image(&table),
        _ => files::zimage(&files::stored(&table)),
    };
    let kernel = Kernel::parse(&file).map_err(check_message).ok();
    let found = kernel.as_ref().and_then(Kernel::kallsyms);
    assert!(!is_sound || found.is_some_and(|all| all.len() as u64 == SYMBOLS));
    kernel.inspect(|it| check_table(it.symbols()));
    match text {
        TEXT => running(Arch::X86, text, &table),
        ARM64_TEXT => running(Arch::Arm64, text, &table),
        _ => {}
    }
});

/// A kernel's image at the start of RAM, which is mapped at `start`.
struct Running {
    start: u64,
    ram: Vec<u8>,
}

impl VirtualMemory for Running {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        self.read_physical(self.to_physical(at)?, into)
    }

    fn read_physical(&self, at: PhysAddr, into: &mut [u8]) -> Option<()> {
        into.copy_from_slice(self.ram.get(usize::try_from(at.0).ok()?..)?.get(..into.len())?);
        Some(())
    }

    fn to_physical(&self, at: VirtAddr) -> Option<PhysAddr> {
        at.0.checked_sub(self.start).filter(|&it| it < self.ram.len() as u64).map(PhysAddr)
    }
}

fn running(arch: Arch, start: u64, table: &[u8]) {
    let mut ram = vec![0; (RODATA - TEXT) as usize];
    ram.extend(table);
    // The code that the table names must lie in the image.
    ram.resize(ram.len().next_multiple_of(64 << 10), 0);
    let found = Kernel::from_memory(arch, &Running { start, ram }, VirtAddr(start));
    if let Ok(Some(kernel)) = found.map_err(check_message) {
        check_table(kernel.symbols());
        kernel.address_taken_functions(kernel.symbols());
    }
}

fn apply(table: &mut Vec<u8>, change: Change) {
    let end = table.len();
    let place = |at: u16| usize::from(at) % (end + 1);
    let span = |at: usize, length: usize| at..end.min(at + length);
    let (old, new) = match change {
        Change::Overwrite(at, bytes) => (span(place(at), bytes.len()), bytes),
        Change::Word(at, word) => (span(place(at) & !3, 8), word.to_le_bytes().into()),
        Change::Insert(at, bytes) => (span(place(at), 0), bytes),
        Change::Remove(at, length) => (span(place(at), length.into()), Vec::new()),
        Change::Repeat { from, length, to } => {
            (span(place(to), 0), table[span(place(from), usize::from(length) % 4096)].to_vec())
        }
        Change::Cut(at) => (place(at)..end, Vec::new()),
    };
    table.splice(old, new);
}
