//! Links a relocatable file, such as a module, far enough for its names and DWARF to be read.
//!
//! In such a file every section starts at address 0, and the addresses and string offsets in the
//! DWARF are blanks for relocations to fill. Here each section gets addresses of its own, and the
//! symbols and the DWARF are made to agree with them. The code is left as it is.

use object::LittleEndian as LE;
use object::elf::{self, Rela64, SectionHeader64, Sym64};
use object::read::elf::{CompressionHeader, FileHeader, SectionHeader};

use super::{Header, MAGIC, SHN_LORESERVE, is_compressed};
use crate::bytes::{slice_at, u16_at};
use crate::image::{Compression, Decompressor};

/// Section N is put at N times this.
pub(crate) const SECTION_STRIDE: u64 = 1 << 32;

type Section = SectionHeader64<LE>;

pub(crate) fn is_relocatable(file: &[u8]) -> bool {
    file.starts_with(MAGIC) && u16_at(file, 16) == Some(elf::ET_REL.0)
}

/// `file` as a linked ELF. `None` if it is not a sound relocatable file for x86-64 or arm64, or if
/// its sections unpack to more than a file of `size_on_disk` may.
pub(crate) fn link(mut file: Vec<u8>, size_on_disk: usize) -> Option<Vec<u8>> {
    let mut header = *Header::parse(&file[..]).ok().filter(|_| is_relocatable(&file))?;
    let mut sections = header.section_headers(LE, &file[..]).ok()?.to_vec();
    let mut budget = Decompressor::for_kernel();
    budget.charge(size_on_disk, 0).ok()?;
    for (index, section) in (0..=u64::from(SHN_LORESERVE)).zip(&mut sections) {
        if is_loaded(section) {
            section.sh_addr.set(LE, index * SECTION_STRIDE);
        }
        if is_compressed(section) {
            unpack(&mut file, section, &mut budget)?;
        }
    }

    let table = sections.iter().find(|it| it.sh_type(LE) == elf::SHT_SYMTAB)?;
    let mut symbols = table.data_as_array::<Sym64<LE>, _>(LE, &file[..]).ok()?.to_vec();
    for symbol in &mut symbols {
        let section = sections.get(usize::from(symbol.st_shndx.get(LE).0));
        let start = section.filter(|it| is_loaded(it)).map_or(0, |it| it.sh_addr(LE));
        symbol.st_value.set(LE, symbol.st_value.get(LE).wrapping_add(start));
    }
    relocate(&mut file, header.e_machine(LE), &sections, &symbols)?;

    header.e_type.set(LE, elf::ET_EXEC);
    put(&mut file, table.sh_offset(LE), object::bytes_of_slice(&symbols))?;
    put(&mut file, header.e_shoff(LE), object::bytes_of_slice(&sections))?;
    put(&mut file, 0, object::bytes_of(&header))?;
    Some(file)
}

/// Moves a compressed section to the end of `file`, unpacked. Relocations count its unpacked bytes.
fn unpack(file: &mut Vec<u8>, section: &mut Section, budget: &mut Decompressor) -> Option<()> {
    let (header, offset, size) = section.compression(LE, &file[..]).ok()??;
    let compression = match header.ch_type(LE) {
        elf::ELFCOMPRESS_ZLIB => Compression::Zlib,
        elf::ELFCOMPRESS_ZSTD => Compression::Zstd,
        _ => return None,
    };
    // Sections may overlap, so what is read is charged too.
    budget.charge(0, header.ch_size(LE).checked_add(size)?.try_into().ok()?).ok()?;
    let bytes = compression.decompress(slice_at(file, offset, size)?, header.ch_size(LE)).ok()?;
    section.sh_offset.set(LE, file.len() as u64);
    section.sh_size.set(LE, bytes.len() as u64);
    section.sh_flags.set(LE, elf::SectionFlags(section.sh_flags(LE).0 & !elf::SHF_COMPRESSED.0));
    file.extend(bytes);
    Some(())
}

/// Applies the absolute relocations of the sections that are not loaded. Lines need no others.
fn relocate(
    file: &mut [u8],
    machine: elf::Machine,
    sections: &[Section],
    symbols: &[Sym64<LE>],
) -> Option<()> {
    let mut bytes_left = file.len() as u64;
    for table in sections.iter().filter(|it| it.sh_type(LE) == elf::SHT_RELA) {
        let target = sections.get(table.sh_info(LE) as usize)?;
        if is_loaded(target) {
            continue;
        }
        // Tables that overlap could have us read the file thousands of times.
        bytes_left = bytes_left.checked_sub(table.sh_size(LE))?;
        let entries = table.data_as_array::<Rela64<LE>, _>(LE, &*file).ok()?.to_vec();
        let (start, size) = target.file_range(LE).unwrap_or_default();
        let contents = file.get_mut(start.try_into().ok()?..)?.get_mut(..size.try_into().ok()?)?;
        for entry in entries {
            let width = match (machine, entry.r_type(LE, false)) {
                (elf::EM_X86_64, elf::R_X86_64_64) | (elf::EM_AARCH64, elf::R_AARCH64_ABS64) => 8,
                (elf::EM_X86_64, elf::R_X86_64_32) | (elf::EM_AARCH64, elf::R_AARCH64_ABS32) => 4,
                _ => continue,
            };
            let symbol = symbols.get(entry.r_sym(LE, false) as usize)?;
            let value = symbol.st_value.get(LE).wrapping_add_signed(entry.r_addend.get(LE));
            put(contents, entry.r_offset.get(LE), &value.to_le_bytes()[..width])?;
        }
    }
    Some(())
}

fn is_loaded(section: &Section) -> bool {
    section.sh_flags(LE).contains(elf::SHF_ALLOC)
}

fn put(into: &mut [u8], at: u64, bytes: &[u8]) -> Option<()> {
    into.get_mut(at.try_into().ok()?..)?.get_mut(..bytes.len())?.copy_from_slice(bytes);
    Some(())
}
