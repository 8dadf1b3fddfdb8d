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
}

/// Nobody is watching.
impl Observer for () {
    fn kicked(&mut self, _: Kicks, _: Site, _: &mut Cpu) {}
}
