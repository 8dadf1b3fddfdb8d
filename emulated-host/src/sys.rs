//! What safe Rust cannot say: steps between `fork` and `exec`, and reading the TSC.

#![allow(unsafe_code)]

use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// Lets this child, and no other, inherit `files` under their present numbers.
pub(crate) fn inherit(command: &mut Command, files: Vec<OwnedFd>) {
    let keep_open =
        move || Ok(files.iter().try_for_each(|fd| fcntl_setfd(fd, FdFlags::empty()))?);
    // SAFETY: the closure makes only system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(keep_open) };
}

/// Has the kernel kill the child when the *thread* that spawns it ends (prctl(2)).
pub(crate) fn die_with_spawning_thread(command: &mut Command) {
    let parent = getpid();
    let arm = move || {
        set_parent_process_death_signal(Some(Signal::KILL))?;
        // No signal comes for a parent that died before it was asked for.
        if getppid() == Some(parent) { Ok(()) } else { Err(Errno::SRCH.into()) }
    };
    // SAFETY: the closure makes only system calls; it neither allocates nor takes a lock.
    unsafe { command.pre_exec(arm) };
}

/// Measures the rate of this machine's TSC, which QEMU hands to its guest unscaled.
pub(crate) fn tsc_khz() -> u128 {
    let (start, first) = clock_and_tsc();
    thread::sleep(Duration::from_millis(10));
    let (end, last) = clock_and_tsc();
    u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos()
}

/// Both at one moment: of several tries, the one that was interrupted least.
fn clock_and_tsc() -> (Instant, u64) {
    let read = |_| {
        let before = Instant::now();
        // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
        let tsc = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, tsc)
    };
    let (_, time, tsc) = (1..8).map(read).fold(read(0), Ord::min);
    (time, tsc)
}
