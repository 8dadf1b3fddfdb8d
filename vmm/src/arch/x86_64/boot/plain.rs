//! A plain x86-64 ELF. It starts where it was linked, with its command line at RSI.

use std::io::Cursor;

use linux_loader::loader::{Elf, KernelLoader};
use object::read::elf::{ElfFile64, ProgramHeader};
use object::{LittleEndian as LE, elf::PT_LOAD};
use tprof_vpmu::Choice;
use zerocopy::IntoBytes;

use super::{check_segment, put, put_command_line, refuse, refuse_segment};
use crate::arch::x86_64::layout::{self, PAGE};
use crate::arch::x86_64::long_mode::{PageTables, Start};
use crate::arch::x86_64::pmu::rdpmc;
use crate::{Config, Error, Ram};

pub(super) fn load(ram: &Ram, config: &Config, tables: &mut PageTables) -> Result<Start, Error> {
    map_segments(config, tables)?;
    let mut image = Cursor::new(&config.kernel);
    let loaded = Elf::load(ram.mmap(), None, &mut image, None).map_err(refuse)?;
    let has_fallback_idt = matches!(config.pmu, Choice::Model(_));
    if has_fallback_idt {
        put(ram, layout::FALLBACK_IDT, rdpmc::fallback_idt().as_bytes())?;
        put(ram, layout::FALLBACK_HANDLER, &rdpmc::FALLBACK_CODE)?;
    }
    put_command_line(ram, config, usize::MAX)?;
    Ok(Start { address: loaded.kernel_load.0, argument: layout::COMMAND_LINE.0, has_fallback_idt })
}

/// Maps each segment that is linked for another address than it is loaded at.
fn map_segments(config: &Config, tables: &mut PageTables) -> Result<(), Error> {
    let elf = ElfFile64::<LE>::parse(config.kernel.as_slice()).map_err(refuse)?;
    let loaded = |it: &&_| ProgramHeader::p_type(*it, LE) == PT_LOAD;
    for segment in elf.elf_program_headers().iter().filter(loaded) {
        let (linked, at, size) = (segment.p_vaddr(LE), segment.p_paddr(LE), segment.p_memsz(LE));
        let bad = |why| refuse_segment(at, why);
        if size == 0 {
            continue;
        }
        check_segment(config, at, size)?;
        if linked % PAGE != at % PAGE {
            return Err(bad("has another offset in its page than its virtual address"));
        }
        if linked != at && tables.map(linked..linked.saturating_add(size), at).is_none() {
            return Err(bad("takes too many page tables; align its two addresses to 2 MiB"));
        }
    }
    Ok(())
}
