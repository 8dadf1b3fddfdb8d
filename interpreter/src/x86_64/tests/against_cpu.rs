//! Random programs give the registers, flags, memory and flows that the real CPU gives.

use std::collections::{BTreeMap, BTreeSet};

use iced_x86::{Code, Instruction, Mnemonic, RflagsBits};

use super::super::state::{DF, IF};
use super::super::{Exit, flags, flow};
use super::generator::{Generator, decode_at};
use super::oracle::{self, Oracle, Snapshot};
use super::{CODE, Machine, SIZE};

const PROGRAMS: usize = 1500;
const INSTRUCTIONS: usize = 40;

/// Ring 3 cannot run these here, or gets an answer from them that depends on the host.
fn is_a_kernels(code: Code) -> bool {
    use Mnemonic::*;
    matches!(code.mnemonic(), Cli | Sti | Clac | Stac | Swapgs | Syscall | Sysretq | Rdtsc | Rdtscp)
        || matches!(code.mnemonic(), Rdfsbase | Rdgsbase | Wrfsbase | Wrgsbase)
        || code == Code::Mov_r64_cr
}

fn undefined_flags(it: &Instruction) -> u64 {
    use RflagsBits as Bits;
    let mut undefined = it.rflags_undefined();
    // A narrow operand may be shifted by more bits than it has.
    let is_narrow = it.op0_register().size().max(it.memory_size().size()) < 4;
    if is_narrow && matches!(it.mnemonic(), Mnemonic::Shl | Mnemonic::Sal | Mnemonic::Shr) {
        undefined |= Bits::CF;
    }
    let places =
        [(Bits::CF, 0), (Bits::PF, 2), (Bits::AF, 4), (Bits::ZF, 6), (Bits::SF, 7), (Bits::OF, 11)];
    places.into_iter().map(|(flag, place)| u64::from(undefined & flag != 0) << place).sum()
}

/// `None` once the program has left its code, or has set a flag that the oracle cannot.
fn next_instruction(machine: &mut Machine, code: &[u8]) -> Option<Instruction> {
    let state = machine.cpu.state();
    let it = decode_at(
        code[..SIZE].get(usize::try_from(state.ip.checked_sub(CODE)?).ok()?..)?,
        state.ip,
    );
    let has_plain_flags = state.rflags() & !(flags::ARITHMETIC | DF) == IF | 2;
    (has_plain_flags && it.code() != Code::Int3 && !it.is_invalid()).then_some(it)
}

#[test]
fn every_form_does_what_the_cpu_does() {
    let (mut generator, mut machine) = (Generator::new(1), Machine::new());
    let (mut oracle, mut steps) = (Oracle::default(), Vec::new());
    for _ in 0..PROGRAMS {
        generator.fill(&mut machine, INSTRUCTIONS);
        let code = oracle::memory(&machine);
        let mut new_memory = Some(code.clone());
        for _ in 0..2 * INSTRUCTIONS {
            let Some(it) = next_instruction(&mut machine, &code) else { break };
            if generator.random.u8(..8) > 0 {
                generator.aim(&it, &mut machine);
            }
            let before = Snapshot::of(&mut machine);
            let outcome = machine.run(1);
            let after = Snapshot::of(&mut machine);
            if outcome.counts.instructions == 1 {
                oracle.ask(before, it.code() == Code::Pushfq, new_memory.take());
                steps.push((it, before, after, outcome.counts));
                continue;
            }
            assert!(matches!(outcome.exit, Exit::Refused | Exit::Needs(_)), "{it}");
            if it.is_string_instruction() {
                new_memory = Some(oracle::memory(&machine));
            } else {
                assert_eq!(after, before, "{it} has declined");
            }
            machine.cpu.state().ip = it.next_ip();
        }
    }

    let answers = oracle.answers();
    assert_eq!(answers.len(), steps.len());
    let mut faults = BTreeMap::new();
    for ((it, before, mut ours, counts), mut real) in steps.iter().copied().zip(answers) {
        ours.rflags &= !undefined_flags(&it);
        real.rflags &= !undefined_flags(&it);
        if ours != real {
            let report = || format!("{it} from {:x?}: {}", before.general, ours.difference(&real));
            faults.entry(it.code()).or_insert_with(report);
            continue;
        }
        let real_flow = flow(&it, before.rflags, real.ip != it.next_ip());
        let is_ambiguous = it.near_branch_target() == it.next_ip() && !it.is_jcc_short_or_near();
        assert!(is_ambiguous || counts.matching(|flow| flow == real_flow) == 1, "{it}");
    }
    assert!(faults.is_empty(), "{faults:#?}");
    let compared: BTreeSet<_> = steps.iter().map(|(it, ..)| it.code()).collect();
    let is_missed = |code: &&Code| !compared.contains(code) && !is_a_kernels(**code);
    assert_eq!(generator.forms.keys().filter(is_missed).collect::<Vec<_>>(), [&Code::INVALID; 0]);
    println!("{} instructions of {} forms", steps.len(), compared.len());
}
