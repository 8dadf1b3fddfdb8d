//! Lets one vCPU's thread keep all the others out of the guest for a moment.
//!
//! A thread says that it is entering before it looks for a pause, and a pauser says so before it
//! looks for threads that have entered. So one of them always sees the other, and entering takes no
//! lock unless there is a pause.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::thread;

use tprof_sys::Kick;

use crate::control::VcpuStatus;

#[derive(Default)]
pub(crate) struct Turnstile {
    closed: AtomicBool,
    /// Held for the length of a pause.
    pause: Mutex<()>,
}

/// No vCPU but the holder's is in the guest.
pub(crate) struct Paused<'a> {
    closed: &'a AtomicBool,
    _turn: MutexGuard<'a, ()>,
}

impl Turnstile {
    /// Waits out any pause. Clear `vcpu.in_guest` after leaving the guest.
    pub(crate) fn enter(&self, vcpu: &VcpuStatus) {
        vcpu.in_guest.store(true, SeqCst);
        if self.closed.load(SeqCst) {
            vcpu.in_guest.store(false, SeqCst);
            let _turn = self.pause.lock();
            vcpu.in_guest.store(true, SeqCst);
        }
    }

    /// The caller's own vCPU must be out of the guest.
    pub(crate) fn pause(&self, vcpus: &[VcpuStatus]) -> Paused<'_> {
        let turn = self.pause.lock().unwrap_or_else(PoisonError::into_inner);
        self.closed.store(true, SeqCst);
        let inside = || vcpus.iter().filter(|vcpu| vcpu.in_guest.load(SeqCst));
        inside().for_each(|vcpu| Kick::LEAVE.send(vcpu.thread.load(SeqCst)));
        while inside().next().is_some() {
            thread::yield_now();
        }
        Paused { closed: &self.closed, _turn: turn }
    }
}

impl Drop for Paused<'_> {
    fn drop(&mut self) {
        self.closed.store(false, SeqCst);
    }
}
