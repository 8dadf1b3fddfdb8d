//! Decodes and serves a vCPU's exits.

use kvm_ioctls::VcpuExit;

use super::msr_filter::EFER;
use super::pmu::EmulatedPmu;
use super::trap::Hit;
use super::{Devices, Request};
use crate::control::Shared;
use crate::devices::Effect;
use crate::exact::Stepper;
use crate::{Client, Cpu, Exit, Stop};

pub(crate) fn decode(
    exit: VcpuExit<'_>,
    index: u8,
    devices: &Devices,
    client: &dyn Client,
) -> Effect {
    match exit {
        VcpuExit::IoIn(port, data) => devices.port_read(port, data, client),
        VcpuExit::IoOut(port, data) => match (port.try_into(), data.try_into()) {
            (Ok(port), Ok(data)) => Effect::Cpu(Request::Out(port, data)),
            _ => devices.port_write(port, data, client),
        },
        VcpuExit::MmioRead(address, data) => devices.mmio_read(address, data),
        VcpuExit::MmioWrite(address, data) => devices.mmio_write(address, data),
        VcpuExit::Debug(_) => Effect::Stepped,
        VcpuExit::X86Rdmsr(access) => Effect::Cpu(Request::Msr(access.index, None)),
        VcpuExit::X86Wrmsr(access) => Effect::Cpu(Request::Msr(access.index, Some(access.data))),
        VcpuExit::Shutdown => Effect::Stop(Stop::TripleFault(index)),
        _ => Effect::Unhandled,
    }
}

/// Distinguishes a trap from the guest's own use of a port, by the vCPU's position.
pub(crate) fn find_trap(
    (exit, effect): (Exit, Effect),
    cpu: &mut Cpu,
    shared: &Shared,
    client: &dyn Client,
) -> (Exit, Effect) {
    let Effect::Cpu(Request::Out(port, data)) = effect else { return (exit, effect) };
    match shared.traps.hit(port, cpu) {
        None => (exit, shared.devices.port_write(port.into(), &data, client)),
        hit => (Exit::BREAKPOINT, Effect::Cpu(Request::Trap(hit))),
    }
}

/// Gives the breakpoint of ours that the vCPU is at, if any, or else why the machine must stop.
pub(crate) fn serve(
    request: Request,
    index: u8,
    cpu: &mut Cpu,
    pmu: Option<&mut EmulatedPmu<'_>>,
    stepper: &Stepper<'_>,
    shared: &Shared,
    client: &dyn Client,
) -> Result<Option<Hit>, Stop> {
    match (request, pmu) {
        (Request::Msr(EFER, None), _) => {
            let efer = cpu.state().sregs.efer;
            cpu.answer_msr(Some(efer));
        }
        (Request::Msr(msr, value), Some(pmu)) => {
            pmu.access(cpu, msr, value, client);
            if !stepper.has_paused_others() {
                pmu.watch_for_rdpmc(cpu, shared);
            }
        }
        (Request::Trap(hit), Some(pmu)) => return pmu.trap(hit, index, cpu),
        (Request::Trap(hit), None) => return Ok(hit),
        (Request::Msr(..), None) | (Request::Out(..), _) => {}
    }
    Ok(None)
}
