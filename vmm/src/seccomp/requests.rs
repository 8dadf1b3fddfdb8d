//! The numbers of the ioctls that a running machine makes, which kvm-ioctls does not export.

use std::ffi::c_ulong;

use kvm_bindings::{KVMIO, kvm_guest_debug, kvm_irq_level, kvm_mp_state};
use perf_event_open_sys::bindings as perf;
use vmm_sys_util::ioctl::{_IOC_NONE, _IOC_READ, _IOC_WRITE, ioctl_expr};

/// The bits of a request that name its driver.
pub(super) const DRIVER: u32 = 0xff00;
pub(super) const KVM_DRIVER: u32 = KVMIO << 8;

pub(super) const KVM_RUN: c_ulong = kvm::<()>(_IOC_NONE, 0x80);
pub(super) const KVM_IRQ_LINE: c_ulong = kvm::<kvm_irq_level>(_IOC_WRITE, 0x61);

#[cfg(target_arch = "x86_64")]
pub(super) const KVM_SET_USER_MEMORY_REGION: c_ulong =
    kvm::<kvm_bindings::kvm_userspace_memory_region>(_IOC_WRITE, 0x46);

#[cfg(target_arch = "x86_64")]
pub(super) const KVM_SIGNAL_MSI: c_ulong = kvm::<kvm_bindings::kvm_msi>(_IOC_WRITE, 0xa5);

pub(super) const PERF: [u32; 3] = [perf::PERIOD, perf::ENABLE, perf::DISABLE];

pub(super) const ANY_VCPU: [c_ulong; 2] = [
    kvm::<kvm_guest_debug>(_IOC_WRITE, 0x9b), // KVM_SET_GUEST_DEBUG
    kvm::<kvm_mp_state>(_IOC_READ, 0x98),     // KVM_GET_MP_STATE
];

#[cfg(target_arch = "x86_64")]
pub(super) const THIS_VCPU: [c_ulong; 17] = {
    use kvm_bindings::{
        kvm_debugregs, kvm_irqchip, kvm_lapic_state, kvm_msrs, kvm_regs, kvm_sregs,
        kvm_vcpu_events, kvm_xcrs, kvm_xsave,
    };
    [
        kvm::<kvm_msrs>(_IOC_READ | _IOC_WRITE, 0x88), // KVM_GET_MSRS
        kvm::<kvm_msrs>(_IOC_WRITE, 0x89),             // KVM_SET_MSRS
        kvm::<kvm_regs>(_IOC_WRITE, 0x82),             // KVM_SET_REGS
        kvm::<kvm_sregs>(_IOC_WRITE, 0x84),            // KVM_SET_SREGS
        kvm::<u32>(_IOC_WRITE, 0x8b),                  // KVM_SET_SIGNAL_MASK
        kvm::<kvm_lapic_state>(_IOC_READ, 0x8e),       // KVM_GET_LAPIC
        kvm::<kvm_lapic_state>(_IOC_WRITE, 0x8f),      // KVM_SET_LAPIC
        kvm::<kvm_mp_state>(_IOC_WRITE, 0x99),         // KVM_SET_MP_STATE
        kvm::<()>(_IOC_NONE, 0x9a),                    // KVM_NMI
        kvm::<kvm_vcpu_events>(_IOC_READ, 0x9f),       // KVM_GET_VCPU_EVENTS
        kvm::<kvm_vcpu_events>(_IOC_WRITE, 0xa0),      // KVM_SET_VCPU_EVENTS
        kvm::<kvm_debugregs>(_IOC_READ, 0xa1),         // KVM_GET_DEBUGREGS
        kvm::<kvm_xsave>(_IOC_READ, 0xa4),             // KVM_GET_XSAVE
        kvm::<kvm_xsave>(_IOC_WRITE, 0xa5),            // KVM_SET_XSAVE
        kvm::<kvm_xcrs>(_IOC_READ, 0xa6),              // KVM_GET_XCRS
        kvm::<kvm_irqchip>(_IOC_READ | _IOC_WRITE, 0x62), // KVM_GET_IRQCHIP
        kvm::<kvm_irqchip>(_IOC_READ, 0x63),           // KVM_SET_IRQCHIP
    ]
};

#[cfg(target_arch = "aarch64")]
pub(super) const THIS_VCPU: [c_ulong; 3] = [
    kvm::<kvm_bindings::kvm_one_reg>(_IOC_WRITE, 0xab), // KVM_GET_ONE_REG
    kvm::<kvm_bindings::kvm_one_reg>(_IOC_WRITE, 0xac), // KVM_SET_ONE_REG
    kvm::<()>(_IOC_NONE, 0x03),                         // KVM_CHECK_EXTENSION
];

/// The request `number` of `<linux/kvm.h>`, whose argument is a `T`.
#[expect(clippy::cast_possible_truncation, reason = "no argument is over a few kB")]
const fn kvm<T>(direction: u32, number: u32) -> c_ulong {
    ioctl_expr(direction, KVMIO, number, size_of::<T>() as u32)
}
