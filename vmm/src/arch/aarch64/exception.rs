//! Makes a vCPU take an exception, as its CPU would have.
//!
//! While we ask for any debug exception, KVM hands us all of them, and it has no call that gives
//! one back. So the entry is carried out here, register by register (Arm ARM, "Exception entry" for
//! AArch64 and "Handling exceptions that are taken to an Exception level using AArch32").

use super::register::{Register, pstate};
use crate::Cpu;

/// Exception classes. EL2 sees each debug exception as one from a lower level.
pub(super) mod class {
    pub(crate) const UNKNOWN: u32 = 0x00;
    pub(crate) const BREAKPOINT: u32 = 0x30;
    pub(crate) const STEP: u32 = 0x32;
    pub(crate) const WATCHPOINT: u32 = 0x34;
    pub(crate) const BKPT: u32 = 0x38;
    pub(crate) const VECTOR_CATCH: u32 = 0x3a;
    pub(crate) const BRK: u32 = 0x3c;
}

const CLASS_SHIFT: u32 = 26;
/// ESR_ELx.IL: the instruction has 32 bits.
const LONG: u32 = 1 << 25;

/// Why an exception is taken.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Syndrome {
    pub(super) esr: u32,
    /// The address that a watchpoint has seen.
    pub(super) far: u64,
}

impl Syndrome {
    pub(super) const UNDEFINED: Self = Self::new(class::UNKNOWN, 0);

    pub(super) const fn new(class: u32, details: u32) -> Self {
        Self { esr: class << CLASS_SHIFT | LONG | details, far: 0 }
    }

    pub(super) fn class(self) -> u32 {
        self.esr >> CLASS_SHIFT
    }

    /// The immediate of a BRK or BKPT.
    pub(super) fn comment(self) -> Option<u32> {
        matches!(self.class(), class::BRK | class::BKPT).then_some(self.esr & 0xffff)
    }
}

/// Enters the guest kernel's handler for `syndrome`.
pub(super) fn inject(syndrome: Syndrome, cpu: &mut Cpu) {
    match cpu.is_32_bit() {
        true => aarch32::enter(syndrome, cpu),
        false => aarch64::enter(syndrome, cpu),
    }
}

/// These bits are the same in both execution states.
const NZCV: u64 = 0xf << 28;
const DIT: u64 = 1 << 24;
const PAN: u64 = 1 << 22;
/// SCTLR.SPAN: an exception leaves PAN alone. A CPU without PAN always has it set.
const SPAN: u64 = 1 << 23;

fn bit_if(condition: bool, bit: u64) -> u64 {
    if condition { bit } else { 0 }
}

mod aarch64 {
    use super::*;

    const EL1H: u64 = 0b0101;
    const DAIF: u64 = 0xf << 6;
    const SSBS: u64 = 1 << 12;
    const SCTLR_DSSBS: u64 = 1 << 44;

    pub(super) fn enter(syndrome: Syndrome, cpu: &mut Cpu) {
        let (old, sctlr) = (cpu.get(Register::PSTATE), cpu.get(Register::SCTLR_EL1));
        let has_same_level_class =
            matches!(syndrome.class(), class::BREAKPOINT | class::WATCHPOINT);
        // The next class is that of the same exception with no change of level.
        let esr = syndrome.esr | u32::from(has_same_level_class && !cpu.is_user()) << CLASS_SHIFT;
        if syndrome.class() == class::WATCHPOINT {
            cpu.set(Register::FAR_EL1, syndrome.far);
        }
        let (back, vector) = (cpu.ip().0, cpu.vectors().0.wrapping_add(vector_offset(old)));
        cpu.set(Register::ESR_EL1, esr.into());
        cpu.set(Register::ELR_EL1, back);
        cpu.set(Register::SPSR_EL1, old);
        cpu.set(Register::PSTATE, handler_state(old, sctlr));
        cpu.set(Register::PC, vector);
    }

    pub(super) fn vector_offset(old: u64) -> u64 {
        match (old & pstate::AARCH32 != 0, old & pstate::MODE) {
            (true, _) => 0x600,
            (false, 0) => 0x400,
            (false, EL1H) => 0x200,
            (false, _) => 0,
        }
    }

    pub(super) fn handler_state(old: u64, sctlr: u64) -> u64 {
        let chosen = bit_if(sctlr & SPAN == 0, PAN) | bit_if(sctlr & SCTLR_DSSBS != 0, SSBS);
        old & (NZCV | DIT | PAN) | chosen | DAIF | EL1H
    }
}

mod aarch32 {
    use super::*;

    const Q_AND_GE: u64 = 1 << 27 | 0xf << 16;
    const SSBS: u64 = 1 << 23;
    /// Where a 32-bit kernel expects DIT in an SPSR.
    const SPSR_DIT: u64 = 1 << 21;
    const BIG_ENDIAN: u64 = 1 << 9;
    const ABORT_MASK: u64 = 1 << 8;
    const FIQ_MASK: u64 = 1 << 6;
    const THUMB: u64 = 1 << 5;

    const SCTLR_HIGH_VECTORS: u64 = 1 << 13;
    const SCTLR_EE: u64 = 1 << 25;
    const SCTLR_TE: u64 = 1 << 30;
    const SCTLR_DSSBS: u64 = 1 << 31;
    const HIGH_VECTORS: u64 = 0xffff_0000;

    const IFSR: Register = Register::system(3, 4, 5, 0, 1);
    const DFSR: Register = Register::ESR_EL1;
    const DBGDSCR: Register = Register::system(2, 0, 0, 2, 2);
    /// DBGDSCR.MOE says which kind of debug exception it was.
    const METHOD_SHIFT: u32 = 2;
    /// TTBCR.EAE: fault statuses have the long format.
    const EAE: u64 = 1 << 31;

    /// A mode that handles exceptions: its bits in CPSR, and its banked registers.
    pub(super) struct Mode {
        bits: u64,
        link: Register,
        spsr: Register,
    }

    pub(super) const ABORT: Mode =
        Mode { bits: 0x17 | ABORT_MASK, link: Register::x(20), spsr: Register::core(37) };
    pub(super) const UNDEFINED: Mode =
        Mode { bits: 0x1b, link: Register::x(22), spsr: Register::core(38) };

    pub(super) fn enter(syndrome: Syndrome, cpu: &mut Cpu) {
        let (old, sctlr) = (cpu.get(Register::PSTATE), cpu.get(Register::SCTLR_EL1));
        // The mode, the vector, and how far past the instruction the link register points.
        let (mode, vector, past) = match syndrome.class() {
            class::WATCHPOINT => {
                report_debug_event(DFSR, 0b1010, cpu);
                // IFAR is the upper half, and DFAR the lower.
                let ifar = cpu.get(Register::FAR_EL1) >> 32 << 32;
                cpu.set(Register::FAR_EL1, ifar | syndrome.far & 0xffff_ffff);
                (ABORT, 0x10, 8)
            }
            class::BREAKPOINT => prefetch_abort(0b0001, cpu),
            class::BKPT => prefetch_abort(0b0011, cpu),
            class::VECTOR_CATCH => prefetch_abort(0b0101, cpu),
            _ => (UNDEFINED, 0x04, if old & THUMB == 0 { 4 } else { 2 }),
        };
        let base = if sctlr & SCTLR_HIGH_VECTORS == 0 { cpu.vectors().0 } else { HIGH_VECTORS };
        let back = cpu.ip().0.wrapping_add(past);
        cpu.set(mode.link, back);
        cpu.set(mode.spsr, old & !(DIT | SPSR_DIT) | bit_if(old & DIT != 0, SPSR_DIT));
        cpu.set(Register::PSTATE, handler_state(old, sctlr, &mode));
        cpu.set(Register::PC, base.wrapping_add(vector));
    }

    fn prefetch_abort(method: u64, cpu: &mut Cpu) -> (Mode, u64, u64) {
        report_debug_event(IFSR, method, cpu);
        (ABORT, 0x0c, 4)
    }

    fn report_debug_event(status: Register, method: u64, cpu: &mut Cpu) {
        let is_long = cpu.get(Register::TCR_EL1) & EAE != 0;
        cpu.set(status, if is_long { 1 << 9 | 0b10_0010 } else { 0b0_0010 });
        let others = cpu.get(DBGDSCR) & !(0xf << METHOD_SHIFT);
        cpu.set(DBGDSCR, others | method << METHOD_SHIFT);
    }

    pub(super) fn handler_state(old: u64, sctlr: u64, mode: &Mode) -> u64 {
        let chosen = [(SCTLR_DSSBS, SSBS), (SCTLR_EE, BIG_ENDIAN), (SCTLR_TE, THUMB)];
        let chosen =
            chosen.into_iter().fold(0, |bits, (by, bit)| bits | bit_if(sctlr & by != 0, bit));
        let kept = old & (NZCV | Q_AND_GE | DIT | PAN | ABORT_MASK | FIQ_MASK);
        kept | chosen | bit_if(sctlr & SPAN == 0, PAN) | pstate::IRQ_MASK | mode.bits
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_origin_has_its_own_vectors() {
        let (el1t, el1h, el0, user32) = (0x3c4, 0x3c5, 0x6000_0000, 0x10);
        assert_eq!([el1t, el1h, el0, user32].map(aarch64::vector_offset), [0, 0x200, 0x400, 0x600]);
    }

    #[test]
    fn a_64_bit_handler_keeps_the_flags_and_loses_the_rest() {
        let (z_and_c, uao_step_and_btype) = (0x6000_0000, 0x00a0_0c00);
        assert_eq!(aarch64::handler_state(z_and_c | uao_step_and_btype, SPAN), 0x6000_03c5);
        assert_eq!(aarch64::handler_state(0, 1 << 44), 0x0040_13c5);
    }

    #[test]
    fn a_32_bit_handler_leaves_thumb_and_its_it_block() {
        let thumb_user_in_it_block = 0x8600_fc30;
        let state = |mode| aarch32::handler_state(thumb_user_in_it_block, SPAN, mode);
        assert_eq!([&aarch32::UNDEFINED, &aarch32::ABORT].map(state), [0x8000_009b, 0x8000_0197]);
    }
}
