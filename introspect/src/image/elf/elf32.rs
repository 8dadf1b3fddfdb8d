//! Reads the tables of a 32-bit ELF as 64-bit ones, so that nothing else need know of two classes.
//!
//! Many Multiboot loaders take only ELF32, so 64-bit kernels pass through `objcopy -O elf32-i386`.
//! That keeps every section's contents, call frame information and DWARF included, and cuts the
//! addresses in ELF's own tables to 32 bits.
//!
//! So of an ELF for x86, two things are read from the contents: whether the code is 64-bit, and the
//! upper half of its addresses. A mistake in either leaves samples without a name; it gives none a
//! wrong one.

use std::collections::{BTreeMap, HashSet};

use memchr::memmem;
use object::elf::{
    self, FileHeader32, FileHeader64, ProgramHeader32, ProgramHeader64, SectionHeader32,
    SectionHeader64, Sym32, Sym64,
};
use object::read::elf::{FileHeader, ProgramHeader, SectionHeader, Sym};
use object::{LittleEndian as LE, U16, U32, U64};

use super::{Elf, MAX_SEGMENTS, check_linked, malformed, section_names};
use crate::bytes::u64_at;
use crate::image::ImageError;
use crate::symbols::MAX_SYMBOLS;

/// This much code is plenty to tell its kind.
const CODE_SAMPLE: usize = 1 << 20;
const UPPER_HALF: u64 = 0xffff_ffff << 32;

/// An x86 machine becomes x86-64 only if the code is 64-bit.
pub(super) fn parse(file: &[u8]) -> Result<Elf<'_>, ImageError> {
    let elf = Elf32::parse(file).map_err(malformed)?;
    if elf.symbols.len().max(elf.dynamic_symbols.len()) > MAX_SYMBOLS {
        return Err(ImageError::TooManySymbols);
    }
    if elf.segments.len() > MAX_SEGMENTS {
        return Err(malformed("it has over 32 segments"));
    }
    check_linked(elf.header)?;
    elf.widen()
}

/// Most moves in 64-bit x86 code have a REX.W prefix. In 32-bit code that byte is a `dec`, which
/// comes before a few in a hundred.
pub(crate) fn is_64_bit_code<'a>(code: impl Iterator<Item = &'a [u8]>) -> bool {
    let pairs = code.flat_map(|bytes| bytes.array_windows().take(CODE_SAMPLE));
    let moves = pairs.filter(|[_, opcode]| matches!(opcode, 0x89 | 0x8b));
    let (wide, all) = moves.fold((0, 0), |(wide, all), [prefix, _]| {
        (wide + usize::from(prefix & 0xf8 == 0x48), all + 1)
    });
    wide * 6 > all
}

struct Elf32<'a> {
    file: &'a [u8],
    header: &'a FileHeader32<LE>,
    segments: &'a [ProgramHeader32<LE>],
    sections: &'a [SectionHeader32<LE>],
    symbols: &'a [Sym32<LE>],
    dynamic_symbols: &'a [Sym32<LE>],
}

impl<'a> Elf32<'a> {
    fn parse(file: &'a [u8]) -> object::Result<Self> {
        let header = FileHeader32::<LE>::parse(file)?;
        let segments = header.program_headers(LE, file)?;
        let sections = header.section_headers(LE, file)?;
        let table = |kind| {
            let section = sections.iter().find(|it| it.sh_type(LE) == kind);
            section.map_or(Ok(&[][..]), |it| it.data_as_array(LE, file))
        };
        let (symbols, dynamic_symbols) = (table(elf::SHT_SYMTAB)?, table(elf::SHT_DYNSYM)?);
        Ok(Self { file, header, segments, sections, symbols, dynamic_symbols })
    }

    fn has_64_bit_code(&self) -> bool {
        let is_code = |it: &&ProgramHeader32<LE>| it.p_flags(LE).contains(elf::PF_X);
        is_64_bit_code(self.loaded().filter(is_code).filter_map(|it| it.data(LE, self.file).ok()))
    }

    fn loaded(&self) -> impl Iterator<Item = &'a ProgramHeader32<LE>> + use<'a> {
        self.segments.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD)
    }

    /// From where `address` is loaded to where it is linked. Segments that agree in this were
    /// placed together, and so share an upper half.
    fn displacement(&self, address: u32) -> Option<u32> {
        let holds = |it: &&ProgramHeader32<LE>, slack| {
            u64::from(address.wrapping_sub(it.p_vaddr(LE))) < u64::from(it.p_memsz(LE)) + slack
        };
        // A linker's symbol may lie just past its segment.
        let segment = [0, 1].into_iter().find_map(|by| self.loaded().find(|it| holds(it, by)))?;
        Some(segment.p_vaddr(LE).wrapping_sub(segment.p_paddr(LE)))
    }

    /// A whole pointer to one of the functions, if they lie below the top 2 GiB of the higher half.
    /// There must be one, since nothing shorter can take the start-up code there. Such kernels sit
    /// in the first 4 GiB of a 64 GiB block, which tells a pointer from chance bytes.
    fn far_pointer(&self) -> Option<u64> {
        let is_code = |symbol: &&Sym32<LE>| {
            let section = self.sections.get(usize::from(symbol.st_shndx(LE).0));
            section.is_some_and(|it| it.sh_flags(LE).contains(elf::SHF_EXECINSTR))
        };
        let functions: HashSet<u64> =
            self.symbols.iter().filter(is_code).map(|it| it.st_value(LE).into()).collect();
        self.far_pointers().find(|pointer| {
            pointer >> 32 & 0xf == 0 && functions.contains(&(pointer & !UPPER_HALF))
        })
    }

    /// Each 8 bytes of the file that are an address in the higher half.
    fn far_pointers(&self) -> impl Iterator<Item = u64> + use<'a> {
        let (file, tops) = (self.file, memmem::find_iter(self.file, b"\xff\xff"));
        // In a run of three, the search reports only the first two.
        let starts = tops.flat_map(|top| [top.checked_sub(6), top.checked_sub(5)]).flatten();
        starts.filter_map(move |at| u64_at(file, at)).filter(|pointer| pointer >> 47 == 0x1_ffff)
    }

    /// For a file with no symbols that gives only physical addresses, as Xen's does: the start of
    /// the gibibyte that it is linked in, if more of its pointers lead there than to where it is
    /// loaded.
    fn far_base(&self) -> Option<u64> {
        const GIB: u64 = 1 << 30;
        let is_physical = |it: &ProgramHeader32<LE>| it.p_vaddr(LE) == it.p_paddr(LE);
        if !self.symbols.is_empty() || !self.loaded().all(is_physical) {
            return None;
        }
        let span = |it: &ProgramHeader32<LE>| {
            u64::from(it.p_vaddr(LE))..u64::from(it.p_vaddr(LE)) + u64::from(it.p_memsz(LE))
        };
        let image =
            self.loaded().map(span).reduce(|a, b| a.start.min(b.start)..a.end.max(b.end))?;
        let mut votes = BTreeMap::<u64, usize>::new();
        for pointer in self.far_pointers().filter(|it| image.contains(&(it % GIB))) {
            *votes.entry(pointer - pointer % GIB).or_default() += 1;
        }
        let words = self.file.as_chunks().0.iter().map(|&it| u64::from_le_bytes(it));
        let near = words.filter(|it| *it != 0 && image.contains(it)).count();
        votes.into_iter().max_by_key(|it| it.1).filter(|it| it.1 > near).map(|it| it.0)
    }

    /// Gives a virtual address its upper half back.
    fn restorer(&self, is_64_bit: bool) -> impl Fn(U32<LE>) -> U64<LE> {
        let far = if is_64_bit { self.far_pointer() } else { None };
        let far = far.and_then(|pointer| {
            let low = u32::try_from(pointer & !UPPER_HALF).ok()?;
            Some((self.displacement(low)?, pointer & UPPER_HALF))
        });
        let far = far.or_else(|| Some((0, is_64_bit.then(|| self.far_base())??)));
        move |address| {
            let address = address.get(LE);
            let upper = match (self.displacement(address), far) {
                _ if !is_64_bit => 0,
                (Some(own), Some((displacement, upper))) if own == displacement => upper,
                // The top 2 GiB, where compilers' kernel code model puts everything.
                (Some(1..), _) if address.cast_signed() < 0 => UPPER_HALF,
                _ => 0,
            };
            U64::new(LE, upper.wrapping_add(address.into()))
        }
    }

    fn widen(&self) -> Result<Elf<'a>, ImageError> {
        let old = self.header;
        let machine = match old.e_machine(LE) {
            elf::EM_386 if self.has_64_bit_code() => elf::EM_X86_64,
            machine => machine,
        };
        let restore = self.restorer(machine == elf::EM_X86_64);
        let header = FileHeader64 {
            e_ident: old.e_ident,
            e_type: old.e_type,
            e_machine: U16::new(LE, machine),
            e_version: old.e_version,
            e_entry: restore(old.e_entry),
            e_phoff: wide(old.e_phoff),
            e_shoff: wide(old.e_shoff),
            e_flags: old.e_flags,
            e_ehsize: old.e_ehsize,
            e_phentsize: old.e_phentsize,
            e_phnum: old.e_phnum,
            e_shentsize: old.e_shentsize,
            e_shnum: old.e_shnum,
            e_shstrndx: old.e_shstrndx,
        };
        Ok(Elf {
            file: self.file,
            header,
            program_headers: self.segments.iter().map(|it| segment(it, &restore)).collect(),
            sections: self.sections.iter().map(|it| section(it, &restore)).collect(),
            section_names: section_names(old, self.sections.len(), self.file)?,
            widened_symbols: Some(
                [self.symbols, self.dynamic_symbols]
                    .map(|table| table.iter().map(|it| symbol(it, &restore)).collect()),
            ),
        })
    }
}

fn wide(number: U32<LE>) -> U64<LE> {
    U64::new(LE, number.get(LE).into())
}

fn symbol(old: &Sym32<LE>, restore: impl Fn(U32<LE>) -> U64<LE>) -> Sym64<LE> {
    Sym64 {
        st_name: old.st_name,
        st_info: old.st_info,
        st_other: old.st_other,
        st_shndx: old.st_shndx,
        st_value: restore(old.st_value),
        st_size: wide(old.st_size),
    }
}

fn segment(old: &ProgramHeader32<LE>, restore: impl Fn(U32<LE>) -> U64<LE>) -> ProgramHeader64<LE> {
    ProgramHeader64 {
        p_type: old.p_type,
        p_flags: old.p_flags,
        p_offset: wide(old.p_offset),
        p_vaddr: restore(old.p_vaddr),
        p_paddr: wide(old.p_paddr),
        p_filesz: wide(old.p_filesz),
        p_memsz: wide(old.p_memsz),
        p_align: wide(old.p_align),
    }
}

fn section(old: &SectionHeader32<LE>, restore: impl Fn(U32<LE>) -> U64<LE>) -> SectionHeader64<LE> {
    let is_loaded = old.sh_flags(LE).contains(elf::SHF_ALLOC);
    SectionHeader64 {
        sh_name: old.sh_name,
        sh_type: old.sh_type,
        sh_flags: U64::new(LE, old.sh_flags(LE)),
        sh_addr: if is_loaded { restore(old.sh_addr) } else { wide(old.sh_addr) },
        sh_offset: wide(old.sh_offset),
        sh_size: wide(old.sh_size),
        sh_link: old.sh_link,
        sh_info: old.sh_info,
        sh_addralign: wide(old.sh_addralign),
        sh_entsize: wide(old.sh_entsize),
    }
}
