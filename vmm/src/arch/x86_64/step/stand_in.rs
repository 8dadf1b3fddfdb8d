//! The two instructions that we run ourselves, because a host would run the next one in the same
//! step: STI on the emulated host, and IRET on a KVM that interprets ring 0.

use kvm_bindings::{KVM_VCPUEVENT_VALID_NMI_PENDING, KVM_VCPUEVENT_VALID_SMM};
use tprof_introspect::memory::VirtualMemory;
use zerocopy::IntoBytes;

use super::super::cpu::{RFLAGS_IF, RFLAGS_RF};
use super::super::has_hardware_virtualization;
use super::super::instruction::{Instruction, Kind};
use crate::Cpu;

const CANNOT_LEAVE_RING_0: &str =
    "this KVM steps only a 64-bit IRET to ring 0; use --accel emulated";

/// Runs `instruction` if it is one of the two, and says whether it did.
pub(super) fn run(instruction: &Instruction, cpu: &mut Cpu) -> Result<bool, &'static str> {
    let is_sti = instruction.kind() == Kind::Sti && cpu.state().regs.rflags & RFLAGS_IF == 0;
    let is_iret = matches!(instruction.kind(), Kind::Iret(_)) && !has_hardware_virtualization();
    if !(is_sti || is_iret) || cpu.is_user() {
        return Ok(false);
    }
    if is_sti {
        cpu.regs_mut().rflags |= RFLAGS_IF;
        cpu.skip(instruction.len());
        return Ok(true);
    }
    if instruction.kind() != Kind::Iret(8) {
        return Err(CANNOT_LEAVE_RING_0);
    }
    iret(cpu).map(|()| true).ok_or(CANNOT_LEAVE_RING_0)
}

/// Whether an NMI would be taken before the next instruction. Then that must be left to KVM.
pub(super) fn is_nmi_due(cpu: &Cpu) -> bool {
    let events = cpu.fd.get_vcpu_events();
    events.is_ok_and(|it| it.nmi.injected != 0 || it.nmi.pending != 0 && it.nmi.masked == 0)
}

fn iret(cpu: &mut Cpu) -> Option<()> {
    let (mut frame, sp) = ([0u64; 5], cpu.sp());
    cpu.memory().read(sp, frame.as_mut_bytes())?;
    let [rip, cs, rflags, rsp, _] = frame;
    (cs & 0xffff == u64::from(cpu.state().sregs.cs.selector)).then_some(())?;
    let regs = cpu.regs_mut();
    (regs.rip, regs.rflags, regs.rsp) = (rip, rflags & !RFLAGS_RF, rsp);

    // IRET lets NMIs in again. One that is sent meanwhile must not be written over.
    let mut events = cpu.fd.get_vcpu_events().ok()?;
    if std::mem::take(&mut events.nmi.masked) != 0 {
        events.flags &= !(KVM_VCPUEVENT_VALID_NMI_PENDING | KVM_VCPUEVENT_VALID_SMM);
        cpu.fd.set_vcpu_events(&events).ok()?;
    }
    Some(())
}
