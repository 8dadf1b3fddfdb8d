//! Virtio 1.2: the devices, and the two transports that carry them.
//!
//! A kind of device implements [`device::VirtioDevice`] and is listed in [`attach`]. A transport
//! only maps its addresses to the registers of a [`DeviceState`], and delivers interrupts.

mod block;
mod device;
#[cfg(all(fuzzing, target_arch = "x86_64"))]
pub mod fuzzing;
#[cfg(any(test, target_arch = "aarch64"))]
pub(crate) mod mmio;
#[cfg(target_arch = "x86_64")]
pub(crate) mod pci;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::io;

use self::block::Block;
use self::device::DeviceState;
use super::StopFlag;
use super::disk::Disk;
use crate::ram::Ram;

/// The machine's virtio devices, in the order in which the guest finds them.
pub(crate) fn attach(ram: &Ram, disks: &[Disk], stop: &StopFlag) -> io::Result<Vec<DeviceState>> {
    let attach = |(index, disk)| {
        Ok(DeviceState::new(Box::new(Block::new(disk, index)?), ram.clone(), stop.clone()))
    };
    disks.iter().enumerate().map(attach).collect()
}
