//! Kernel files, programs and initrds, and all that is learnt from them before a guest starts.
//!
//! An input is a byte that picks a header and a missing page, four changes to that header, and the
//! contents.

#![no_main]

mod guest;

use std::path::Path;

use guest::{check_message, check_table, files};
use tprof_introspect::image::{ElfImage, Kernel, LoadPlan};
use tprof_introspect::os::linux::Layout;
use tprof_introspect::os::linux::entry::Entry;
use tprof_introspect::symbols::ModuleLines;
use tprof_introspect::symbols::dwarf::DebugInfo;
use tprof_introspect::symbols::file::{ModuleFile, SymbolFile};
use tprof_introspect::symbols::{DebugFiles, ObjectFiles};
use tprof_introspect::unwind::Rules;
use tprof_introspect::user::{Program, Programs};
use tprof_profile::{Object, ObjectKind, Symbol};

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let Some(([kind, changes @ ..], contents)) = input.split_first_chunk::<13>() else { return };
    let mut file = match kind % 6 {
        0 => contents.to_vec(),
        1 => files::bzimage(contents),
        2 => files::arm64_image(contents),
        3 => files::zboot(contents),
        4 => files::zimage(contents),
        _ => return programs(Program::try_in_initrd(contents).unwrap_or_default()),
    };
    for &[low, high, flip] in changes.as_chunks().0 {
        if let Some(byte) = file.get_mut(usize::from(u16::from_le_bytes([low, high])) % 0x280) {
            *byte ^= flip;
        }
    }
    tprof_guest_images::fuzz_program(&file);
    Kernel::parse_header(&file).map_err(check_message).ok();
    LoadPlan::multiboot(&file).map_err(check_message).ok();
    LoadPlan::pvh(&file).map_err(check_message).ok();
    ElfImage::parse(&file).map_err(check_message).ok();
    Kernel::parse(&file).map(|it| kernel(&it, &file)).map_err(check_message).ok();
    if file.starts_with(b"\x7fELF") {
        SymbolFile::parse(&file).map_err(check_message).ok();
        let parsed = ModuleFile::parse(Path::new("m.ko"), file.clone(), file.len(), Some("6.1.0"));
        parsed.map(module).map_err(check_message).ok();
        programs(with_hole(&file, (kind / 6).into()).into_iter().collect());
        programs(Program::parse("program", file).into_iter().collect());
    }
});

/// As from a guest's page cache. A further page at the end is always missing, and so is the page
/// with the number `hole`, unless that is the header's.
fn with_hole(file: &[u8], hole: u64) -> Option<Program> {
    const PAGE_SIZE: usize = 4096;
    let mut pages = file.to_vec();
    pages.resize(file.len().next_multiple_of(PAGE_SIZE), 0);
    Program::from_pages("partial".into(), (pages.len() + PAGE_SIZE) as u64, |at, into| {
        (hole == 0 || at / PAGE_SIZE as u64 != hole).then_some(())?;
        into.copy_from_slice(pages.get(usize::try_from(at).ok()?..)?.get(..into.len())?);
        Some(())
    })
}

fn kernel(kernel: &Kernel, file: &[u8]) {
    if let Some((unpacked, image)) = kernel.unpack(file, "", u64::MAX) {
        assert!(unpacked.entry.max(image.len() as u64) <= kernel.memory_needed());
    }
    let symbols = kernel.symbols();
    check_table(symbols);
    assert!(kernel.text().start <= kernel.text().end);
    kernel.boot(None).map_err(check_message).ok();
    if let Ok(file) = SymbolFile::parse(format!("{:x} t f", kernel.text().start).as_bytes()) {
        file.fit(&kernel.identity()).map(|it| check_table(&it)).map_err(check_message).ok();
    }
    Rules::of(kernel, symbols);
    Layout::of(kernel, symbols, None);
    Program::vdsos(kernel);
    let source = DebugInfo::new(kernel.elf());
    for symbol in symbols.iter().take(4) {
        Entry::all(kernel, symbols, symbol.name);
        source.as_ref().map(|source| (source.locate(symbol.start), source.md5(symbol.start, "")));
    }
}

fn module(file: ModuleFile) {
    let (files, object) = ([file], Object::new("m", ObjectKind::Module));
    let mut lines = ModuleLines::default();
    for (start, name) in [(0, "f"), (1, "g")] {
        let function = Symbol::new(0, start, 1, name);
        lines.add_function(&files, &object, &function).map_err(check_message).ok();
        lines.find(&object, (0, start)).map(|(file, (_, address))| file.source_path(address));
    }
}

fn programs(programs: Vec<Program>) {
    programs.iter().map(Program::symbols).for_each(check_table);
    let (guest_programs, debug_files) = (&programs[..], DebugFiles::default());
    let files =
        ObjectFiles { guest_programs, debug_files: Some(&debug_files), ..Default::default() };
    for program in programs.iter().take(4) {
        let mut object = Object::new(program.path(), ObjectKind::User);
        (object.build_id, object.code_digest) =
            (program.build_id().into(), program.code_digest().into());
        files.debug_link_crc(&object);
        check_table(&files.symbol_table(&object));
    }
    Programs::new(programs.iter().map(Program::unwind_info).collect());
}
