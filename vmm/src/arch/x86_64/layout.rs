//! The guest's physical addresses, ports and interrupt lines.
//!
//! What we prepare for every guest lies in the PC's ROM area, where no kernel loads itself.

use std::ops::Range;

use tprof_introspect::memory::PhysAddr;

use crate::devices::virtio::mmio::Slot;
use crate::{Config, Transport};

pub(crate) const PAGE: u64 = 4096;

/// Three words of the BIOS data area.
pub(crate) const BIOS_COM1_PORT: PhysAddr = PhysAddr(0x400);
pub(crate) const BIOS_EXTENDED_DATA_SEGMENT: PhysAddr = PhysAddr(0x40e);
pub(crate) const BIOS_CONVENTIONAL_KIB: PhysAddr = PhysAddr(0x413);
/// Linux's `boot_params`.
pub(crate) const ZERO_PAGE: PhysAddr = PhysAddr(0x7000);
/// The end of the RAM below 1 MiB that a kernel may use.
pub(crate) const CONVENTIONAL_END: u64 = 0x9_fc00;
pub(crate) const ROM_AREA: Range<u64> = 0xc_0000..0x10_0000;
pub(crate) const PAGE_TABLES: Range<u64> = 0xc_0000..0xe_0000;
/// The RSDP comes first, where kernels search for it.
pub(crate) const ACPI_TABLES: PhysAddr = PhysAddr(0xe_0000);
/// What a Multiboot or PVH kernel is told.
pub(crate) const BOOT_RECORDS: Range<u64> = 0xe_6000..0xe_e000;
pub(crate) const MP_TABLE: PhysAddr = PhysAddr(0xe_e000);
/// The first place in the BIOS's ROM where kernels search for it.
pub(crate) const MP_POINTER: PhysAddr = PhysAddr(0xf_0000);
pub(crate) const GDT: PhysAddr = PhysAddr(0xf_1000);
/// An IDT with only a #GP gate, and its handler: RDPMC needs them until the guest has its own.
pub(crate) const FALLBACK_IDT: PhysAddr = PhysAddr(0xf_1100);
pub(crate) const FALLBACK_HANDLER: PhysAddr = PhysAddr(0xf_1200);
pub(crate) const COMMAND_LINE: PhysAddr = PhysAddr(0xf_2000);
pub(crate) const COMMAND_LINE_SIZE: usize = 4096;
pub(crate) const STACK_BOTTOM: u64 = 0xf_3000;
pub(crate) const STACK_TOP: u64 = 0xf_f000;

/// This range is for devices, and holds no RAM.
pub(crate) const DEVICE_HOLE: Range<u64> = 3 << 30..4 << 30;
const FIRST_VIRTIO_MMIO: u64 = 0xd000_0000;
pub(crate) const IO_APIC: u32 = 0xfec0_0000;
/// What KVM's I/O APIC has in its own register.
pub(crate) const IO_APIC_ID: u8 = 0;
pub(crate) const LOCAL_APIC: u32 = 0xfee0_0000;
/// Three pages that KVM needs to run real-mode code on older Intel CPUs.
pub(crate) const KVM_TSS: usize = 0xfffb_d000;

pub(crate) mod port {
    pub(crate) const PIT: u16 = 0x40;
    pub(crate) const KEYBOARD_COMMAND: u16 = 0x64;
    pub(crate) const RTC_INDEX: u16 = 0x70;
    pub(crate) const RTC_DATA: u16 = 0x71;
    /// Where the fallback #GP handler's `out` goes. A PC has nothing there.
    pub(crate) const TRAP: u16 = 0xe3;
    pub(crate) const EXIT: u16 = 0xf4;
    pub(crate) const COM2: u16 = 0x2f8;
    pub(crate) const COM1: u16 = 0x3f8;
    pub(crate) const UART_SIZE: u16 = 8;
    /// ACPI's sleep control and status registers.
    pub(crate) const SLEEP_CONTROL: u16 = 0x500;
    /// QEMU's fw_cfg.
    pub(crate) const FW_CFG_SELECTOR: u16 = 0x510;
    pub(crate) const FW_CFG_DATA: u16 = 0x511;
    pub(crate) const RESET_CONTROL: u16 = 0xcf9;
}

pub(crate) mod irq {
    pub(crate) const COM2: u32 = 3;
    pub(crate) const COM1: u32 = 4;
    /// ISA lines that no device of a PC is assumed to have.
    pub(super) const VIRTIO_MMIO: [u32; 5] = [5, 6, 7, 10, 11];
}

/// Where the virtio devices are, if they are memory-mapped.
pub(crate) fn virtio_slots(config: &Config) -> impl Iterator<Item = Slot> + use<> {
    let count = if config.transport == Transport::Mmio { config.virtio_devices() } else { 0 };
    let addresses = (FIRST_VIRTIO_MMIO..).step_by(Slot::SIZE.into());
    addresses.zip(irq::VIRTIO_MMIO).take(count).map(|(address, irq)| Slot { address, irq })
}

/// The physical ranges that hold `bytes` of RAM.
pub(crate) fn ram_banks(bytes: u64) -> impl Iterator<Item = Range<u64>> {
    let low = bytes.min(DEVICE_HOLE.start);
    let high = DEVICE_HOLE.end..DEVICE_HOLE.end.saturating_add(bytes - low);
    [0..low, high].into_iter().filter(|bank| !bank.is_empty())
}
