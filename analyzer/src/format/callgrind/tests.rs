use tprof_profile::{Batch, Event, Frame, Lines, Mode, Source, Symbol};

use super::names::short_event_names;
use crate::Format;
use crate::made_up::{assert_has, batch, text, view};

fn export(batch: &Batch) -> String {
    text(Format::Callgrind, batch, &view(&[]))
}

#[test]
fn a_call_has_its_count_and_its_inclusive_cost_and_recursion_costs_nothing() {
    let stacks = [("main", [0, 10]), ("main;fib", [1, 20]), ("main;fib;fib", [2, 30])];
    let expected = "\
# callgrind format
version: 1
creator: tprof-vmm
cmd: bzImage
desc: kernel: bzImage on 1 vCPU
desc: event: instructions (exact): 60
desc: event: calls (exact): 3
positions: instr line
event: instructions : instructions
event: calls : calls
events: instructions calls

ob=(1) vmlinux
fl=(1) ???
fn=(1) main
0x100 0 10 0
cfn=(2) fib
calls=1 0x200 0
0x100 0 50 3

ob=(1)
fl=(1)
fn=(2)
0x200 0 50 3
cfn=(2)
calls=2 0x200 0
0x200 0 0 0

totals: 60 3
";
    assert_eq!(export(&batch(["calls", "instructions"], &stacks)), expected);
}

#[test]
fn a_call_is_at_the_start_of_its_instruction() {
    let mut batch = batch(["calls", "instructions"], &[("main", [0, 1]), ("main;f", [1, 4])]);
    let mut after_call = Frame::new(0x105, Some(0), Mode::Kernel);
    after_call.is_return = true;
    batch.frames.push(after_call);
    batch.stacks[1].frame = 2;
    assert_has(&export(&batch), "calls=1 0x200 0\n0x100 0 4 1\n");
}

#[test]
fn a_sampled_profile_says_that_it_has_no_counts_of_calls() {
    let mut batch = batch(["cycles"], &[("main;f", [5]), ("f", [3]), ("g", [2])]);
    batch.events = vec![Event::new("cycles:k", Source::Timer, 1_000_000, "ns")];
    batch.stacks[3].is_cut = true;
    let export = export(&batch);
    assert_has(&export, "desc: calls: not counted");
    assert_has(&export, "event: timerCyclesK : timer:cycles:k\nevents: timerCyclesK\n");
    assert_has(&export, "cfn=(2) f\ncalls=1 0x200 0\n0x100 0 5\n");
    assert_has(&export, " [cut]\ncob=(1)\ncfn=(3)\ncalls=1 0x300 0\n0x0 0 2\n");
    assert_has(&export, " [root]\ncob=(1)\ncfn=(2)\ncalls=1 0x200 0\n0x0 0 3\n");
}

#[test]
fn inlined_code_is_at_the_line_of_the_real_function() {
    let mut batch = batch(["instructions"], &[("main;f", [5])]);
    let source = [(Some("inlined"), Some("a.h"), Some(3)), (Some("f"), Some("a.c"), Some(40))];
    Lines::default().add(&mut batch, 1, source);
    let export = export(&batch);
    assert_has(&export, "cfi=(2) a.c\ncfn=(2) f\ncalls=1 0x200 40\n");
    assert_has(&export, "fl=(2)\nfn=(2)\n0x200 40 5\n");
}

#[test]
fn a_name_is_never_a_line_an_id_or_another_function() {
    let names = ["a\ntotals: 9", "(1)", " ", "f", "f #2", "f "];
    let mut batch = batch(["instructions"], &names.map(|name| (name, [1])));
    batch.symbols[5] = Symbol::new(0, 0x600, 0x100, "f");
    let export = export(&batch);
    let functions: Vec<_> = export.lines().filter_map(|line| line.strip_prefix("fn=")).collect();
    let expected = [r"(1) a\ntotals: 9", "(2) (1)", "(3) ???", "(4) f", "(5) f #2", "(6) f #2 #2"];
    assert_eq!(functions, expected);
}

#[test]
fn short_names_of_events_are_distinct_and_fit_the_grammar() {
    let names = ["page-faults", "page faults", "0x3c", "é"].map(String::from);
    assert_eq!(short_event_names(&names), ["pageFaults", "pageFaults2", "event0x3c", "event"]);
}
