//! Walks through return trampolines, copies of `ftrace_caller` and the slots of kprobes.

use super::guest::*;
use crate::memory::VirtAddr;
use crate::os::linux::SavedReturn;
use crate::unwind::x86_64::orc::Layout;
use crate::unwind::x86_64::{End, KernelWalker};
use crate::unwind::{Code, Frame, KprobeSlot, Visitor};

const CALL: Entry = (8, 0, 0x205);
const BOTTOM: Entry = (0, 0, 0x100);
/// Where the traced function's return address was.
const SLOT: u64 = STACK + 0x100;
/// Where a kretprobe's record is that the task does not have yet.
const UNLINKED: u64 = STACK + 0x800;

struct Task {
    saved: Vec<SavedReturn>,
    frames: Vec<u64>,
}

impl Visitor for &mut Task {
    fn visit(&mut self, frame: Frame) -> Code {
        self.frames.push(frame.address.0);
        Code::Image
    }

    fn saved_returns(&mut self) -> &[SavedReturn] {
        &self.saved
    }

    fn return_hook_at(&self, address: u64) -> Option<SavedReturn> {
        (address == UNLINKED).then_some(SavedReturn { frame: SLOT, address: within(1) })
    }
}

/// Function 0 is traced and 1 is its caller. 2 and 3 are trampolines, whose rules mislead.
fn traced() -> Guest {
    let mut guest = Guest::with_orc(Layout::Typed, &[CALL, BOTTOM, BOTTOM, BOTTOM]);
    guest.rules.places.trampolines.graph = start(2) - BIAS..start(3) - BIAS;
    guest.rules.places.trampolines.kretprobe = start(3) - BIAS..start(4) - BIAS;
    // sub $16,%rsp; call 0; add $16,%rsp; call 1f; int3; 1: mov %rdi,(%rsp); ret
    guest.write(start(2), b"\x48\x83\xec\x10\xe8\xf7\xfd\xff\xff\x48\x83\xc4\x10");
    guest.write(start(2) + 13, b"\xe8\x01\0\0\0\xcc\x48\x89\x3c\x24\xc3");
    // push $0; pushf; popf; ret
    guest.write(start(3), b"\x6a\0\x9c\x9d\xc3");
    guest
}

fn walk(guest: &Guest, saved: &[(u64, u64)], ip: u64, sp: u64) -> (Vec<u64>, End) {
    let saved = saved.iter().map(|&(frame, address)| SavedReturn { frame, address }).collect();
    let mut task = Task { saved, frames: Vec::new() };
    let end = KernelWalker::new(&guest.rules).walk(guest, BIAS, &at(ip, sp, 0), &mut task);
    (task.frames, end)
}

#[test]
fn a_replaced_return_address_leads_to_the_real_caller_or_to_a_cut() {
    let mut guest = traced();
    // Another call's, and one that the second tracer took from the first.
    let saved = [(SLOT + 64, within(0)), (SLOT, start(2)), (SLOT, within(1))];
    for trampoline in [start(2), start(3)] {
        guest.put(SLOT, &[trampoline]);
        assert_eq!(walk(&guest, &saved, within(0), SLOT), (vec![within(0), within(1)], End::Entry));
        assert_eq!(walk(&guest, &[], within(0), SLOT), (vec![within(0)], End::Cut));
    }
}

#[test]
fn every_instruction_of_a_return_trampoline_leads_to_the_real_caller() {
    let (mut guest, saved) = (traced(), [(SLOT, within(1))]);
    let graph = [(0, 0), (4, 16), (9, 16), (13, 0), (19, 8), (23, 8)].map(|it| (2, it));
    let kretprobe = [(0, 0), (2, 8), (3, 16), (4, 8)].map(|it| (3, it));
    for (function, (offset, pushed)) in graph.into_iter().chain(kretprobe) {
        let (ip, sp) = (start(function) + offset, SLOT + 8 - pushed);
        assert_eq!(walk(&guest, &saved, ip, sp), (vec![ip, within(1)], End::Entry));
        assert_eq!(walk(&guest, &[], ip, sp), (vec![ip], End::Cut));
    }
    // From the handler.
    guest.put(SLOT - 16, &[start(2) + 9]);
    let frames = vec![within(0), start(2) + 9, within(1)];
    assert_eq!(walk(&guest, &saved, within(0), SLOT - 16), (frames, End::Entry));
    // Only a kretprobe puts the address back. The other trampoline keeps a register there.
    guest.put(SLOT, &[within(1)]);
    assert_eq!(walk(&guest, &[], start(3) + 3, SLOT - 8).1, End::Entry);
    assert_eq!(walk(&guest, &[], start(2) + 4, SLOT - 8).1, End::Cut);
}

#[test]
fn a_record_that_is_not_linked_yet_is_found_by_a_register() {
    let (mut guest, mut task) = (traced(), Task { saved: Vec::new(), frames: Vec::new() });
    guest.put(SLOT, &[start(3)]);
    KernelWalker::new(&guest.rules).walk(&guest, BIAS, &at(within(0), SLOT, UNLINKED), &mut task);
    assert_eq!(task.frames, [within(0), within(1)]);
}

#[test]
fn a_kprobe_on_a_push_keeps_the_caller_before_and_after_it_has_run() {
    // Function 0's last byte stands for the push, and 1 for the code after it.
    let mut guest = Guest::with_orc(Layout::Typed, &[CALL, (16, 0, 0x205), (0, 0, 0xb05), BOTTOM]);
    guest.put(SLOT - 8, &[7, within(3), 7]);
    for sp in [SLOT, SLOT - 8] {
        guest.put_pt_regs(STACK, start(1), sp);
        let frames = vec![within(2), start(1), within(3)];
        assert_eq!(walk(&guest, &[], within(2), STACK), (frames, End::Entry));
    }
}

#[test]
fn a_copy_of_ftrace_caller_is_told_by_its_bytes() {
    let mut guest = traced();
    guest.rules.places.trampolines.copied.push(start(5) - BIAS..start(5) - BIAS + 0x80);
    let original = |guest: &Guest, at| guest.rules.ftrace_original(guest, BIAS, VirtAddr(at));
    guest.write(start(5), &[7; 32]);
    assert_eq!(original(&guest, IRQ_STACK + 0x40), None);
    guest.write(IRQ_STACK, &[7; 32]);
    assert_eq!(original(&guest, IRQ_STACK + 0x40), Some(start(5) - BIAS + 0x40));
    assert_eq!(original(&guest, IRQ_STACK + 0x80), None);
}

#[test]
fn a_kprobes_slot_leads_to_the_probed_function() {
    let mut guest = traced();
    // pushf; call 0; popf
    guest.write(start(5), b"\x9c\xe8\xfa\xfa\xff\xff\x9d");
    guest.put(SLOT, &[within(1)]);
    for (offset, pushed) in [(0, 0), (1, 8), (6, 8), (7, 0)] {
        let (ip, original) = (start(5) + offset, VirtAddr(start(0) + 5));
        let slot = Code::KprobeSlot(KprobeSlot { template_left: 7 - offset, original });
        let code = |address| if address == ip { slot } else { Code::Image };
        let walker = &mut KernelWalker::new(&guest.rules);
        let frames = vec![(ip, false), (original.0, false), (within(1), true)];
        assert_eq!(guest.walk_with(walker, at(ip, SLOT - pushed, 0), code), (frames, End::Entry));
    }
}
