//! The modern PCI transport (4.1).

use zerocopy::IntoBytes;

use super::device::{DeviceState, Register};
use crate::devices::pci::{BAR_SIZE, ConfigSpace, Identity, Msix, PciDevice};

const VENDOR: u16 = 0x1af4;
/// A function's device id is this plus virtio's.
const FIRST_DEVICE: u16 = 0x1040;
const OTHER_STORAGE: u32 = 0x01_80_00;
const NO_VECTOR: u16 = 0xffff;

// The parts of the BAR. The ISR must be there, but means nothing under MSI-X.
const COMMON: u16 = 0x000;
const NOTIFY: u16 = 0x100;
const ISR: u16 = 0x200;
const DEVICE: u16 = 0x300;
const PART_SIZE: u16 = 0x100;
const MSIX: u16 = BAR_SIZE / 2;

/// A field of `virtio_pci_common_cfg` (4.1.4.3). Those that are not here read as zero.
#[derive(Clone, Copy)]
enum Field {
    Shared(Register),
    ConfigVector,
    QueueCount,
    QueueVector,
}

impl Field {
    /// The field that starts at `offset`, and its size.
    fn at(offset: usize) -> Option<(Self, usize)> {
        Some(match offset {
            0x00 => (Self::Shared(Register::DeviceFeatureSelect), 4),
            0x04 => (Self::Shared(Register::DeviceFeature), 4),
            0x08 => (Self::Shared(Register::DriverFeatureSelect), 4),
            0x0c => (Self::Shared(Register::DriverFeature), 4),
            0x10 => (Self::ConfigVector, 2),
            0x12 => (Self::QueueCount, 2),
            0x14 => (Self::Shared(Register::Status), 1),
            0x16 => (Self::Shared(Register::QueueSelect), 2),
            0x18 => (Self::Shared(Register::QueueSize), 2),
            0x1a => (Self::QueueVector, 2),
            0x1c => (Self::Shared(Register::QueueReady), 2),
            0x20..0x38 if offset.is_multiple_of(4) => {
                (Self::Shared(Register::QueueAddress((offset - 0x20) / 4)), 4)
            }
            _ => return None,
        })
    }

    /// The fields that lie wholly in an access, each with its place in the data.
    fn within(offset: u16, length: usize) -> impl Iterator<Item = (Self, std::ops::Range<usize>)> {
        (0..length).filter_map(move |start| {
            let (field, size) = Self::at(usize::from(offset) + start)?;
            (start + size <= length).then_some((field, start..start + size))
        })
    }
}

pub(crate) struct PciTransport {
    device: DeviceState,
    msix: Msix,
    /// The vector of each queue, and then the one for changes of configuration.
    vectors: Vec<u16>,
}

impl PciTransport {
    pub(crate) fn new(device: DeviceState) -> Self {
        let count = device.queues() + 1;
        Self { device, msix: Msix::new(count), vectors: vec![NO_VECTOR; count.into()] }
    }

    /// Where in `vectors` a field is kept.
    fn vector_index(&self, field: Field) -> Option<usize> {
        match field {
            Field::ConfigVector => Some(self.vectors.len() - 1),
            _ => self.device.selected_queue(),
        }
    }

    fn read_field(&self, field: Field) -> u32 {
        match field {
            Field::Shared(register) => self.device.read(register),
            Field::QueueCount => self.device.queues().into(),
            _ => self.vector_index(field).map_or(NO_VECTOR, |it| self.vectors[it]).into(),
        }
    }

    fn write_field(&mut self, field: Field, value: u32) {
        match (field, self.vector_index(field)) {
            // Only a reset disables a queue (4.1.4.3.2).
            (Field::Shared(Register::QueueReady), _) if value != 1 => {}
            (Field::Shared(register), _) => {
                if let (Register::Status, 0) = (register, value) {
                    self.vectors.fill(NO_VECTOR);
                }
                self.device.write(register, value);
            }
            (Field::ConfigVector | Field::QueueVector, Some(index)) => {
                let vector = u16::try_from(value).ok().filter(|&it| it <= self.device.queues());
                self.vectors[index] = vector.unwrap_or(NO_VECTOR);
            }
            _ => {}
        }
    }
}

impl PciDevice for PciTransport {
    fn config_space(&self) -> ConfigSpace {
        const VENDOR_SPECIFIC: u8 = 0x09;
        let device = FIRST_DEVICE + u16::try_from(self.device.id()).expect("the ids are small");
        let mut config =
            ConfigSpace::new(Identity { vendor: VENDOR, device, class: OTHER_STORAGE });
        self.msix.announce(&mut config, MSIX);
        // `virtio_pci_cap`, from `cap_len` on. The last word is the notify multiplier, or padding.
        for (kind, part) in [(1, COMMON), (2, NOTIFY), (3, ISR), (4, DEVICE)] {
            let place = [part.into(), PART_SIZE.into(), 0_u32];
            let body = [&[20, kind, 0, 0, 0, 0], place.as_bytes()].concat();
            config.add_capability(VENDOR_SPECIFIC, &body, &[]);
        }
        config
    }

    fn read(&self, offset: u16, data: &mut [u8]) {
        data.fill(0);
        match offset {
            COMMON..NOTIFY => {
                for (field, place) in Field::within(offset, data.len()) {
                    let bytes = self.read_field(field).to_le_bytes();
                    data[place.clone()].copy_from_slice(&bytes[..place.len()]);
                }
            }
            NOTIFY..DEVICE => {}
            DEVICE..MSIX => self.device.read_config((offset - DEVICE).into(), data),
            MSIX.. => self.msix.read(offset - MSIX, data),
        }
    }

    fn write(&mut self, offset: u16, data: &[u8]) {
        match (offset, data) {
            (COMMON..NOTIFY, _) => {
                for (field, place) in Field::within(offset, data.len()) {
                    let mut bytes = [0; 4];
                    bytes[..place.len()].copy_from_slice(&data[place]);
                    self.write_field(field, u32::from_le_bytes(bytes));
                }
            }
            // All queues share one address, and the driver writes a queue's index to it.
            (NOTIFY, &[low, high, ..]) => {
                let queue = u16::from_le_bytes([low, high]);
                if self.device.queues.notify(queue) {
                    self.raise(queue);
                }
            }
            (MSIX.., _) => self.msix.write(offset - MSIX, data),
            _ => {}
        }
    }

    fn raise(&mut self, queue: u16) {
        self.msix.raise(self.vectors[usize::from(queue)]);
    }

    fn msix(&mut self) -> &mut Msix {
        &mut self.msix
    }
}
