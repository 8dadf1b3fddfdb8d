//! Xen's PVH boot, which needs nothing else of Xen. The records are those of its public header
//! `start_info.h`, version 1. Linux takes the first module as its initrd.

use linux_loader::loader::elf::start_info::{
    hvm_memmap_table_entry, hvm_modlist_entry, hvm_start_info,
};
use tprof_introspect::image::LoadPlan;
use vm_memory::ByteValued;

use super::handover::{Handover, narrow};
use super::protected_mode::Start;
use super::{linux, memory_map, put_command_line, refuse};
use crate::arch::x86_64::layout;
use crate::{Config, Error, Protocol, Ram};

const MAGIC: u32 = 0x336e_c578;
/// The first with a memory map.
const VERSION: u32 = 1;

pub(super) fn load(ram: &Ram, config: &Config) -> Result<Start, Error> {
    let plan = LoadPlan::pvh(&config.kernel).map_err(refuse)?;
    let mut handover = Handover::load(ram, config, &plan)?;
    let max = if config.protocol == Protocol::LinuxPvh {
        linux::MAX_COMMAND_LINE.into()
    } else {
        usize::MAX
    };
    put_command_line(ram, config, max)?;

    let modules = table(handover.modules.iter().map(|module| hvm_modlist_entry {
        paddr: module.start.into(),
        size: (module.end - module.start).into(),
        cmdline_paddr: module.name.into(),
        reserved: 0,
    }));
    let map = table(memory_map(config).map(|(range, usage)| hvm_memmap_table_entry {
        addr: range.start,
        size: range.end - range.start,
        type_: usage as u32,
        reserved: 0,
    }));
    let info = hvm_start_info {
        magic: MAGIC,
        version: VERSION,
        nr_modules: narrow(handover.modules.len())?,
        // An address of zero says that there is no such thing.
        modlist_paddr: if modules.is_empty() { 0 } else { handover.add(&modules)?.into() },
        cmdline_paddr: layout::COMMAND_LINE.0,
        rsdp_paddr: layout::ACPI_TABLES.0,
        memmap_paddr: handover.add(&map)?.into(),
        memmap_entries: narrow(memory_map(config).count())?,
        ..Default::default()
    };
    Ok(Start { address: plan.entry, eax: 0, ebx: handover.add(info.as_slice())? })
}

fn table(entries: impl Iterator<Item = impl ByteValued>) -> Vec<u8> {
    entries.flat_map(|entry| entry.as_slice().to_vec()).collect()
}
