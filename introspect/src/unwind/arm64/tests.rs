//! Walks of made-up stacks, through code that an assembler has encoded.

use std::process::Command;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::bytes::slice_at;
use crate::elf::Elf;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::rules::Places;
use crate::unwind::{Code, End, MAX_FRAMES, Rules};
use crate::user::{Program, Programs, UserWalker};

const STACK: u64 = 0xffff_8000_9000_0000;
const FREED: u64 = 0xffff_8000_8800_0000;
/// Turns a 48-bit address into one that seems to be signed.
const SIGNATURE: u64 = 0x5a2b << 48;

/// Each label that begins with `bare` is at an instruction that runs without a record.
const SOURCE: &str = "
    .arch armv8.5-a
    .globl _start
    _start: bl outer; in_start: b .; .size _start, . - _start
    outer: stp x29, x30, [sp, #-16]!; mov x29, sp
        bl wrapped; in_outer: bl endless; after_endless: blr x1; ldp x29, x30, [sp], #16; ret
    wrapped: bare_test: cbz x0, bare_return; bare_sign: paciasp; bare_push: sub sp, sp, #48
        bare_save: stp x29, x30, [sp, #32]; bare_link: add x29, sp, #32
        framed_loop: subs x0, x0, #1; b.ne framed_loop
        framed_call: bl leaf; framed_back: tbz x0, #3, framed_pop; brk #1
        framed_pop: ldp x29, x30, [sp, #32]; bare_free: add sp, sp, #48
        bare_check: autiasp; bare_tail: b outer; bare_return: retaa
    leaf: bare_loop: subs x0, x0, #1; b.ne leaf; ret
    stub: bare_stub: ldr x17, [x16]; br x17
    endless: nop; bare_endless: b endless
    stuck: stp x29, x30, [sp, #-16]!; mov x29, sp; framed_endless: b .
    described: .cfi_startproc; paciasp; .cfi_negate_ra_state
        str x30, [sp, #-32]!; .cfi_def_cfa_offset 32; .cfi_offset x30, -32
        bl described_leaf; in_described: nop; .cfi_endproc
    described_leaf: .cfi_startproc; ret; .cfi_endproc
    vector: stp x0, x1, [sp]; bl outer; in_vector: eret; vector_end:
    .balign 128
";

static IMAGE: LazyLock<Program> = LazyLock::new(|| {
    let folder = tempfile::tempdir().unwrap();
    std::fs::write(folder.path().join("k.s"), SOURCE).unwrap();
    let flags = "-nostdlib -static -Wl,-Ttext-segment=0xffff800080000000 k.s -o k".split(' ');
    let status = Command::new("aarch64-linux-gnu-gcc").args(flags).current_dir(&folder).status();
    assert!(status.expect("run tools/setup --tests").success());
    Program::parse("k", std::fs::read(folder.path().join("k")).unwrap()).unwrap()
});

fn at(label: &str) -> u64 {
    IMAGE.symbols().address_of(label).unwrap()
}

struct Memory(Vec<u8>);

impl Memory {
    /// A stack with each run of words at its offset.
    fn with(runs: &[(usize, &[u64])]) -> Self {
        let mut stack = vec![0; 0x1000];
        for &(offset, words) in runs {
            let bytes: Vec<_> = words.iter().flat_map(|word| word.to_le_bytes()).collect();
            stack[offset..][..bytes.len()].copy_from_slice(&bytes);
        }
        Self(stack)
    }
}

impl VirtualMemory for Memory {
    fn read(&self, at: VirtAddr, into: &mut [u8]) -> Option<()> {
        let text = Elf::parse(IMAGE.bytes()).unwrap().contents(".text").unwrap();
        let length = into.len() as u64;
        let within = |(start, bytes)| slice_at(bytes, at.0.checked_sub(start)?, length);
        into.copy_from_slice([(STACK, &self.0[..]), text].into_iter().find_map(within)?);
        Some(())
    }
}

fn thread(ip: u64, fp: u64, lr: u64) -> Thread {
    Thread { registers: Registers { ip, sp: STACK, fp, lr }, address_bits: [39, 48] }
}

fn walk(memory: &Memory, thread: Thread) -> (Vec<u64>, End<Thread>) {
    let (entry_text, init_text) = (at("vector")..at("vector_end"), FREED..FREED + 8);
    let places = Places { entry_text, init_text, ..Places::default() };
    let rules = Rules { is_linux: true, code: 0..0, orc: None, places };
    let mut frames = Vec::new();
    let end = KernelWalker::new(&rules).walk(memory, 0, &thread, |frame| {
        frames.push(frame.address.0);
        Code::Image
    });
    (frames, end)
}

#[test]
fn a_signature_is_stripped_in_either_half() {
    let thread = thread(0, 0, 0);
    assert_eq!(thread.strip(0x0023_4580_0040_1000), 0x40_1000);
    assert_eq!(thread.strip(0x12b4_8000_8000_1000), 0xffff_8000_8000_1000);
}

#[test]
fn the_link_register_names_the_caller_only_where_there_is_no_record() {
    let labels = SOURCE.split_whitespace().filter_map(|word| word.strip_suffix(':'));
    for label in labels.filter(|it| it.starts_with("bare") || it.starts_with("framed")) {
        let found = is_caller_in_link_register(&Memory::with(&[]), at(label), at("after_endless"));
        assert_eq!(found, label.starts_with("bare"), "{label}");
    }
}

#[test]
fn a_walk_crosses_an_interrupt_and_a_system_call_in_both_layouts() {
    for (record, is_blank) in [(304, false), (296, true)] {
        let (interrupt, call) = (0x400, 0x800);
        let [first, second] = [interrupt, call].map(|start| STACK + (start + record) as u64);
        let (fp, pc) = (STACK + 0x600, at("bare_loop"));
        let user = Registers { ip: 0x40_1000, sp: 0x7000, fp: 0x7010, lr: 0x40_2000 };
        let memory = Memory::with(&[
            // The interrupt's stack lies above the task's.
            (0xf00, &[first, at("in_vector") ^ SIGNATURE]),
            (interrupt + 29 * 8, &[fp, at("in_outer"), STACK + 0x400 + 336, pc, 5]),
            (interrupt + record, &if is_blank { [0, 0] } else { [fp, pc] }),
            (0x600, &[second, at("in_vector")]),
            (call + 29 * 8, &[user.fp, user.lr, user.sp, user.ip, 0x6000_0000]),
        ]);
        let leaf = thread(at("framed_loop"), STACK + 0xf00, 0);
        let frames = ["framed_loop", "in_vector", "bare_loop", "in_outer", "in_vector"].map(at);
        assert_eq!(
            walk(&memory, leaf),
            (frames.into(), End::User(Thread { registers: user, ..leaf }))
        );
    }
}

#[test]
fn a_kernel_thread_and_unsaved_registers_end_a_walk_and_a_loop_cuts_it() {
    let from = |label, next| {
        let memory = Memory::with(&[(0x400, &[STACK + next, at("in_outer")])]);
        let (frames, end) = walk(&memory, thread(at(label), STACK + 0x400, at("in_start")));
        (frames.len(), end)
    };
    assert_eq!(from("framed_pop", 0x800), (2, End::Entry));
    assert_eq!(from("vector", 0x800), (1, End::Entry));
    assert_eq!(from("framed_pop", 0x400), (2, End::Cut));
}

#[test]
fn a_return_to_unmapped_code_is_believed_only_of_start_up_code() {
    for (caller, expected) in [(FREED + 4, (2, End::Entry)), (FREED + 12, (1, End::Cut))] {
        let memory = Memory::with(&[(0x400, &[STACK + 0x800, caller])]);
        let (frames, end) = walk(&memory, thread(at("framed_pop"), STACK + 0x400, 0));
        assert_eq!((frames.len(), end), expected);
    }
}

#[test]
fn call_frame_information_and_records_take_turns() {
    let memory = Memory::with(&[(0, &[at("in_outer") ^ SIGNATURE]), (32, &[0, at("in_start")])]);
    let (programs, mut frames) = (Programs::new(vec![IMAGE.unwind_info()]), Vec::new());
    let leaf = thread(at("described_leaf"), STACK + 32, at("in_described"));
    let visit = |frame: crate::unwind::Frame| frames.push(frame.address.0);
    assert!(UserWalker::new().walk_image(&programs, &memory, &leaf, MAX_FRAMES, visit));
    assert_eq!(frames, ["described_leaf", "in_described", "in_outer", "in_start"].map(at));
}

#[test]
fn plt_stubs_have_the_names_that_objdump_gives() {
    for flags in ["", "-Wl,-z,force-bti"] {
        let folder = tempfile::tempdir().unwrap();
        let script = format!(
            "echo 'f: bl one; bl two' >p.s; aarch64-linux-gnu-gcc -nostdlib -shared {flags} p.s -o p
            aarch64-linux-gnu-objdump -d p | grep '@plt>:'"
        );
        let output = Command::new("sh").args(["-ec", &script]).current_dir(&folder).output();
        let theirs = String::from_utf8(output.unwrap().stdout).unwrap();
        let program = Program::parse("p", std::fs::read(folder.path().join("p")).unwrap()).unwrap();
        for name in ["one@plt", "two@plt"] {
            let line = format!("{:016x} <{name}>:", program.symbols().address_of(name).unwrap());
            assert!(theirs.contains(&line), "{line}\n{theirs}");
        }
    }
}

proptest! {
    #![proptest_config(Config {
        cases: 200, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default()
    })]

    #[test]
    fn any_stack_gives_a_bounded_walk(picks in prop::collection::vec((0..4_u8, 0..128_u64), 128)) {
        let word = |&(kind, n): &(u8, u64)| match kind {
            0 => STACK + 8 * n,
            1 => at("_start") + 4 * (n % 48),
            2 => n % 6,
            _ => u64::MAX - n,
        };
        let words: Vec<_> = picks.iter().map(word).collect();
        let (memory, leaf) = (Memory::with(&[(0, &words)]), thread(at("_start") + picks[0].1, words[1], words[2]));
        prop_assert!((1..=MAX_FRAMES).contains(&walk(&memory, leaf).0.len()));
        let (programs, mut count) = (Programs::new(vec![IMAGE.unwind_info()]), 0);
        UserWalker::new().walk_image(&programs, &memory, &leaf, 9, |_| count += 1);
        prop_assert!(count <= 9);
    }
}
