//! The PCI bus with one disk and no KVM, for the `virtio` fuzz target.

use tprof_introspect::memory::PhysAddr;

use super::block::Block;
use super::device::DeviceState;
use super::pci::PciTransport;
use crate::devices::pci::{Bus, MEMORY_WINDOW};
use crate::{Disk, Ram};

/// What a guest can reach of a disk.
pub struct DiskBus {
    bus: Bus,
    ram: Ram,
}

impl DiskBus {
    /// Where the disk's BAR is at first.
    pub const BAR: u32 = MEMORY_WINDOW.start;

    /// `disk` is in slot 1, and RAM has this many `bytes`.
    pub fn new(disk: Disk, bytes: u64) -> Self {
        let ram = Ram::new(bytes).expect("there is memory");
        let block = Box::new(Block::new(&disk, 0, false).expect("the disk has a size"));
        let device = DeviceState::new(block, ram.clone());
        Self { bus: Bus::new([PciTransport::new(device)], Box::new(drop)), ram }
    }

    /// The guest's RAM.
    pub fn ram(&self) -> &Ram {
        &self.ram
    }

    /// Reads a port, if it is the bus's.
    pub fn input(&self, port: u16, data: &mut [u8]) {
        if Bus::decodes(port, data.len()) {
            self.bus.port_read(port, data);
        }
    }

    /// Writes a port, if it is the bus's.
    pub fn output(&self, port: u16, data: &[u8]) {
        if Bus::decodes(port, data.len()) {
            self.bus.port_write(port, data);
        }
    }

    /// Reads a device's register.
    pub fn load(&self, address: u64, data: &mut [u8]) {
        self.bus.mmio_read(address, data);
    }

    /// Writes RAM, or else a device's register.
    pub fn store(&self, address: u64, data: &[u8]) {
        if self.ram.write(PhysAddr(address), data).is_none() {
            self.bus.mmio_write(address, data);
        }
    }
}
