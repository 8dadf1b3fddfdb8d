//! Virtio 1.2: the devices, and the two transports that carry them.
//!
//! A kind of device implements [`VirtioDevice`] and is listed in [`attach`]. A transport
//! only maps its addresses to the registers of a [`DeviceState`], and delivers interrupts.

mod block;
mod device;
pub(crate) mod fs;
#[cfg(all(fuzzing, target_arch = "x86_64"))]
pub mod fuzzing;
pub(crate) mod mmio;
#[cfg(target_arch = "x86_64")]
pub(crate) mod pci;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::io;
use std::sync::Arc;

use self::block::Block;
use self::device::{DeviceState, VirtioDevice};
use self::fs::FileSystem;
use super::StopFlag;
use crate::config::Config;
use crate::ram::Ram;

/// The machine's virtio devices, in the order in which the guest finds them.
pub(crate) fn attach(ram: &Ram, config: &Config, stop: &StopFlag) -> io::Result<Vec<DeviceState>> {
    let mut devices: Vec<Box<dyn VirtioDevice>> = Vec::new();
    for (index, disk) in config.disks.iter().enumerate() {
        devices.push(Box::new(Block::new(disk, index)?));
    }
    if let Some(server) = &config.file_server {
        devices.push(Box::new(FileSystem(Arc::clone(server))));
    }
    Ok(devices.into_iter().map(|it| DeviceState::new(it, ram.clone(), stop.clone())).collect())
}
