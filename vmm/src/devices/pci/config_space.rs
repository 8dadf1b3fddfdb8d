//! A function's configuration space, with a type 0 header (6.1).
//!
//! It is bytes, and a mask of the bits that the guest may change. That is all it takes to size a
//! BAR: the guest writes all ones, and sees which of them stay.

use crate::devices::read_bytes;

/// The size of the only BAR.
pub(crate) const BAR_SIZE: u16 = 0x2000;

const VENDOR: usize = 0x00;
const DEVICE: usize = 0x02;
const COMMAND: usize = 0x04;
const STATUS: usize = 0x06;
const REVISION_AND_CLASS: usize = 0x08;
const BAR0: usize = 0x10;
const SUBSYSTEM_VENDOR: usize = 0x2c;
const CAPABILITIES: usize = 0x34;
/// Where the first capability goes.
pub(super) const HEADER_END: u8 = 0x40;

const COMMAND_MEMORY: u8 = 1 << 1;
const COMMAND_BUS_MASTER: u8 = 1 << 2;
const STATUS_CAPABILITIES: u8 = 1 << 4;
/// Virtio asks at least this of a device with no legacy interface.
const REVISION: u32 = 1;

/// What a driver is chosen by.
#[derive(Clone, Copy)]
pub(crate) struct Identity {
    pub(crate) vendor: u16,
    pub(crate) device: u16,
    /// Class, subclass and programming interface.
    pub(crate) class: u32,
}

pub(crate) struct ConfigSpace {
    bytes: [u8; 256],
    writable: [u8; 256],
    /// The pointer that ends the list of capabilities, and the first free byte.
    last_link: usize,
    end: u8,
}

impl ConfigSpace {
    pub(crate) fn new(identity: Identity) -> Self {
        let (bytes, writable) = ([0; 256], [0; 256]);
        let mut space = Self { bytes, writable, last_link: CAPABILITIES, end: HEADER_END };
        space.define(VENDOR, &identity.vendor.to_le_bytes(), &[]);
        space.define(DEVICE, &identity.device.to_le_bytes(), &[]);
        space.define(REVISION_AND_CLASS, &(identity.class << 8 | REVISION).to_le_bytes(), &[]);
        space.define(SUBSYSTEM_VENDOR, &identity.vendor.to_le_bytes(), &[]);
        space
    }

    /// Makes BAR 0 a 32-bit memory range at `address`.
    pub(super) fn add_bar(&mut self, address: u32) {
        self.define(BAR0, &address.to_le_bytes(), &(!u32::from(BAR_SIZE - 1)).to_le_bytes());
        self.define(COMMAND, &[COMMAND_MEMORY], &[COMMAND_MEMORY | COMMAND_BUS_MASTER]);
    }

    /// `body` follows the id and the link, and `writable` masks its first bytes.
    pub(crate) fn add_capability(&mut self, id: u8, body: &[u8], writable: &[u8]) {
        let start = usize::from(self.end);
        self.define(STATUS, &[STATUS_CAPABILITIES], &[]);
        self.define(self.last_link, &[self.end], &[]);
        self.define(start, &[id], &[]);
        self.define(start + 2, body, writable);
        self.last_link = start + 1;
        let end = (start + 2 + body.len()).next_multiple_of(4);
        self.end = end.try_into().expect("our capabilities fit the space");
    }

    fn define(&mut self, offset: usize, value: &[u8], writable: &[u8]) {
        self.bytes[offset..][..value.len()].copy_from_slice(value);
        self.writable[offset..][..writable.len()].copy_from_slice(writable);
    }

    pub(super) fn read(&self, offset: usize, data: &mut [u8]) {
        read_bytes(&self.bytes, offset, data);
    }

    pub(super) fn write(&mut self, offset: usize, data: &[u8]) {
        for ((byte, mask), new) in self.bytes.iter_mut().zip(self.writable).skip(offset).zip(data) {
            *byte = *byte & !mask | new & mask;
        }
    }

    /// Where `address` lies in the BAR, if the function answers to it.
    pub(super) fn offset_in_bar(&self, address: u64) -> Option<u16> {
        let mut base = [0; 4];
        self.read(BAR0, &mut base);
        let offset = u16::try_from(address.checked_sub(u32::from_le_bytes(base).into())?).ok()?;
        (offset < BAR_SIZE && self.bytes[COMMAND] & COMMAND_MEMORY != 0).then_some(offset)
    }
}
