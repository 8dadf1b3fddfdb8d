mod made_up;

use tprof_introspect::os::linux::testing::{BPF_TEXT, TEXT as MODULE_TEXT};

use self::made_up::{USER_FRAMES, arm64, kernel_frames, linux, x86_64};
use super::*;
use crate::ring;

const LIBC: &str = "/usr/lib/libc.so.6";

/// Each frame's address and object.
fn frames(backtrace: &Backtrace) -> Vec<(u64, String)> {
    let name = |frame: &BacktraceFrame| frame.object().map(|it| it.name).unwrap_or_default();
    backtrace.frames.iter().map(|frame| (frame.address, name(frame))).collect()
}

fn in_object(name: &str, addresses: &[u64]) -> Vec<(u64, String)> {
    addresses.iter().map(|&address| (address, name.to_owned())).collect()
}

fn on_both(is_user: bool) -> [Backtrace; 2] {
    [Backtrace::of(&linux(), &mut x86_64(is_user)), Backtrace::of(&linux(), &mut arm64(is_user))]
}

#[test]
fn a_system_call_has_its_task_and_its_kernel_and_user_frames() {
    let expected = [in_object("vmlinux", &kernel_frames()), in_object(LIBC, &USER_FRAMES)].concat();
    for backtrace in on_both(false) {
        assert_eq!(frames(&backtrace), expected);
        assert_eq!(backtrace.task, Some(("dd".to_owned(), 71)));
        assert!(backtrace.is_cut, "the last frame is not the program's entry");
    }
}

#[test]
fn user_code_has_its_task_and_mappings_under_page_table_isolation() {
    for backtrace in on_both(true) {
        assert_eq!(frames(&backtrace), in_object(LIBC, &USER_FRAMES));
        assert_eq!(backtrace.task, Some(("dd".to_owned(), 71)));
    }
}

#[test]
fn modules_and_bpf_programs_are_identified() {
    let leaves_at = |ip| {
        let (mut x86, mut arm) = (x86_64(false), arm64(false));
        (x86.registers.ip, arm.registers.ip) = (ip, ip);
        [Backtrace::of(&linux(), &mut x86), Backtrace::of(&linux(), &mut arm)]
            .map(|it| it.frames[0].clone())
    };
    for leaf in leaves_at(MODULE_TEXT + 0x10) {
        assert_eq!(
            (leaf.object().unwrap().name.as_str(), leaf.lookup_address),
            ("virtio_blk", 0x10)
        );
    }
    for leaf in leaves_at(BPF_TEXT + 8) {
        assert_eq!(leaf.symbol, Some(("bpf_prog_0123_filter".to_owned(), 0)));
    }
}

#[test]
fn x86_kernel_code_in_the_first_megabyte_is_the_trampoline() {
    let mut cpu = x86_64(false);
    cpu.registers.ip = 0x1000;
    assert_eq!(frames(&Backtrace::of(&linux(), &mut cpu)), in_object("[trampoline]", &[0x1000]));
}

#[test]
fn a_32_bit_arm_program_has_only_its_leaf_if_the_source_lacks_pstate() {
    let mut cpu = arm64(true);
    cpu.code_bits = 32;
    let backtrace = Backtrace::of(&linux(), &mut cpu);
    assert_eq!((frames(&backtrace), backtrace.is_cut), (in_object(LIBC, &USER_FRAMES[..1]), true));
}

#[test]
fn without_a_call_graph_a_sample_is_one_frame_with_its_width() {
    let (mut cpu, (mut ring, _reader)) = (x86_64(true), ring::new());
    cpu.code_bits = 32;
    Capturer::new(&linux(), false).capture(&mut cpu, &mut ring);
    let [leaf] = ring.sample.frames[..] else { panic!("{:?}", ring.sample) };
    assert_eq!((leaf.address().0, leaf.unpack().narrow_bits), (USER_FRAMES[0], Some(32)));
    assert_eq!((ring.sample.task.unwrap().pid, ring.sample.is_cut), (70, false));
}

#[test]
fn a_bare_kernels_task_is_its_address_space() {
    let [leaf, ..] = kernel_frames();
    let guest = Guest::new(Description::new(leaf..leaf + 1, GuestOs::Bare, &[]));
    let (mut ring, _reader) = ring::new();
    Capturer::new(&guest, true).capture(&mut x86_64(false), &mut ring);
    // CR3 is 0x2000.
    assert_eq!((ring.sample.task.unwrap().pid, ring.sample.frames[0].address().0), (2, leaf));
}
