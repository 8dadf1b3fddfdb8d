//! The engine's copy of the [`Description`]. It comes with the job, or is fetched on demand.

use std::sync::{Arc, Once, OnceLock};

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::GuestOs;
use tprof_machine::{Ram, Snapshot};
use tprof_sampler::{Description, Guest};

use super::programs::ProgramRelay;
use super::reporter::Reporter;
use crate::link::Report;

pub(super) struct LazyGuestInfo {
    reporter: Arc<Reporter>,
    asked: Once,
    known: OnceLock<Arc<Guest>>,
    /// Present if the guest shares files.
    pub(super) programs: Option<Arc<ProgramRelay>>,
}

impl LazyGuestInfo {
    pub(super) fn new(
        info: Option<Description>,
        shares_files: bool,
        reporter: &Arc<Reporter>,
    ) -> Self {
        let (reporter, programs) =
            (Arc::clone(reporter), shares_files.then(|| ProgramRelay::new().into()));
        let lazy = Self { reporter, asked: Once::new(), known: OnceLock::new(), programs };
        if let Some(info) = info {
            lazy.set(info);
        }
        lazy
    }

    /// Only the first call counts.
    pub(super) fn set(&self, description: Description) {
        self.known.get_or_init(|| {
            let mut guest = Guest::new(description);
            if let Some(relay) = &self.programs {
                guest.set_supplier(Arc::<ProgramRelay>::clone(relay));
            }
            guest.into()
        });
    }

    /// Adds the shared programs that vCPUs ask for, until it is cancelled.
    pub(super) fn fetch_programs(&self) {
        let send = |key| self.reporter.send(&Report::WantPrograms(key));
        if let Some(relay) = &self.programs {
            relay.run(send, |program| self.guest().add_program(program));
        }
    }

    /// Wakes the threads that wait for a supervisor which has gone.
    pub(super) fn cancel(&self) {
        self.set(Description::new(0..0, GuestOs::Bare, &[]));
        if let Some(relay) = &self.programs {
            relay.cancel();
        }
    }

    /// May wait for the supervisor, so the thread that reads orders must not call it.
    pub(super) fn guest(&self) -> &Arc<Guest> {
        self.known.get().unwrap_or_else(|| {
            self.asked.call_once(|| self.reporter.send(&Report::WantGuestInfo));
            self.known.wait()
        })
    }

    /// What Linux's own variable says, if it can be read through one of `cpus`.
    pub(super) fn has_panicked(&self, cpus: &[Snapshot], ram: &Ram) -> Option<bool> {
        self.guest().os().has_panicked(|address| self.read_variable(address, cpus, ram))
    }

    /// Linux's taint flags, likewise.
    pub(super) fn taint(&self, cpus: &[Snapshot], ram: &Ram) -> Option<u64> {
        self.guest().os().taint(|address| self.read_variable(address, cpus, ram))
    }

    /// The first 32 bits of the kernel's variable that was linked at `address`.
    fn read_variable(&self, address: VirtAddr, cpus: &[Snapshot], ram: &Ram) -> Option<u32> {
        let guest = self.guest();
        let bias = cpus.iter().find_map(|cpu| {
            let memory = cpu.memory(ram);
            guest.bias(&memory).or_else(|| guest.bias_around(&memory, cpu.ip))
        })?;
        cpus.iter().find_map(|cpu| cpu.memory(ram).read_u32(address + bias))
    }
}
