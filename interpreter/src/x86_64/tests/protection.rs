//! An access is made only where the CPU would make it with no fault and no change to the tables.

use super::super::state::{AC, CR0_WP, CR4_PKE, CR4_SMAP, CR4_SMEP, RBX};
use super::{
    ACCESSED, ANY_ACCESS, CODE, DATA, DIRTY, Machine, NO_EXECUTE, PRESENT, USER, WRITABLE,
};

/// Whether a read, a write and a fetch succeed in a page with these `flags`.
fn rights(flags: u64, ring: u16, set_up: impl Fn(&mut super::super::State)) -> [bool; 3] {
    let mut machine = Machine::new();
    machine.map(CODE, if ring == 0 { ANY_ACCESS & !USER } else { ANY_ACCESS });
    machine.map(DATA, flags);
    machine.cpu.state().selectors[1] = 0x30 | ring;
    set_up(machine.cpu.state());
    machine.cpu.state()[RBX] = DATA + 8;
    // mov (%rbx),%al; mov %al,(%rbx); nop
    let programs: [(u64, &[u8]); 3] =
        [(CODE, &[0x8a, 0x03]), (CODE, &[0x88, 0x03]), (DATA, &[0x90])];
    programs.map(|(address, code)| {
        machine.load(address, code);
        machine.run(1).counts.instructions == 1
    })
}

#[test]
fn a_pages_bits_are_obeyed() {
    for (flags, ring, expected) in [
        (ANY_ACCESS, 3, [true, true, true]),
        (ANY_ACCESS, 0, [true, true, true]),
        (ANY_ACCESS & !PRESENT, 0, [false; 3]),
        (ANY_ACCESS & !ACCESSED, 0, [false; 3]),
        (ANY_ACCESS & !DIRTY, 0, [true, false, true]),
        (ANY_ACCESS & !WRITABLE, 0, [true, false, true]),
        (ANY_ACCESS & !USER, 3, [false; 3]),
        (ANY_ACCESS | NO_EXECUTE, 0, [true, true, false]),
        (ANY_ACCESS | 1 << 45, 0, [false; 3]),
    ] {
        assert_eq!(rights(flags, ring, |_| {}), expected, "{flags:#x} in ring {ring}");
    }
}

#[test]
fn the_control_registers_are_obeyed() {
    let read_only = ANY_ACCESS & !WRITABLE;
    assert_eq!(rights(read_only, 0, |it| it.control.cr0 &= !CR0_WP), [true; 3]);
    assert_eq!(rights(read_only, 3, |it| it.control.cr0 &= !CR0_WP), [true, false, true]);
    assert_eq!(rights(ANY_ACCESS, 0, |it| it.control.cr4 |= CR4_SMEP), [true, true, false]);
    assert_eq!(rights(ANY_ACCESS, 0, |it| it.control.cr4 |= CR4_SMAP), [false, false, true]);
    assert_eq!(rights(ANY_ACCESS | NO_EXECUTE, 0, |it| it.control.efer = 1 << 10), [false; 3]);
    for (pkru, expected) in
        [(0b0011, [true; 3]), (0b1000, [true, false, true]), (0b0100, [false, false, true])]
    {
        let with_keys = |it: &mut super::super::State| {
            it.control.cr4 |= CR4_PKE;
            it.extended.as_mut().unwrap().pkru = pkru;
        };
        assert_eq!(rights(ANY_ACCESS | 1 << 59, 3, with_keys), expected, "{pkru:#b}");
    }
}

#[test]
fn a_users_page_is_out_of_reach_again_after_clac() {
    let mut machine = Machine::new();
    // stac; mov (%rbx),%al; clac; mov (%rbx),%al
    machine.load(CODE, &[0x0f, 0x01, 0xcb, 0x8a, 0x03, 0x0f, 0x01, 0xca, 0x8a, 0x03]);
    let state = machine.cpu.state();
    (state.selectors[1], state[RBX]) = (0x10, DATA);
    state.control.cr4 |= CR4_SMAP;
    assert_eq!(machine.run(100).counts.instructions, 3);
    assert_eq!(machine.cpu.state().rflags() & AC, 0);
}
