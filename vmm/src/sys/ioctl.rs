//! The KVM calls that kvm-ioctls leaves unsafe or leaves out.

use std::ops::Deref;

use kvm_bindings::kvm_userspace_memory_region;
use kvm_ioctls::VmFd;
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};

use crate::error::Doing;
use crate::{Error, Ram};

/// A VM together with the RAM that KVM was told about.
#[derive(Debug)]
pub(crate) struct Vm {
    fd: VmFd,
    ram: Ram,
}

impl Vm {
    pub(crate) fn new(fd: VmFd, ram: Ram) -> Result<Self, Error> {
        for (slot, bank) in (0..).zip(ram.mmap().iter()) {
            // SAFETY: the range is one whole mapping, and the advice does not change its content.
            // A host without huge pages refuses it, and is only slower.
            unsafe { libc::madvise(bank.as_ptr().cast(), bank.size(), libc::MADV_HUGEPAGE) };
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: bank.start_addr().0,
                memory_size: bank.len(),
                userspace_addr: bank.as_ptr() as u64,
            };
            // SAFETY: the banks are disjoint mappings. They outlive the guest, because this value
            // and each `Cpu` hold a clone of `ram`.
            unsafe { fd.set_user_memory_region(region) }.doing("give the guest its memory")?;
        }
        Ok(Self { fd, ram })
    }

    pub(crate) fn ram(&self) -> &Ram {
        &self.ram
    }
}

impl Deref for Vm {
    type Target = VmFd;

    fn deref(&self) -> &VmFd {
        &self.fd
    }
}
