//! Whole blocks do what their instructions do one at a time, and stop where they are told to.

use vm_memory::Bytes;

use super::super::state::{IF, RAX, RBX, RCX, RDI};
use super::super::{Exit, Limits};
use super::generator::{Generator, decode_at};
use super::oracle::{self, Snapshot};
use super::{ANY_ACCESS, CODE, CODE_FRAME, DATA, Machine};
use crate::{Block, Flow};

/// Each instruction that retires in runs of at most `limit`. Those that are refused are skipped.
fn trace(machine: &mut Machine, total: usize, limit: u64) -> Vec<crate::Instruction> {
    let (code, mut trace) = (oracle::memory(machine), Vec::new());
    while trace.len() < total {
        let (instructions, before) = (limit.min((total - trace.len()) as u64), trace.len());
        let hook = &mut |block: &Block, _: &_| {
            trace.extend(block.instructions());
            true
        };
        let outcome = machine.cpu.run(
            Limits { instructions, stops_for_interrupts: false, counts_operations: false },
            Some(hook),
        );
        for event in Flow::EVENTS {
            let seen = trace[before..].iter().filter(|it| it.flow.is(event)).count();
            assert_eq!(outcome.counts.matching(|flow| flow.is(event)), seen as u64);
        }
        let ip = machine.cpu.state().ip;
        if outcome.exit != Exit::Paused && trace.len() == before {
            match code.get(ip.wrapping_sub(CODE) as usize..) {
                Some(rest @ [first, ..]) if *first != 0xcc => {
                    machine.cpu.state().ip = decode_at(rest, ip).next_ip();
                }
                _ => break,
            }
        }
    }
    trace
}

#[test]
fn blocks_give_the_same_state_and_counts_as_single_instructions() {
    let (mut generator, mut machines) = (Generator::new(2), [Machine::new(), Machine::new()]);
    let mut compared = 0;
    for seed in 0..1500 {
        let limits = [1, 2 + seed % 60];
        let results = [0, 1].map(|index| {
            generator.random.seed(seed);
            generator.fill(&mut machines[index], 60);
            (trace(&mut machines[index], 100, limits[index]), Snapshot::of(&mut machines[index]))
        });
        assert_eq!(results[0], results[1], "seed {seed}");
        compared += results[0].0.len();
    }
    assert!(compared > 20_000, "{compared}");
}

#[test]
fn a_write_to_code_is_seen_by_the_next_instruction() {
    let mut machine = Machine::new();
    machine.map(CODE, ANY_ACCESS);
    // 1: incb 3(%rip); add $0,%rax; jmp 1b. The first adds one to the second's immediate.
    machine.load(CODE, &[0xfe, 0x05, 3, 0, 0, 0, 0x48, 0x83, 0xc0, 0, 0xeb, 0xf4]);
    let mut left = 30;
    while left > 0 {
        left -= machine.run(left).counts.instructions;
    }
    assert_eq!(machine.cpu.state()[RAX], 55);
}

#[test]
fn code_that_another_has_changed_is_decoded_again_after_a_flush() {
    let mut machine = Machine::new();
    for value in [1, 2] {
        machine.load(CODE, &[0xb0, value, 0xcc]); // mov $value,%al; int3
        assert_eq!(machine.run(100).counts.instructions, 1);
        assert_eq!(machine.cpu.state()[RAX], u64::from(value));
    }
    machine.ram.write_obj(0xe7u8, CODE_FRAME).unwrap();
    machine.load(CODE, &[]);
    assert_eq!(machine.run(100).counts.instructions, 0, "a trap is KVM's");
}

#[test]
fn a_run_ends_right_after_a_write_to_a_watched_address() {
    let mut machine = Machine::new();
    machine.load(CODE, &[0x88, 0x03, 0x48, 0xff, 0xc3, 0xeb, 0xf9]); // 1: mov %al,(%rbx); inc; jmp 1b
    machine.cpu.state()[RBX] = DATA;
    machine.cpu.watch(&[0..0, DATA + 10..DATA + 18]);
    let outcome = machine.run(1000);
    assert_eq!((outcome.exit, outcome.counts.instructions), (Exit::Wrote, 3 * 10 + 1));
}

#[test]
fn a_string_instruction_stops_before_the_element_that_would_fault() {
    let mut machine = Machine::new();
    machine.load(CODE, &[0xf3, 0x48, 0xab]); // rep stosq
    let state = machine.cpu.state();
    (state[RDI], state[RCX], state[RAX]) = (DATA + 4, 5000, u64::MAX);
    let outcome = machine.run(1000);
    assert_eq!((outcome.exit, outcome.counts.instructions), (Exit::Refused, 0));
    assert_eq!(machine.cpu.state()[RCX], 5000 - 1023);
    assert_eq!(machine.data().iter().filter(|&&byte| byte == 0xff).count(), 8 * 1023);
}

#[test]
fn sti_ends_a_run_that_waits_for_it_and_tells_of_its_shadow() {
    let mut machine = Machine::new();
    machine.cpu.state().selectors[1] = 0x10;
    machine.load(CODE, &[0x90, 0xfb, 0x90, 0xf4]); // nop; sti; nop; hlt
    let outcome = machine.cpu.run(
        Limits { instructions: 100, stops_for_interrupts: true, counts_operations: false },
        None,
    );
    assert_eq!((outcome.counts.instructions, outcome.is_in_shadow()), (2, true));
    assert_ne!(machine.cpu.state().rflags() & IF, 0);
    let outcome = machine.run(100);
    assert_eq!((outcome.counts.instructions, outcome.is_in_shadow()), (1, false));
}
