//! What Multiboot and PVH share: the kernel goes where it asks, its modules follow it, and records
//! that point at each other describe the rest.
//!
//! The records go in the ROM area. The memory map calls that reserved, so a kernel cannot overwrite
//! them before it has read them.

use tprof_introspect::image::LoadPlan;
use tprof_introspect::memory::PhysAddr;

use super::{check_segment, put, refuse};
use crate::arch::x86_64::layout::{self, BOOT_RECORDS, PAGE, ROM_AREA};
use crate::{Config, Error, Ram};

/// A module in RAM.
pub(super) struct Loaded {
    pub start: u32,
    pub end: u32,
    /// The address of a C string.
    pub name: u32,
}

pub(super) struct Handover<'a> {
    ram: &'a Ram,
    next_record: u64,
    pub modules: Vec<Loaded>,
}

impl<'a> Handover<'a> {
    /// Loads the kernel and its modules. RAM starts as zeros, so nothing needs clearing.
    pub fn load(ram: &'a Ram, config: &Config, plan: &LoadPlan) -> Result<Self, Error> {
        for piece in &plan.pieces {
            check_segment(config, piece.at.0, piece.size)?;
            put(ram, piece.at, &piece.bytes)?;
        }
        let mut handover = Self { ram, next_record: BOOT_RECORDS.start, modules: Vec::new() };
        let mut end = plan.end().max(ROM_AREA.end);
        for (name, bytes) in config.loaded_modules() {
            let start = end.next_multiple_of(PAGE);
            end = start + bytes.len() as u64;
            if end > config.memory.min(layout::DEVICE_HOLE.start) {
                return Err(refuse("it and its modules do not fit in the memory below 3 GiB"));
            }
            put(ram, PhysAddr(start), bytes)?;
            let name = handover.add_text(name)?;
            handover.modules.push(Loaded { start: narrow(start)?, end: narrow(end)?, name });
        }
        Ok(handover)
    }

    /// Stores a record, and gives its address.
    pub fn add(&mut self, bytes: &[u8]) -> Result<u32, Error> {
        let at = self.next_record.next_multiple_of(8);
        self.next_record = at + bytes.len() as u64;
        if self.next_record > BOOT_RECORDS.end {
            return Err(refuse("the list of its modules is over 32 KiB; give fewer"));
        }
        put(self.ram, PhysAddr(at), bytes)?;
        narrow(at)
    }

    /// Stores a C string, and gives its address.
    pub fn add_text(&mut self, text: &str) -> Result<u32, Error> {
        self.add(&[text.as_bytes(), b"\0"].concat())
    }
}

/// A number for one of the protocols' 32-bit fields.
pub(super) fn narrow(number: impl TryInto<u32>) -> Result<u32, Error> {
    number.try_into().map_err(|_| refuse("it reaches past 4 GiB; link it lower"))
}
