//! The KVM calls that kvm-ioctls leaves unsafe or leaves out.

use std::fs::File;
use std::io;
use std::ops::Deref;
use std::os::fd::FromRawFd;

use kvm_bindings::{KVMIO, kvm_enable_cap, kvm_userspace_memory_region};
use kvm_ioctls::{VcpuExit, VcpuFd, VmFd};
use parking_lot::{Mutex, MutexGuard};
use vm_memory::{GuestMemoryBackend, GuestMemoryRegion};
use vmm_sys_util::{ioctl::ioctl, ioctl_io_nr};
#[cfg(target_arch = "x86_64")]
use vmm_sys_util::{ioctl::ioctl_with_ptr, ioctl_iow_nr};

use crate::error::Doing;
use crate::{Error, Ram};

#[cfg(target_arch = "x86_64")]
ioctl_io_nr!(KVM_REINJECT_CONTROL, KVMIO, 0x71);
#[cfg(target_arch = "x86_64")]
ioctl_iow_nr!(KVM_SET_SIGNAL_MASK, KVMIO, 0x8b, u32);
#[cfg(target_arch = "x86_64")]
ioctl_iow_nr!(KVM_SET_PMU_EVENT_FILTER, KVMIO, 0xb2, [u32; 8]);
ioctl_io_nr!(KVM_GET_STATS_FD, KVMIO, 0xce);

fn check(result: i32) -> io::Result<()> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(()) }
}

/// Says whether a vCPU takes every signal while it runs, or only those that its thread does.
#[cfg(target_arch = "x86_64")]
pub(super) fn unblock_signals_in_guest(vcpu: std::os::fd::RawFd, unblock: bool) -> io::Result<()> {
    // struct kvm_signal_mask: the set's length in bytes, and an empty set.
    let empty: [u32; 3] = [8, 0, 0];
    let mask = if unblock { empty.as_ptr() } else { std::ptr::null() };
    // SAFETY: the kernel reads those 12 bytes, or for a null pointer nothing.
    check(unsafe { ioctl_with_ptr(&vcpu, KVM_SET_SIGNAL_MASK(), mask) })
}

/// Sets a vCPU's XSAVE area.
#[cfg(target_arch = "x86_64")]
pub(crate) fn set_xsave(vcpu: &VcpuFd, area: &kvm_bindings::kvm_xsave) -> io::Result<()> {
    // SAFETY: KVM reads more than a `kvm_xsave` only for states that a process must ask for with
    // arch_prctl, which we never do.
    Ok(unsafe { vcpu.set_xsave(area) }?)
}

/// Runs a guest of our own until it exits, whatever signals come, and gives `read` the exit.
pub(crate) fn run_until_exit<T>(
    vcpu: &mut VcpuFd,
    read: impl FnOnce(VcpuExit<'_>) -> T,
) -> io::Result<T> {
    loop {
        match vcpu.run() {
            Err(error) if error.errno() == libc::EINTR => {}
            exit => return Ok(read(exit?)),
        }
    }
}

/// The file in which KVM shows a vCPU's statistics.
pub(crate) fn statistics_file(vcpu: &VcpuFd) -> io::Result<File> {
    // SAFETY: the call takes no argument.
    let fd = unsafe { ioctl(vcpu, KVM_GET_STATS_FD()) };
    // SAFETY: the descriptor is new, and nobody else owns it.
    check(fd).map(|()| unsafe { File::from_raw_fd(fd) })
}

/// A VM together with the RAM that KVM was told about.
#[derive(Debug)]
pub(crate) struct Vm {
    fd: VmFd,
    ram: Ram,
    irqs: Mutex<()>,
}

impl Vm {
    pub(crate) fn new(fd: VmFd, ram: Ram) -> Result<Self, Error> {
        let this = Self { fd, ram, irqs: Mutex::default() };
        this.set_banks(true).doing("give the guest its memory").map(|()| this)
    }

    fn set_banks(&self, are_present: bool) -> Result<(), kvm_ioctls::Error> {
        for (slot, bank) in (0..).zip(self.ram.mmap().iter()) {
            let region = kvm_userspace_memory_region {
                slot,
                flags: 0,
                guest_phys_addr: bank.start_addr().0,
                memory_size: if are_present { bank.len() } else { 0 },
                userspace_addr: bank.as_ptr() as u64,
            };
            // SAFETY: the banks are disjoint mappings. They outlive the guest, because this value
            // and each `Cpu` hold a clone of `ram`.
            unsafe { self.fd.set_user_memory_region(region) }?;
        }
        Ok(())
    }

    pub(crate) fn ram(&self) -> &Ram {
        &self.ram
    }

    pub(crate) fn has(&self, capability: u32) -> bool {
        self.fd.check_extension_raw(capability.into()) > 0
    }

    pub(crate) fn enable_if_present(
        &self,
        cap: u32,
        argument: u64,
    ) -> Result<(), kvm_ioctls::Error> {
        let request = kvm_enable_cap { cap, args: [argument, 0, 0, 0], ..Default::default() };
        if self.has(cap) { self.fd.enable_cap(&request) } else { Ok(()) }
    }

    /// No device of ours interrupts while the guard lives.
    pub(crate) fn hold_irqs(&self) -> MutexGuard<'_, ()> {
        self.irqs.lock()
    }

    /// Sends an edge. Unlike an irqfd's, it has arrived when this returns.
    pub(crate) fn pulse_irq(&self, irq: u32) -> io::Result<()> {
        let _guard = self.hold_irqs();
        [true, false].into_iter().try_for_each(|level| Ok(self.fd.set_irq_line(irq, level)?))
    }
}

#[cfg(target_arch = "x86_64")]
impl Vm {
    /// Makes KVM forget its copies of the guest's page tables. No vCPU may be running.
    pub(crate) fn drop_shadow_tables(&self) -> Result<(), kvm_ioctls::Error> {
        self.set_banks(false).and_then(|()| self.set_banks(true))
    }

    /// Sends a message-signalled interrupt, which has likewise arrived when this returns.
    pub(crate) fn send_msi(&self, message: kvm_bindings::kvm_msi) -> io::Result<()> {
        let _guard = self.hold_irqs();
        Ok(self.fd.signal_msi(message).map(drop)?)
    }

    /// Lets the guest's PMU count only these events and fixed counters.
    pub(crate) fn allow_pmu_events(&self, events: &[u64], fixed_counters: u32) -> io::Result<()> {
        let count = u32::try_from(events.len()).map_err(io::Error::other)?;
        // action (allow), nevents, fixed_counter_bitmap, flags, pad[4]; then the events.
        let header = [u64::from(count) << 32, fixed_counters.into(), 0, 0];
        let filter = [&header, events].concat();
        // SAFETY: the kernel reads the header and `count` events, which is all of `filter`.
        check(unsafe { ioctl_with_ptr(&self.fd, KVM_SET_PMU_EVENT_FILTER(), filter.as_ptr()) })
    }

    fn irqchip(&self, chip_id: u32) -> io::Result<kvm_bindings::kvm_irqchip> {
        let mut chip = kvm_bindings::kvm_irqchip { chip_id, ..Default::default() };
        self.fd.get_irqchip(&mut chip)?;
        Ok(chip)
    }

    /// The state of the first PIC.
    pub(crate) fn pic(&self) -> io::Result<kvm_bindings::kvm_pic_state> {
        let chip = self.irqchip(kvm_bindings::KVM_IRQCHIP_PIC_MASTER)?.chip;
        // SAFETY: all of the union is initialized, and its members are plain integers.
        Ok(unsafe { chip.pic })
    }

    pub(crate) fn set_pic(&self, state: kvm_bindings::kvm_pic_state) -> io::Result<()> {
        let chip_id = kvm_bindings::KVM_IRQCHIP_PIC_MASTER;
        let mut chip = kvm_bindings::kvm_irqchip { chip_id, ..Default::default() };
        chip.chip.pic = state;
        Ok(self.fd.set_irqchip(&chip)?)
    }

    /// The I/O APIC's redirection entry for `pin`.
    pub(crate) fn ioapic_entry(&self, pin: u8) -> io::Result<u64> {
        let chip = self.irqchip(kvm_bindings::KVM_IRQCHIP_IOAPIC)?.chip;
        // SAFETY: as in `pic`.
        Ok(unsafe { chip.ioapic.redirtbl[usize::from(pin)].bits })
    }

    /// By default the PIT waits for each tick to be acknowledged, so one lost tick would stop it.
    pub(crate) fn disable_pit_reinjection(&self) -> io::Result<()> {
        let control = kvm_bindings::kvm_reinject_control::default();
        // SAFETY: the kernel reads one `kvm_reinject_control`.
        check(unsafe { ioctl_with_ptr(&self.fd, KVM_REINJECT_CONTROL(), &raw const control) })
    }
}

impl Deref for Vm {
    type Target = VmFd;

    fn deref(&self) -> &VmFd {
        &self.fd
    }
}
