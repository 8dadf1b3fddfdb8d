//! Multiboot 1 (Multiboot Specification 0.6.96, 3.2 and 3.3).

use tprof_introspect::image::LoadPlan;
use zerocopy::{Immutable, IntoBytes};

use super::handover::{Handover, narrow};
use super::protected_mode::Start;
use super::{memory_map, put, put_command_line, refuse};
use crate::arch::x86_64::layout::{self, ROM_AREA};
use crate::{Config, Error, Ram};

/// In EAX, this tells the kernel that EBX points to an [`Info`].
const MAGIC: u32 = 0x2bad_b002;
const LOADER_NAME: &str = "tprof-vmm";
const KIB: u64 = 1024;

const HAS_MEMORY_SIZES: u32 = 1 << 0;
const HAS_COMMAND_LINE: u32 = 1 << 2;
const HAS_MODULES: u32 = 1 << 3;
const HAS_MEMORY_MAP: u32 = 1 << 6;
const HAS_LOADER_NAME: u32 = 1 << 9;

#[derive(Default, Immutable, IntoBytes)]
#[repr(C)]
struct Info {
    flags: u32,
    mem_lower: u32,
    mem_upper: u32,
    boot_device: u32,
    cmdline: u32,
    mods_count: u32,
    mods_addr: u32,
    syms: [u32; 4],
    mmap_length: u32,
    mmap_addr: u32,
    drives_length: u32,
    drives_addr: u32,
    config_table: u32,
    boot_loader_name: u32,
    apm_and_video: [u32; 12],
}

#[derive(Immutable, IntoBytes)]
#[repr(C)]
struct Module {
    mod_start: u32,
    mod_end: u32,
    string: u32,
    reserved: u32,
}

#[derive(Immutable, IntoBytes)]
#[repr(C, packed)]
struct Region {
    /// Of the fields that follow.
    size: u32,
    base_addr: u64,
    length: u64,
    kind: u32,
}

pub(super) fn load(ram: &Ram, config: &Config) -> Result<Start, Error> {
    let plan = LoadPlan::multiboot(&config.kernel).map_err(refuse)?;
    put_bios_data(ram)?;
    let mut handover = Handover::load(ram, config, &plan)?;
    put_command_line(ram, config, usize::MAX)?;

    let modules: Vec<_> = (handover.modules.iter())
        .map(|it| Module { mod_start: it.start, mod_end: it.end, string: it.name, reserved: 0 })
        .collect();
    let map: Vec<_> = memory_map(config)
        .map(|(range, usage)| Region {
            size: 20,
            base_addr: range.start,
            length: range.end - range.start,
            kind: usage as u32,
        })
        .collect();
    // Upper memory runs from 1 MiB to the first hole.
    let upper = config.memory.min(layout::DEVICE_HOLE.start).saturating_sub(ROM_AREA.end);
    let info = Info {
        flags: HAS_MEMORY_SIZES | HAS_COMMAND_LINE | HAS_MODULES | HAS_MEMORY_MAP | HAS_LOADER_NAME,
        mem_lower: narrow(layout::CONVENTIONAL_END / KIB)?,
        mem_upper: narrow(upper / KIB)?,
        cmdline: narrow(layout::COMMAND_LINE.0)?,
        mods_count: narrow(modules.len())?,
        mods_addr: handover.add(modules.as_bytes())?,
        mmap_length: narrow(map.as_bytes().len())?,
        mmap_addr: handover.add(map.as_bytes())?,
        boot_loader_name: handover.add_text(LOADER_NAME)?,
        ..Info::default()
    };
    Ok(Start { address: plan.entry, eax: MAGIC, ebx: handover.add(info.as_bytes())? })
}

/// Multiboot kernels assume a BIOS. Xen, for one, asks its data area where low memory
/// ends.
fn put_bios_data(ram: &Ram) -> Result<(), Error> {
    let word = |number: u64| u16::try_from(number).map(u16::to_le_bytes).map_err(refuse);
    put(ram, layout::BIOS_COM1_PORT, &layout::port::COM1.to_le_bytes())?;
    put(ram, layout::BIOS_EXTENDED_DATA_SEGMENT, &word(layout::CONVENTIONAL_END >> 4)?)?;
    put(ram, layout::BIOS_CONVENTIONAL_KIB, &word(layout::CONVENTIONAL_END / KIB)?)
}
