//! The interrupt controller, which is KVM's: a GICv3, or a GICv2 where the host has only that.

use std::io;

use kvm_bindings::{
    KVM_ARM_IRQ_TYPE_SHIFT, KVM_ARM_IRQ_TYPE_SPI, KVM_DEV_ARM_VGIC_CTRL_INIT,
    KVM_DEV_ARM_VGIC_GRP_ADDR, KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_VGIC_V2_ADDR_TYPE_CPU,
    KVM_VGIC_V2_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST,
    kvm_create_device, kvm_device_attr, kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V2,
    kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3,
};
use kvm_ioctls::{DeviceFd, VmFd};

use super::layout::{GIC_DISTRIBUTOR, GICV2_CPU_INTERFACE, GICV3_REDISTRIBUTORS};

const FIRST_SPI: u32 = 32;
const MAX_V2_CPUS: u8 = 8;

pub(super) struct Gic {
    device: DeviceFd,
    pub(super) is_v3: bool,
    cpus: u8,
}

/// The number by which `KVM_IRQ_LINE` knows a shared interrupt.
pub(super) fn line(spi: u32) -> u32 {
    KVM_ARM_IRQ_TYPE_SPI << KVM_ARM_IRQ_TYPE_SHIFT | (FIRST_SPI + spi)
}

impl Gic {
    /// No vCPU may exist yet.
    pub(super) fn new(vm: &VmFd, cpus: u8) -> io::Result<Self> {
        let create = |type_| vm.create_device(&mut kvm_create_device { type_, fd: 0, flags: 0 });
        let v3 = create(kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V3);
        let is_v3 = v3.is_ok();
        if !is_v3 && cpus > MAX_V2_CPUS {
            return Err(io::Error::other("this host's GICv2 serves at most 8 vCPUs"));
        }
        let device = v3.or_else(|_| create(kvm_device_type_KVM_DEV_TYPE_ARM_VGIC_V2))?;
        let gic = Self { device, is_v3, cpus };
        let kinds = match is_v3 {
            true => [KVM_VGIC_V3_ADDR_TYPE_DIST, KVM_VGIC_V3_ADDR_TYPE_REDIST],
            false => [KVM_VGIC_V2_ADDR_TYPE_DIST, KVM_VGIC_V2_ADDR_TYPE_CPU],
        };
        for (kind, [address, _]) in kinds.into_iter().zip(gic.regions()) {
            gic.set(KVM_DEV_ARM_VGIC_GRP_ADDR, kind, &raw const address as u64)?;
        }
        Ok(gic)
    }

    /// The address and size of the distributor, and of the part that is the CPUs'.
    pub(super) fn regions(&self) -> [[u64; 2]; 2] {
        match self.is_v3 {
            true => [
                [GIC_DISTRIBUTOR, 0x1_0000],
                [GICV3_REDISTRIBUTORS, 0x2_0000 * u64::from(self.cpus)],
            ],
            false => [[GIC_DISTRIBUTOR, 0x1000], [GICV2_CPU_INTERFACE, 0x2000]],
        }
    }

    /// All vCPUs must exist by now.
    pub(super) fn start(&self) -> io::Result<()> {
        self.set(KVM_DEV_ARM_VGIC_GRP_CTRL, KVM_DEV_ARM_VGIC_CTRL_INIT, 0)
    }

    fn set(&self, group: u32, attribute: u32, addr: u64) -> io::Result<()> {
        let attribute = kvm_device_attr { flags: 0, group, attr: attribute.into(), addr };
        Ok(self.device.set_device_attr(&attribute)?)
    }
}
