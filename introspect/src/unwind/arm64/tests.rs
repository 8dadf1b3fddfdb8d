//! Walks of made-up stacks, through code that an assembler has encoded.

use std::process::Command;
use std::sync::LazyLock;

use proptest::prelude::*;
use proptest::test_runner::{Config, RngSeed};

use super::*;
use crate::bytes::slice_at;
use crate::image::elf::Elf;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::os::linux::SavedReturn;
use crate::unwind::rules::SpecialCode;
use crate::unwind::spans::Spans;
use crate::unwind::trampolines::Trampolines;
use crate::unwind::{Code, End, Frame, MAX_FRAMES, Rules, Visitor};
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
    vector: sub sp, sp, #336; b 1f; brk #1
        1: stp x28, x29, [sp, #224]; saved_fp: mov x29, xzr; mrs x21, sp_el0; msr sp_el0, x28
        swapped_sp: stp x30, x21, [sp, #240]; saved_lr: add x29, sp, #304; stp x22, x23, [sp, #256]
        saved_all: bl outer; in_vector: ldp x28, x29, [sp, #224]; restored_fp: add sp, sp, #336
        restored_all: eret; vector_end:
    traced: bare_keep: mov x9, x30; bare_trace: bl tracer; in_traced: ret
    bare_probed: brk #4; bare_after_probe: bl tracer; stp x29, x30, [sp, #-16]!; mov x29, sp
        framed_probed: brk #4; bl leaf; ldp x29, x30, [sp], #16; ret
    tracer: sub sp, sp, #128; stp x29, x9, [sp, #112]; add x29, sp, #112
        one_record: stp x29, x30, [sp, #96]; add x29, sp, #96; two_records: blr x4
        ldr x29, [sp, #80]; unlinked: ldr x30, [sp, #88]; add sp, sp, #128
        leaving: ret x9; tracer_end:
    slot: nop; stepped: brk #6
    graph: nop; bl leaf; in_graph: ret; kretprobe: brk #7; kretprobe_end:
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
    Thread { registers: Registers { ip, sp: STACK, fp, lr }, address_bits: [39, 48], aarch32: None }
}

/// What a walk is told, and the frames that it gave.
#[derive(Default)]
struct Vcpu {
    registers: Vec<(Register, u64)>,
    saved: Vec<SavedReturn>,
    frames: Vec<u64>,
}

impl Visitor for &mut Vcpu {
    fn visit(&mut self, frame: Frame) -> Code {
        self.frames.push(frame.address.0);
        let is_slot = (at("slot")..at("graph")).contains(&frame.address.0);
        if is_slot { Code::Unknown } else { Code::Image }
    }

    fn saved_returns(&mut self) -> &[SavedReturn] {
        &self.saved
    }

    fn register(&mut self, register: Register) -> Option<u64> {
        self.registers.iter().find(|it| it.0 == register).map(|it| it.1)
    }
}

fn walk_on(mut vcpu: Vcpu, memory: &Memory, thread: Thread) -> (Vec<u64>, End<Thread>) {
    let (entry_text, init_text) = (at("vector")..at("vector_end"), FREED..FREED + 8);
    let trampolines = Trampolines {
        graph: at("graph")..at("kretprobe"),
        kretprobe: at("kretprobe")..at("kretprobe_end"),
        ftrace: Spans(Vec::from_iter(Some(at("tracer")..at("tracer_end")))),
        copied: Vec::new(),
    };
    let places = SpecialCode { entry_text, init_text, trampolines, ..SpecialCode::default() };
    let rules = Rules { os: crate::os::OsKind::Linux, code: 0..0, orc: None, places };
    let end = KernelWalker::new(&rules).walk(memory, 0, &thread, &mut vcpu);
    (vcpu.frames, end)
}

fn walk(memory: &Memory, thread: Thread) -> (Vec<u64>, End<Thread>) {
    walk_on(Vcpu::default(), memory, thread)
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
fn a_kernel_thread_ends_a_walk_and_a_loop_cuts_it() {
    let from = |label, next| {
        let memory = Memory::with(&[(0x400, &[STACK + next, at("in_outer")])]);
        let (frames, end) = walk(&memory, thread(at(label), STACK + 0x400, at("in_start")));
        (frames.len(), end)
    };
    assert_eq!(from("framed_pop", 0x800), (2, End::Entry));
    assert_eq!(from("framed_pop", 0x400), (2, End::Cut));
}

#[test]
fn every_instruction_of_entry_code_leads_to_what_was_interrupted() {
    let user = Registers { ip: 0x40_1000, sp: 0x7000, fp: 0x7010, lr: 0x40_2000 };
    let (all, junk, task) = ([user.fp, user.lr, user.sp, user.ip, 0], 0x6660, STACK + 0xf00);
    // The words of `pt_regs` that have been stored, X29, X30, X21 and SP_EL0.
    for (label, stored, [fp, lr, x21, sp_el0]) in [
        ("vector", 0, [user.fp, user.lr, junk, user.sp]),
        ("saved_fp", 1, [junk, user.lr, junk, user.sp]),
        ("swapped_sp", 1, [junk, user.lr, user.sp, task]),
        ("saved_lr", 3, [junk, junk, junk, task]),
        ("saved_all", 5, [junk, junk, junk, task]),
        ("restored_fp", 5, [user.fp, junk, junk, user.sp]),
        ("restored_all", 0, [user.fp, user.lr, junk, user.sp]),
    ] {
        let memory = Memory::with(&[(29 * 8, &[junk; 5]), (29 * 8, &all[..stored])]);
        let elr = if stored == 5 { junk } else { user.ip };
        let names = [Register::X(21), Register::SpEl0, Register::Elr, Register::Spsr];
        let registers = names.into_iter().zip([x21, sp_el0, elr, 0]).collect();
        let leaf = thread(at(label), fp, lr);
        let found = walk_on(Vcpu { registers, ..Vcpu::default() }, &memory, leaf);
        assert_eq!(found.1, End::User(Thread { registers: user, ..leaf }), "{label}");
    }
    assert_eq!(walk(&Memory::with(&[]), thread(at("vector"), 0, 0)).1, End::Cut);
}

#[test]
fn the_slot_of_an_unknown_kprobe_cuts_the_stack() {
    let memory = Memory::with(&[(0, &[STACK + 0x400, at("in_outer")])]);
    for ip in [at("slot"), at("stepped")] {
        assert_eq!(walk(&memory, thread(ip, STACK, 0)), (vec![ip], End::Cut));
    }
}

#[test]
fn a_32_bit_program_has_its_own_registers() {
    let saved = [7, 8, 9, 10, 11, 12, 13, 14];
    let memory = Memory::with(&[(7 * 8, &saved), (29 * 8, &[1, 2, 3, 0x1_0400, 0x30])]);
    let leaf = thread(at("framed_loop"), STACK + 304, 0);
    let registers = Registers { ip: 0x1_0400, ..Registers::default() };
    let aarch32 = Some(super::Aarch32 { pc: 0x1_0401, r7: 7, r11: 11, sp: 13, lr: 14 });
    assert_eq!(walk(&memory, leaf).1, End::User(Thread { registers, aarch32, ..leaf }));
}

#[test]
fn every_instruction_of_a_tracer_keeps_both_callers() {
    let (record, traced, caller) = (STACK + 0x400, at("in_traced"), at("in_outer"));
    let memory = Memory::with(&[(96, &[STACK + 112, traced, record, caller])]);
    for (label, fp, lr, x9) in [
        ("tracer", record, traced, caller),
        ("one_record", STACK + 112, traced, caller),
        ("two_records", STACK + 96, traced, caller),
        ("unlinked", record, 0, 0),
        ("leaving", record, caller, traced),
    ] {
        let vcpu = Vcpu { registers: vec![(Register::X(9), x9)], ..Vcpu::default() };
        let found = walk_on(vcpu, &memory, thread(at(label), fp, lr));
        assert_eq!(found, (vec![at(label), traced, caller], End::Entry), "{label}");
    }
}

#[test]
fn a_return_trampoline_leads_to_the_real_caller_or_to_a_cut() {
    let (record, real) = (STACK + 0x400, at("in_outer"));
    let memory = Memory::with(&[
        (0, &[record, at("graph") ^ SIGNATURE]),
        (0x10, &[record, at("in_graph")]),
        (0x20, &[record, at("kretprobe")]),
    ]);
    let saved = [(STACK + 0x600, at("in_start")), (record, at("graph")), (record, real)];
    for (frames, fp) in [
        (&["framed_loop"][..], STACK),
        (&["framed_loop"], STACK + 0x20),
        (&["bare_loop"], record),
        (&["framed_loop", "in_graph"], STACK + 0x10),
        (&["graph"], record),
        (&["kretprobe"], record),
    ] {
        let (leaf, frames) =
            (thread(at(frames[0]), fp, at("graph")), frames.iter().map(|it| at(it)));
        let saved = saved.map(|(frame, address)| SavedReturn { frame, address }).into();
        let found = walk_on(Vcpu { saved, ..Vcpu::default() }, &memory, leaf);
        assert_eq!(found, (frames.clone().chain([real]).collect(), End::Entry));
        assert_eq!(walk(&memory, leaf), (frames.collect(), End::Cut));
    }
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
    let visit = |frame: Frame| frames.push(frame.address.0);
    assert!(
        UserWalker::new::<Thread>().walk_image(&programs, 0, &memory, &leaf, MAX_FRAMES, visit)
    );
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
        UserWalker::new::<Thread>().walk_image(&programs, 0, &memory, &leaf, 9, |_| count += 1);
        prop_assert!(count <= 9);
    }
}
