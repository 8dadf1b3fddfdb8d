//! The benchmarks' `unsafe`.

#![allow(unsafe_code)]

use std::io;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{GuestMemoryBackend, GuestMemoryMmap, GuestMemoryRegion};

pub fn register_memory(vm: &VmFd, memory: &'static GuestMemoryMmap) -> io::Result<()> {
    for (slot, bank) in (0..).zip(memory.iter()) {
        let region = kvm_userspace_memory_region {
            slot,
            flags: 0,
            guest_phys_addr: bank.start_addr().0,
            memory_size: bank.len(),
            userspace_addr: bank.as_ptr() as u64,
        };
        // SAFETY: the banks are disjoint mappings that are never unmapped.
        unsafe { vm.set_user_memory_region(region) }?;
    }
    Ok(())
}

/// Interrupts this process at a steady rate, with a signal whose handler does nothing.
pub fn tick_every(microseconds: i64) -> io::Result<()> {
    extern "C" fn nothing(_: i32, _: *mut libc::siginfo_t, _: *mut libc::c_void) {}
    vmm_sys_util::signal::register_signal_handler(libc::SIGALRM, nothing)?;
    let period = libc::timeval { tv_sec: 0, tv_usec: microseconds };
    let timer = libc::itimerval { it_interval: period, it_value: period };
    // SAFETY: the kernel reads one `itimerval`, and writes none.
    match unsafe { libc::setitimer(libc::ITIMER_REAL, &raw const timer, std::ptr::null_mut()) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
