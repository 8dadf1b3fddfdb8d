//! Wires a PMU model to a vCPU.
//!
//! KVM passes the model's MSRs out to us. RDPMC and the overflow interrupt take more: see
//! [`rdpmc`] and [`lvtpc`].

mod host_rdpmc;
mod lvtpc;
mod pit_watch;
pub(super) mod rdpmc;
mod state;

use kvm_bindings::{KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE};
use tprof_sys::{Kick, Kicks};
use tprof_vpmu::{Choice, Event, Vendor, cpuid::Leaf};

pub use self::host_rdpmc::kvm_answers_rdpmc;
use self::lvtpc::Delivery;
use self::rdpmc::Fault;
pub(crate) use self::state::PmuState;
use super::layout;
use super::trap::{Hit, Purpose, is_trap, last_out};
use crate::control::Shared;
use crate::error::Doing;
use crate::exact::Stepper;
pub(crate) use crate::pmu::EmulatedPmu;
use crate::sys::{dry_run::DryRun, ioctl::Vm};
use crate::{Client, Counts, Cpu, Error, Flow, Operation, Stop};

pub(crate) fn host_is_intel() -> bool {
    raw_cpuid::CpuId::new().get_vendor_info().is_some_and(|it| it.as_str() == "GenuineIntel")
}

/// Tells KVM which PMU the guest is to have. No vCPU may exist yet.
pub(crate) fn set_up(vm: &Vm, choice: &Choice, leaves: &[Leaf]) -> Result<(), Error> {
    if let Choice::Host(host) = choice {
        let Some(allowed) = host.filter(leaves) else { return Ok(()) };
        return vm.allow_pmu_events(&allowed.events, allowed.fixed_counters).doing("filter events");
    }
    vm.enable_if_present(KVM_CAP_PMU_CAPABILITY, KVM_PMU_CAP_DISABLE.into())
        .doing("turn KVM's PMU off")?;
    let Choice::Model(spec) = choice else { return Ok(()) };
    if spec.family().is_arm() {
        return Err(Error::Pmu("the guest is an x86 one; use --pmu intel, amd or host".to_owned()));
    }
    vm.disable_pit_reinjection().doing("set up the PIT")
}

/// What must live until the next entry is over.
pub(crate) type EntryGuard = Option<DryRun>;

impl EmulatedPmu<'_> {
    pub(crate) fn count_retired(&mut self, counts: &Counts) {
        // Intel's taken branches are the near ones, and its loads include prefetches.
        let is_intel = self.emulation.spec.vendor() == Vendor::Intel;
        let amount = |event| {
            let has_flow = |it: Flow| {
                it.is(event) && !(is_intel && it.is_far() && event == Event::TakenBranches)
            };
            let has_operation = |it: Operation| {
                it.is(event) || is_intel && it == Operation::Prefetch && Operation::Load.is(event)
            };
            match Operation::EVENTS.contains(&event) {
                true => counts.performing(has_operation),
                false => counts.matching(has_flow),
            }
        };
        self.model.retire_many(counts.is_user, amount);
    }

    /// How many instructions may be interpreted before the counters must be brought up to date.
    /// None while an interrupt waits for KVM, or while a counter runs on another clock.
    pub(crate) fn headroom(&self) -> u64 {
        let needs_kvm = !self.emulation.is_exact() && self.model.is_counting();
        if needs_kvm || self.state.wants_interrupt { 0 } else { self.model.headroom() }
    }

    /// Serves a read of `msr`, or a write of `value` to it.
    pub(crate) fn access(&mut self, cpu: &mut Cpu, msr: u32, value: Option<u64>, to: &dyn Client) {
        self.used.accesses += 1;
        cpu.answer_msr(match value {
            None => self.model.read_msr(msr).ok(),
            Some(value) => self.model.write_msr(msr, value).ok().map(|()| value),
        });
        if value.is_some() {
            self.warn_of_stuck_counters(to);
        }
    }

    /// Puts a trap on the guest's current #GP handler.
    pub(crate) fn watch_for_rdpmc(&mut self, cpu: &mut Cpu, shared: &Shared) {
        let Some(handler) = rdpmc::gp_handler(cpu) else { return };
        let is_set = |(at, physical)| at == handler && is_trap(&cpu.ram, physical);
        if !self.state.trap.is_some_and(is_set) {
            let physical = shared.traps.set(cpu, handler, Purpose::Rdpmc, &shared.pause_gate).ok();
            self.state.trap = Some(handler).zip(physical);
        }
    }

    /// Serves an exit at a trap, or without a `hit` at the fallback handler's port. Gives
    /// the hit back unless it was an RDPMC.
    pub(crate) fn trap(
        &mut self,
        hit: Option<Hit>,
        vcpu: u8,
        cpu: &mut Cpu,
    ) -> Result<Option<Hit>, Stop> {
        let is_fallback = hit.is_none() && last_out(cpu).0 == layout::FALLBACK_HANDLER.0;
        let is_ours = is_fallback || hit.is_some_and(|it| it.is_for_rdpmc);
        let fault = if is_ours { Fault::on_stack(cpu) } else { None };
        if let Some(fault) = &fault
            && let Some(index) = fault.permitted_rdpmc(cpu)
        {
            self.used.accesses += 1;
            let value = self.model.rdpmc(index);
            if value.and_then(|value| fault.complete_rdpmc(cpu, value)).is_some() {
                return Ok(None);
            }
        }
        if is_fallback {
            if let Some(fault) = fault {
                fault.undo(cpu);
            }
            // The guest has no IDT of its own.
            return Err(Stop::TripleFault(vcpu));
        }
        Ok(hit)
    }

    /// KVM itself moves the vCPU on from an access.
    pub(crate) fn complete(&mut self, _: &mut Cpu) {}

    /// Before each entry: delivers an overflow's interrupt, or asks for the dry run that it needs.
    pub(crate) fn interrupt(
        &mut self,
        cpu: &mut Cpu,
        last_kicks: Kicks,
        stepper: &mut Stepper<'_>,
        vm: &Vm,
        shared: &Shared,
    ) -> Result<EntryGuard, Error> {
        // A guest may load an IDT after it has set its counters up.
        if self.used.accesses > 0 && last_kicks.contains(Kick::CONTROL) {
            self.watch_for_rdpmc(cpu, shared);
        }
        if self.emulation.is_exact() {
            stepper.follow_counters(self.model.running().map(|it| it.event));
        }
        self.state.wants_interrupt |= self.model.take_interrupt();
        if !self.state.wants_interrupt {
            return Ok(None);
        }
        let delivery =
            self.state.lvtpc.deliver(cpu, last_kicks, vm, shared).doing("interrupt a vCPU")?;
        match delivery {
            Delivery::NeedsDryRun => return DryRun::new(&cpu.fd).map(Some).doing("run a vCPU"),
            Delivery::Delivered(vector) => {
                self.used.interrupts += 1;
                stepper.expect_interrupt(vector);
            }
            Delivery::Masked => {}
        }
        self.model.note_delivery(matches!(delivery, Delivery::Delivered(_)));
        self.state.wants_interrupt = false;
        Ok(None)
    }
}
