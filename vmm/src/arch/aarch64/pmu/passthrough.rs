//! `--pmu host`: KVM's own PMU, cut down to what was asked for (KVM API, "ARM PMUv3" among a
//! vCPU's attributes).
//!
//! The order matters. Choosing the host's PMU resets the number of counters and must come before
//! any filter, and nothing can be changed once a vCPU's PMU has started.

use kvm_bindings::{
    KVM_ARM_VCPU_PMU_V3_CTRL, KVM_ARM_VCPU_PMU_V3_FILTER, KVM_ARM_VCPU_PMU_V3_INIT,
    KVM_ARM_VCPU_PMU_V3_IRQ, KVM_ARM_VCPU_PMU_V3_SET_PMU, KVM_CAP_ARM_PMU_V3, KVM_PMU_EVENT_ALLOW,
    kvm_device_attr, kvm_pmu_event_filter,
};
use kvm_ioctls::VcpuFd;
use tprof_sys::CoreKind;
use tprof_vpmu::{Passthrough, PassthroughError};

use super::super::register::Register;
use super::{INTERRUPT, refuse};
use crate::Error;
use crate::error::Doing;
use crate::sys::ioctl::Vm;

const PMCR: Register = Register::system(3, 3, 9, 12, 0);
/// PMCR.N, the number of event counters.
const N_SHIFT: u32 = 11;
const N_MASK: u64 = 0x1f << N_SHIFT;
/// PMCNTENSET, PMINTENSET and PMOVSSET, which have a bit for each counter.
const MASKS: [Register; 3] = [
    Register::system(3, 3, 9, 12, 1),
    Register::system(3, 0, 9, 14, 1),
    Register::system(3, 3, 9, 14, 3),
];

pub(super) fn check(vm: &Vm) -> Result<(), Error> {
    match vm.has(KVM_CAP_ARM_PMU_V3) {
        true => Ok(()),
        false => Err(refuse("this host has no PMUv3 to pass through; use --pmu armv8 or armv7")),
    }
}

/// On a host with several kinds of core, the calling thread and those that it starts keep to one.
pub(super) fn set_up(vcpus: &[VcpuFd], host: &Passthrough) -> Result<(), Error> {
    let Some(first) = vcpus.first() else { return Ok(()) };
    if let Some(kind) = CoreKind::of_host() {
        set(first, KVM_ARM_VCPU_PMU_V3_SET_PMU, &kind.pmu()).doing("choose the host's PMU")?;
        kind.confine().doing("keep to one kind of core")?;
    }
    for base_event in
        host.arm_events().map_err(|why| refuse(why.to_string()))?.into_iter().flatten()
    {
        let action = KVM_PMU_EVENT_ALLOW.to_le_bytes()[0];
        let filter = kvm_pmu_event_filter { base_event, nevents: 1, action, pad: [0; 3] };
        set(first, KVM_ARM_VCPU_PMU_V3_FILTER, &filter).doing("filter events")?;
    }
    if let Some(asked) = host.counters() {
        limit_counters(first, vcpus, asked)?;
    }
    vcpus.iter().try_for_each(|vcpu| {
        set(vcpu, KVM_ARM_VCPU_PMU_V3_IRQ, &INTERRUPT).doing("give the PMU its interrupt")?;
        set(vcpu, KVM_ARM_VCPU_PMU_V3_INIT, &()).doing("start the PMU")
    })
}

fn set<T>(vcpu: &VcpuFd, attribute: u32, value: &T) -> Result<(), kvm_ioctls::Error> {
    let (group, addr) = (KVM_ARM_VCPU_PMU_V3_CTRL, std::ptr::from_ref(value) as u64);
    vcpu.set_device_attr(&kvm_device_attr { flags: 0, group, attr: attribute.into(), addr })
}

/// KVM does not fail a number that it will not honour, so it is checked before and read back after.
///
/// An older KVM keeps the number for each vCPU, and forgets it when the guest starts that vCPU.
/// Setting it on only the first shows which kind this is.
fn limit_counters(first: &VcpuFd, vcpus: &[VcpuFd], asked: u8) -> Result<(), Error> {
    let read = |vcpu| PMCR.get(vcpu).doing("read PMCR");
    let counters = |pmcr: u64| ((pmcr & N_MASK) >> N_SHIFT).to_le_bytes()[0];
    let pmcr = read(first)?;
    if asked > counters(pmcr) {
        let why = PassthroughError::TooManyCounters { asked, available: counters(pmcr).into() };
        return Err(refuse(why.to_string()));
    }
    PMCR.set(first, pmcr & !N_MASK | u64::from(asked) << N_SHIFT).doing("write PMCR")?;
    // These reset to junk, and the guest could not clear the bits of counters that it lacks.
    MASKS.iter().try_for_each(|mask| mask.set(first, 0)).doing("reset the PMU")?;
    for vcpu in vcpus {
        if counters(read(vcpu)?) != asked {
            let why = "this host's KVM cannot hide counters from every vCPU";
            return Err(refuse(format!("{why}; use --cpus 1, or --pmu armv8,counters={asked}")));
        }
    }
    Ok(())
}
