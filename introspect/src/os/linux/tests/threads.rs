//! The list of threads, and why each is not running.

use super::guest::*;
use crate::memory::VirtAddr;
use crate::os::linux::WaitState::{Runnable, Sleeping, Uninterruptible};

const STATE: u64 = TASK + 360;
const SWITCHES: u64 = TASK + 368;
const ON_RQ: u64 = TASK + 384;
const ON_CPU: u64 = TASK + 388;
const DELAYED: u64 = TASK + 400;

#[test]
fn a_state_is_what_the_scheduler_would_say() {
    let layout = Era::New.layout(&Era::New.addresses());
    for (bits, flags, expected) in [
        (0_u32, &[ON_RQ][..], Some(Runnable)),
        (0, &[ON_RQ, ON_CPU], None),
        (1, &[], Some(Sleeping)),
        (1, &[ON_RQ], Some(Runnable)),
        (2, &[ON_RQ, DELAYED], Some(Uninterruptible)),
        (0x102, &[], Some(Uninterruptible)),
        (0x402, &[], Some(Sleeping)),
        (0x200, &[], Some(Runnable)),
        (0x80, &[], None),
    ] {
        let mut guest = Guest::new(Era::New);
        guest.write(STATE, &bits.to_le_bytes());
        flags.iter().for_each(|&at| guest.write(at, &[1]));
        let thread = layout.threads(BIAS).unwrap().waiting(&guest, VirtAddr(TASK));
        assert_eq!(thread.map(|it| it.state), expected, "{bits:#x} {flags:x?}");
    }
}

#[test]
fn a_thread_that_runs_or_has_run_has_not_stood_still() {
    let layout = Era::Old.layout(&Era::Old.addresses());
    let threads = layout.threads(BIAS).unwrap();
    for (changed, expected) in
        [(STATE, true), (ON_CPU, false), (SWITCHES, false), (SWITCHES + 8, false)]
    {
        let mut guest = Guest::new(Era::Old);
        let thread = threads.waiting(&guest, VirtAddr(TASK)).unwrap();
        guest.write(changed, &[1]);
        assert_eq!(threads.has_stood_still(&guest, &thread), expected);
    }
}

/// Each link is pointed at each other one, at nothing, and at Linux's poison.
#[test]
fn a_broken_list_ends_at_once_and_is_not_taken_for_whole() {
    let (layout, mut found) = (Era::New.layout(&Era::New.addresses()), Vec::new());
    let threads = layout.threads(BIAS).unwrap();
    assert!(threads.list(&Guest::new(Era::New), &mut found) && found == [VirtAddr(TASK)]);
    let links = [INIT_TASK + 320, TASK + 320, TASK + 328, TASK + 336, TASK + 344, TASK + 352];
    for at in links {
        for value in links.into_iter().chain([0, 0xdead_0000_0000_0100, u64::MAX]) {
            let mut guest = Guest::new(Era::New);
            guest.words(at, &[value]);
            let is_whole = threads.list(&guest, &mut found);
            assert!(guest.reads.get() < 20 && found.len() <= 2, "{at:#x} = {value:#x}");
            assert!(!is_whole || links.contains(&value), "{at:#x} = {value:#x}");
        }
    }
}
