//! What one vCPU's emulated PMU needs on this architecture, beside its model.

use tprof_introspect::memory::{PhysAddr, VirtAddr};
use tprof_vpmu::Pmu;

use super::lvtpc::Lvtpc;
use crate::pmu::ExitCause;

pub(crate) struct PmuState {
    pub(super) lvtpc: Lvtpc,
    /// An overflow that has not reached the APIC yet.
    pub(super) wants_interrupt: bool,
    /// Where the trap for RDPMC was last put.
    pub(super) trap: Option<(VirtAddr, PhysAddr)>,
}

impl PmuState {
    pub(crate) fn new(model: &Pmu, _index: u8) -> Self {
        Self { lvtpc: Lvtpc::new(model.masks_on_delivery()), wants_interrupt: false, trap: None }
    }

    pub(crate) fn follow_exit(&mut self, cause: ExitCause) {
        if cause == ExitCause::Exited {
            self.lvtpc.guest_ran();
        }
    }
}
