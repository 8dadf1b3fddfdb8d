//! What one vCPU's emulated PMU needs on this architecture, beside its model.

use kvm_bindings::{KVM_ARM_IRQ_TYPE_PPI, KVM_ARM_IRQ_TYPE_SHIFT, KVM_ARM_IRQ_VCPU_SHIFT};
use tprof_vpmu::Pmu;
use tprof_vpmu::arm::Undefined;

use super::INTERRUPT;
use crate::pmu::ExitCause;

pub(crate) struct PmuState {
    /// The number by which `KVM_IRQ_LINE` knows the line.
    pub(super) line: u32,
    pub(super) level: bool,
    /// The result of the access that the vCPU is still at.
    pub(super) outcome: Option<Result<(), Undefined>>,
    /// Whether an access has been carried out that no step has counted, and if so in user mode.
    pub(super) uncounted: Option<bool>,
}

impl PmuState {
    pub(crate) fn new(_: &Pmu, index: u8) -> Self {
        let vcpu = u32::from(index) << KVM_ARM_IRQ_VCPU_SHIFT;
        let line = KVM_ARM_IRQ_TYPE_PPI << KVM_ARM_IRQ_TYPE_SHIFT | vcpu | INTERRUPT;
        Self { line, level: false, outcome: None, uncounted: None }
    }

    /// A level does not depend on whether the guest has run.
    pub(crate) fn follow_exit(&mut self, _: ExitCause) {}
}
