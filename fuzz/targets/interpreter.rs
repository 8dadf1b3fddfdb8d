//! The interpreter, on any code, registers and page tables. A run must end, and keep to its limit.

#![no_main]

use std::cell::RefCell;

use arbitrary::Arbitrary;
use tprof_interpreter::Block;
use tprof_interpreter::x86_64::{Bank, Control, Exit, Interpreter, Limits, Msrs, Need};
use vm_memory::{Bytes, VolatileSlice};

const PAGE: usize = 4096;
/// Four levels of tables, of which the last maps these pages again and again, and then the code.
const PAGES: usize = 8;
const CODE: usize = 5 * PAGE - 100;
/// Present, writable, a user's, accessed and dirty.
const ANY_ACCESS: u64 = 0x67;
const LONG_MODE: u64 = 1 << 10;

#[derive(Arbitrary, Debug)]
struct Input<'a> {
    general: [u64; 16],
    rflags: u32,
    is_user: bool,
    control: (u32, u32, u16),
    msr: u64,
    watch: (u64, u8),
    limit: u8,
    changes: [(u16, u64); 2],
    code: &'a [u8],
}

thread_local! {
    // Making an interpreter takes far longer than an input runs.
    static MACHINE: RefCell<(VolatileSlice<'static>, Interpreter<'static>)> = {
        let ram = VolatileSlice::from(Vec::leak(vec![0u8; PAGES * PAGE]));
        RefCell::new((ram, Interpreter::new(vec![Bank { start: 0, bytes: ram }], true)))
    };
}

fn fill(ram: &VolatileSlice<'_>, input: &Input<'_>) {
    let entry = |at: usize| match at / 512 {
        level @ ..3 => ((level + 1) * PAGE) as u64 | ANY_ACCESS,
        3 => (at % PAGES * PAGE) as u64 | ANY_ACCESS,
        _ => 0,
    };
    ram.copy_from(&(0..PAGES * 512).map(entry).collect::<Vec<_>>());
    for (at, word) in input.changes {
        let _ = ram.write_obj(word, 8 * usize::from(at));
    }
    let _ = ram.write(input.code, CODE);
}

fn run(cpu: &mut Interpreter<'_>, input: &Input<'_>) {
    let (state, (cr0, cr4, efer)) = (cpu.state(), input.control);
    *state = Default::default();
    state.ip = CODE as u64;
    state.set_general(input.general);
    state.set_rflags(u64::from(input.rflags) & !0x100);
    state.selectors[1] = if input.is_user { 0x33 } else { 0x10 };
    let (cr4, efer) = (u64::from(cr4 % (1 << 23)), u64::from(efer) | LONG_MODE);
    state.control = Control { cr0: cr0.into(), cr2: 0, cr3: 0, cr4, efer };
    cpu.flush();
    cpu.watch(&[0..0, input.watch.0..input.watch.0.saturating_add(input.watch.1.into())]);
    let limits = Limits {
        instructions: u64::from(input.limit) + 1,
        stops_for_interrupts: false,
        counts_operations: true,
    };
    for _ in 0..8 {
        let mut seen = 0;
        let hook = &mut |block: &Block, _: &_| {
            seen += block.instructions().count() as u64;
            true
        };
        let (outcome, state, msr) = (cpu.run(limits, Some(hook)), cpu.state(), input.msr);
        assert!(outcome.counts.matching(|_| true) == seen && seen <= limits.instructions);
        match outcome.exit {
            Exit::Needs(Need::Tsc) => state.tsc = Some(msr),
            Exit::Needs(Need::Extended) => state.extended.insert(Default::default()).xcr0 = msr,
            Exit::Needs(Need::Msrs) => {
                state.msrs = Some(Msrs { star: msr, lstar: msr, fmask: msr, ..Msrs::default() });
            }
            Exit::Refused => state.ip = state.ip.wrapping_add(1),
            Exit::Paused | Exit::Wrote => {}
        }
    }
}

libfuzzer_sys::fuzz_target!(|input: Input<'_>| {
    MACHINE.with_borrow_mut(|(ram, cpu)| {
        fill(ram, &input);
        run(cpu, &input);
    });
});
