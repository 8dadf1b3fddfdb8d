//! The engine's copy of the [`GuestInfo`]. It comes with the job, or is fetched when first needed.

use std::sync::{Arc, Once, OnceLock};

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_machine::{Ram, Snapshot};
use tprof_sampler::{Description, Guest};

use super::reporter::Reporter;
use crate::link::{GuestInfo, Report};

/// `panic_cpu` while no CPU has panicked.
const PANIC_CPU_INVALID: u32 = u32::MAX;

pub(super) struct LazyGuestInfo {
    reporter: Arc<Reporter>,
    asked: Once,
    known: OnceLock<Known>,
}

struct Known {
    guest: Arc<Guest>,
    panic_cpu: Option<u64>,
    tainted_mask: Option<u64>,
}

impl LazyGuestInfo {
    pub(super) fn new(info: Option<GuestInfo>, reporter: &Arc<Reporter>) -> Self {
        let lazy =
            Self { reporter: Arc::clone(reporter), asked: Once::new(), known: OnceLock::new() };
        if let Some(info) = info {
            lazy.set(info);
        }
        lazy
    }

    /// Only the first call counts.
    pub(super) fn set(&self, GuestInfo { guest, panic_cpu, tainted_mask }: GuestInfo) {
        self.known.get_or_init(|| Known {
            guest: Arc::new(Guest::new(guest)),
            panic_cpu,
            tainted_mask,
        });
    }

    /// Wakes the threads that wait for a supervisor which has gone.
    pub(super) fn cancel(&self) {
        self.set(GuestInfo {
            guest: Description::new(0..0, None, &[]),
            panic_cpu: None,
            tainted_mask: None,
        });
    }

    /// May wait for the supervisor, so the thread that reads orders must not call it.
    pub(super) fn guest(&self) -> &Arc<Guest> {
        &self.known().guest
    }

    /// What Linux's own variable says, if it can be read through one of `cpus`.
    pub(super) fn has_panicked(&self, cpus: &[Snapshot], ram: &Ram) -> Option<bool> {
        Some(self.read_variable(self.known().panic_cpu?, cpus, ram)? != PANIC_CPU_INVALID)
    }

    /// Linux's taint flags, likewise.
    pub(super) fn taint(&self, cpus: &[Snapshot], ram: &Ram) -> Option<u64> {
        self.read_variable(self.known().tainted_mask?, cpus, ram).map(u64::from)
    }

    /// The first 32 bits of the kernel's variable that was linked at `address`.
    fn read_variable(&self, address: u64, cpus: &[Snapshot], ram: &Ram) -> Option<u32> {
        let guest = self.guest();
        let bias = cpus.iter().find_map(|cpu| {
            let memory = cpu.memory(ram);
            guest.bias(&memory).or_else(|| guest.bias_around(&memory, cpu.ip))
        })?;
        cpus.iter().find_map(|cpu| cpu.memory(ram).read_u32(VirtAddr(address) + bias))
    }

    fn known(&self) -> &Known {
        self.known.get().unwrap_or_else(|| {
            self.asked.call_once(|| self.reporter.send(&Report::WantGuestInfo));
            self.known.wait()
        })
    }
}
