//! Linux's 64-bit boot protocol (`Documentation/arch/x86/boot.rst`).
//!
//! A bzImage runs its own decompressor. For one that comes unpacked, the rest of that program's
//! work is done here: choosing a physical place, and the number of paging levels.

use std::io::Cursor;

use linux_loader::bootparam::{
    KASLR_FLAG, XLF_5LEVEL_ENABLED, boot_e820_entry, boot_params, setup_header,
};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use tprof_introspect::image::Unpacked;
use tprof_introspect::memory::PhysAddr;
use vm_memory::{ByteValued, GuestAddress};

use super::{memory_map, put, put_command_line, refuse};
use crate::arch::x86_64::layout::{self, PAGE, ROM_AREA};
use crate::arch::x86_64::long_mode::{PageTables, Start};
use crate::{Config, Error, Ram};

/// The longest command line, for a kernel that has no setup header to say so.
pub(super) const MAX_COMMAND_LINE: u16 = 2047;
/// From the start of a bzImage's protected-mode part to its 64-bit entry.
const ENTRY_64: u64 = 0x200;
const UNREGISTERED_LOADER: u8 = 0xff;
const HEADER_OFFSET: usize = 0x1f1;

pub(super) fn load_bzimage(ram: &Ram, config: &Config) -> Result<Start, Error> {
    let (start, mut image) = (GuestAddress(ROM_AREA.end), Cursor::new(&config.kernel));
    let loaded = BzImage::load(ram.mmap(), Some(start), &mut image, None).map_err(refuse)?;
    let header = loaded.setup_header.unwrap_or_default();
    let end = header.pref_address.saturating_add(header.init_size.into());
    put_zero_page(ram, config, header, end.max(loaded.kernel_end))?;
    Ok(start_at(start.0 + ENTRY_64))
}

pub(super) fn load_unpacked(
    ram: &Ram,
    config: &Config,
    unpacked: &Unpacked,
    tables: &mut PageTables,
) -> Result<Start, Error> {
    let header = unpacked.setup.get(HEADER_OFFSET..HEADER_OFFSET + size_of::<setup_header>());
    let mut header =
        *header.and_then(setup_header::from_slice).ok_or(refuse("it has no header"))?;
    if unpacked.random.is_some() {
        // The kernel then randomizes its memory regions and its modules' place too.
        header.loadflags |= KASLR_FLAG;
    }
    let (lowest, alignment) = (header.pref_address, u64::from(header.kernel_alignment));
    let end = lowest.saturating_add(header.init_size.into());
    let room = put_zero_page(ram, config, header, end)? - end;
    let places = 1 + room.checked_div(alignment).unwrap_or(0);
    let start = lowest + u64::from(unpacked.random.unwrap_or(0)) % places * alignment;
    put(ram, PhysAddr(start), &config.kernel)?;
    let takes_five_levels = header.xloadflags & XLF_5LEVEL_ENABLED != 0;
    let five_level_root = takes_five_levels.then(|| tables.add_fifth_level()).flatten();
    Ok(Start { five_level_root, ..start_at(start + unpacked.entry) })
}

pub(super) fn load_vmlinux(ram: &Ram, config: &Config) -> Result<Start, Error> {
    let mut image = Cursor::new(&config.kernel);
    let loaded = Elf::load(ram.mmap(), None, &mut image, None).map_err(refuse)?;
    put_zero_page(ram, config, vmlinux_header(), loaded.kernel_end)?;
    Ok(start_at(loaded.kernel_load.0))
}

fn start_at(address: u64) -> Start {
    Start { address, argument: layout::ZERO_PAGE.0, has_fallback_idt: false, five_level_root: None }
}

/// What a `vmlinux` would say if it had a setup header.
fn vmlinux_header() -> setup_header {
    setup_header {
        boot_flag: 0xaa55,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x020c,
        kernel_alignment: 0x20_0000,
        cmdline_size: MAX_COMMAND_LINE.into(),
        initrd_addr_max: 0x7fff_ffff,
        ..Default::default()
    }
}

/// Fills in the zero page for a kernel that needs the RAM up to `end`. Gives the initrd's start,
/// up to which RAM is free.
fn put_zero_page(
    ram: &Ram,
    config: &Config,
    mut hdr: setup_header,
    end: u64,
) -> Result<u64, Error> {
    put_command_line(ram, config, hdr.cmdline_size as usize)?;
    hdr.type_of_loader = UNREGISTERED_LOADER;
    hdr.cmd_line_ptr = layout::COMMAND_LINE.0.try_into().map_err(refuse)?;

    // The initrd goes as high as the kernel can reach, out of the decompressor's way.
    let top = config.memory.min(layout::DEVICE_HOLE.start).min(u64::from(hdr.initrd_addr_max) + 1);
    let start = top.saturating_sub(config.initrd.len() as u64) / PAGE * PAGE;
    if start < end {
        return Err(refuse("it and its initrd do not fit in the memory below 2 GiB"));
    }
    if !config.initrd.is_empty() {
        put(ram, PhysAddr(start), &config.initrd)?;
        hdr.ramdisk_image = start.try_into().map_err(refuse)?;
        hdr.ramdisk_size = config.initrd.len().try_into().map_err(refuse)?;
    }

    let mut params =
        boot_params { hdr, acpi_rsdp_addr: layout::ACPI_TABLES.0, ..Default::default() };
    for (range, usage) in memory_map(config) {
        let (addr, size) = (range.start, range.end - range.start);
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr, size, r#type: usage as u32 };
        params.e820_entries += 1;
    }
    put(ram, layout::ZERO_PAGE, params.as_slice()).map(|()| start)
}
