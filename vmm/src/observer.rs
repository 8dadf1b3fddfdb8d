//! The hook through which a vCPU is watched.

use crate::{Cpu, Kicks};

/// What a vCPU's thread was doing when it was kicked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    /// Running the guest, or halted.
    Guest,
    /// Serving an exit.
    Vmm,
}

/// Watches one vCPU from that vCPU's own thread. The guest waits while it looks.
pub trait Observer {
    /// The vCPU was stopped by `kicks`.
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu);

    /// The machine has stopped, and this is the last look at the vCPU.
    fn stopped(&mut self, _cpu: &mut Cpu) {}
}
