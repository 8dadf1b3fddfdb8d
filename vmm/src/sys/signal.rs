//! Kicks: the signals that make a vCPU leave `KVM_RUN`.
//!
//! Each reason to stop has a real-time signal of its own. The handler sets that signal's bit in a
//! thread-local word, and sets `immediate_exit`, so a signal that lands just before `KVM_RUN` is
//! not missed (KVM API, `KVM_CAP_IMMEDIATE_EXIT`). None of this needs the guest to accept
//! interrupts.

use std::ffi::c_void;
use std::sync::atomic::{AtomicPtr, AtomicU32, Ordering::SeqCst};
use std::{io, mem, ptr};

use kvm_ioctls::VcpuFd;
use rustix::time::{ClockId, clock_gettime};
use vmm_sys_util::signal::{SIGRTMIN, register_signal_handler};

const NS_PER_SECOND: u64 = 1_000_000_000;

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

extern "C" fn on_kick(signal: i32, _: *mut libc::siginfo_t, _: *mut c_void) {
    PENDING.with(|pending| pending.fetch_or(1 << (signal - SIGRTMIN()), SeqCst));
    set_immediate_exit(true);
}

/// Installs the handlers, before any kick is sent.
pub(crate) fn install() -> io::Result<()> {
    (0..Kick::COUNT).try_for_each(|n| Ok(register_signal_handler(Kick(n).signal(), on_kick)?))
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
