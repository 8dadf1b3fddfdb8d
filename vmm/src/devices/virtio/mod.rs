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
mod queues;
#[cfg(all(test, target_arch = "x86_64"))]
mod tests;

use std::io;
use std::sync::Arc;

use tprof_vpmu::{Choice, Clock};

use self::block::Block;
use self::device::{DeviceState, VirtioDevice};
use self::fs::FileSystem;
pub(crate) use self::queues::Queues;
use crate::config::Config;
use crate::ram::Ram;

/// The machine's virtio devices, in the order in which the guest finds them.
pub(crate) fn attach(ram: &Ram, config: &Config) -> io::Result<Vec<DeviceState>> {
    let mut devices: Vec<Box<dyn VirtioDevice>> = Vec::new();
    // Exact counts must not depend on when the host has finished a request.
    let has_exact_pmu =
        matches!(&config.pmu, Choice::Model(it) if it.clock() == Some(Clock::Exact));
    let has_workers = !config.is_stepped && !has_exact_pmu;
    for (index, disk) in config.disks.iter().enumerate() {
        devices.push(Box::new(Block::new(disk, index, has_workers)?));
    }
    if let Some(server) = &config.file_server {
        devices.push(Box::new(FileSystem(Arc::clone(server))));
    }
    Ok(devices.into_iter().map(|it| DeviceState::new(it, ram.clone())).collect())
}
