//! The CPU that a guest sees: what KVM can offer, as one socket of single-threaded cores with no
//! PMU. Leaves are those of the Intel SDM, volume 2A, and the AMD APM, volume 3, appendix E.

use kvm_bindings::{
    CpuId, KVM_CPUID_FLAG_SIGNIFCANT_INDEX, KVM_MAX_CPUID_ENTRIES, kvm_cpuid_entry2 as Leaf,
};
use kvm_ioctls::{Cap, Kvm};

use crate::Error;
use crate::error::Doing;

const FEATURES: u32 = 1;
const INTEL_CACHES: u32 = 4;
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

const ECX_PDCM: u32 = 1 << 15;
const ECX_TSC_DEADLINE: u32 = 1 << 24;
const ECX_HYPERVISOR: u32 = 1 << 31;
const EDX_HTT: u32 = 1 << 28;
const AMD_ECX_PERFCTR_CORE: u32 = 1 << 23;

/// KVM's APIC timer ticks once a nanosecond.
const APIC_KHZ: u32 = 1_000_000;

/// Whether this CPU has VT-x or AMD-V. A KVM without them interprets the guest's ring 0.
pub fn has_hardware_virtualization() -> bool {
    let host = raw_cpuid::CpuId::new();
    host.get_feature_info().is_some_and(|it| it.has_vmx())
        || host.get_extended_processor_and_feature_identifiers().is_some_and(|it| it.has_svm())
}

pub(super) fn for_vcpu(kvm: &Kvm, index: u8, cpus: u8, tsc_khz: u32) -> Result<CpuId, Error> {
    let supported = kvm.get_supported_cpuid(KVM_MAX_CPUID_ENTRIES).doing("read KVM's CPUID")?;
    let mut leaves = supported.as_slice().to_vec();
    place(&mut leaves, index.into(), cpus.into());
    for leaf in &mut leaves {
        match leaf.function {
            FEATURES => {
                leaf.ecx = leaf.ecx & !ECX_PDCM | ECX_HYPERVISOR;
                if kvm.check_extension(Cap::TscDeadlineTimer) {
                    leaf.ecx |= ECX_TSC_DEADLINE;
                }
            }
            AMD_FEATURES => leaf.ecx &= !AMD_ECX_PERFCTR_CORE,
            INTEL_PERFMON | AMD_PERFMON => [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx] = [0; 4],
            HYPERVISOR => leaf.eax = HYPERVISOR_TIMING,
            _ => {}
        }
    }
    leaves.push(Leaf {
        function: HYPERVISOR_TIMING,
        eax: tsc_khz,
        ebx: APIC_KHZ,
        ..Leaf::default()
    });
    CpuId::from_entries(&leaves).map_err(|_| Error::Lacks("room for our CPUID leaves"))
}

/// Describes core `id` of `cores`.
fn place(leaves: &mut Vec<Leaf>, id: u32, cores: u32) {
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
        leaves.extend((0..).zip(levels).map(|(index, (eax, ebx, kind))| Leaf {
            function,
            index,
            flags: KVM_CPUID_FLAG_SIGNIFCANT_INDEX,
            eax,
            ebx,
            ecx: kind << 8 | index,
            edx: id,
            ..Leaf::default()
        }));
    }
}
