//! Runs the instructions that most functions start with, so that a trap on one costs no step.
//!
//! None of them changes a flag. Whatever might fault is left to the CPU.

use iced_x86::{Code, OpKind, Register};
use kvm_bindings::kvm_regs;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use super::instruction::{Instruction, Kind};
use crate::Cpu;

/// Runs the next instruction of `cpu`. `None` if it is not one of those, and nothing has changed.
pub(super) fn run(cpu: &mut Cpu) -> Option<()> {
    if cpu.bitness() != 64 || cpu.is_user() {
        return None;
    }
    let ip = cpu.ip();
    let instruction = Instruction::at(cpu, ip);
    let it = instruction.decoded();
    let mut next = it.next_ip();
    match it.code() {
        _ if matches!(instruction.kind(), Kind::Nop | Kind::Endbr) => {}
        // KVM would skip the trap's `out` if RIP stayed on it.
        _ if it.near_branch_target() == ip.0 => return None,
        Code::Push_r64 => push(operand(it, 0, cpu)?, cpu)?,
        Code::Jmp_rel32_64 => next = it.near_branch_target(),
        Code::Call_rel32_64 => {
            push(std::mem::replace(&mut next, it.near_branch_target()), cpu)?;
        }
        Code::Mov_r64_rm64 | Code::Mov_rm64_r64 | Code::Mov_r32_rm32 | Code::Mov_rm32_r32 => {
            let (value, target) = (operand(it, 1, cpu)?, it.op0_register());
            let mask = if target.is_gpr32() { u32::MAX.into() } else { u64::MAX };
            *general(cpu.regs_mut(), target)? = value & mask;
        }
        _ => return None,
    }
    cpu.regs_mut().rip = next;
    Some(())
}

fn push(value: u64, cpu: &mut Cpu) -> Option<()> {
    let top = cpu.sp() + 8u64.wrapping_neg();
    cpu.write(top, &value.to_le_bytes())?;
    cpu.regs_mut().rsp = top.0;
    Some(())
}

/// The value of a general register, or of a word in the upper half of the address space. The lower
/// half may be a user's, which the kernel could be forbidden to read.
fn operand(it: &iced_x86::Instruction, index: u32, cpu: &mut Cpu) -> Option<u64> {
    let (mut regs, gs) = (cpu.state().regs, cpu.state().sregs.gs.base);
    let mut value_of = |register| match register {
        Register::GS => Some(gs),
        Register::DS | Register::SS => Some(0),
        _ => general(&mut regs, register).copied(),
    };
    if it.op_kind(index) == OpKind::Register {
        return value_of(it.op_register(index));
    }
    let address = it.virtual_address(index, 0, |register, _, _| value_of(register))?;
    let size = it.memory_size().size();
    if address.cast_signed() >= 0 || !address.is_multiple_of(size as u64) {
        return None;
    }
    let mut word = [0; 8];
    cpu.memory().read(VirtAddr(address), word.get_mut(..size)?)?;
    Some(u64::from_le_bytes(word))
}

fn general(regs: &mut kvm_regs, register: Register) -> Option<&mut u64> {
    Some(match register.full_register() {
        Register::RAX => &mut regs.rax,
        Register::RBX => &mut regs.rbx,
        Register::RCX => &mut regs.rcx,
        Register::RDX => &mut regs.rdx,
        Register::RSI => &mut regs.rsi,
        Register::RDI => &mut regs.rdi,
        Register::RBP => &mut regs.rbp,
        Register::RSP => &mut regs.rsp,
        Register::R8 => &mut regs.r8,
        Register::R9 => &mut regs.r9,
        Register::R10 => &mut regs.r10,
        Register::R11 => &mut regs.r11,
        Register::R12 => &mut regs.r12,
        Register::R13 => &mut regs.r13,
        Register::R14 => &mut regs.r14,
        Register::R15 => &mut regs.r15,
        _ => return None,
    })
}
