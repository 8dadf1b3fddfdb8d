use super::guest::*;
use crate::unwind::x86_64::orc::Layout;
use crate::unwind::x86_64::{End, KernelWalker, Registers};
use crate::unwind::{Code, MAX_FRAMES};

// In the layout of 6.4.
const UNDEFINED: Entry = (0, 0, 0);
const BOTTOM: Entry = (0, 0, 0x100);
const CALL: Entry = (8, 0, 0x205);
const REGS: Entry = (0, 0, 0xb05);
const IRET: Entry = (8, 0, 0xc05);

/// Each layout's fields for: a call; the same with rbp saved; that, anchored at rbp; `pt_regs`;
/// an iret frame; the bottom.
const SPELLINGS: [(Layout, [u16; 6]); 4] = [
    (Layout::End, [0x005, 0x015, 0x014, 0x105, 0x205, 0x400]),
    (Layout::SignalEnd, [0x005, 0x015, 0x014, 0x505, 0x605, 0x800]),
    (Layout::Typed, [0x205, 0x215, 0x214, 0xb05, 0xc05, 0x100]),
    (Layout::Renumbered, [0x203, 0x283, 0x284, 0xb03, 0xc03, 0x100]),
];

fn typed(entries: &[Entry]) -> Guest {
    Guest::with_orc(Layout::Typed, entries)
}

#[test]
fn content_tells_the_layout() {
    for (layout, [call, pushed, _, regs, iret, bottom]) in SPELLINGS {
        let entries = [
            (8, 0, iret),
            (8, 0, call),
            (0, 0, regs),
            (16, -16, pushed),
            (0, 0, bottom),
            (8, 0, call),
        ];
        assert_eq!(Layout::detect(&entries.map(encode).concat()), Some(layout));
    }
    assert_eq!(Layout::detect(&encode((8, 0, 0x20f))), None);
    assert_eq!(Layout::detect(&[]), None);
}

#[test]
fn each_layout_leads_through_calls_and_interrupts() {
    for (layout, [call, pushed, framed, regs, iret, bottom]) in SPELLINGS {
        let entries = [
            (24, -16, pushed),
            (16, -16, framed),
            (0, 0, regs),
            (8, 0, iret),
            (8, 0, call),
            (0, 0, bottom),
        ];
        let mut guest = Guest::with_orc(layout, &entries);
        guest.put(STACK, &[0, STACK + 0x40, within(1)]);
        guest.put(STACK + 0x40, &[0, within(2)]);
        // Interrupted at their first bytes, where the byte before has another rule.
        guest.put_pt_regs(STACK + 0x50, start(3), STACK + 0x200);
        guest.put_iret(STACK + 0x208, start(4), STACK + 0x300);
        // A call that is its function's last instruction.
        guest.put(STACK + 0x300, &[start(6)]);
        let frames = vec![
            (within(0), false),
            (within(1), true),
            (within(2), true),
            (start(3), false),
            (start(4), false),
            (start(6), true),
        ];
        assert_eq!(guest.walk(at(within(0), STACK, 0)), (frames, End::Entry), "{layout:?}");
    }
}

#[test]
fn a_stack_switch_leads_to_the_users_registers() {
    let mut guest = typed(&[CALL, (16, 0, 0x209), REGS]);
    guest.put(STACK, &[within(1), IRQ_STACK]);
    guest.put(IRQ_STACK, &[0, within(2)]);
    guest.put_pt_regs(IRQ_STACK + 16, 0x40_1000, 0x7ffc_0000);
    // pt_regs holds r15 r14 r13 r12 bp bx r11 r10 r9 r8 ax cx dx si di.
    let general =
        [110, 112, 111, 105, 113, 114, 104, 0x7ffc_0000, 109, 108, 107, 106, 103, 102, 101, 100];
    let frames = vec![(within(0), false), (within(1), true), (within(2), true)];
    let end = End::User(Registers { ip: 0x40_1000, general, is_32_bit: false });
    assert_eq!(guest.walk(at(within(0), STACK, 0)), (frames, end));
}

#[test]
fn an_iret_frame_leaves_the_other_registers_as_they_are() {
    let mut guest = typed(&[IRET]);
    guest.put_iret(STACK + 8, 0x40_1000, 0x7ffc_0000);
    assert_eq!(guest.walk(at(within(0), STACK, 77)).1, End::User(at(0x40_1000, 0x7ffc_0000, 77)));
}

#[test]
fn registers_that_error_entry_has_pushed_are_found() {
    let mut guest = typed(&[CALL, IRET]);
    guest.put(STACK, &[within(1)]);
    guest.put_pt_regs(STACK + 8, 0x40_1000, 0x7ffc_0000);
    assert!(matches!(guest.walk(at(within(0), STACK, 0)).1, End::User(it) if it.ip == 0x40_1000));
}

#[test]
fn a_trap_without_the_signal_flag_is_charged_to_the_byte_before() {
    let mut guest = typed(&[(0, 0, 0x405), BOTTOM, UNDEFINED]);
    guest.put_iret(STACK, start(2), STACK + 0x100);
    let frames = vec![(within(0), false), (start(2), true)];
    assert_eq!(guest.walk(at(within(0), STACK, 0)), (frames, End::Entry));
}

#[test]
fn realigned_stacks_are_followed() {
    let mut guest = typed(&[(0, 0, 0x246), (-8, 0, 0x248), BOTTOM]);
    guest.put(STACK + 0x20, &[STACK + 0x88]);
    guest.put(STACK + 0x48, &[within(1)]);
    guest.put(STACK + 0x78, &[STACK + 0x108]);
    guest.put(STACK + 0x100, &[within(2)]);
    guest.put(STACK + 0x10, &[STACK + 0x80]);
    let mut registers = at(within(0), STACK, STACK + 0x10);
    registers.general[10] = STACK + 0x50;
    let frames = vec![(within(0), false), (within(1), true), (within(2), true)];
    assert_eq!(guest.walk(registers), (frames, End::Entry));
}

#[test]
fn a_call_through_null_is_charged_to_the_caller() {
    let mut guest = typed(&[REGS, BOTTOM]);
    guest.put_pt_regs(STACK, 0, STACK + 0x100);
    guest.put(STACK + 0x100, &[within(1)]);
    let frames = vec![(within(0), false), (within(1), true)];
    assert_eq!(guest.walk(at(within(0), STACK, 0)), (frames, End::Entry));
}

#[test]
fn a_new_task_returns_to_the_start_of_a_function() {
    let mut guest = typed(&[CALL, UNDEFINED, BOTTOM]);
    guest.rules.places.fork = Some(start(2) - BIAS);
    guest.put(STACK, &[start(2)]);
    let frames = vec![(within(0), false), (start(2), false)];
    assert_eq!(guest.walk(at(within(0), STACK, 0)), (frames, End::Entry));
}

#[test]
fn the_start_of_a_system_call_has_the_users_registers() {
    let mut guest = typed(&[BOTTOM, BOTTOM]);
    guest.rules.places.syscall = start(0) - BIAS..start(1) - BIAS;
    guest.rules.places.entry_text = start(0) - BIAS..start(2) - BIAS;
    let mut registers = at(start(0), 0x7ffc_0000, 0);
    registers.general[2] = 0x40_1000;
    assert_eq!(guest.walk(registers).1, End::User(Registers { ip: 0x40_1000, ..registers }));
    // Further on, the stack pointer is the kernel's.
    let End::User(user) = guest.walk(Registers { ip: within(0), ..registers }).1 else { panic!() };
    assert_eq!((user.ip, user.general[Registers::SP]), (0x40_1000, 0));
    // On the way out it is in `pt_regs`, and then the user's again.
    guest.rules.places.sysret = Some(within(0) - BIAS);
    guest.put_pt_regs(STACK, 0x40_1000, 0x7ffc_0000);
    for (sp, di) in [(IRQ_STACK, STACK + 112), (0x7ffc_0000, 1)] {
        let mut leaving = Registers { ip: within(0), ..registers };
        (leaving.general[Registers::SP], leaving.general[Registers::DI]) = (sp, di);
        let end = guest.walk(leaving).1;
        assert!(matches!(end, End::User(it) if it.general[Registers::SP] == 0x7ffc_0000));
    }
    // Other entry code has interrupted something, and its rule does not say what.
    assert_eq!(guest.walk(Registers { ip: within(1), ..registers }).1, End::Cut);
}

#[test]
fn a_missing_rule_is_no_entry_point() {
    let leaf = at(within(0), STACK, 0);
    assert_eq!(typed(&[UNDEFINED]).walk(leaf).1, End::Cut);
    let mut guest = Guest::with_orc(Layout::End, &[(0, 0, 0x400)]);
    assert_eq!(guest.walk(leaf).1, End::Cut);
    guest.rules.places.starts.0.push(start(0) - BIAS..start(1) - BIAS);
    assert_eq!(guest.walk(leaf).1, End::Entry);
}

#[test]
fn thunks_lead_to_the_caller_at_any_depth() {
    // Nothing; the thunk's own return address; a retpoline's target; both.
    for pushed in [&[][..], &[within(0)], &[start(2)], &[within(0), start(2)]] {
        let mut guest = typed(&[CALL, BOTTOM, CALL]);
        guest.rules.places.thunks.0.push(start(0) - BIAS..start(1) - BIAS);
        guest.put(STACK, &[pushed, &[within(1)]].concat());
        let frames = vec![(start(0), false), (within(1), true)];
        assert_eq!(guest.walk(at(start(0), STACK, 0)), (frames, End::Entry));
    }
}

#[test]
fn a_replaced_module_gets_its_own_rules() {
    let mut guest = typed(&[]);
    let mut walker = KernelWalker::new(&guest.rules);
    for (entry, end) in [(BOTTOM, End::Entry), (UNDEFINED, End::Cut)] {
        let code = Code::Module(Some(guest.write_tables(TABLES + 0x800, &[entry])));
        assert_eq!(guest.walk_with(&mut walker, at(within(0), STACK, 0), |_| code).1, end);
    }
}

#[test]
fn generated_code_leads_back_to_orc() {
    let mut guest = typed(&[UNDEFINED, CALL, BOTTOM]);
    guest.put(STACK + 0x40, &[0, within(1), within(2)]);
    let code = |address| if address < start(1) { Code::Generated } else { Code::Image };
    let mut walker = KernelWalker::new(&guest.rules);
    let frames = vec![(within(0), false), (within(1), true), (within(2), true)];
    let walked = guest.walk_with(&mut walker, at(within(0), STACK, STACK + 0x40), code);
    assert_eq!(walked, (frames, End::Entry));
}

#[test]
fn a_function_known_to_keep_a_frame_pointer_needs_no_rule() {
    let mut guest = typed(&[UNDEFINED, BOTTOM]);
    guest.rules.places.framed.0.push(start(0) - BIAS..start(1) - BIAS);
    guest.put(STACK, &[within(0), 0, within(1)]);
    let frames = vec![(within(0), false), (within(1), true)];
    assert_eq!(guest.walk(at(within(0), STACK, STACK + 8)), (frames, End::Entry));
}

#[test]
fn loops_and_deep_stacks_are_cut() {
    let mut guest = typed(&[REGS, CALL]);
    guest.put_pt_regs(IRQ_STACK, within(0), IRQ_STACK);
    assert_eq!(guest.walk(at(within(0), IRQ_STACK, 0)), (vec![(within(0), false)], End::Cut));
    guest.put(STACK, &[within(1); 500]);
    let (frames, end) = guest.walk(at(within(1), STACK, 0));
    assert_eq!((frames.len(), end), (MAX_FRAMES, End::Cut));
}
