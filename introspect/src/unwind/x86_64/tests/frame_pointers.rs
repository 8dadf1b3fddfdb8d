use super::guest::*;
use crate::unwind::End;
use crate::unwind::x86_64::instructions::follows_call;

#[test]
fn the_chain_leads_through_an_interrupt_to_a_system_call() {
    let mut guest = Guest::with_frame_pointers();
    guest.put(IRQ_STACK, &[STACK + 1, within(1)]);
    guest.put_pt_regs(STACK, within(2), STACK + 0x100);
    guest.put(STACK + 4 * 8, &[STACK + 0x120]);
    guest.put(STACK + 0x120, &[0, within(3)]);
    guest.put_pt_regs(STACK + 0x130, 0x40_1000, 0x7ffc_0000);
    let (frames, end) = guest.walk(at(within(0), IRQ_STACK, IRQ_STACK));
    let expected = [(within(0), false), (within(1), true), (within(2), false), (within(3), true)];
    assert_eq!(frames, expected);
    assert!(matches!(end, End::User(it) if it.ip == 0x40_1000));
}

#[test]
fn a_prologue_or_epilogue_keeps_its_caller() {
    // endbr64, nop, push %rbp, mov %rsp,%rbp, pop %rbp, ret
    let code = [0xf3, 0x0f, 0x1e, 0xfa, 0x0f, 0x1f, 0x44, 0, 0, 0x55, 0x48, 0x89, 0xe5, 0x5d, 0xc3];
    let mut guest = Guest::with_frame_pointers();
    guest.write(start(1), &code);
    guest.rules.places.starts.0.push(start(3) - BIAS..start(4) - BIAS);
    guest.put(STACK, &[STACK + 0x40, within(2)]);
    guest.put(STACK + 0x40, &[0, within(3)]);
    for (offset, sp, bp) in
        [(0, 8, 0x40), (4, 8, 0x40), (9, 8, 0x40), (10, 0, 0x40), (13, 0, 0), (14, 8, 0x40)]
    {
        let ip = start(1) + offset;
        let frames = vec![(ip, false), (within(2), true), (within(3), true)];
        assert_eq!(guest.walk(at(ip, STACK + sp, STACK + bp)), (frames, End::Entry));
    }
}

#[test]
fn a_leaf_without_a_frame_keeps_its_caller() {
    // push %rbx; sub $16,%rsp; 1: dec %edi; jne 1b; add $16,%rsp; pop %rbx; ret
    let code = b"\x53\x48\x83\xec\x10\xff\xcf\x75\xfc\x48\x83\xc4\x10\x5b\xc3";
    let mut guest = Guest::with_frame_pointers();
    guest.write(start(1), code);
    // nop; 1: jmp 1b, and a call of it
    guest.write(start(4), b"\x90\xeb\xfe");
    guest.write(within(2) - 4, &u32::try_from(start(4) - within(2)).unwrap().to_le_bytes());
    guest.rules.places.starts.0.push(start(3) - BIAS..start(4) - BIAS);
    guest.put(STACK, &[within(5), within(5), within(5), within(2)]);
    guest.put(STACK + 0x40, &[0, within(3)]);
    for (offset, sp) in [(1, 16), (5, 0), (7, 0), (9, 0), (13, 16), (0x301, 24)] {
        let ip = start(1) + offset;
        let frames = vec![(ip, false), (within(2), true), (within(3), true)];
        assert_eq!(guest.walk(at(ip, STACK + sp, STACK + 0x40)), (frames, End::Entry));
    }
}

#[test]
fn a_function_that_ends_in_a_tail_call_keeps_its_callers() {
    let mut guest = Guest::with_frame_pointers();
    // push %rbp; mov %rsp,%rbp; inc %eax; pop %rbp; jmp 1f; 1: push %rbp; mov %rsp,%rbp
    guest.write(start(1), b"\x55\x48\x89\xe5\xff\xc0\x5d\xeb\x00\x55\x48\x89\xe5");
    guest.rules.places.starts.0.push(start(3) - BIAS..start(4) - BIAS);
    guest.put(STACK, &[STACK + 0x40, within(2)]);
    guest.put(STACK + 0x40, &[0, within(3)]);
    let ip = start(1) + 4;
    let frames = vec![(ip, false), (within(2), true), (within(3), true)];
    assert_eq!(guest.walk(at(ip, STACK, STACK)), (frames, End::Entry));
}

#[test]
fn a_chain_that_loops_is_cut() {
    let mut guest = Guest::with_frame_pointers();
    guest.put(STACK + 16, &[STACK + 16, within(1)]);
    let frames = vec![(within(0), false), (within(1), true)];
    assert_eq!(guest.walk(at(within(0), STACK, STACK + 16)), (frames, End::Cut));
}

#[test]
fn an_absent_or_unmapped_chain_is_cut() {
    let mut guest = Guest::with_frame_pointers();
    // A pointer to a function is no return address.
    guest.put(STACK + 16, &[0, start(1)]);
    for bp in [0, 1, 42, STACK + 16, STACK + PAGE, u64::MAX] {
        assert_eq!(guest.walk(at(within(0), STACK, bp)), (vec![(within(0), false)], End::Cut));
    }
}

#[test]
fn a_null_frame_pointer_is_the_bottom_of_other_kernels() {
    let mut guest = Guest::with_frame_pointers();
    guest.rules.os = crate::os::OsKind::Bare;
    guest.put(STACK, &[0, within(1)]);
    let frames = vec![(within(0), false), (within(1), true)];
    assert_eq!(guest.walk(at(within(0), STACK, STACK)), (frames, End::Entry));
}

#[test]
fn calls_of_every_length_are_recognised() {
    let cases: [(&[u8], bool); 9] = [
        (&[0xe8, 1, 2, 3, 4], true),             // call rel32
        (&[0x41, 0xff, 0xd3], true),             // call *%r11
        (&[0xff, 0x50, 8], true),                // call *8(%rax)
        (&[0xff, 0x54, 0x24, 8], true),          // call *8(%rsp)
        (&[0xff, 0x15, 1, 2, 3, 4], true),       // call *rel32(%rip)
        (&[0xff, 0x14, 0xc5, 1, 2, 3, 4], true), // call *table(,%rax,8)
        (&[0xe9, 1, 2, 3, 4], false),            // jmp rel32
        (&[0xff, 0xe0], false),                  // jmp *%rax
        (&[0xff, 0xd0, 0x90], false),            // call *%rax; nop
    ];
    for (code, is_call) in cases {
        let mut guest = Guest::with_frame_pointers();
        guest.write(start(1) - code.len() as u64, code);
        assert_eq!(follows_call(&guest, start(1)), is_call, "{code:x?}");
    }
}
