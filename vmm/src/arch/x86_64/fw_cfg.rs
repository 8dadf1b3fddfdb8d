//! QEMU's fw_cfg (its docs/specs/fw_cfg.rst), as far as test kernels ask it about the machine.
//!
//! A write to the selector chooses an item, and each read of the data port gives its next byte.

use parking_lot::Mutex;

use crate::Config;

const SIGNATURE: u16 = 0x00;
const FEATURES: u16 = 0x01;
const RAM_SIZE: u16 = 0x03;
const NO_GRAPHICS: u16 = 0x04;
const CPUS: u16 = 0x05;
const MAX_CPUS: u16 = 0x0f;
/// In [`FEATURES`]: the two ports, and no DMA.
const TRADITIONAL: u64 = 1;

pub(super) struct FwCfg {
    memory: u64,
    cpus: u8,
    /// What is left of the selected item, from its low byte. Zeros follow, as they do in QEMU.
    unread: Mutex<u64>,
}

impl FwCfg {
    pub(super) fn new(config: &Config) -> Self {
        Self { memory: config.memory, cpus: config.cpus, unread: Mutex::new(0) }
    }

    /// Any other item is zeros, so the directory lists no file.
    pub(super) fn select(&self, item: u16) {
        *self.unread.lock() = match item {
            SIGNATURE => u32::from_le_bytes(*b"QEMU").into(),
            FEATURES => TRADITIONAL,
            RAM_SIZE => self.memory,
            NO_GRAPHICS => 1,
            CPUS | MAX_CPUS => self.cpus.into(),
            _ => 0,
        };
    }

    pub(super) fn read(&self) -> u8 {
        let mut unread = self.unread.lock();
        let byte = unread.to_le_bytes()[0];
        *unread >>= 8;
        byte
    }
}
