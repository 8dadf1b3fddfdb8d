//! The hook through which a vCPU is watched.

use std::ops::Range;

use kvm_ioctls::VcpuExit;
use tprof_introspect::memory::VirtAddr;
use tprof_sys::Kicks;
use tprof_vpmu::Entry;

use crate::{Block, Counts, Cpu, Diversion};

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

/// What an observer wants of the instructions that are about to run, beside their [`Counts`].
#[derive(Clone, Debug, Default)]
pub struct Interest {
    /// Whether it is to be shown each [`Block`].
    pub wants_blocks: bool,
    /// Virtual addresses. After a write to one, it is asked again before the next instruction.
    pub watches: [Range<u64>; 2],
}

/// A vCPU whose registers the interpreter may hold. Getting them takes longer than a block does.
pub struct LazyCpu<'a> {
    cpu: &'a mut Cpu,
    update: Option<&'a mut dyn FnMut(&mut Cpu)>,
}

impl<'a> LazyCpu<'a> {
    #[cfg(target_arch = "x86_64")]
    pub(crate) fn new(cpu: &'a mut Cpu, update: &'a mut dyn FnMut(&mut Cpu)) -> Self {
        Self { cpu, update: Some(update) }
    }

    /// The vCPU, up to date.
    pub fn get(&mut self) -> &mut Cpu {
        if let Some(update) = self.update.take() {
            update(self.cpu);
        }
        self.cpu
    }
}

impl<'a> From<&'a mut Cpu> for LazyCpu<'a> {
    fn from(cpu: &'a mut Cpu) -> Self {
        Self { cpu, update: None }
    }
}

/// Watches one vCPU from that vCPU's own thread. The guest waits during each call.
pub trait Observer {
    /// The vCPU was stopped by `kicks`.
    fn kicked(&mut self, kicks: Kicks, site: Site, cpu: &mut Cpu);

    /// The guest has exited to the VMM.
    fn exited(&mut self, exit: Exit, cpu: &mut Cpu);

    /// Whether every instruction is to be seen. It is asked before each entry.
    fn wants_steps(&self) -> bool {
        false
    }

    /// Some instructions are about to run in one mode, and steps are wanted. They no longer need
    /// to be after this call.
    fn before_steps(&mut self, _cpu: &mut Cpu) -> Interest {
        Interest::default()
    }

    /// A block of them has retired, and left `cpu` as it is. False ends them.
    fn ran(&mut self, _block: &Block, _cpu: &mut LazyCpu<'_>) -> bool {
        true
    }

    /// They have ended, and these were all of them.
    fn counted(&mut self, _counts: &Counts) {}

    /// After them, the vCPU has gone to a handler's first instruction.
    fn diverted(&mut self, _why: Diversion, _cpu: &mut Cpu) {}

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
