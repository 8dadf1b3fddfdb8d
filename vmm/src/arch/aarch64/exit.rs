//! Decodes and serves a vCPU's exits.

use kvm_bindings::{KVM_SYSTEM_EVENT_RESET, KVM_SYSTEM_EVENT_SHUTDOWN};
use kvm_ioctls::VcpuExit;

use super::debug::Hit;
use super::exception::{self, Syndrome, class};
use super::pmu::EmulatedPmu;
use super::{Devices, Request};
use crate::control::Shared;
use crate::devices::Effect;
use crate::exact::Stepper;
use crate::{Client, Cpu, Exit, Stop};

pub(crate) fn decode(
    exit: VcpuExit<'_>,
    _index: u8,
    devices: &Devices,
    client: &dyn Client,
) -> Effect {
    match exit {
        VcpuExit::MmioRead(address, data) => devices.read(address, data, client),
        VcpuExit::MmioWrite(address, data) => devices.write(address, data, client),
        VcpuExit::Debug(debug) => match (Syndrome { esr: debug.hsr, far: debug.far }) {
            syndrome if syndrome.class() == class::STEP => Effect::Stepped,
            syndrome => Effect::Cpu(syndrome),
        },
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_SHUTDOWN, _) => Effect::Stop(Stop::PowerOff),
        VcpuExit::SystemEvent(KVM_SYSTEM_EVENT_RESET, _) => Effect::Stop(Stop::Reset),
        _ => Effect::Unhandled,
    }
}

/// A breakpoint has an exit of its own here, so there is none to find.
pub(crate) fn find_trap(
    decoded: (Exit, Effect),
    _: &mut Cpu,
    _: &Shared,
    _: &dyn Client,
) -> (Exit, Effect) {
    decoded
}

/// Gives the breakpoint of ours that the vCPU is at, if any, or else why the machine must stop.
pub(crate) fn serve(
    syndrome: Request,
    _index: u8,
    cpu: &mut Cpu,
    pmu: Option<&mut EmulatedPmu<'_>>,
    stepper: &Stepper<'_>,
    _: &Shared,
    client: &dyn Client,
) -> Result<Option<Hit>, Stop> {
    let address = cpu.ip();
    match syndrome.class() {
        class::BREAKPOINT if stepper.is_in_sequence() => return Ok(None),
        class::BREAKPOINT if cpu.has_breakpoint_at(address) => return Ok(Some(Hit { address })),
        _ => {}
    }
    if !pmu.is_some_and(|pmu| pmu.trap(syndrome, cpu, client)) {
        exception::inject(syndrome, cpu);
    }
    Ok(None)
}
