//! One vCPU's PMU: a model and its clock. Each architecture adds how the guest reaches the
//! registers, and how the interrupt reaches the guest.

use tprof_vpmu::Pmu;

use super::host_clock::HostClock;
use super::{Clock, Emulation, ExactClock, ExitCause, Source, TimeClock};
use crate::arch::pmu::PmuState;
use crate::error::Doing;
use crate::{Client, Counts, Cpu, Error, PmuUsage, Site};

pub(crate) struct EmulatedPmu<'a> {
    pub(crate) emulation: &'a Emulation,
    pub(crate) model: Pmu,
    pub(crate) state: PmuState,
    pub(crate) used: PmuUsage,
    pub(crate) clock: Box<dyn Clock + 'a>,
}

impl<'a> EmulatedPmu<'a> {
    /// Call it on the vCPU's thread.
    pub(crate) fn new(emulation: &'a Emulation, index: u8, clock_hz: u64) -> Result<Self, Error> {
        let mut model = Pmu::for_cpu(&emulation.spec, index);
        model.limit_events(|event| emulation.can_count(event));
        model.keep_journal(emulation.journal);
        let clock: Box<dyn Clock + 'a> = match &emulation.source {
            Source::Time => Box::new(TimeClock::new(clock_hz).doing("make the PMU's timer")?),
            Source::Host(host) => Box::new(HostClock::new(host).doing("keep to one kind of core")?),
            Source::Exact => Box::new(ExactClock),
        };
        let (state, used) = (PmuState::new(&model, index), PmuUsage::default());
        Ok(Self { emulation, model, state, used, clock })
    }

    /// The run is over.
    pub(crate) fn finish(&mut self) -> PmuUsage {
        self.model.finish();
        self.used
    }

    /// After the guest has written a register: warns of running counters that the clock cannot
    /// drive.
    pub(crate) fn warn_of_stuck_counters(&mut self, client: &dyn Client) {
        for event in self.model.running().map(|it| it.event) {
            if !self.emulation.can_count(event) {
                self.emulation.warn_of(event, None, client);
            }
        }
        if let Err((event, cause)) = self.clock.acquire(&self.model) {
            self.emulation.warn_of(event, Some(cause), client);
        }
    }

    pub(crate) fn wants_steps(&self) -> bool {
        self.emulation.is_exact() && self.model.is_counting()
    }

    pub(crate) fn retire(&mut self, counts: &Counts) {
        if self.emulation.is_exact() {
            self.count_retired(counts);
        }
    }

    /// Brings the counters up to date after an exit.
    pub(crate) fn count(&mut self, cpu: &mut Cpu, site: Site) {
        let cause = match site {
            Site::Vmm => ExitCause::Exited,
            Site::Guest if cpu.is_idle() => ExitCause::Halted,
            Site::Guest => ExitCause::Kicked { user: cpu.is_user() },
        };
        self.clock.count(&mut self.model, cause);
        self.state.follow_exit(cause);
    }
}
