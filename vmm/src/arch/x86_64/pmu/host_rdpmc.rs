//! Whether this host's KVM leaves RDPMC to a PMU model.
//!
//! A model learns of the instruction from the #GP that KVM raises when it has no PMU. On AMD, the
//! KVM of Linux 6.1 keeps four counters even then, and reads 0 from them.

use std::sync::LazyLock;

use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE, kvm_regs};
use kvm_ioctls::VcpuExit;
use tprof_introspect::memory::PhysAddr;

use super::super::layout;
use super::super::long_mode::RFLAGS_FIXED;
use crate::arch::open_kvm;
use crate::error::Doing;
use crate::sys::ioctl::{Vm, run_until_exit};
use crate::{Error, Ram};

const ANSWERED: u16 = 0x80;
const FAULTED: u16 = 0x81;
/// Real-mode code, from address 0x100.
#[rustfmt::skip]
const CODE: [u8; 6] = [
    0x0f, 0x33,                      // rdpmc, with ECX 0
    0xe6, ANSWERED.to_le_bytes()[0], // out %al, $ANSWERED
    0xe6, FAULTED.to_le_bytes()[0],  // out %al, $FAULTED
];
const CODE_ADDRESS: u64 = 0x100;
/// The entry for #GP in the real-mode vector table, and the offset of the second `out`.
const HANDLER: (u64, [u8; 2]) = (13 * 4, 0x104_u16.to_le_bytes());

/// Whether KVM answers RDPMC itself, so that a model's counters would read as 0.
pub fn kvm_answers_rdpmc() -> bool {
    static ANSWER: LazyLock<bool> =
        LazyLock::new(|| !super::host_is_intel() && run_rdpmc().unwrap_or(false));
    *ANSWER
}

fn run_rdpmc() -> Result<bool, Error> {
    let vm = Vm::new(open_kvm()?.create_vm().doing("create a VM")?, Ram::new(layout::PAGE)?)?;
    vm.enable_if_present(KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE.into())
        .doing("turn KVM's PMU off")?;
    for (address, bytes) in [(CODE_ADDRESS, &CODE[..]), (HANDLER.0, &HANDLER.1)] {
        vm.ram().write(PhysAddr(address), bytes).expect("it is in the first page");
    }
    let mut vcpu = vm.create_vcpu(0).doing("create a vCPU")?;
    let mut sregs = vcpu.get_sregs().doing("read a vCPU's registers")?;
    (sregs.cs.base, sregs.cs.selector) = (0, 0);
    let (rip, rsp) = (CODE_ADDRESS, layout::PAGE);
    let regs = kvm_regs { rip, rsp, rflags: RFLAGS_FIXED, ..Default::default() };
    vcpu.set_sregs(&sregs).and_then(|()| vcpu.set_regs(&regs)).doing("set a vCPU's registers")?;
    run_until_exit(&mut vcpu, |exit| matches!(exit, VcpuExit::IoOut(ANSWERED, _)))
        .doing("run a vCPU")
}
