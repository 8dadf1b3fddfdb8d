//! The instructions that we run ourselves, because some host does not step them.
//!
//! The emulated host runs the next instruction in the same step as STI or PAUSE. A KVM that
//! interprets ring 0 does so after IRET, and after a stepped HLT it halts at some later moment.
//! Before Linux 6.12, KVM does so after a WRMSR that takes its fast path.

use kvm_bindings::{KVM_VCPUEVENT_VALID_NMI_PENDING, KVM_VCPUEVENT_VALID_SMM};
use tprof_introspect::memory::VirtualMemory;
use zerocopy::IntoBytes;

use crate::Cpu;
use crate::arch::x86_64::cpu::{RFLAGS_IF, RFLAGS_RF};
use crate::arch::x86_64::has_hardware_virtualization;
use crate::arch::x86_64::instruction::{Instruction, Kind};
use crate::arch::x86_64::trap::is_trap;
use crate::exact::InterruptGate;

const CANNOT_LEAVE_RING_0: &str =
    "this KVM steps only a 64-bit IRET to ring 0; use --accel emulated";
/// IA32_TSC_DEADLINE and the x2APIC's ICR.
const FAST_PATH_MSRS: [u32; 2] = [0x6e0, 0x830];

/// Runs `instruction` if it is one of those, and says whether it did. An interrupt that is due, or
/// a trap on it, must come first, so then it is left to KVM. `gate` is `Some` if it is open.
pub(super) fn run(
    instruction: &Instruction,
    gate: Option<&InterruptGate>,
    cpu: &mut Cpu,
) -> Result<bool, &'static str> {
    let (kind, takes_interrupts) = (instruction.kind(), cpu.state().regs.rflags & RFLAGS_IF != 0);
    let is_overflow_due = takes_interrupts && gate.is_some_and(InterruptGate::expects_overflow);
    let is_ours = match kind {
        Kind::Pause => !is_overflow_due,
        _ if cpu.is_user() => false,
        Kind::Halt => true,
        Kind::Sti => !takes_interrupts,
        Kind::Iret(_) => !has_hardware_virtualization(),
        Kind::WriteMsr => !is_overflow_due && fast_path_msr(cpu).is_some(),
        _ => false,
    };
    if !is_ours || gate.is_some_and(|it| it.is_halted() || is_nmi_due(cpu)) {
        return Ok(false);
    }
    let ip = cpu.ip();
    if cpu.translate(ip).is_some_and(|physical| is_trap(&cpu.ram, physical)) {
        return Ok(false);
    }
    match kind {
        Kind::Iret(8) => return iret(cpu).map(|()| true).ok_or(CANNOT_LEAVE_RING_0),
        Kind::Iret(_) => return Err(CANNOT_LEAVE_RING_0),
        // KVM raises the fault for a value that it refuses.
        Kind::WriteMsr if write_msr(cpu).is_none() => return Ok(false),
        Kind::Sti => cpu.regs_mut().rflags |= RFLAGS_IF,
        _ => {}
    }
    cpu.skip(instruction.len());
    Ok(true)
}

fn is_nmi_due(cpu: &Cpu) -> bool {
    let events = cpu.fd.get_vcpu_events();
    events.is_ok_and(|it| it.nmi.injected != 0 || it.nmi.pending != 0 && it.nmi.masked == 0)
}

fn fast_path_msr(cpu: &mut Cpu) -> Option<u32> {
    let ecx = cpu.state().regs.rcx & 0xffff_ffff;
    FAST_PATH_MSRS.into_iter().find(|&msr| u64::from(msr) == ecx)
}

fn write_msr(cpu: &mut Cpu) -> Option<()> {
    let (msr, regs) = (fast_path_msr(cpu)?, cpu.state().regs);
    cpu.write_msr(msr, regs.rdx << 32 | regs.rax & 0xffff_ffff)
}

fn iret(cpu: &mut Cpu) -> Option<()> {
    let (mut frame, sp) = ([0u64; 5], cpu.sp());
    cpu.memory().read(sp, frame.as_mut_bytes())?;
    let [rip, cs, rflags, rsp, _] = frame;
    if cs & 0xffff != u64::from(cpu.state().sregs.cs.selector) {
        return None;
    }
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
