//! Puts a kernel in RAM, with all that it expects to find there.
//!
//! Linux is started by its 64-bit boot protocol (`Documentation/arch/x86/boot.rst`). A bzImage
//! runs its own decompressor, so KASLR works as on a real machine.

use std::fmt::Display;
use std::io::Cursor;

use linux_loader::bootparam::{boot_e820_entry, boot_params, setup_header};
use linux_loader::loader::{BzImage, Elf, KernelLoader};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, elf::PT_LOAD};
use tprof_introspect::memory::PhysAddr;
use tprof_vpmu::Choice;
use vm_memory::{ByteValued, GuestAddress};
use zerocopy::IntoBytes;

use super::layout::{self, PAGE, ROM_AREA};
use super::long_mode::{GDT, PageTables};
use super::pmu::rdpmc;
use super::{acpi, trap};
use crate::{Config, Error, Protocol, Ram};

/// From the start of a bzImage's protected-mode part to its 64-bit entry.
const ENTRY_64: u64 = 0x200;
const UNREGISTERED_LOADER: u8 = 0xff;
const E820_RAM: u32 = 1;
const E820_RESERVED: u32 = 2;

/// Where the first vCPU starts.
pub(crate) struct Entry {
    pub(super) address: u64,
    /// Goes in RSI.
    pub(super) argument: u64,
    pub(super) has_spare_idt: bool,
}

fn refuse(why: impl Display) -> Error {
    Error::Load(why.to_string())
}

fn put(ram: &Ram, at: PhysAddr, bytes: &[u8]) -> Result<(), Error> {
    ram.write(at, bytes).ok_or_else(|| refuse("it does not fit in memory; raise --memory"))
}

pub(crate) fn load(ram: &Ram, config: &Config) -> Result<Entry, Error> {
    let mut tables = PageTables::identity();
    let mut image = Cursor::new(&config.kernel);
    let entry = match config.protocol {
        Protocol::BzImage => {
            let start = GuestAddress(ROM_AREA.end);
            let loaded =
                BzImage::load(ram.mmap(), Some(start), &mut image, None).map_err(refuse)?;
            let header = loaded.setup_header.unwrap_or_default();
            let end = header.pref_address.saturating_add(header.init_size.into());
            linux(ram, config, header, start.0 + ENTRY_64, end.max(loaded.kernel_end))?
        }
        Protocol::LinuxElf => {
            let loaded = Elf::load(ram.mmap(), None, &mut image, None).map_err(refuse)?;
            linux(ram, config, vmlinux_header(), loaded.kernel_load.0, loaded.kernel_end)?
        }
        Protocol::PlainElf => {
            map_segments(config, &mut tables)?;
            let loaded = Elf::load(ram.mmap(), None, &mut image, None).map_err(refuse)?;
            let has_spare_idt = matches!(config.pmu, Choice::Model(_));
            if has_spare_idt {
                put(ram, layout::SPARE_IDT, rdpmc::spare_idt().as_bytes())?;
                put(ram, layout::SPARE_HANDLER, &trap::INSTRUCTION)?;
            }
            Entry { has_spare_idt, ..put_command_line(ram, config, loaded.kernel_load.0)? }
        }
    };
    put(ram, PhysAddr(layout::PAGE_TABLES.start), tables.as_bytes())?;
    put(ram, layout::GDT, GDT.as_bytes())?;
    put(ram, layout::ACPI_TABLES, &acpi::tables(config))?;
    Ok(entry)
}

/// A plain ELF finds its command line, as a C string, at RSI.
fn put_command_line(ram: &Ram, config: &Config, address: u64) -> Result<Entry, Error> {
    if config.arguments.len() >= layout::COMMAND_LINE_SIZE {
        let most = layout::COMMAND_LINE_SIZE - 1;
        return Err(refuse(format!("its command line is longer than {most} bytes")));
    }
    put(ram, layout::COMMAND_LINE, config.arguments.as_bytes())?;
    Ok(Entry { address, argument: layout::COMMAND_LINE.0, has_spare_idt: false })
}

/// What a `vmlinux` would say if it had a setup header.
fn vmlinux_header() -> setup_header {
    setup_header {
        boot_flag: 0xaa55,
        header: u32::from_le_bytes(*b"HdrS"),
        version: 0x020c,
        kernel_alignment: 0x20_0000,
        cmdline_size: 2047,
        initrd_addr_max: 0x7fff_ffff,
        ..Default::default()
    }
}

/// Fills in the zero page for a kernel that needs the RAM up to `end`.
fn linux(
    ram: &Ram,
    config: &Config,
    mut hdr: setup_header,
    address: u64,
    end: u64,
) -> Result<Entry, Error> {
    let (length, most) = (config.arguments.len(), hdr.cmdline_size);
    if length > most as usize {
        return Err(refuse(format!("its command line has {length} bytes, and it takes {most}")));
    }
    put_command_line(ram, config, address)?;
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
    let low = [(0..layout::CONVENTIONAL_END, E820_RAM), (ROM_AREA, E820_RESERVED)];
    let banks = layout::ram_banks(config.memory);
    let high = banks.map(|bank| (bank.start.max(ROM_AREA.end)..bank.end, E820_RAM));
    for (range, r#type) in low.into_iter().chain(high) {
        params.e820_table[usize::from(params.e820_entries)] =
            boot_e820_entry { addr: range.start, size: range.end - range.start, r#type };
        params.e820_entries += 1;
    }
    put(ram, layout::ZERO_PAGE, params.as_slice())?;
    Ok(Entry { address, argument: layout::ZERO_PAGE.0, has_spare_idt: false })
}

/// Maps each segment that is linked for another address than it is loaded at.
fn map_segments(config: &Config, tables: &mut PageTables) -> Result<(), Error> {
    let elf = ElfFile64::<LE>::parse(config.kernel.as_slice()).map_err(refuse)?;
    let loaded = |it: &&_| ProgramHeader::p_type(*it, LE) == PT_LOAD;
    for segment in elf.elf_program_headers().iter().filter(loaded) {
        let (linked, at, size) = (segment.p_vaddr(LE), segment.p_paddr(LE), segment.p_memsz(LE));
        let bad = |why: &str| refuse(format!("its segment at physical address {at:#x} {why}"));
        let end = at.saturating_add(size);
        if size == 0 {
            continue;
        }
        if !layout::ram_banks(config.memory).any(|bank| bank.start <= at && end <= bank.end) {
            return Err(bad("is not in RAM; link it lower, or raise --memory"));
        }
        if at < ROM_AREA.end && end > ROM_AREA.start {
            return Err(bad("overlaps the ROM area, 0xc0000 to 0xfffff; link it at 1 MiB"));
        }
        if linked % PAGE != at % PAGE {
            return Err(bad("has another offset in its page than its virtual address"));
        }
        if linked != at && tables.map(linked..linked.saturating_add(size), at).is_none() {
            return Err(bad("takes too many page tables; align its two addresses to 2 MiB"));
        }
    }
    Ok(())
}
