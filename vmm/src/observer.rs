//! The hook through which a vCPU is watched.

use kvm_ioctls::VcpuExit;
use tprof_introspect::memory::VirtAddr;
use tprof_sys::Kicks;
use tprof_vpmu::Entry;

use crate::{Cpu, Step};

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
    /// A word such as `out` or `rdmsr`.
    pub action: &'static str,
    /// The port, address or MSR.
    pub target: Option<u64>,
}

impl Exit {
    /// One of our traps, whatever port it wrote to.
    #[cfg(target_arch = "x86_64")]
    pub(crate) const BREAKPOINT: Self = Self { action: "breakpoint", target: None };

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

/// Watches one vCPU from that vCPU's own thread. The guest waits during each call.
pub trait Observer {
    /// The vCPU was stopped by `kicks`.
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu);

    /// The guest has exited to the VMM.
    fn exited(&mut self, exit: Exit, cpu: &mut Cpu);

    /// Whether the guest is to be single-stepped. It is asked before each entry.
    fn wants_steps(&self) -> bool {
        false
    }

    /// An instruction has retired while steps were wanted. `cpu` is as it left it.
    fn stepped(&mut self, _step: &Step, _cpu: &mut Cpu) {}

    /// While steps were wanted, a fault or an interrupt has led to a handler's first instruction.
    fn diverted(&mut self, _cpu: &mut Cpu) {}

    /// The kernel addresses at which to be told. It is asked before each entry, and the observers
    /// of all vCPUs must agree. The guest's code is changed at each of them.
    fn breakpoints(&mut self, _cpu: &mut Cpu) -> &[VirtAddr] {
        &[]
    }

    /// The vCPU is about to run the instruction at one of the breakpoints.
    fn reached(&mut self, _address: VirtAddr, _cpu: &mut Cpu) {}

    /// The breakpoint at an address could not be set, or has been missing for a while. After the
    /// guest has written over one, it is set again as soon as it is asked for.
    fn lost_breakpoint(&mut self, _address: VirtAddr, _why: &'static str) {}

    /// The emulated PMU has put something in the journal that the configuration asks for.
    fn pmu_entry(&mut self, _entry: &Entry, _cpu: &mut Cpu) {}

    /// The machine has stopped, and this is the last call.
    fn stopped(&mut self, _cpu: &mut Cpu) {}
}
