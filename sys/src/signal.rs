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
use std::os::fd::RawFd;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::{io, mem, ptr};

use kvm_ioctls::VcpuFd;
use perf_event_open_sys::ioctls;
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

use crate::counter::NEVER;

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
    /// Shared state has changed.
    pub const CONTROL: Self = Self(0);
    /// An emulated counter needs attention.
    pub const PMU: Self = Self(1);
    /// Only leave the guest.
    pub const LEAVE: Self = Self(2);
    const FIRST_SPARE: u8 = 4;
    const COUNT: u8 = 28;

    /// Installs the signal handlers. Call it before any kick is sent.
    pub fn install() -> io::Result<()> {
        register_signal_handler(libc::SIGIO, on_full_queue)?;
        (0..Self::COUNT).try_for_each(|n| Ok(register_signal_handler(Self(n).signal(), on_kick)?))
    }

    /// The kicks that an observer may use for its own timers and counters.
    pub fn spare() -> impl ExactSizeIterator<Item = Self> {
        (Self::FIRST_SPARE..Self::COUNT).map(Self)
    }

    /// The signal that delivers this kick.
    pub fn signal(self) -> i32 {
        SIGRTMIN() + i32::from(self.0)
    }

    /// Sends it to a thread of this process, if that still runs.
    pub fn send(self, thread: i32) {
        // SAFETY: tgkill takes no pointer, and every thread here has a handler for this signal.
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

    /// Whether there are none.
    pub fn is_empty(self) -> bool {
        self.0 == 0
    }

    /// Whether `kick` is the only one.
    pub fn is_only(self, kick: Kick) -> bool {
        self.0 == 1 << kick.0
    }

    /// Takes the calling thread's kicks, and lets its vCPU run again.
    pub fn take() -> Self {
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
        hold_back(info.fd);
    }
}

/// Puts off the next overflow of the event `fd` for good. A signal handler may call this.
fn hold_back(fd: RawFd) {
    let never = NEVER;
    // SAFETY: errno is this thread's own, and the kernel only reads the live u64. The request's
    // number is perf's alone, so a descriptor that has been closed or reused just refuses it.
    unsafe {
        let errno = libc::__errno_location().read();
        ioctls::PERIOD(fd, &raw const never as u64);
        libc::__errno_location().write(errno);
    }
}

/// SIGIO stands in for an overflow's kick if the user's queue is full. The next overflow kicks.
extern "C" fn on_full_queue(_: i32, _: *mut libc::siginfo_t, _: *mut c_void) {}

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
pub struct Kickable {
    fd: VcpuFd,
    /// Keeps the value on the thread whose handler points into it.
    _thread: std::marker::PhantomData<*mut u8>,
}

impl Kickable {
    /// Call it on the thread that is to run `fd`.
    pub fn new(mut fd: VcpuFd) -> Self {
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

/// Keeps the terminal from stopping this process, by Ctrl-Z or because it is in the background.
pub fn ignore_terminal_stops() {
    for signal in [libc::SIGTSTP, libc::SIGTTIN, libc::SIGTTOU] {
        // SAFETY: no handler is involved.
        unsafe { libc::signal(signal, libc::SIG_IGN) };
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{Counter, PerfEvent, thread_time_ns};

    #[test]
    #[ignore = "needs perf events; tools/test runs it where they are allowed"]
    fn overflows_that_nobody_takes_do_not_pile_up() {
        let is_kicked_within_100_periods = || {
            let began = thread_time_ns();
            while thread_time_ns() - began < 100 * 200_000 {}
            Kicks::take().contains(Kick::PMU)
        };
        Kick::install().unwrap();
        let event = PerfEvent::open(Counter::CPU_CLOCK, true, true).unwrap();
        event.kick_on_overflow(Kick::PMU).unwrap();
        event.switch(true);
        for _ in 0..2 {
            event.overflow_in(200_000);
            assert!(is_kicked_within_100_periods());
            assert!(!is_kicked_within_100_periods());
        }
    }
}
