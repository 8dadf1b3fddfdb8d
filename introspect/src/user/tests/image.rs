use std::fs;
use std::sync::LazyLock;

use proptest::prelude::*;

use crate::bytes::slice_at;
use crate::image::elf::Elf;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::MAX_FRAMES;
use crate::unwind::x86_64::Registers;
use crate::user::{Program, Programs, UserWalker};

const STACK: u64 = 0xffff_ffff_9000_0000;

/// `framed` has a frame pointer only, `leaf` has CFI, and `interrupt` describes the five words
/// that the processor pushes (Intel SDM volume 3, "64-Bit Mode Stack Frame").
const SOURCE: &str = "
    .globl _start
    _start: call framed; in_start: hlt; .size _start, . - _start
    framed: push %rbp; mov %rsp, %rbp; call leaf; in_framed: nop; .size framed, . - framed
    leaf: .cfi_startproc; push %rax; .cfi_adjust_cfa_offset 8; in_leaf: nop; .cfi_endproc
    .size leaf, . - leaf
    interrupt: .cfi_startproc; .cfi_def_cfa_offset 40; .cfi_offset rip, -40; .cfi_offset rsp, -16
    call leaf; in_interrupt: iretq; .cfi_endproc; .size interrupt, . - interrupt
";

pub fn kernel(flags: &str) -> Vec<u8> {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join("k.s"), SOURCE).unwrap();
    let link = "cc -nostdlib -static -Wl,-Ttext-segment=0xffffffff80200000";
    super::shell(folder.path(), &format!("{link} {flags} k.s -o k; cat k"))
}

static KERNEL: LazyLock<Program> = LazyLock::new(|| Program::parse("k", kernel("")).unwrap());

fn at(label: &str) -> u64 {
    KERNEL.symbols().address_of(label).unwrap()
}

struct Memory(Vec<u8>);

impl VirtualMemory for Memory {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        let text = Elf::parse(KERNEL.bytes()).unwrap().contents(".text").unwrap();
        let length = into.len() as u64;
        let within = |(start, bytes)| slice_at(bytes, at.0.checked_sub(start)?, length);
        into.copy_from_slice([(STACK, &self.0[..]), text].into_iter().find_map(within)?);
        Some(())
    }
}

/// Walks from `leaf`, with the stack pointer at word `sp` of `stack`.
fn walk(program: &Program, stack: &[u64], sp: u64, bp: u64) -> (Vec<(u64, bool)>, bool) {
    let memory = Memory(stack.iter().flat_map(|word| word.to_le_bytes()).collect());
    let mut registers = Registers { ip: at("in_leaf"), ..Registers::default() };
    registers.general[Registers::SP] = STACK + 8 * sp;
    registers.general[Registers::BP] = bp;
    let (programs, mut frames) = (Programs::new(vec![program.unwind_info()]), Vec::new());
    let complete = UserWalker::new::<Registers>().walk_image(
        &programs,
        0,
        &memory,
        &registers,
        MAX_FRAMES,
        |it| {
            frames.push((it.address.0, it.is_return));
        },
    );
    (frames, complete)
}

#[test]
fn a_walk_crosses_an_interrupt_to_a_lower_stack_and_ends_at_the_entry_point() {
    let interrupted = [0, at("in_framed"), 0, at("in_start")];
    let handler = [0, at("in_interrupt"), at("in_leaf"), 8, 2, STACK, 0];
    let (frames, complete) = walk(&KERNEL, &[&interrupted[..], &handler].concat(), 4, STACK + 16);
    let labels = ["in_leaf", "in_interrupt", "in_leaf", "in_framed", "in_start"];
    let expected: Vec<_> = labels.iter().map(|&it| (at(it), it != "in_leaf")).collect();
    assert_eq!((frames, complete), (expected, true));
}

#[test]
fn a_frame_pointer_that_loops_or_is_unmapped_or_absent_cuts_the_chain() {
    let stack = [0, at("in_framed"), STACK + 16, at("in_framed")];
    for (bp, length) in [(STACK + 16, 3), (STACK + 0x1000, 2), (0, 2)] {
        let (frames, complete) = walk(&KERNEL, &stack, 0, bp);
        assert_eq!((frames.len(), complete), (length, false));
    }
}

proptest! {
    #![proptest_config(super::seeded(500))]

    #[test]
    fn a_corrupt_file_gives_a_bounded_walk(
        damage in prop::collection::vec((0..4_usize, 0..400_usize, any::<u8>()), 1..8),
    ) {
        let mut bytes = KERNEL.bytes().to_vec();
        let cfi = Elf::parse(&bytes).unwrap().contents(".eh_frame").unwrap().1;
        let cfi = memchr::memmem::find(&bytes, cfi).unwrap();
        for (part, offset, byte) in damage {
            let start = [0, cfi, cfi, bytes.len() - 400][part];
            bytes[start + if start == cfi { offset % 96 } else { offset }] = byte;
        }
        let Some(program) = Program::parse("k", bytes) else { return Ok(()) };
        program.symbols();
        let stack = [0, at("in_interrupt"), at("in_leaf"), 8, 2, STACK, 0];
        prop_assert!((1..=MAX_FRAMES).contains(&walk(&program, &stack, 0, STACK).0.len()));
    }
}
