//! Puts a kernel in RAM, with all that it expects to find there.
//!
//! Each protocol has a module, which loads the image and says how the first vCPU starts. Whatever
//! the protocol, the ROM area then gets what firmware would have left: a GDT, the ACPI tables and
//! an MP table.

mod freebsd;
mod handover;
mod linux;
mod mp_table;
mod multiboot;
mod plain;
mod premap;
mod protected_mode;
mod pvh;

use std::ops::Range;

use kvm_ioctls::VcpuFd;
use tprof_introspect::memory::PhysAddr;
use zerocopy::IntoBytes;

pub(crate) use self::premap::premap_ram;
use super::acpi;
use super::layout::{self, ROM_AREA};
use super::long_mode::{self, GDT, PageTables};
use crate::arch::{put, refuse};
use crate::devices::virtio::mmio::Slot;
use crate::{Config, Error, Protocol, Ram};

/// Where and how the first vCPU starts.
pub(crate) enum Entry {
    /// In long mode, with paging on.
    Long(long_mode::Start),
    /// In 32-bit protected mode, with paging off.
    Protected(protected_mode::Start),
}

impl Entry {
    pub(super) fn enter(&self, vcpu: &VcpuFd) -> Result<(), kvm_ioctls::Error> {
        match self {
            Self::Long(start) => long_mode::enter(vcpu, start),
            Self::Protected(start) => protected_mode::enter(vcpu, start),
        }
    }
}

pub(crate) fn load(ram: &Ram, config: &Config) -> Result<Entry, Error> {
    let mut tables = PageTables::identity();
    let entry = match config.protocol {
        Protocol::BzImage => Entry::Long(match &config.unpacked {
            Some(unpacked) => linux::load_unpacked(ram, config, unpacked, &mut tables)?,
            None => linux::load_bzimage(ram, config)?,
        }),
        Protocol::LinuxElf => Entry::Long(linux::load_vmlinux(ram, config)?),
        Protocol::PlainElf => Entry::Long(plain::load(ram, config, &mut tables)?),
        Protocol::FreeBsd => Entry::Long(freebsd::load(ram, config, &mut tables)?),
        Protocol::Multiboot => Entry::Protected(multiboot::load(ram, config)?),
        Protocol::Pvh | Protocol::LinuxPvh => Entry::Protected(pvh::load(ram, config)?),
        _ => return Err(refuse("it is not for x86")),
    };
    put(ram, PhysAddr(layout::PAGE_TABLES.start), tables.as_bytes())?;
    put(ram, layout::GDT, GDT.as_bytes())?;
    put(ram, layout::ACPI_TABLES, &acpi::tables(config))?;
    put(ram, layout::MP_TABLE, &mp_table::table(config.cpus))?;
    put(ram, layout::MP_POINTER, &mp_table::pointer())?;
    Ok(entry)
}

/// The arguments, with a word for each memory-mapped virtio device. Linux gives what follows `--`
/// to init, so those go before it.
fn command_line(config: &Config) -> String {
    let arguments = &config.arguments;
    let separator = format!(" {arguments} ").find(" -- ");
    let separator = separator.filter(|_| !matches!(config.protocol, Protocol::FreeBsd));
    let (own, inits) = arguments.split_at(separator.unwrap_or(arguments.len()));
    let devices = layout::virtio_slots(config).map(|Slot { address, irq }| {
        format!("virtio_mmio.device={}K@{address:#x}:{irq}", Slot::SIZE >> 10)
    });
    let parts = [own.trim_end().to_owned()].into_iter().chain(devices).chain([inits.to_owned()]);
    parts.filter(|it| !it.is_empty()).collect::<Vec<_>>().join(" ")
}

/// Puts the command line, of at most `max` bytes, at [`layout::COMMAND_LINE`] as a C string.
fn put_command_line(ram: &Ram, config: &Config, max: usize) -> Result<(), Error> {
    let line = command_line(config);
    let (length, max) = (line.len(), max.min(layout::COMMAND_LINE_SIZE - 1));
    if length > max {
        return Err(refuse(format!("its command line has {length} bytes, and it takes {max}")));
    }
    put(ram, layout::COMMAND_LINE, line.as_bytes())
}

fn refuse_segment(at: u64, why: &str) -> Error {
    refuse(format!("its segment at physical address {at:#x} {why}"))
}

/// Checks that a kernel may have the `size` bytes from `at`.
fn check_segment(config: &Config, at: u64, size: u64) -> Result<(), Error> {
    let end = at.saturating_add(size);
    if !layout::ram_banks(config.memory).any(|bank| bank.start <= at && end <= bank.end) {
        return Err(refuse_segment(at, "is not in RAM; link it lower, or raise --memory"));
    }
    if at < ROM_AREA.end && end > ROM_AREA.start {
        let why = "overlaps the ROM area, 0xc0000 to 0xfffff; link it at 1 MiB";
        return Err(refuse_segment(at, why));
    }
    Ok(())
}

/// The BIOS's E820 types, which every protocol uses.
#[derive(Clone, Copy)]
enum Usage {
    Ram = 1,
    Reserved = 2,
}

fn memory_map(config: &Config) -> impl Iterator<Item = (Range<u64>, Usage)> {
    let low = [(0..layout::CONVENTIONAL_END, Usage::Ram), (ROM_AREA, Usage::Reserved)];
    let banks = layout::ram_banks(config.memory);
    let high = banks.map(|bank| (bank.start.max(ROM_AREA.end)..bank.end, Usage::Ram));
    low.into_iter().chain(high).filter(|(range, _)| !range.is_empty())
}
