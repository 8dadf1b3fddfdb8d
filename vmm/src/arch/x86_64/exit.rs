//! Why a vCPU has exited, and what is done about it.

use kvm_ioctls::VcpuExit;

use super::pmu::{EmulatedPmu, Trapped};
use super::{Devices, Stepper};
use crate::control::Shared;
use crate::devices::{Effect, Served};
use crate::{Client, Cpu, Stop};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// The vCPU may have run into one of our traps.
    Trap,
    /// Read this MSR, or write this value to it.
    Msr(u32, Option<u64>),
}

pub(crate) fn decode(
    exit: VcpuExit<'_>,
    index: u8,
    devices: &Devices,
    client: &dyn Client,
) -> Effect {
    match exit {
        VcpuExit::IoIn(port, data) => devices.port_read(port, data, client),
        VcpuExit::IoOut(port, data) => devices.port_write(port, data, client),
        VcpuExit::MmioRead(address, data) => devices.mmio_read(address, data),
        VcpuExit::MmioWrite(address, data) => devices.mmio_write(address, data),
        VcpuExit::Debug(_) => Effect::Stepped,
        VcpuExit::X86Rdmsr(access) => Effect::Cpu(Request::Msr(access.index, None)),
        VcpuExit::X86Wrmsr(access) => Effect::Cpu(Request::Msr(access.index, Some(access.data))),
        VcpuExit::Shutdown => Effect::Stop(Stop::TripleFault(index)),
        _ => Effect::Stop(Stop::Unrunnable(index)),
    }
}

pub(crate) fn serve(
    request: Request,
    cpu: &mut Cpu,
    pmu: Option<&mut EmulatedPmu<'_>>,
    stepper: &Stepper<'_>,
    shared: &Shared,
    client: &dyn Client,
) -> Served {
    match (request, pmu) {
        (Request::Msr(msr, value), Some(pmu)) => {
            pmu.access(cpu, msr, value, client);
            if !stepper.has_paused_others() {
                pmu.watch_for_rdpmc(cpu, shared);
            }
            Served::Done
        }
        (Request::Msr(..), None) => Served::Done,
        (Request::Trap, pmu) => {
            let hit = shared.traps.hit(cpu);
            match pmu.map_or(Trapped::Other, |pmu| pmu.trap(hit.as_ref(), cpu)) {
                Trapped::Done => Served::Done,
                Trapped::Other => hit.map_or(Served::Done, Served::Hit),
                Trapped::NoHandler => Served::TripleFault,
            }
        }
    }
}
