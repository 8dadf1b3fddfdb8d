//! KVM's names for a vCPU's registers (KVM API, `KVM_SET_ONE_REG`).

use kvm_bindings::{KVM_REG_ARM_CORE, KVM_REG_ARM64, KVM_REG_ARM64_SYSREG, KVM_REG_SIZE_U64};
use kvm_ioctls::VcpuFd;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Register(u64);

impl Register {
    pub(crate) const FP: Self = Self::x(29);
    pub(crate) const LR: Self = Self::x(30);
    pub(crate) const SP_EL0: Self = Self::core(31);
    pub(crate) const PC: Self = Self::core(32);
    pub(crate) const PSTATE: Self = Self::core(33);
    pub(crate) const SP_EL1: Self = Self::core(34);
    pub(crate) const ELR_EL1: Self = Self::core(35);
    pub(crate) const SPSR_EL1: Self = Self::core(36);

    pub(crate) const SCTLR_EL1: Self = Self::system(3, 0, 1, 0, 0);
    pub(crate) const CPACR_EL1: Self = Self::system(3, 0, 1, 0, 2);
    pub(crate) const TTBR0_EL1: Self = Self::system(3, 0, 2, 0, 0);
    pub(crate) const TTBR1_EL1: Self = Self::system(3, 0, 2, 0, 1);
    pub(crate) const TCR_EL1: Self = Self::system(3, 0, 2, 0, 2);
    pub(crate) const ESR_EL1: Self = Self::system(3, 0, 5, 2, 0);
    pub(crate) const FAR_EL1: Self = Self::system(3, 0, 6, 0, 0);
    pub(crate) const VBAR_EL1: Self = Self::system(3, 0, 12, 0, 0);

    /// X0 to X30. They hold a 32-bit guest's registers too, the banked ones from X15 on.
    pub(crate) const fn x(number: u8) -> Self {
        Self::core(number)
    }

    /// By its place among the 64-bit words of `struct kvm_regs`.
    pub(crate) const fn core(word: u8) -> Self {
        Self(KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM_CORE as u64 | (2 * word as u64))
    }

    /// By its encoding in MRS and MSR.
    pub(crate) const fn system(op0: u64, op1: u64, crn: u64, crm: u64, op2: u64) -> Self {
        let encoding = op0 << 14 | op1 << 11 | crn << 7 | crm << 3 | op2;
        Self(KVM_REG_ARM64 | KVM_REG_SIZE_U64 | KVM_REG_ARM64_SYSREG as u64 | encoding)
    }

    pub(crate) fn get(self, vcpu: &VcpuFd) -> Result<u64, kvm_ioctls::Error> {
        let mut bytes = [0; 8];
        vcpu.get_one_reg(self.0, &mut bytes).map(|_| u64::from_ne_bytes(bytes))
    }

    pub(crate) fn set(self, vcpu: &VcpuFd, value: u64) -> Result<(), kvm_ioctls::Error> {
        vcpu.set_one_reg(self.0, &value.to_ne_bytes()).map(drop)
    }
}

/// PSTATE, laid out as in an SPSR.
pub(crate) mod pstate {
    pub(crate) const SP_ELX: u64 = 1 << 0;
    /// In either execution state these are clear only at EL0.
    pub(crate) const MODE: u64 = 0xf;
    pub(crate) const AARCH32: u64 = 1 << 4;
    pub(crate) const IRQ_MASK: u64 = 1 << 7;
    pub(crate) const SOFTWARE_STEP: u64 = 1 << 21;
}
