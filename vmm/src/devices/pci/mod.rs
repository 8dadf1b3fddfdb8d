//! PCI Local Bus 3.0, as far as virtio needs it.
//!
//! A device has one memory BAR, placed as firmware would have, and interrupts by MSI-X alone: that
//! needs no routing table, and costs the guest no exit to acknowledge.

mod bus;
mod config_space;
mod msix;

pub(crate) use self::bus::{Bus, CONFIG_ADDRESS, MEMORY_WINDOW};
pub(crate) use self::config_space::{BAR_SIZE, ConfigSpace, Identity};
pub(crate) use self::msix::Msix;

/// The function in a slot.
pub(crate) trait PciDevice: Send {
    /// Its configuration space at power-on. The bus adds the BAR.
    fn config_space(&self) -> ConfigSpace;

    /// Reads from its BAR.
    fn read(&self, offset: u16, data: &mut [u8]);

    /// Writes to its BAR.
    fn write(&mut self, offset: u16, data: &[u8]);

    /// Makes the interrupt of one of its queues pending.
    fn raise(&mut self, queue: u16);

    /// Its interrupts, which the bus sends.
    fn msix(&mut self) -> &mut Msix;
}
