//! Creating the VM and its vCPUs.

use std::fs;

use kvm_bindings::{
    KVM_ARM_VCPU_EL1_32BIT, KVM_ARM_VCPU_PMU_V3, KVM_ARM_VCPU_POWER_OFF, KVM_ARM_VCPU_PSCI_0_2,
    KVM_ARM_VCPU_PTRAUTH_ADDRESS, KVM_ARM_VCPU_PTRAUTH_GENERIC, KVM_CAP_ARM_EL1_32BIT,
    KVM_CAP_ARM_NISV_TO_USER, KVM_CAP_ARM_PTRAUTH_ADDRESS, kvm_vcpu_init,
};
use kvm_ioctls::{Cap, Kvm, VcpuFd};
use rustix::rand::{GetRandomFlags, getrandom};
use tprof_vpmu::Choice;

use super::boot::{DEVICE_TREE_SIZE, Entry};
use super::device_tree::{self, Description};
use super::gic::Gic;
use super::pmu;
use crate::arch::{put, refuse};
use crate::error::Doing;
use crate::pmu::Emulation;
use crate::sys::ioctl::Vm;
use crate::{Config, Error, Ram};

/// As many as on x86. A host with a GICv2 serves only eight.
pub const MAX_CPUS: u8 = 254;

/// What KVM gives a VM by default.
const ADDRESS_BITS: i32 = 40;
/// For a host that does not say how fast its cores are.
const NOMINAL_KHZ: u64 = 1_000_000;

pub(crate) const NEEDED_CAPS: [(Cap, &str); 1] = [(Cap::ImmediateExit, "KVM_CAP_IMMEDIATE_EXIT")];

/// The first vCPU starts at `entry`. The others wait for the guest to start them by PSCI.
pub(crate) fn create(
    kvm: &Kvm,
    ram: Ram,
    config: &Config,
    emulation: Option<&Emulation>,
    entry: &Entry,
) -> Result<(Vm, Vec<VcpuFd>), Error> {
    let vm = create_vm(kvm, ram)?;
    // Otherwise a device access that KVM cannot decode would be our failure, not the guest's.
    vm.enable_if_present(KVM_CAP_ARM_NISV_TO_USER, 0).doing("ask for undecodable accesses")?;
    let gic = Gic::new(&vm, config.cpus).doing("create the interrupt controller")?;
    pmu::check(&vm, config)?;

    let first = features(&vm, config)?;
    let create = |index: u8| {
        let (vcpu, mut init) = (vm.create_vcpu(index.into()).doing("create a vCPU")?, first);
        init.features[0] |= u32::from(index != 0) << KVM_ARM_VCPU_POWER_OFF;
        vcpu.vcpu_init(&init).doing("reset a vCPU").map(|()| vcpu)
    };
    let vcpus = (0..config.cpus).map(create).collect::<Result<Vec<_>, _>>()?;
    gic.start().doing("start the interrupt controller")?;
    pmu::set_up(&vm, &vcpus, config, emulation)?;
    entry.enter(&vcpus[0]).doing("set the first vCPU's registers")?;

    let mut entropy = [0; _];
    getrandom(&mut entropy, GetRandomFlags::INSECURE).doing("draw random numbers")?;
    let tree = device_tree::build(&Description { config, entry, gic: &gic, entropy });
    let tree = tree.ok().filter(|it| it.len() as u64 <= DEVICE_TREE_SIZE);
    let tree = tree.ok_or_else(|| refuse("its command line does not fit a device tree"))?;
    put(vm.ram(), entry.device_tree, &tree)?;
    Ok((vm, vcpus))
}

pub(super) fn create_vm(kvm: &Kvm, ram: Ram) -> Result<Vm, Error> {
    let fd = match kvm.get_host_ipa_limit() {
        0 => kvm.create_vm(),
        limit => kvm.create_vm_with_ipa_size(limit.min(ADDRESS_BITS).cast_unsigned()),
    };
    Vm::new(fd.doing("create a VM")?, ram)
}

fn features(vm: &Vm, config: &Config) -> Result<kvm_vcpu_init, Error> {
    let is_32_bit = config.protocol.is_armv7();
    if is_32_bit && !vm.has(KVM_CAP_ARM_EL1_32BIT) {
        return Err(Error::Lacks(
            "KVM_CAP_ARM_EL1_32BIT, for the host's cores run no 32-bit kernel",
        ));
    }
    let signs_pointers = !is_32_bit && vm.has(KVM_CAP_ARM_PTRAUTH_ADDRESS);
    let wanted = [
        (KVM_ARM_VCPU_PSCI_0_2, true),
        (KVM_ARM_VCPU_EL1_32BIT, is_32_bit),
        (KVM_ARM_VCPU_PMU_V3, matches!(config.pmu, Choice::Host(_))),
        (KVM_ARM_VCPU_PTRAUTH_ADDRESS, signs_pointers),
        (KVM_ARM_VCPU_PTRAUTH_GENERIC, signs_pointers),
    ];
    let mut init = kvm_vcpu_init::default();
    vm.get_preferred_target(&mut init).doing("ask for the host's kind of CPU")?;
    init.features[0] = wanted.into_iter().fold(0, |bits, (bit, on)| bits | u32::from(on) << bit);
    Ok(init)
}

/// The cores' highest rate. Nothing in the architecture tells it.
pub(crate) fn clock_hz(_: &VcpuFd) -> Result<u64, Error> {
    let text = fs::read_to_string("/sys/devices/system/cpu/cpu0/cpufreq/cpuinfo_max_freq");
    Ok(text.ok().and_then(|it| it.trim().parse().ok()).unwrap_or(NOMINAL_KHZ) * 1000)
}
