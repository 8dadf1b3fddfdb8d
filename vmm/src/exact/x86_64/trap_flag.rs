//! Hides the trap flag from the guest.
//!
//! KVM steps a guest by setting TF in its real RFLAGS. A guest that got hold of a copy would take
//! a debug trap of its own once it had loaded that, so each copy is cleared. And SYSCALL and SYSRET
//! trap by the flag that they leave, not the one that they find, so they are made to leave it set.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use crate::Cpu;
use crate::arch::x86_64::cpu::{FMASK, RFLAGS_TF};
use crate::arch::x86_64::instruction::Kind;

/// What must be put back after a step.
#[derive(Clone, Copy)]
pub(super) enum Saved {
    None,
    Fmask(u64),
    R11,
}

/// Whether the guest is about to set the flag for itself. KVM would hide it, and lose it.
pub(super) fn is_wanted_by_guest(kind: Kind, cpu: &mut Cpu) -> bool {
    let flags = match kind {
        Kind::PopFlags => on_stack(cpu, 0),
        Kind::Iret(word) => on_stack(cpu, 2 * word),
        Kind::Sysret => cpu.state().regs.r11,
        _ => 0,
    };
    flags & RFLAGS_TF != 0
}

fn on_stack(cpu: &mut Cpu, offset: u64) -> u64 {
    let at = cpu.sp() + offset;
    cpu.memory().read_u16(at).map_or(0, u64::from)
}

/// Makes sure that the next instruction, of this `kind`, ends in a debug trap.
pub(super) fn prepare(kind: Kind, cpu: &mut Cpu) -> Saved {
    match kind {
        Kind::Syscall => cpu.read_msr(FMASK).map_or(Saved::None, |mask| {
            cpu.write_msr(FMASK, mask & !RFLAGS_TF);
            Saved::Fmask(mask)
        }),
        Kind::Sysret => {
            cpu.regs_mut().r11 |= RFLAGS_TF;
            Saved::R11
        }
        _ => Saved::None,
    }
}

impl Saved {
    /// Call it whether or not the instruction has run.
    pub(super) fn restore(self, cpu: &mut Cpu) {
        match self {
            Self::None => {}
            Self::Fmask(mask) => _ = cpu.write_msr(FMASK, mask),
            Self::R11 => cpu.regs_mut().r11 &= !RFLAGS_TF,
        }
    }
}

/// Clears the copy that an instruction of this `kind` has just made.
pub(super) fn clear_after(kind: Kind, cpu: &mut Cpu) {
    match kind {
        Kind::PushFlags => clear_on_stack(cpu, 0),
        Kind::Syscall => cpu.regs_mut().r11 &= !RFLAGS_TF,
        _ => {}
    }
}

/// Clears the copy in the frame of the handler that the vCPU has just entered. The frame holds one
/// of `returns`, which tells whether an error code lies on top of it; that one is the result.
pub(super) fn clear_in_frame(cpu: &mut Cpu, returns: [VirtAddr; 2]) -> Option<VirtAddr> {
    let (sp, word) = (cpu.sp(), if cpu.in_long_mode() { 8 } else { 4 });
    let memory = cpu.memory();
    let read =
        |at| if word == 8 { memory.read_u64(at) } else { memory.read_u32(at).map(u64::from) };
    let (offset, to) = [0, word].into_iter().find_map(|offset| {
        read(sp + offset).map(VirtAddr).filter(|it| returns.contains(it)).map(|it| (offset, it))
    })?;
    clear_on_stack(cpu, offset + 2 * word);
    Some(to)
}

fn clear_on_stack(cpu: &mut Cpu, offset: u64) {
    let (at, flags) = (cpu.sp() + offset, on_stack(cpu, offset) & !RFLAGS_TF);
    cpu.write(at, &flags.to_le_bytes()[..2]);
}
