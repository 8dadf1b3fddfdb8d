//! Lets one vCPU's thread keep all the others out of the guest for a moment.
//!
//! A thread sets `in_guest` before it reads `closed`, and a pauser sets `closed` before it reads
//! `in_guest`. So one of them always sees the other, and entering takes no lock unless there is a
//! pause.

use std::sync::atomic::{AtomicBool, AtomicI32, AtomicU64, Ordering::SeqCst};
use std::thread;

use parking_lot::{Mutex, MutexGuard};
use tprof_sys::Kick;

pub(crate) struct PauseGate {
    vcpus: Vec<VcpuThread>,
    closed: AtomicBool,
    /// Held for the length of a pause.
    pause: Mutex<()>,
    pauses: AtomicU64,
}

#[derive(Default)]
pub(crate) struct VcpuThread {
    /// The thread's id, or 0 until it runs.
    id: AtomicI32,
    /// Whether it is in `KVM_RUN` or the interpreter, or about to be.
    in_guest: AtomicBool,
}

/// No vCPU but the holder's is in the guest.
pub(crate) struct Paused<'a> {
    closed: &'a AtomicBool,
    _guard: MutexGuard<'a, ()>,
}

impl PauseGate {
    pub(crate) fn new(cpus: u8) -> Self {
        let vcpus = (0..cpus).map(|_| VcpuThread::default()).collect();
        let (closed, pause, pauses) = Default::default();
        Self { vcpus, closed, pause, pauses }
    }

    /// Records the calling thread as that of vCPU `index`.
    pub(crate) fn register(&self, index: u8) -> &VcpuThread {
        let vcpu = &self.vcpus[usize::from(index)];
        vcpu.id.store(rustix::thread::gettid().as_raw_pid(), SeqCst);
        vcpu
    }

    pub(crate) fn kick_all(&self, kick: Kick) {
        for id in self.vcpus.iter().map(|vcpu| vcpu.id.load(SeqCst)).filter(|&id| id != 0) {
            kick.send(id);
        }
    }

    /// Call it before `KVM_RUN`. It waits until any pause has ended.
    pub(crate) fn enter(&self, vcpu: &VcpuThread) {
        vcpu.in_guest.store(true, SeqCst);
        if self.closed.load(SeqCst) {
            vcpu.in_guest.store(false, SeqCst);
            let _guard = self.pause.lock();
            vcpu.in_guest.store(true, SeqCst);
        }
    }

    /// Call it after `KVM_RUN`.
    pub(crate) fn leave(&self, vcpu: &VcpuThread) {
        vcpu.in_guest.store(false, SeqCst);
    }

    pub(crate) fn vcpus(&self) -> usize {
        self.vcpus.len()
    }

    /// How many pauses have begun.
    pub(crate) fn pauses(&self) -> u64 {
        self.pauses.load(SeqCst)
    }

    /// The caller's own vCPU must be out of the guest.
    pub(crate) fn pause(&self) -> Paused<'_> {
        let guard = self.pause.lock();
        self.closed.store(true, SeqCst);
        let inside = || self.vcpus.iter().filter(|vcpu| vcpu.in_guest.load(SeqCst));
        for vcpu in inside() {
            Kick::LEAVE.send(vcpu.id.load(SeqCst));
        }
        while inside().next().is_some() {
            thread::yield_now();
        }
        self.pauses.fetch_add(1, SeqCst);
        Paused { closed: &self.closed, _guard: guard }
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.closed.store(false, SeqCst);
    }
}
