//! MSI-X (6.8.2): a table of the messages that a function interrupts with.
//!
//! A raised vector is pending until neither it nor the function is masked.

use kvm_bindings::kvm_msi;
use zerocopy::IntoBytes;

use super::config_space::{ConfigSpace, HEADER_END};
use crate::devices::read_bytes;

const CAPABILITY: u8 = 0x11;
/// Bits of Message Control's high byte.
const ENABLED: u8 = 1 << 7;
const FUNCTION_MASKED: u8 = 1 << 6;
/// A bit of Vector Control.
const MASKED: u32 = 1;
/// The pending bits' distance from the table.
const PENDING: u16 = 0x800;

pub(crate) struct Msix {
    /// Address, upper address, data and Vector Control.
    table: Vec<[u32; 4]>,
    pending: u64,
}

impl Msix {
    /// A table of at most 64 vectors.
    pub(crate) fn new(vectors: u16) -> Self {
        Self { table: vec![[0, 0, 0, MASKED]; vectors.into()], pending: 0 }
    }

    /// Announces a table at this offset in BAR 0. It must be the first capability.
    pub(crate) fn announce(&self, config: &mut ConfigSpace, table: u16) {
        let last = u16::try_from(self.table.len() - 1).expect("there are at most 64 vectors");
        let body = [last, table, 0, table + PENDING, 0];
        config.add_capability(CAPABILITY, body.as_bytes(), &[0, ENABLED | FUNCTION_MASKED]);
    }

    pub(super) fn may_send(config: &ConfigSpace) -> bool {
        let mut control = [0];
        config.read(usize::from(HEADER_END) + 3, &mut control);
        control[0] & (ENABLED | FUNCTION_MASKED) == ENABLED
    }

    pub(crate) fn read(&self, offset: u16, data: &mut [u8]) {
        match offset.checked_sub(PENDING) {
            None => read_bytes(self.table.as_bytes(), offset.into(), data),
            Some(offset) => read_bytes(self.pending.as_bytes(), offset.into(), data),
        }
    }

    pub(crate) fn write(&mut self, offset: u16, data: &[u8]) {
        for (byte, new) in self.table.as_mut_bytes().iter_mut().skip(offset.into()).zip(data) {
            *byte = *new;
        }
    }

    pub(crate) fn raise(&mut self, vector: u16) {
        if usize::from(vector) < self.table.len() {
            self.pending |= 1 << vector;
        }
    }

    pub(super) fn send_pending(&mut self, send: impl Fn(kvm_msi)) {
        for (vector, &[address_lo, address_hi, data, control]) in self.table.iter().enumerate() {
            if self.pending & 1 << vector != 0 && control & MASKED == 0 {
                self.pending &= !(1 << vector);
                send(kvm_msi { address_lo, address_hi, data, ..Default::default() });
            }
        }
    }
}
