//! Calibrates the host's perf samples of an x86 guest.

use std::io;
use std::sync::LazyLock;

use kvm_bindings::{kvm_regs, kvm_segment};
use kvm_ioctls::VcpuFd;
use tprof_introspect::memory::PhysAddr;

use super::layout;
use super::long_mode::{CR0_PE, RFLAGS_FIXED, flat_segments};
use crate::arch::open_kvm;
use crate::calibration::{ITERATIONS, sample_guest};
use crate::error::Doing;
use crate::sys::ioctl::Vm;
use crate::{Error, Ram};

/// Interrupts are on, and ring 3 may use ports.
const RFLAGS: u64 = RFLAGS_FIXED | 1 << 9 | 3 << 12;
/// A stale mode is right by chance if the thread was preempted since the last change of mode.
const MODE_CHANGES: usize = 8;

/// Whether [`HostSample::is_user`](tprof_sys::HostSample::is_user) is reliable. Before Linux
/// 6.7, KVM gives perf the mode that the vCPU had when its thread was last preempted.
pub fn ring_tells_mode() -> bool {
    static ANSWER: LazyLock<bool> = LazyLock::new(|| follows_mode_changes().unwrap_or(false));
    *ANSWER
}

/// KVM tells perf which interrupts came from the guest, so no address is needed for that.
pub(crate) fn guest_interrupt_pc() -> io::Result<Option<u64>> {
    Ok(None)
}

fn follows_mode_changes() -> Result<bool, Error> {
    let (_vm, mut vcpu) = spinning_guest()?;
    for is_user in [false, true].into_iter().cycle().take(MODE_CHANGES) {
        enter_ring(&vcpu, if is_user { 3 } else { 0 }).doing("set a vCPU's mode")?;
        let samples = sample_guest(&mut vcpu, 1, |sample| sample.guest_ip.is_some())?;
        if samples.iter().any(|sample| sample.is_user != is_user) {
            return Ok(false);
        }
    }
    Ok(true)
}

fn spinning_guest() -> Result<(Vm, VcpuFd), Error> {
    let code: [&[u8]; 6] = [
        &[0xb9], // 1: mov $TURNS, %ecx
        &ITERATIONS.to_le_bytes(),
        &[0x49],       // 2: dec %ecx
        &[0x75, 0xfd], //    jnz 2b
        &[0xe6, 0x80], //    out %al, $0x80
        &[0xeb, 0xf4], //    jmp 1b
    ];
    let vm = Vm::new(open_kvm()?.create_vm().doing("create a VM")?, Ram::new(layout::PAGE)?)?;
    vm.ram().write(PhysAddr(0), &code.concat()).expect("the code fits a page");
    vm.set_tss_address(layout::KVM_TSS).doing("place KVM's TSS")?;
    let vcpu = vm.create_vcpu(0).doing("create a vCPU")?;
    let registers = kvm_regs { rflags: RFLAGS, ..Default::default() };
    vcpu.set_regs(&registers).doing("set a vCPU's registers")?;
    Ok((vm, vcpu))
}

/// Puts `vcpu` in 32-bit protected mode without paging, at privilege level `dpl`.
fn enter_ring(vcpu: &VcpuFd, dpl: u8) -> Result<(), kvm_ioctls::Error> {
    let mut sregs = flat_segments(vcpu)?;
    for segment in [&mut sregs.cs, &mut sregs.ss] {
        let selector = segment.selector | u16::from(dpl);
        *segment = kvm_segment { selector, dpl, db: 1, l: 0, ..*segment };
    }
    sregs.cr0 = CR0_PE;
    vcpu.set_sregs(&sregs)
}
