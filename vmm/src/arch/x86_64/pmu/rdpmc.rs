//! RDPMC, which KVM never passes to user space.
//!
//! With its own PMU off, KVM answers the instruction with #GP. So we put a trap on the first byte
//! of the guest's #GP handler, which the IDT names without any symbol. If the fault was an RDPMC
//! that hardware would have run, we load the result and take the exception's frame off the stack,
//! and the guest has seen nothing. That covers user mode and code that is loaded later, too.
//!
//! The frame is undone by setting registers, not with an IRET, which would unblock NMIs inside the
//! guest's overflow handler. Formats are those of the Intel SDM, volume 3, "Exception and Interrupt
//! Handling in 64-bit Mode".

use kvm_bindings::kvm_segment;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use crate::Cpu;
use crate::arch::x86_64::cpu::RFLAGS_RF;
use crate::arch::x86_64::idt::{GATE_PRESENT, GENERAL_PROTECTION, Idt};
use crate::arch::x86_64::layout::{FALLBACK_HANDLER, port};
use crate::arch::x86_64::long_mode::CODE_SELECTOR;

const RDPMC: [u8; 2] = [0x0f, 0x33];
const GP_VECTOR: usize = GENERAL_PROTECTION as usize;
const INTERRUPT_GATE: u64 = 0xe << 40;
const CR4_PCE: u64 = 1 << 8;
const SELECTS_LDT: u16 = 1 << 2;

/// What is at [`FALLBACK_HANDLER`]: `out %al, $TRAP`.
pub(crate) const FALLBACK_CODE: [u8; 2] = [0xe6, port::TRAP.to_le_bytes()[0]];

/// An IDT whose only gate leads #GP to [`FALLBACK_HANDLER`].
pub(crate) fn fallback_idt() -> [[u64; 2]; GP_VECTOR + 1] {
    let offset = FALLBACK_HANDLER.0 & 0xffff | FALLBACK_HANDLER.0 >> 16 << 48;
    let mut idt = [[0; 2]; GP_VECTOR + 1];
    idt[GP_VECTOR][0] = offset | u64::from(CODE_SELECTOR) << 16 | INTERRUPT_GATE | GATE_PRESENT;
    idt
}

/// Where a #GP would go now.
pub(super) fn gp_handler(cpu: &mut Cpu) -> Option<VirtAddr> {
    if cpu.in_long_mode() { Idt::of(cpu).handler(cpu, GENERAL_PROTECTION) } else { None }
}

/// What the CPU pushes for a #GP.
#[derive(FromBytes, IntoBytes)]
#[repr(C)]
pub(super) struct Fault {
    error_code: u64,
    rip: u64,
    cs: [u16; 4],
    rflags: u64,
    rsp: u64,
    ss: [u16; 4],
}

impl Fault {
    /// The frame of a vCPU that is at its handler's first instruction.
    pub(super) fn on_stack(cpu: &mut Cpu) -> Option<Self> {
        let (mut fault, rsp) = (Self::new_zeroed(), VirtAddr(cpu.state().regs.rsp));
        cpu.memory().read(rsp, fault.as_mut_bytes()).map(|()| fault)
    }

    /// The counter's index, if the instruction was an RDPMC that its privilege allows.
    pub(super) fn permitted_rdpmc(&self, cpu: &mut Cpu) -> Option<u32> {
        let is_permitted = self.cs[0] & 3 == 0 || cpu.state().sregs.cr4 & CR4_PCE != 0;
        let opcode = cpu.memory().read_u16(VirtAddr(self.rip))?.to_le_bytes();
        let ecx = (cpu.state().regs.rcx & 0xffff_ffff).try_into().ok()?;
        (self.error_code == 0 && opcode == RDPMC && is_permitted).then_some(ecx)
    }

    /// Resumes after the RDPMC, as if it had read `value`.
    pub(super) fn complete_rdpmc(&self, cpu: &mut Cpu, value: u64) -> Option<()> {
        self.undo(cpu)?;
        cpu.skip(RDPMC.len() as u64);
        let regs = cpu.regs_mut();
        (regs.rax, regs.rdx) = (value & 0xffff_ffff, value >> 32);
        Some(())
    }

    /// Puts the vCPU back at the instruction that faulted.
    pub(super) fn undo(&self, cpu: &mut Cpu) -> Option<()> {
        if self.cs[0] != cpu.state().sregs.cs.selector {
            let (cs, ss) = (segment(cpu, self.cs[0])?, segment(cpu, self.ss[0])?);
            let sregs = cpu.sregs_mut();
            (sregs.cs, sregs.ss) = (cs, ss);
        }
        let regs = cpu.regs_mut();
        (regs.rip, regs.rsp, regs.rflags) = (self.rip, self.rsp, self.rflags & !RFLAGS_RF);
        Some(())
    }
}

/// What loading `selector` would put in a segment register.
fn segment(cpu: &mut Cpu, selector: u16) -> Option<kvm_segment> {
    let sregs = &cpu.state().sregs;
    let table = if selector & SELECTS_LDT == 0 { sregs.gdt.base } else { sregs.ldt.base };
    let descriptor = cpu.memory().read_u64(VirtAddr(table) + u64::from(selector & !7))?;
    Some(decode(selector, descriptor))
}

fn decode(selector: u16, descriptor: u64) -> kvm_segment {
    let field = |shift: u32, bits: u32| (descriptor >> shift).to_le_bytes()[0] & ((1 << bits) - 1);
    let [l0, l1, b0, b1, b2, _, _, b3] = descriptor.to_le_bytes();
    let limit = u32::from_le_bytes([l0, l1, field(48, 4), 0]);
    kvm_segment {
        base: u32::from_le_bytes([b0, b1, b2, b3]).into(),
        limit: if field(55, 1) == 1 { limit << 12 | 0xfff } else { limit },
        selector,
        // Loading a segment marks it as accessed.
        type_: field(40, 4) | 1,
        s: field(44, 1),
        dpl: field(45, 2),
        present: field(47, 1),
        avl: field(52, 1),
        l: field(53, 1),
        db: field(54, 1),
        g: field(55, 1),
        unusable: 1 - field(47, 1),
        padding: 0,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_flat_user_code_segment_is_decoded() {
        let it = decode(0x33, 0x00af_fa00_0000_ffff);
        assert_eq!((it.base, it.limit, it.type_), (0, u32::MAX, 0xb));
        assert_eq!((it.s, it.dpl, it.present, it.l, it.db, it.g), (1, 3, 1, 1, 0, 1));
    }
}
