//! Kicks: the signals that make a vCPU leave `KVM_RUN`.
//!
//! Each reason to stop has a real-time signal of its own. The handler sets that signal's bit in a
//! thread-local word, and sets `immediate_exit`, so a signal that lands just before `KVM_RUN` is
//! not missed (KVM API, `KVM_CAP_IMMEDIATE_EXIT`). None of this needs the guest to accept
//! interrupts.
//!
//! Real-time signals queue, and a perf event sends one at every overflow. One whose period is
//! shorter than a signal's delivery would keep its thread in the handler until the user's queue is
//! full. So an overflow that finds its kick still waiting holds the event back.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::{io, mem, ptr};

use kvm_ioctls::VcpuFd;
use rustix::time::{ClockId, clock_gettime};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use super::perf;

const NS_PER_SECOND: u64 = 1_000_000_000;
/// The `si_code` of a perf event's overflow.
const POLL_IN: i32 = 1;

thread_local! {
    // Constant-initialised and without destructors, so a signal handler may touch them.
    static PENDING: AtomicU32 = const { AtomicU32::new(0) };
    static IMMEDIATE_EXIT: AtomicPtr<u8> = const { AtomicPtr::new(ptr::null_mut()) };
}

/// One reason to stop a vCPU.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Kick(u8);

impl Kick {
    /// Shared state has changed: see [`Handle::kick`](crate::Handle::kick).
    pub const CONTROL: Self = Self(0);
    /// An emulated counter needs attention.
    pub(crate) const PMU: Self = Self(1);
    /// Only leave the guest.
    pub(crate) const LEAVE: Self = Self(2);
    const FIRST_SPARE: u8 = 4;
    const COUNT: u8 = 28;

    /// The kicks that an observer may use for its own timers and counters.
    pub fn spare() -> impl ExactSizeIterator<Item = Self> {
        (Self::FIRST_SPARE..Self::COUNT).map(Self)
    }

    /// The signal that delivers this kick.
    pub fn signal(self) -> i32 {
        SIGRTMIN() + i32::from(self.0)
    }

    /// Sends it to a thread of this process, if that still runs.
    pub(crate) fn send(self, thread: i32) {
        // SAFETY: tgkill takes no pointer, and every thread here can bear this signal.
        unsafe { libc::syscall(libc::SYS_tgkill, libc::getpid(), thread, self.signal()) };
    }
}

/// The kicks that have arrived.
#[derive(Clone, Copy, Debug, Default)]
pub struct Kicks(u32);

impl Kicks {
    /// Whether `kick` is among them.
    pub fn contains(self, kick: Kick) -> bool {
        self.0 & (1 << kick.0) != 0
    }

    pub(crate) fn is_empty(self) -> bool {
        self.0 == 0
    }

    #[cfg(target_arch = "x86_64")]
    pub(crate) fn is_only(self, kick: Kick) -> bool {
        self.0 == 1 << kick.0
    }

    /// Takes the calling thread's kicks, and lets its vCPU run again.
    pub(crate) fn take() -> Self {
        set_immediate_exit(false);
        Self(PENDING.with(|pending| pending.swap(0, SeqCst)))
    }
}

fn set_immediate_exit(on: bool) {
    let flag = IMMEDIATE_EXIT.with(|flag| flag.load(SeqCst));
    if !flag.is_null() {
        // SAFETY: the pointer is set only while this thread's `Kickable` keeps the mapping alive.
        unsafe { flag.write_volatile(on.into()) };
    }
}

/// The start of a `siginfo_t` that a descriptor has sent: see `F_SETSIG` in fcntl(2).
#[repr(C)]
struct PollInfo {
    signal: i32,
    errno: i32,
    code: i32,
    band: libc::c_long,
    fd: i32,
}

extern "C" fn on_kick(signal: i32, info: *mut libc::siginfo_t, _: *mut c_void) {
    let bit = 1 << (signal - SIGRTMIN());
    let was_waiting = PENDING.with(|pending| pending.fetch_or(bit, SeqCst)) & bit != 0;
    set_immediate_exit(true);
    // SAFETY: the kernel passes a whole `siginfo_t`, which is larger, and any bits are valid here.
    let info = unsafe { &*info.cast::<PollInfo>() };
    if was_waiting && info.code == POLL_IN {
        perf::hold_back(info.fd);
    }
}

/// SIGIO stands in for an overflow's kick if the user's queue is full. The next overflow makes up.
extern "C" fn on_full_queue(_: i32, _: *mut libc::siginfo_t, _: *mut c_void) {}

/// Installs the handlers, before any kick is sent.
pub(crate) fn install() -> io::Result<()> {
    register_signal_handler(libc::SIGIO, on_full_queue)?;
    (0..Kick::COUNT).try_for_each(|n| Ok(register_signal_handler(Kick(n).signal(), on_kick)?))
}

/// Undoes what a parent can leave behind across `exec`: blocked signals, which would hold back
/// every kick, and an ignored SIGCHLD, under which no child can be waited for (wait(2)). Threads
/// inherit the mask, so call this before there is a second one.
pub fn reset_inherited_signals() {
    // SAFETY: `sigset_t` is plain data, for which zero is valid, and both pointers are to that live
    // local. SIGCHLD gets no handler. With these arguments none of the calls can fail.
    unsafe {
        let mut none: libc::sigset_t = mem::zeroed();
        libc::sigemptyset(&raw mut none);
        libc::pthread_sigmask(libc::SIG_SETMASK, &raw const none, ptr::null_mut());
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
    }
}

/// A vCPU that kicks to the calling thread interrupt.
#[derive(Debug)]
pub(crate) struct Kickable {
    fd: VcpuFd,
    /// Keeps the value on the thread whose handler points into it.
    _thread: std::marker::PhantomData<*mut u8>,
}

impl Kickable {
    pub(crate) fn new(mut fd: VcpuFd) -> Self {
        IMMEDIATE_EXIT.with(|flag| flag.store(&raw mut fd.get_kvm_run().immediate_exit, SeqCst));
        Self { fd, _thread: std::marker::PhantomData }
    }
}

impl std::ops::Deref for Kickable {
    type Target = VcpuFd;

    fn deref(&self) -> &VcpuFd {
        &self.fd
    }
}

impl std::ops::DerefMut for Kickable {
    fn deref_mut(&mut self) -> &mut VcpuFd {
        &mut self.fd
    }
}

impl Drop for Kickable {
    fn drop(&mut self) {
        IMMEDIATE_EXIT.with(|flag| flag.store(ptr::null_mut(), SeqCst));
    }
}

/// The time on the clock that [`Alarm`]s follow.
pub fn monotonic_ns() -> u64 {
    clock_ns(ClockId::Monotonic)
}

/// For how long the calling thread has had a core.
pub fn thread_time_ns() -> u64 {
    clock_ns(ClockId::ThreadCPUTime)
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

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Counter, PerfEvent};

    #[test]
    #[ignore = "needs perf events; tools/test runs it where they are allowed"]
    fn overflows_that_nobody_takes_do_not_pile_up() {
        let is_kicked_within_100_periods = || {
            let began = thread_time_ns();
            while thread_time_ns() - began < 100 * 200_000 {}
            Kicks::take().contains(Kick::PMU)
        };
        install().unwrap();
        let event = PerfEvent::open(Counter::CPU_CLOCK, true, true).unwrap();
        event.deliver(Kick::PMU).unwrap();
        event.switch(true);
        for _ in 0..2 {
            event.overflow_in(200_000);
            assert!(is_kicked_within_100_periods());
            assert!(!is_kicked_within_100_periods());
        }
    }
}
