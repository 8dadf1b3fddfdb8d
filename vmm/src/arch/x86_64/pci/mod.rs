//! One PCI bus, reached by configuration mechanism 1 (PCI Local Bus 3.0, 3.2.2.3.2).
//!
//! Slot 0 is a host bridge, without which Linux does not trust the mechanism. The disks follow.
//! Each has one memory BAR, placed as firmware would have, and interrupts by MSI-X alone: that
//! needs no routing table, and costs the guest no exit to acknowledge.

mod config_space;
#[cfg(fuzzing)]
pub mod fuzzing;
mod msix;
#[cfg(test)]
mod tests;
mod virtio;

use std::io;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};
use std::sync::{Mutex, MutexGuard, PoisonError};

use kvm_bindings::kvm_msi;

use self::config_space::{BAR_SIZE, ConfigSpace, Identity};
use self::msix::Msix;
use self::virtio::Transport;
use super::layout::{PCI_WINDOW, port};
use crate::devices::{Block, Power, read_bytes};
use crate::{Disk, Ram};

/// The ids that Red Hat has set aside for a generic virtual host bridge.
const HOST_BRIDGE: Identity = Identity { vendor: 0x1b36, device: 0x0008, class: 0x06_00_00 };

type Interrupt = Box<dyn Fn(kvm_msi) + Send + Sync>;

pub(super) struct Bus {
    /// CONFIG_ADDRESS.
    address: AtomicU32,
    slots: Vec<Slot>,
    interrupt: Interrupt,
}

/// The halves are locked apart, so that decoding an address never waits for another disk's I/O.
struct Slot {
    config: Mutex<ConfigSpace>,
    device: Option<Mutex<Transport>>,
}

impl Bus {
    pub(super) fn new(
        ram: &Ram,
        disks: &[Disk],
        power: &Power,
        interrupt: Interrupt,
    ) -> io::Result<Self> {
        let mut slots = vec![Slot { config: ConfigSpace::new(HOST_BRIDGE).into(), device: None }];
        let bars = PCI_WINDOW.step_by(BAR_SIZE.into());
        for (index, (disk, bar)) in disks.iter().zip(bars).enumerate() {
            let device = Transport::new(ram.clone(), Block::new(disk, index, power.clone())?);
            let config = Transport::config_space(bar).into();
            slots.push(Slot { config, device: Some(device.into()) });
        }
        Ok(Self { address: AtomicU32::new(0), slots, interrupt })
    }

    /// Only a whole dword reaches CONFIG_ADDRESS: its second byte is also the reset port.
    pub(super) fn decodes(port: u16, size: usize) -> bool {
        (port, size) == (port::PCI_ADDRESS, 4) || port & !3 == port::PCI_DATA
    }

    pub(super) fn port_read(&self, port: u16, data: &mut [u8]) {
        data.fill(u8::MAX);
        if port == port::PCI_ADDRESS {
            read_bytes(&self.address.load(SeqCst).to_le_bytes(), 0, data);
        } else if let Some((slot, offset)) = self.selected(port) {
            lock(&slot.config).read(offset, data);
        }
    }

    pub(super) fn port_write(&self, port: u16, data: &[u8]) {
        if let (port::PCI_ADDRESS, Ok(address)) = (port, data.try_into()) {
            self.address.store(u32::from_le_bytes(address), SeqCst);
        } else if let Some((slot, offset)) = self.selected(port) {
            lock(&slot.config).write(offset, data);
            self.send_interrupts(slot);
        }
    }

    pub(super) fn mmio_read(&self, address: u64, data: &mut [u8]) {
        if let Some((_, device, offset)) = self.mapped_at(address) {
            lock(device).read(offset, data);
        }
    }

    pub(super) fn mmio_write(&self, address: u64, data: &[u8]) {
        if let Some((slot, device, offset)) = self.mapped_at(address) {
            lock(device).write(offset, data);
            self.send_interrupts(slot);
        }
    }

    /// The slot and register that an access to CONFIG_DATA reaches.
    fn selected(&self, port: u16) -> Option<(&Slot, usize)> {
        let [register, place, bus, enable] = self.address.load(SeqCst).to_le_bytes();
        let (device, function) = (place >> 3, place & 7);
        let exists = enable & 0x80 != 0 && bus == 0 && function == 0;
        let slot = self.slots.get(usize::from(device)).filter(|_| exists)?;
        Some((slot, usize::from(register & !3) + usize::from(port & 3)))
    }

    fn mapped_at(&self, address: u64) -> Option<(&Slot, &Mutex<Transport>, u16)> {
        self.slots.iter().find_map(|slot| {
            Some((slot, slot.device.as_ref()?, lock(&slot.config).offset_in_bar(address)?))
        })
    }

    fn send_interrupts(&self, slot: &Slot) {
        let Some(device) = &slot.device else { return };
        let mut device = lock(device);
        if Msix::may_send(&lock(&slot.config)) {
            device.msix.send_pending(&self.interrupt);
        }
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
