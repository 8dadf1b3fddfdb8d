//! The guest's physical addresses and interrupt lines. RAM, the GIC's distributor and the console
//! are where QEMU's `virt` has them.

use std::ops::Range;

use crate::devices::virtio::mmio::Slot;

pub(super) const GIC_DISTRIBUTOR: u64 = 0x0800_0000;
pub(super) const GICV2_CPU_INTERFACE: u64 = 0x0801_0000;
pub(super) const GICV3_REDISTRIBUTORS: u64 = 0x1000_0000;

/// Each device has this much to itself, so that a guest with any page size can map it alone.
pub(super) const DEVICE_SIZE: u64 = 0x1_0000;
pub(super) const CONSOLE: u64 = 0x0900_0000;
pub(super) const RTC: u64 = 0x0901_0000;
pub(super) const DOORBELL: u64 = 0x0904_0000;
pub(super) const MAILBOX: u64 = 0x0905_0000;
pub(super) const EXIT: u64 = 0x0906_0000;
const FIRST_VIRTIO: u64 = 0x0a00_0000;

pub(super) const RAM: u64 = 0x4000_0000;

/// Shared interrupts, counted from the first.
pub(super) mod spi {
    pub(crate) const CONSOLE: u32 = 1;
    pub(crate) const DOORBELL: u32 = 2;
    pub(super) const FIRST_VIRTIO: u32 = 16;
}

/// Private interrupts, counted from the first, as Arm's Base System Architecture has them.
pub(super) mod ppi {
    pub(crate) const PMU: u32 = 7;
    /// Secure, physical, virtual, and the hypervisor's.
    pub(crate) const TIMERS: [u32; 4] = [13, 14, 11, 10];
}

/// Where the virtio devices go, in order, each with a shared interrupt.
pub(super) fn virtio_slots() -> impl Iterator<Item = Slot> {
    (0..)
        .zip(spi::FIRST_VIRTIO..)
        .map(|(n, irq)| Slot { address: FIRST_VIRTIO + n * DEVICE_SIZE, irq })
}

/// The physical ranges that hold `bytes` of RAM.
pub(crate) fn ram_banks(bytes: u64) -> impl Iterator<Item = Range<u64>> {
    std::iter::once(RAM..RAM.saturating_add(bytes))
}
