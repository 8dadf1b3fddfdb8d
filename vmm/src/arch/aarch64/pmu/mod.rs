//! Gives an Arm guest a PMU: KVM's own ([`passthrough`]), or a model.
//!
//! KVM passes no system register out to us. So for a model, each instruction of the kernel that
//! touches the PMU is replaced by a breakpoint ([`rewrite`]), and carried out here. The model's
//! interrupt is a level on one of the vCPU's private lines.

mod access;
mod passthrough;
mod rewrite;
mod state;

use kvm_bindings::KVM_GUESTDBG_USE_SW_BP;
use kvm_ioctls::VcpuFd;
use tprof_sys::Kicks;
use tprof_vpmu::arm::Undefined;
use tprof_vpmu::{Choice, Clock, Event, Family, Spec};

use self::access::{Access, Target};
pub(crate) use self::rewrite::Replaced;
pub(crate) use self::state::PmuState;
use super::exception::{self, Syndrome};
use super::layout::ppi;
use super::register::Register;
use crate::control::Shared;
use crate::error::Doing;
use crate::exact::Stepper;
pub(crate) use crate::pmu::EmulatedPmu;
use crate::pmu::Emulation;
use crate::sys::ioctl::Vm;
use crate::{Client, Config, Counts, Cpu, Error, Protocol};

/// The interrupt's number in the GIC, where private ones start at 16.
const INTERRUPT: u32 = 16 + ppi::PMU;

pub(crate) fn host_is_intel() -> bool {
    false
}

/// Whether KVM answers x86's RDPMC itself. Arm has no such instruction.
pub fn kvm_answers_rdpmc() -> bool {
    false
}

/// Refuses a PMU that this host cannot give to this guest.
pub(super) fn check(vm: &Vm, config: &Config) -> Result<(), Error> {
    match &config.pmu {
        Choice::None => Ok(()),
        Choice::Host(_) => passthrough::check(vm),
        Choice::Model(spec) => {
            why_unsupported(spec, config.protocol).map_or(Ok(()), |why| Err(refuse(why)))
        }
    }
}

fn why_unsupported(spec: &Spec, protocol: Protocol) -> Option<&'static str> {
    Some(match (spec.family(), protocol.is_armv7()) {
        (Family::Armv8, false) => return None,
        (_, false) => "the guest is a 64-bit Arm one; use --pmu armv8 or --pmu host",
        _ if protocol == Protocol::ArmZImage => {
            "a zImage is compressed, so its PMU instructions cannot be trapped; use --pmu host"
        }
        (Family::Armv7, true) if spec.clock() == Some(Clock::Exact) => {
            "32-bit Arm code cannot be single-stepped; use clock=time or clock=host"
        }
        (Family::Armv7, true) => return None,
        (_, true) => "the guest is a 32-bit Arm one; use --pmu armv7 or --pmu host",
    })
}

fn refuse(why: impl Into<String>) -> Error {
    Error::Pmu(why.into())
}

/// The GIC must have started, and the kernel be in RAM.
pub(super) fn set_up(
    vm: &Vm,
    vcpus: &[VcpuFd],
    config: &Config,
    emulation: Option<&Emulation>,
) -> Result<(), Error> {
    if let Choice::Host(host) = &config.pmu {
        return passthrough::set_up(vcpus, host);
    }
    let Some(emulation) = emulation else { return Ok(()) };
    let replaced = rewrite::kernel(vm.ram(), config)?;
    emulation.replaced.get_or_init(|| replaced);
    Ok(())
}

/// What the device tree calls the PMU. The Cortex-A15's is a PMUv2 with mode filters.
pub(super) fn compatible(config: &Config) -> Option<&'static str> {
    let name = if config.protocol.is_armv7() { "arm,cortex-a15-pmu" } else { "arm,armv8-pmuv3" };
    (config.pmu != Choice::None).then_some(name)
}

/// What must live until the next entry is over: on Arm, nothing.
#[derive(Default)]
pub(crate) struct EntryGuard {}

impl EmulatedPmu<'_> {
    /// `step` is one instruction.
    pub(crate) fn count_retired(&mut self, step: &Counts) {
        self.state.uncounted = None;
        let is = |event| step.matching(|it| it.is(event)) + step.performing(|it| it.is(event)) > 0;
        self.model.retire(step.is_user, is);
    }

    /// Arm has no interpreter.
    pub(crate) fn headroom(&self) -> u64 {
        0
    }

    /// Serves a debug exception, if it stands for an access of ours.
    pub(super) fn trap(&mut self, syndrome: Syndrome, cpu: &mut Cpu, client: &dyn Client) -> bool {
        let replaced = self.emulation.replaced.get();
        let Some(access) = replaced.and_then(|it| it.access_for(syndrome)) else { return false };
        let is_skipped = access.is_skipped(cpu);
        self.state.outcome =
            Some(if is_skipped { Ok(()) } else { self.access(access, cpu, client) });
        true
    }

    /// Advances the vCPU past a trapped access. Until then, the journal's reader finds it at the
    /// access.
    pub(crate) fn complete(&mut self, cpu: &mut Cpu) {
        match self.state.outcome.take() {
            None => {}
            Some(Err(Undefined)) => exception::inject(Syndrome::UNDEFINED, cpu),
            Some(Ok(())) => {
                let next = cpu.ip().0.wrapping_add(4);
                cpu.set(Register::PC, next);
                self.state.uncounted = self.emulation.is_exact().then(|| cpu.is_user());
            }
        }
    }

    fn access(&mut self, access: Access, cpu: &mut Cpu, to: &dyn Client) -> Result<(), Undefined> {
        let is_user = cpu.is_user();
        let register = match access.target {
            Target::Pmu(register) => register,
            Target::Features(_) if is_user => return Err(Undefined),
            Target::Features(id) => {
                let value = id.with_version(cpu, &self.emulation.spec);
                access.set_result(value, cpu);
                return Ok(());
            }
        };
        self.used.accesses += 1;
        if access.is_read {
            access.set_result(self.model.read_register(register, is_user)?, cpu);
        } else {
            self.model.write_register(register, access.operand(cpu), is_user)?;
            self.warn_of_stuck_counters(to);
        }
        Ok(())
    }

    /// Before each entry: asks for the traps, and makes the line follow the model.
    pub(crate) fn interrupt(
        &mut self,
        cpu: &mut Cpu,
        _: Kicks,
        stepper: &mut Stepper<'_>,
        vm: &Vm,
        _: &Shared,
    ) -> Result<EntryGuard, Error> {
        cpu.debug.control |= KVM_GUESTDBG_USE_SW_BP;
        // The access that starts the first counter counts, although stepping begins only after it.
        if let Some(is_user) = self.state.uncounted.take() {
            self.model.retire(is_user, |it| matches!(it, Event::Cycles | Event::Instructions));
        }
        let level = self.model.interrupt_level();
        if std::mem::replace(&mut self.state.level, level) != level {
            vm.set_irq_line(self.state.line, level).doing("interrupt a vCPU")?;
            self.used.interrupts += u64::from(level);
            stepper.set_overflow(level);
        }
        Ok(EntryGuard {})
    }
}
