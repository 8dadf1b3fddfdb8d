//! The CPU that a guest sees: what KVM can offer, as one socket of single-threaded cores.
//! Leaves are those of the Intel SDM, volume 2A, and the AMD APM, volume 3, appendix E.

mod features;

use std::sync::LazyLock;

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd};
use tprof_vpmu::{Choice, cpuid::Leaf};

use crate::error::Doing;
use crate::pmu::Emulation;
use crate::{Config, Error};

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
const EXTENDED_FEATURES: u32 = 7;
const INTEL_PERFMON: u32 = 0xa;
const TOPOLOGY: u32 = 0xb;
const TOPOLOGY_V2: u32 = 0x1f;
const HYPERVISOR: u32 = 0x4000_0000;
/// The TSC's and the APIC timer's rates in kHz, as VMware and QEMU give them.
const HYPERVISOR_TIMING: u32 = 0x4000_0010;
const AMD_FEATURES: u32 = 0x8000_0001;
const AMD_SIZES: u32 = 0x8000_0008;
const AMD_CACHES: u32 = 0x8000_001d;
const AMD_TOPOLOGY: u32 = 0x8000_001e;
const AMD_PERFMON: u32 = 0x8000_0022;

/// Leaves whose other subleaves must read as zero even if only the first is there.
const WITH_SUBLEAVES: [u32; 12] =
    [4, 7, 0xf, 0x10, 0x12, 0x14, 0x17, 0x18, 0x1d, 0x1e, 0x24, AMD_CACHES];

const ECX_PDCM: u32 = 1 << 15;
const ECX_TSC_DEADLINE: u32 = 1 << 24;
const ECX_HYPERVISOR: u32 = 1 << 31;
const EXTENDED_ECX_LA57: u32 = 1 << 16;
const EDX_HTT: u32 = 1 << 28;
const AMD_ECX_PERFCTR_CORE: u32 = 1 << 23;

/// KVM's APIC timer ticks once a nanosecond.
const APIC_KHZ: u32 = 1_000_000;

pub(super) static HOST_HAS_SVM: LazyLock<bool> = LazyLock::new(|| {
    let features = raw_cpuid::CpuId::new().get_extended_processor_and_feature_identifiers();
    features.is_some_and(|it| it.has_svm())
});

/// Asked once, because under a hypervisor each CPUID is an exit.
static HOST_HAS_VMX: LazyLock<bool> =
    LazyLock::new(|| raw_cpuid::CpuId::new().get_feature_info().is_some_and(|it| it.has_vmx()));

/// Whether this CPU has VT-x or AMD-V. A KVM without them interprets the guest's ring 0.
pub fn has_hardware_virtualization() -> bool {
    *HOST_HAS_SVM || *HOST_HAS_VMX
}

/// What all vCPUs have in common.
pub(crate) fn for_machine(
    kvm: &Kvm,
    config: &Config,
    emulation: Option<&Emulation>,
) -> Result<Vec<Leaf>, Error> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("read KVM's CPUID")?;
    let mut leaves = Vec::new();
    for &kvm_cpuid_entry2 { function, index, eax, ebx, ecx, edx, .. } in supported.as_slice() {
        leaves.push(Leaf { function, index, eax, ebx, ecx, edx });
    }
    if config.is_instrumented || emulation.is_some() {
        features::keep_known(&mut leaves);
    }
    for leaf in &mut leaves {
        match leaf.function {
            FEATURES if kvm.check_extension(Cap::TscDeadlineTimer) => {
                leaf.ecx |= ECX_HYPERVISOR | ECX_TSC_DEADLINE;
            }
            FEATURES => leaf.ecx |= ECX_HYPERVISOR,
            HYPERVISOR => leaf.eax = HYPERVISOR_TIMING,
            _ => {}
        }
    }
    match &config.pmu {
        Choice::Host(host) => {
            host.edit_cpuid(&mut leaves).map_err(|it| Error::Pmu(it.to_string()))?
        }
        _ => leaves.iter_mut().for_each(hide_pmu),
    }
    if let Some(emulation) = emulation {
        emulation.spec.edit_cpuid(&mut leaves, |event| emulation.can_count(event));
    }
    Ok(leaves)
}

fn hide_pmu(leaf: &mut Leaf) {
    match leaf.function {
        FEATURES => leaf.ecx &= !ECX_PDCM,
        AMD_FEATURES => leaf.ecx &= !AMD_ECX_PERFCTR_CORE,
        INTEL_PERFMON | AMD_PERFMON => [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4],
        _ => {}
    }
}

pub(super) fn for_vcpu(common: &[Leaf], index: u8, cpus: u8, tsc_khz: u32) -> Result<CpuId, Error> {
    let mut leaves = common.to_vec();
    set_topology(&mut leaves, index.into(), cpus.into());
    let timing =
        Leaf { function: HYPERVISOR_TIMING, eax: tsc_khz, ebx: APIC_KHZ, ..Leaf::default() };
    leaves.push(timing);
    let entry = |&Leaf { function, index, eax, ebx, ecx, edx }| {
        let has_subleaves = WITH_SUBLEAVES.contains(&function)
            || leaves.iter().any(|other| other.function == function && other.index != 0);
        let flags = if has_subleaves { KVM_CPUID_FLAG_SIGNIFCANT_INDEX } else { 0 };
        kvm_cpuid_entry2 { function, index, flags, eax, ebx, ecx, edx, ..Default::default() }
    };
    let entries: Vec<_> = leaves.iter().map(entry).collect();
    CpuId::from_entries(&entries).map_err(|_| Error::Lacks("room for our CPUID leaves"))
}

pub(super) fn has_five_levels(vcpu: &VcpuFd) -> Result<bool, kvm_ioctls::Error> {
    let leaves = vcpu.get_cpuid2(KVM_MAX_CPUID_ENTRIES)?;
    let leaf =
        leaves.as_slice().iter().find(|it| (it.function, it.index) == (EXTENDED_FEATURES, 0));
    Ok(leaf.is_some_and(|it| it.ecx & EXTENDED_ECX_LA57 != 0))
}

/// Describes core `id` of `cores`.
fn set_topology(leaves: &mut Vec<Leaf>, id: u32, cores: u32) {
    let id_bits = cores.next_power_of_two().trailing_zeros();
    // In a cache's leaf: only the third level is shared between the cores.
    let share = |eax: u32| eax & 0x3fff | if eax >> 5 & 7 >= 3 { (cores - 1) << 14 } else { 0 };
    leaves.retain(|leaf| !matches!(leaf.function, TOPOLOGY | TOPOLOGY_V2));
    for leaf in leaves.iter_mut() {
        match leaf.function {
            FEATURES => {
                leaf.ebx = leaf.ebx & 0xffff | cores << 16 | id << 24;
                leaf.edx |= EDX_HTT;
            }
            INTEL_CACHES if leaf.eax != 0 => leaf.eax = share(leaf.eax) | (cores - 1).min(63) << 26,
            AMD_CACHES => leaf.eax = share(leaf.eax),
            AMD_SIZES => leaf.ecx = id_bits << 12 | (cores - 1),
            AMD_TOPOLOGY => [leaf.eax, leaf.ebx, leaf.ecx] = [id, id, 0],
            _ => {}
        }
    }
    // (shift, count, type) for threads, cores, and the end of the list.
    let levels = [(0, 1, 1), (id_bits, cores, 2), (0, 0, 0)];
    for function in [TOPOLOGY, TOPOLOGY_V2] {
        for (index, (eax, ebx, kind)) in (0..).zip(levels) {
            leaves.push(Leaf { function, index, eax, ebx, ecx: kind << 8 | index, edx: id });
        }
    }
}
