//! The hook through which a vCPU is watched.

use std::fmt;

use kvm_ioctls::VcpuExit;

use crate::{Cpu, Kicks};

/// What a vCPU's thread was doing when it was kicked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Site {
    /// Running the guest, or halted.
    Guest,
    /// Serving an exit.
    Vmm,
}

/// What a guest did that the VMM had to serve.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Exit {
    action: &'static str,
    target: Option<u64>,
}

impl Exit {
    pub(crate) fn of(exit: &VcpuExit<'_>) -> Self {
        let (action, target) = match exit {
            VcpuExit::IoIn(port, _) => ("in", Some((*port).into())),
            VcpuExit::IoOut(port, _) => ("out", Some((*port).into())),
            VcpuExit::MmioRead(address, _) => ("read", Some(*address)),
            VcpuExit::MmioWrite(address, _) => ("write", Some(*address)),
            VcpuExit::X86Rdmsr(access) => ("rdmsr", Some(access.index.into())),
            VcpuExit::X86Wrmsr(access) => ("wrmsr", Some(access.index.into())),
            VcpuExit::Debug(_) => ("step", None),
            _ => ("other", None),
        };
        Self { action, target }
    }
}

impl fmt::Display for Exit {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.action)?;
        self.target.iter().try_for_each(|target| write!(f, " {target:#x}"))
    }
}

/// Watches one vCPU from that vCPU's own thread. The guest waits while it looks.
pub trait Observer {
    /// The vCPU was stopped by `kicks`.
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu);

    /// The guest has exited to the VMM.
    fn exited(&mut self, exit: Exit, cpu: &mut Cpu);

    /// The machine has stopped, and this is the last look at the vCPU.
    fn stopped(&mut self, _cpu: &mut Cpu) {}
}
