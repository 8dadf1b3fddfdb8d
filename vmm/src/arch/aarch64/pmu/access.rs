//! The instructions that touch the PMU: MRS and MSR in A64, MRC and MCR in A32.

use tprof_vpmu::{Spec, arm};

use super::super::register::{Register, pstate};
use crate::Cpu;

const ALWAYS: u8 = 0b1110;
/// In A64 the zero register.
const XZR: u8 = 31;
const A32_PC: u8 = 15;

/// An ID register that gives the PMU's version.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Features {
    /// ID_AA64DFR0_EL1.
    Aarch64,
    /// ID_DFR0.
    Aarch32,
}

impl Features {
    /// What KVM would answer, but for the model's version.
    pub(super) fn with_version(self, cpu: &mut Cpu, spec: &Spec) -> u64 {
        let (register, shift) = match self {
            Self::Aarch64 => (Register::system(3, 0, 0, 5, 0), 8),
            Self::Aarch32 => (Register::system(3, 0, 0, 1, 2), 24),
        };
        cpu.get(register) & !(0xf << shift) | u64::from(spec.id_field()) << shift
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Target {
    Pmu(arm::Register),
    Features(Features),
}

/// One such instruction.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Access {
    pub(super) target: Target,
    pub(super) is_read: bool,
    /// The general register that it reads or writes.
    rt: u8,
    condition: u8,
}

fn field(word: u32, shift: u32, bits: u32) -> u8 {
    (word >> shift & !(u32::MAX << bits)).to_le_bytes()[0]
}

impl Access {
    pub(super) fn from_a64(word: u32) -> Option<Self> {
        // MRS or MSR, with op0 = 3.
        if word & 0xffd8_0000 != 0xd518_0000 {
            return None;
        }
        let at = |shift, bits| field(word, shift, bits);
        let is_read = at(21, 1) == 1;
        let target = match (at(16, 3), at(12, 4), at(8, 4), at(5, 3)) {
            (0, 0, 5, 0) if is_read => Target::Features(Features::Aarch64),
            (op1, crn, crm, op2) => Target::Pmu(arm::Register::from_a64(3, op1, crn, crm, op2)?),
        };
        Some(Self { target, is_read, rt: at(0, 5), condition: ALWAYS })
    }

    pub(super) fn from_a32(word: u32) -> Option<Self> {
        let at = |shift, bits| field(word, shift, bits);
        let (condition, is_read, rt) = (at(28, 4), at(20, 1) == 1, at(12, 4));
        // MRC or MCR, of coprocessor 15.
        if word & 0x0f00_0f10 != 0x0e00_0f10 || condition > ALWAYS || rt == A32_PC {
            return None;
        }
        let target = match (at(21, 3), at(16, 4), at(0, 4), at(5, 3)) {
            (0, 0, 1, 2) if is_read => Target::Features(Features::Aarch32),
            (opc1, crn, crm, opc2) => Target::Pmu(arm::Register::from_a32(opc1, crn, crm, opc2)?),
        };
        Some(Self { target, is_read, rt, condition })
    }

    /// Whether its condition fails. The breakpoint in its place has none.
    pub(super) fn is_skipped(self, cpu: &mut Cpu) -> bool {
        self.condition != ALWAYS && !holds(self.condition, cpu.get(Register::PSTATE))
    }

    /// What it writes.
    pub(super) fn operand(self, cpu: &mut Cpu) -> u64 {
        self.general(cpu).map_or(0, |register| cpu.get(register) & width(cpu))
    }

    /// Completes a read.
    pub(super) fn set_result(self, value: u64, cpu: &mut Cpu) {
        if let Some(register) = self.general(cpu) {
            cpu.set(register, value & width(cpu));
        }
    }

    fn general(self, cpu: &mut Cpu) -> Option<Register> {
        match cpu.is_32_bit() {
            true => Some(Register::x(banked(self.rt, cpu.get(Register::PSTATE)))),
            false => (self.rt != XZR).then(|| Register::x(self.rt)),
        }
    }
}

fn width(cpu: &Cpu) -> u64 {
    if cpu.is_32_bit() { u32::MAX.into() } else { u64::MAX }
}

/// The X register that holds R`number` in the mode of `state` (Arm ARM, "Mapping of the
/// general-purpose registers between the Execution states").
fn banked(number: u8, state: u64) -> u8 {
    const SP: u8 = 13;
    let (fiq, irq, supervisor, abort, undefined) = (1, 2, 3, 7, 11);
    let (sp, lr) = match state & pstate::MODE {
        mode if mode == fiq && number >= 8 => return number + 16,
        mode if mode == irq => (17, 16),
        mode if mode == supervisor => (19, 18),
        mode if mode == abort => (21, 20),
        mode if mode == undefined => (23, 22),
        _ => return number,
    };
    match number {
        ..SP => number,
        SP => sp,
        _ => lr,
    }
}

/// Each odd condition is the opposite of the one before it.
fn holds(condition: u8, state: u64) -> bool {
    let [n, z, c, v] = [31, 30, 29, 28].map(|bit| state >> bit & 1 == 1);
    let even = [z, c, n, v, c && !z, n == v, n == v && !z, true];
    even[usize::from(condition >> 1 & 7)] != (condition & 1 == 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The words are what the GNU assembler makes of the instructions.
    #[test]
    fn only_the_pmus_instructions_are_taken() {
        let summary = |it: Access| (it.is_read, it.rt, it.condition);
        let (mrs_x5_pmccntr, msr_pmcr_xzr, mrs_x0_cntvct) = (0xd53b_9d05, 0xd51b_9c1f, 0xd53b_e040);
        let a64 = [mrs_x5_pmccntr, msr_pmcr_xzr, mrs_x0_cntvct].map(Access::from_a64);
        assert_eq!(
            a64.map(|it| it.map(summary)),
            [Some((true, 5, 14)), Some((false, 31, 14)), None]
        );

        let (mrcne_lr_pmccntr, mcr_pmcr_r1, mrc_r0_sctlr) = (0x1e19_ef1d, 0xee09_1f1c, 0xee11_0f10);
        let a32 = [mrcne_lr_pmccntr, mcr_pmcr_r1, mrc_r0_sctlr].map(Access::from_a32);
        assert_eq!(
            a32.map(|it| it.map(summary)),
            [Some((true, 14, 1)), Some((false, 1, 14)), None]
        );
    }

    #[test]
    fn conditions_follow_the_flags() {
        // After comparing 1 with 2, only N is set: NE, CC, MI, VC, LS, LT, LE and AL hold.
        let holding: Vec<_> = (0..=ALWAYS).filter(|&it| holds(it, 1 << 31)).collect();
        assert_eq!(holding, [1, 3, 4, 7, 9, 11, 13, 14]);
    }

    #[test]
    fn each_mode_has_its_own_link_register() {
        let (user, fiq, irq, supervisor, system) = (0x10, 0x11, 0x12, 0x13, 0x1f);
        let modes = [user, fiq, irq, supervisor, system];
        assert_eq!(modes.map(|mode| banked(14, mode)), [14, 30, 16, 18, 14]);
        assert_eq!(modes.map(|mode| banked(8, mode)), [8, 24, 8, 8, 8]);
    }
}
