//! Creating the VM and its vCPUs.

use kvm_bindings::{KVM_PIT_SPEAKER_DUMMY, Msrs, kvm_msr_entry, kvm_pit_config};
use kvm_ioctls::{Cap, Kvm, VcpuFd};

use super::boot::Entry;
use super::{cpuid, layout, msr_filter, pmu};
use crate::error::Doing;
use crate::pmu::Emulation;
use crate::sys::ioctl::Vm;
use crate::{Config, Error, Ram};

/// The most vCPUs that 8-bit APIC ids can tell apart, with one id left for the I/O APIC.
pub const MAX_CPUS: u8 = 254;

/// What firmware would have set.
const BOOT_MSRS: [(u32, u64); 2] = [
    // IA32_MISC_ENABLE: fast strings.
    (0x1a0, 1),
    // IA32_MTRR_DEF_TYPE: MTRRs on, and all memory write-back.
    (0x2ff, 1 << 11 | 6),
];

pub(crate) const NEEDED_CAPS: [(Cap, &str); 3] = [
    (Cap::Irqchip, "KVM_CAP_IRQCHIP"),
    (Cap::ImmediateExit, "KVM_CAP_IMMEDIATE_EXIT"),
    (Cap::SyncRegs, "KVM_CAP_SYNC_REGS"),
];

/// The first vCPU starts at `entry`. The others wait for the guest to start them.
pub(crate) fn create(
    kvm: &Kvm,
    ram: Ram,
    config: &Config,
    emulation: Option<&Emulation>,
    entry: &Entry,
) -> Result<(Vm, Vec<VcpuFd>), Error> {
    let leaves = cpuid::for_machine(kvm, config, emulation)?;
    let vm = Vm::new(kvm.create_vm().doing("create a VM")?, ram)?;
    vm.set_tss_address(layout::KVM_TSS).doing("place KVM's TSS")?;
    vm.create_irq_chip().doing("create the interrupt controllers")?;
    let pit = kvm_pit_config { flags: KVM_PIT_SPEAKER_DUMMY, ..Default::default() };
    vm.create_pit2(pit).doing("create the PIT")?;
    pmu::set_up(&vm, &config.pmu, &leaves)?;
    msr_filter::install(&vm, config)?;

    let msrs = BOOT_MSRS.map(|(index, data)| kvm_msr_entry { index, data, ..Default::default() });
    let msrs = Msrs::from_entries(&msrs).expect("two entries are within KVM's limit");
    let create = |index: u8| {
        let vcpu = vm.create_vcpu(index.into()).doing("create a vCPU")?;
        let leaves = cpuid::for_vcpu(&leaves, index, config.cpus, tsc_khz(&vcpu)?)?;
        vcpu.set_cpuid2(&leaves).doing("set a vCPU's CPUID")?;
        vcpu.set_msrs(&msrs).doing("set a vCPU's MSRs")?;
        if index == 0 {
            entry.enter(&vcpu).doing("set the first vCPU's registers")?;
        }
        Ok(vcpu)
    };
    let vcpus = (0..config.cpus).map(create).collect::<Result<_, Error>>()?;
    Ok((vm, vcpus))
}

fn tsc_khz(vcpu: &VcpuFd) -> Result<u32, Error> {
    vcpu.get_tsc_khz().doing("read the TSC's rate")
}

pub(crate) fn clock_hz(vcpu: &VcpuFd) -> Result<u64, Error> {
    Ok(u64::from(tsc_khz(vcpu)?) * 1000)
}
