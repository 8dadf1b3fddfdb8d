//! Every walk through a guest's memory but that of x86-64 kernel stacks, which `orc` has.

#![no_main]

mod guest;

use std::cell::RefCell;
use std::sync::LazyLock;

use arbitrary::Arbitrary;
use guest::memory::{Damage, Memory, Word};
use guest::{BANNER, TEXT, check_table, files};
use tprof_introspect::image::Kernel;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::{self, Layout, Module, Reader, testing as made_up};
use tprof_introspect::paging::{AddressSpace, Translate, arm, x86_64};
use tprof_introspect::unwind::{Code, Frame, MAX_FRAMES, Rules, arm64};
use tprof_introspect::user::mapping::Mappings;
use tprof_introspect::user::{Program, Programs, UserWalker};

const ARM64_TEXT: u64 = 0xffff_8000_8000_0000;
const KERNEL_STACK: u64 = 0xffff_c900_0000_0000;
/// Where the made-up Linux has mapped a file, and anonymous memory.
const PROGRAM: u64 = 0x1000;
const STACK: u64 = 0x9000;
const CODE_SIZE: u32 = 0x100;

#[derive(Arbitrary, Debug)]
enum Walk {
    PageTables { kind: u8, registers: [u64; 4], reads: Vec<(u64, u8)> },
    Slide { is_arm64: bool, place: u8, ip: Word },
    Records { is_new: bool, addresses: Vec<Word> },
    ModuleSymbols { start: u64, end: u64, symtab: Vec<u8>, strtab: Vec<u8> },
    Arm64Kernel { registers: [Word; 4], address_bits: u8 },
    User { is_arm64: bool, is_new: Option<bool>, registers: [Word; 4], cfi: Vec<u8> },
}

static GUESTS: LazyLock<[(Layout, Vec<u8>); 2]> = LazyLock::new(made_up::guests);
/// For x86-64 and for arm64: the link address, the contents and the kernel.
static KERNELS: LazyLock<[(u64, Vec<u8>, Kernel); 2]> = LazyLock::new(|| {
    let elf = files::elf(files::X86_64, TEXT, &[(".text", 0x100, BANNER)]);
    let contents = [&ARM64_TEXT.to_le_bytes(), &calls(true)[..], BANNER].concat();
    let image = files::arm64_image(&contents);
    let kernels = [&files::bzimage(&elf), &image].map(|file| Kernel::parse(file).unwrap());
    let [x86, arm64] = kernels;
    [(TEXT, elf, x86), (ARM64_TEXT, image, arm64)]
});

libfuzzer_sys::fuzz_target!(|input: (Walk, Damage)| match input {
    (Walk::PageTables { kind, registers: [a, b, c, d], reads }, damage) => {
        let memory = Memory::new(vec![(0, vec![0; 0x4000])], damage);
        let paging = match kind % 3 {
            0 => return translate(&memory, x86_64::Paging::new(a, b, c, d), &reads),
            1 => arm::Paging::aarch64(a, b, c, d),
            _ => arm::Paging::aarch32(a, b, c, d),
        };
        _ = (paging.root(), paging.address_bits(true), paging.address_bits(false));
        translate(&memory, paging.without_isolation().unwrap_or(paging), &reads);
    }
    (Walk::Slide { is_arm64, place, ip }, damage) => {
        let (linked, bytes, kernel) = &KERNELS[usize::from(is_arm64)];
        let memory = Memory::new(vec![(linked + (u64::from(place) << 21), bytes.clone())], damage);
        let locator = kernel.locator().unwrap();
        _ = (locator.find_around(&memory, VirtAddr(memory.word(ip))), locator.find(&memory));
    }
    (Walk::Records { is_new, addresses }, damage) => records(is_new, &addresses, damage),
    (Walk::ModuleSymbols { start, end, symtab, strtab }, _) => {
        check_table(&Module::functions(&(start..end), &symtab, &strtab));
    }
    (Walk::Arm64Kernel { registers, address_bits }, damage) => {
        let (linked, bytes, kernel) = &KERNELS[1];
        let regions = vec![(*linked, bytes.clone()), (KERNEL_STACK, vec![0; 0x400])];
        let memory = Memory::new(regions, damage);
        let mut walker = arm64::KernelWalker::new(&Rules::of(kernel, kernel.symbols()));
        walker.walk(&memory, 0, &memory.arm64(registers, address_bits), |_: Frame| Code::Image);
    }
    (Walk::User { is_arm64, is_new, registers, cfi }, damage) => {
        user(is_arm64, is_new, registers, &cfi, damage);
    }
});

fn translate(memory: &Memory, paging: impl Translate, reads: &[(u64, u8)]) {
    let space = AddressSpace::new(memory, paging);
    for &(address, length) in reads {
        space.read(VirtAddr(address), &mut vec![0; length.into()]);
    }
}

fn records(is_new: bool, addresses: &[Word], damage: Damage) {
    let (layout, bytes) = &GUESTS[usize::from(is_new)];
    let memory = Memory::new(vec![(made_up::BASE, bytes.clone())], damage);
    let mut reader = Reader::new(layout);
    let task = reader.task(&memory, made_up::BIAS, VirtAddr(made_up::PER_CPU));
    let (threads, mut found) = (layout.threads(made_up::BIAS).unwrap(), Vec::new());
    threads.kernel_root(&memory);
    threads.list(&memory, &mut found);
    for thread in found.into_iter().filter_map(|it| threads.waiting(&memory, it)) {
        assert!(threads.has_stood_still(&memory, &thread) || !memory.has_stood_still());
    }
    let map = reader.perf_map(&memory, made_up::BIAS, VirtAddr(made_up::TASK));
    map.map(|it| it.read(&memory, it.size.wrapping_sub(0x1010), &mut [0; 32]));
    let usual = [made_up::TEXT, made_up::BPF_TEXT, made_up::TEXT, PROGRAM, STACK];
    for address in addresses.iter().take(4).map(|&it| memory.word(it)).chain(usual) {
        reader.running_task(&memory, made_up::BIAS, VirtAddr(address));
        reader.saved_returns(&memory, VirtAddr(address));
        reader.kprobe_slot(&memory, made_up::BIAS, VirtAddr(address));
        let code = reader.code(&memory, made_up::BIAS, VirtAddr(address));
        assert!(code.as_ref().map(linux::Code::range).is_none_or(|it| it.contains(&address)));
        if let Some(mappings) = task.and_then(|task| reader.mappings_of(&memory, &task)) {
            mappings
                .undo_probe(Frame { address: VirtAddr(address), is_return: address & 1 == 0 }, 0);
        }
        let mappings = reader.mappings(&memory, VirtAddr(made_up::MM)).unwrap();
        if let Some(mapped) = mappings.find(VirtAddr(address)) {
            assert!(mapped.range.contains(&address));
            mapped.file.map(|file| mappings.path(&file));
        }
    }
}

fn user(is_arm64: bool, is_new: Option<bool>, registers: [Word; 4], cfi: &[u8], damage: Damage) {
    let machine = if is_arm64 { files::AARCH64 } else { files::X86_64 };
    let sections = [(".text", 0x100, &calls(is_arm64)[..]), (".debug_frame", 0x200, &frames(cfi))];
    let mut file = files::elf(machine, PROGRAM, &sections);
    let program = Program::parse("libc.so.6", file.clone()).unwrap();
    let programs = Programs::new(vec![program.unwind_info()]);
    file.resize(0x1000, 0);

    let (layout, kernel) = &GUESTS[usize::from(is_new == Some(true))];
    let regions = vec![(PROGRAM, file), (STACK, vec![0; 0x400]), (made_up::BASE, kernel.clone())];
    let (memory, reader) = (Memory::new(regions, damage), Reader::new(layout));
    let mappings = is_new.and_then(|_| reader.mappings(&memory, VirtAddr(made_up::MM)));
    let (mut walker, mappings) =
        (UserWalker::new::<tprof_introspect::unwind::x86_64::Registers>(), mappings.as_ref());
    let frames = RefCell::new(Vec::new());
    let visit = |frame| frames.borrow_mut().push(frame);
    // The second walk finds the caches filled.
    for is_32_bit in [false, false, true] {
        if is_arm64 {
            let mut from = memory.arm64(registers, 48);
            let arm64::Registers { ip, sp, fp, lr } = from.registers;
            let x = |number| {
                Some(if number == 13 {
                    sp
                } else if number == 14 {
                    lr
                } else {
                    fp
                })
            };
            from.aarch32 = arm64::Aarch32::new(ip, 0, x).filter(|_| is_32_bit);
            walker.walk(&programs, &memory, mappings, &from, MAX_FRAMES, |it, _| visit(it));
            walker.walk_image(&programs, 0, &memory, &from, MAX_FRAMES, visit);
        } else {
            let mut from = memory.x86(registers);
            from.is_32_bit = is_32_bit;
            walker.walk(&programs, &memory, mappings, &from, MAX_FRAMES, |it, _| visit(it));
            walker.walk_image(&programs, 0, &memory, &from, MAX_FRAMES, visit);
        }
        assert!((2..=2 * MAX_FRAMES).contains(&frames.take().len()));
    }
}

/// Code in which any address may be returned to.
fn calls(is_arm64: bool) -> Vec<u8> {
    let call: u32 = if is_arm64 { 0x9400_0001 } else { 0xe8e8_e8e8 };
    call.to_le_bytes().repeat(CODE_SIZE as usize / 4)
}

/// A `.debug_frame` that gives the second half of the code these call frame `instructions`. The
/// first of them is taken for the return address's register.
fn frames(instructions: &[u8]) -> Vec<u8> {
    let (&link, instructions) = instructions.split_first().unwrap_or((&16, &[]));
    let entry = |body: Vec<u8>| [&(body.len() as u32).to_le_bytes(), &body[..]].concat();
    let common = entry(vec![0xff, 0xff, 0xff, 0xff, 1, 0, 1, 0x78, link]);
    let span = [PROGRAM + 0x180, (CODE_SIZE / 2).into()].map(u64::to_le_bytes);
    [common, entry([&[0; 4], span.as_flattened(), instructions].concat())].concat()
}
