//! `clock=exact`: counts from single steps. The vCPU loop hands each to the model as it retires,
//! so there is nothing to measure around `KVM_RUN`.

use tprof_vpmu::Pmu;

use super::{Clock, ExitCause};

pub(super) struct ExactClock;

impl Clock for ExactClock {
    fn start(&mut self, _: &Pmu) {}

    fn stop(&mut self) {}

    fn count(&mut self, _: &mut Pmu, _: ExitCause) {}
}
