//! The memory-mapped transport (4.2.2).

use parking_lot::Mutex;
use virtio_bindings::virtio_mmio::*;

use super::device::{DeviceState, QUEUE_SIZE, Register};
use crate::devices::read_bytes;

/// The place of a device.
#[derive(Clone, Copy)]
pub(crate) struct Slot {
    pub(crate) address: u64,
    pub(crate) irq: u32,
}

impl Slot {
    /// The registers and the configuration of any device fit in this.
    pub(crate) const SIZE: u16 = 4096;
}

/// A machine's memory-mapped devices.
#[derive(Default)]
pub(crate) struct MmioBus(Vec<(Slot, Mutex<MmioTransport>)>);

impl MmioBus {
    pub(crate) fn new(slots: impl Iterator<Item = Slot>, devices: Vec<DeviceState>) -> Self {
        Self(slots.zip(devices.into_iter().map(|it| MmioTransport::new(it).into())).collect())
    }

    /// `None` if there is no device at `address`.
    pub(crate) fn read(&self, address: u64, data: &mut [u8]) -> Option<()> {
        self.find(address).map(|(_, device, offset)| device.lock().read(offset, data))
    }

    /// Gives the interrupt to raise, if any.
    pub(crate) fn write(&self, address: u64, data: &[u8]) -> Option<u32> {
        let ((irq, device, offset), word) = (self.find(address)?, data.try_into().ok()?);
        device.lock().write(offset, u32::from_le_bytes(word)).then_some(irq)
    }

    /// Notes that the device with this `index` has used a buffer, and gives the interrupt to raise.
    pub(crate) fn raise(&self, index: usize) -> Option<u32> {
        let (slot, device) = self.0.get(index)?;
        device.lock().interrupt_status |= VIRTIO_MMIO_INT_VRING;
        Some(slot.irq)
    }

    fn find(&self, address: u64) -> Option<(u32, &Mutex<MmioTransport>, u16)> {
        self.0.iter().find_map(|(slot, device)| {
            let offset = u16::try_from(address.checked_sub(slot.address)?).ok()?;
            (offset < Slot::SIZE).then_some((slot.irq, device, offset))
        })
    }
}

pub(crate) struct MmioTransport {
    device: DeviceState,
    interrupt_status: u32,
}

impl MmioTransport {
    pub(crate) fn new(device: DeviceState) -> Self {
        Self { device, interrupt_status: 0 }
    }

    pub(crate) fn read(&self, offset: u16, data: &mut [u8]) {
        let value = match u32::from(offset) {
            offset @ VIRTIO_MMIO_CONFIG.. => {
                return self.device.read_config((offset - VIRTIO_MMIO_CONFIG) as usize, data);
            }
            VIRTIO_MMIO_MAGIC_VALUE => u32::from_le_bytes(*b"virt"),
            VIRTIO_MMIO_VERSION => 2,
            VIRTIO_MMIO_DEVICE_ID => self.device.id(),
            VIRTIO_MMIO_QUEUE_NUM_MAX if self.device.selected_queue().is_some() => {
                QUEUE_SIZE.into()
            }
            // There is no shared memory region, whichever is selected.
            VIRTIO_MMIO_SHM_LEN_LOW | VIRTIO_MMIO_SHM_LEN_HIGH => u32::MAX,
            VIRTIO_MMIO_INTERRUPT_STATUS => self.interrupt_status,
            offset => register_at(offset).map_or(0, |it| self.device.read(it)),
        };
        read_bytes(&value.to_le_bytes(), 0, data);
    }

    /// Says whether the driver is to be interrupted.
    pub(crate) fn write(&mut self, offset: u16, value: u32) -> bool {
        match (u32::from(offset), value) {
            (VIRTIO_MMIO_QUEUE_NOTIFY, _)
                if value.try_into().is_ok_and(|it| self.device.queues.notify(it)) =>
            {
                self.interrupt_status |= VIRTIO_MMIO_INT_VRING;
                return true;
            }
            (VIRTIO_MMIO_INTERRUPT_ACK, _) => self.interrupt_status &= !value,
            (VIRTIO_MMIO_STATUS, 0) => self.interrupt_status = 0,
            _ => {}
        }
        if let Some(register) = register_at(offset.into()) {
            self.device.write(register, value);
        }
        false
    }
}

fn register_at(offset: u32) -> Option<Register> {
    Some(match offset {
        VIRTIO_MMIO_DEVICE_FEATURES_SEL => Register::DeviceFeatureSelect,
        VIRTIO_MMIO_DEVICE_FEATURES => Register::DeviceFeature,
        VIRTIO_MMIO_DRIVER_FEATURES_SEL => Register::DriverFeatureSelect,
        VIRTIO_MMIO_DRIVER_FEATURES => Register::DriverFeature,
        VIRTIO_MMIO_STATUS => Register::Status,
        VIRTIO_MMIO_QUEUE_SEL => Register::QueueSelect,
        VIRTIO_MMIO_QUEUE_NUM => Register::QueueSize,
        VIRTIO_MMIO_QUEUE_READY => Register::QueueReady,
        VIRTIO_MMIO_QUEUE_DESC_LOW => Register::QueueAddress(0),
        VIRTIO_MMIO_QUEUE_DESC_HIGH => Register::QueueAddress(1),
        VIRTIO_MMIO_QUEUE_AVAIL_LOW => Register::QueueAddress(2),
        VIRTIO_MMIO_QUEUE_AVAIL_HIGH => Register::QueueAddress(3),
        VIRTIO_MMIO_QUEUE_USED_LOW => Register::QueueAddress(4),
        VIRTIO_MMIO_QUEUE_USED_HIGH => Register::QueueAddress(5),
        _ => return None,
    })
}
