//! A `KVM_RUN` that updates KVM's timers and does not enter the guest.

use std::io;
use std::os::fd::{AsRawFd, RawFd};

use tprof_sys::{Kick, Kickable};
use vmm_sys_util::signal::{block_signal, unblock_signal};

use super::ioctl::unblock_signals_in_guest;

/// While this lives, `KVM_RUN` goes once round its loop and returns without entering the guest.
///
/// `immediate_exit` would return before the loop, in which KVM turns an expired APIC timer into an
/// interrupt. So a kick is left pending that only `KVM_RUN` can see.
pub(crate) struct DryRun(RawFd);

impl DryRun {
    pub(crate) fn new(vcpu: &Kickable) -> io::Result<Self> {
        let this = Self(vcpu.as_raw_fd());
        block_signal(Kick::LEAVE.signal()).map_err(|it| io::Error::other(it.to_string()))?;
        Kick::LEAVE.send(rustix::thread::gettid().as_raw_pid());
        unblock_signals_in_guest(this.0, true).map(|()| this)
    }
}

impl Drop for DryRun {
    fn drop(&mut self) {
        let _ = unblock_signals_in_guest(self.0, false);
        let _ = unblock_signal(Kick::LEAVE.signal());
    }
}
