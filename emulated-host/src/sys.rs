//! This crate's `unsafe`: steps between `fork` and `exec`, one ioctl, and reading the TSC.

#![allow(unsafe_code)]

use std::fs::File;
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::io::{Errno, FdFlags, fcntl_setfd};
use rustix::ioctl::{NoArg, Opcode, ioctl, opcode};
use rustix::process::{Signal, getpid, getppid, set_parent_process_death_signal};

/// Lets this child, and no other, inherit `file` under its present number.
pub(crate) fn inherit(command: &mut Command, file: OwnedFd) {
    let keep_open = move || Ok(fcntl_setfd(&file, FdFlags::empty())?);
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

/// Has the kernel use at once what has been written to `urandom`. It refuses only if it has never
/// been seeded, and then uses that anyway.
pub(crate) fn reseed(urandom: &File) {
    const RNDRESEEDCRNG: Opcode = opcode::none(b'R', 7);
    // SAFETY: this request takes no argument, and writes to none of our memory.
    _ = unsafe { ioctl(urandom, NoArg::<RNDRESEEDCRNG>::new()) };
}

/// Measures the rate of this machine's TSC, which QEMU hands to its guest unscaled.
#[cfg(target_arch = "x86_64")]
pub(crate) fn tsc_khz() -> Option<u128> {
    use std::time::{Duration, Instant};

    let read = |_| {
        let before = Instant::now();
        // SAFETY: every x86-64 CPU has RDTSC, and it touches no memory.
        let tsc = unsafe { std::arch::x86_64::_rdtsc() };
        (before.elapsed(), before, tsc)
    };
    // Of several tries, the one that was interrupted least reads both at nearly the same time.
    let clock_and_tsc = || (0..8).map(read).min();
    let (_, start, first) = clock_and_tsc()?;
    std::thread::sleep(Duration::from_millis(10));
    let (_, end, last) = clock_and_tsc()?;
    Some(u128::from(last.wrapping_sub(first)) * 1_000_000 / (end - start).as_nanos())
}

/// This machine has no TSC.
#[cfg(not(target_arch = "x86_64"))]
pub(crate) fn tsc_khz() -> Option<u128> {
    None
}
