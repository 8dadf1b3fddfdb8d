//! Clocks, and timers that kick a thread.

use std::{io, mem, ptr};

use rustix::time::{ClockId, clock_gettime};

use crate::Kick;

const NS_PER_SECOND: u64 = 1_000_000_000;

/// The time on the clock that [`Alarm`]s follow.
pub fn monotonic_ns() -> u64 {
    clock_ns(ClockId::Monotonic)
}

/// For how long the calling thread has had a core.
pub fn thread_time_ns() -> u64 {
    clock_ns(ClockId::ThreadCPUTime)
}

/// For how long the threads of this process have had cores.
pub fn process_time_ns() -> u64 {
    clock_ns(ClockId::ProcessCPUTime)
}

fn clock_ns(clock: ClockId) -> u64 {
    let now = clock_gettime(clock);
    now.tv_sec.cast_unsigned() * NS_PER_SECOND + now.tv_nsec.cast_unsigned()
}

/// A high-resolution one-shot timer that kicks the thread that made it.
#[derive(Debug)]
pub struct Alarm(libc::timer_t);

impl Alarm {
    /// An alarm that is not set.
    pub fn new(kick: Kick) -> io::Result<Self> {
        // SAFETY: sigevent is plain data, for which zero is valid.
        let mut event: libc::sigevent = unsafe { mem::zeroed() };
        event.sigev_notify = libc::SIGEV_THREAD_ID;
        event.sigev_signo = kick.signal();
        event.sigev_notify_thread_id = rustix::thread::gettid().as_raw_pid();
        let mut timer = ptr::null_mut();
        // SAFETY: both pointers are to live locals.
        match unsafe { libc::timer_create(libc::CLOCK_MONOTONIC, &raw mut event, &raw mut timer) } {
            0 => Ok(Self(timer)),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Makes it go off at `deadline` on [`monotonic_ns`], or never.
    pub fn set(&self, deadline: Option<u64>) {
        let timespec = |ns: u64| libc::timespec {
            tv_sec: (ns / NS_PER_SECOND).cast_signed(),
            tv_nsec: (ns % NS_PER_SECOND).cast_signed(),
        };
        let when = libc::itimerspec {
            it_interval: timespec(0),
            it_value: timespec(deadline.unwrap_or(0)),
        };
        // SAFETY: the timer is ours and `when` is a live, valid time, so this cannot fail either.
        unsafe {
            libc::timer_settime(self.0, libc::TIMER_ABSTIME, &raw const when, ptr::null_mut())
        };
    }
}

impl Drop for Alarm {
    fn drop(&mut self) {
        // SAFETY: the timer is ours, and is not used again.
        unsafe { libc::timer_delete(self.0) };
    }
}
