//! The state in which a Multiboot or PVH kernel starts: 32-bit protected mode, flat segments,
//! paging and interrupts off. PVH asks for more than Multiboot does, and for nothing that it
//! forbids.

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;

use crate::arch::x86_64::layout;
use crate::arch::x86_64::long_mode::{CODE_32_SELECTOR, CR0_PE, RFLAGS_FIXED, flat_segments};

/// It cannot be cleared.
const CR0_ET: u64 = 1 << 4;
const BUSY_32_BIT_TSS: u8 = 0xb;

/// The first instruction, and what it finds in the registers.
pub(crate) struct Start {
    pub address: u32,
    pub eax: u32,
    pub ebx: u32,
}

pub(super) fn enter(vcpu: &VcpuFd, start: &Start) -> Result<(), kvm_ioctls::Error> {
    let mut sregs = flat_segments(vcpu)?;
    sregs.cs = kvm_segment { selector: CODE_32_SELECTOR, l: 0, db: 1, ..sregs.cs };
    sregs.tr =
        kvm_segment { limit: 0x67, type_: BUSY_32_BIT_TSS, present: 1, ..Default::default() };
    (sregs.cr0, sregs.cr4, sregs.efer) = (CR0_PE | CR0_ET, 0, 0);
    vcpu.set_sregs(&sregs)?;
    vcpu.set_regs(&kvm_regs {
        rip: start.address.into(),
        rax: start.eax.into(),
        rbx: start.ebx.into(),
        // Neither protocol promises a stack, but kernels have come to rely on their loader's.
        rsp: layout::STACK_TOP,
        rflags: RFLAGS_FIXED,
        ..Default::default()
    })
}
