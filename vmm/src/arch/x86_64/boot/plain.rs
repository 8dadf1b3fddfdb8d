//! A plain x86-64 ELF. It starts where it was linked, with its command line at RSI.

use tprof_introspect::image::ElfImage;
use tprof_introspect::memory::PhysAddr;
use tprof_vpmu::Choice;
use zerocopy::IntoBytes;

use super::{check_segment, put, put_command_line, refuse, refuse_segment};
use crate::arch::x86_64::layout::{self, PAGE};
use crate::arch::x86_64::long_mode::{PageTables, Start};
use crate::arch::x86_64::pmu::rdpmc;
use crate::{Config, Error, Ram};

pub(super) fn load(ram: &Ram, config: &Config, tables: &mut PageTables) -> Result<Start, Error> {
    let elf = ElfImage::parse(&config.kernel).map_err(refuse)?;
    for segment in &elf.segments {
        let (linked, at) = (segment.span.start, segment.physical.start);
        let bad = |why| refuse_segment(at, why);
        check_segment(config, at, segment.physical.end - at)?;
        if linked % PAGE != at % PAGE {
            return Err(bad("has another offset in its page than its virtual address"));
        }
        if linked != at && tables.map(segment.span.clone(), at).is_none() {
            return Err(bad("takes too many page tables; align its two addresses to 2 MiB"));
        }
        put(ram, PhysAddr(at), segment.bytes)?;
    }
    let has_fallback_idt = matches!(config.pmu, Choice::Model(_));
    if has_fallback_idt {
        put(ram, layout::FALLBACK_IDT, rdpmc::fallback_idt().as_bytes())?;
        put(ram, layout::FALLBACK_HANDLER, &rdpmc::FALLBACK_CODE)?;
    }
    put_command_line(ram, config, usize::MAX)?;
    Ok(Start {
        address: elf.entry,
        argument: layout::COMMAND_LINE.0,
        has_fallback_idt,
        five_level_root: None,
    })
}
