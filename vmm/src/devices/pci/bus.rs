//! One bus, reached by configuration mechanism 1 (3.2.2.3.2).
//!
//! Slot 0 is a host bridge, without which Linux does not trust the mechanism. The devices follow.

use std::ops::Range;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use kvm_bindings::kvm_msi;
use parking_lot::Mutex;

use super::PciDevice;
use super::config_space::{BAR_SIZE, ConfigSpace, Identity};
use super::msix::Msix;
use crate::devices::read_bytes;

pub(crate) const CONFIG_ADDRESS: u16 = 0xcf8;
const CONFIG_DATA: u16 = 0xcfc;
/// Where BARs may lie. RAM must leave it free.
pub(crate) const MEMORY_WINDOW: Range<u32> = 0xe000_0000..0xf000_0000;

/// The ids that Red Hat has set aside for a generic virtual host bridge.
const HOST_BRIDGE: Identity = Identity { vendor: 0x1b36, device: 0x0008, class: 0x06_00_00 };

type Interrupt = Box<dyn Fn(kvm_msi) + Send + Sync>;

pub(crate) struct Bus {
    /// CONFIG_ADDRESS.
    address: AtomicU32,
    slots: Vec<Slot>,
    interrupt: Interrupt,
}

/// The halves are locked apart, so that decoding an address never waits for another device's I/O.
struct Slot {
    config: Mutex<ConfigSpace>,
    device: Option<Box<Mutex<dyn PciDevice>>>,
}

impl Bus {
    pub(crate) fn new(
        devices: impl IntoIterator<Item = impl PciDevice + 'static>,
        interrupt: Interrupt,
    ) -> Self {
        let mut slots = vec![Slot { config: ConfigSpace::new(HOST_BRIDGE).into(), device: None }];
        for (device, bar) in devices.into_iter().zip(MEMORY_WINDOW.step_by(BAR_SIZE.into())) {
            let mut config = device.config_space();
            config.add_bar(bar);
            slots.push(Slot { config: config.into(), device: Some(Box::new(Mutex::new(device))) });
        }
        Self { address: AtomicU32::new(0), slots, interrupt }
    }

    /// Only a whole dword reaches CONFIG_ADDRESS: its second byte is also the reset port.
    pub(crate) fn decodes(port: u16, size: usize) -> bool {
        (port, size) == (CONFIG_ADDRESS, 4) || port & !3 == CONFIG_DATA
    }

    pub(crate) fn port_read(&self, port: u16, data: &mut [u8]) {
        data.fill(u8::MAX);
        if port == CONFIG_ADDRESS {
            read_bytes(&self.address.load(SeqCst).to_le_bytes(), 0, data);
        } else if let Some((slot, offset)) = self.selected(port) {
            slot.config.lock().read(offset, data);
        }
    }

    pub(crate) fn port_write(&self, port: u16, data: &[u8]) {
        if let (CONFIG_ADDRESS, Ok(address)) = (port, data.try_into()) {
            self.address.store(u32::from_le_bytes(address), SeqCst);
        } else if let Some((slot, offset)) = self.selected(port) {
            slot.config.lock().write(offset, data);
            self.send_interrupts(slot);
        }
    }

    pub(crate) fn mmio_read(&self, address: u64, data: &mut [u8]) {
        if let Some((_, device, offset)) = self.mapped_at(address) {
            device.lock().read(offset, data);
        }
    }

    pub(crate) fn mmio_write(&self, address: u64, data: &[u8]) {
        if let Some((slot, device, offset)) = self.mapped_at(address) {
            device.lock().write(offset, data);
            self.send_interrupts(slot);
        }
    }

    /// Interrupts for the first queue of the device with this `index`.
    pub(crate) fn raise(&self, index: usize) {
        if let Some(slot @ Slot { device: Some(device), .. }) = self.slots.get(1 + index) {
            device.lock().raise(0);
            self.send_interrupts(slot);
        }
    }

    /// The slot and register that an access to CONFIG_DATA reaches.
    fn selected(&self, port: u16) -> Option<(&Slot, usize)> {
        let [register, place, bus, enable] = self.address.load(SeqCst).to_le_bytes();
        let (device, function) = (place >> 3, place & 7);
        if enable & 0x80 == 0 || bus != 0 || function != 0 {
            return None;
        }
        let slot = self.slots.get(usize::from(device))?;
        Some((slot, usize::from(register & !3) + usize::from(port & 3)))
    }

    fn mapped_at(&self, address: u64) -> Option<(&Slot, &Mutex<dyn PciDevice>, u16)> {
        self.slots.iter().find_map(|slot| {
            Some((slot, slot.device.as_deref()?, slot.config.lock().offset_in_bar(address)?))
        })
    }

    fn send_interrupts(&self, slot: &Slot) {
        let Some(device) = &slot.device else { return };
        let mut device = device.lock();
        if Msix::may_send(&slot.config.lock()) {
            device.msix().send_pending(&self.interrupt);
        }
    }
}
