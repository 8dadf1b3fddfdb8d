//! The parts of an ELF file that kernels, programs and symbol files share.

mod elf32;
pub(crate) mod relocatable;

use std::borrow::Cow;
use std::collections::BTreeMap;
use std::ops::Range;

pub(crate) use elf32::is_64_bit_code;
use md5::{Digest, Md5};
use object::LittleEndian as LE;
use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64, Sym64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader, SectionHeader, Sym};

use super::binary::{Binary, Region};
use super::error::check_length;
use crate::Arch;
use crate::bytes::{c_string, has, slice_at, u16_at, u32_at, u64_at};
use crate::image::ImageError;
use crate::symbols::{
    Binding, Definition, Definitions, Kind, MAX_NAME_LENGTH, SymbolBudget, SymbolTable,
    is_mapping_symbol,
};

pub(crate) const MAGIC: &[u8] = b"\x7fELF";
/// Kernels have a handful. Each may name the whole file, so their number bounds the copying.
pub(crate) const MAX_SEGMENTS: usize = 32;
const GNU: &[u8] = b"GNU\0";
/// Notes may overlap, so a hostile file could otherwise have us read it thousands of times.
const MAX_NOTES: usize = 1024;
/// Linkers make 8 to 32 bytes.
pub(crate) const MAX_BUILD_ID: usize = 64;
/// In `.gnu.version`: not the version that new programs link to.
const HIDDEN_VERSION: u16 = 0x8000;
/// Xen's `XEN_ELFNOTE_PHYS32_ENTRY`, the note that offers PVH boot.
pub(crate) const XEN_PHYS32_ENTRY: elf::NoteType = elf::NoteType(18);
/// Set in the address of a function of 32-bit Arm whose instructions are Thumb.
pub(crate) const THUMB_BIT: u64 = 1;
/// Section numbers from here on have special meanings.
const SHN_LORESERVE: u16 = 0xff00;

type Header = FileHeader64<LE>;

/// A loadable segment.
#[derive(Debug)]
pub struct Segment<'a> {
    /// Its virtual addresses, with the part that is zeroed.
    pub span: Range<u64>,
    /// Where it is loaded.
    pub physical: Range<u64>,
    /// Whether it holds code.
    pub executable: bool,
    /// Its contents. Zeros follow.
    pub bytes: &'a [u8],
    offset: u64,
}

/// A linked ELF of either class. Its tables have 64-bit entries in both.
pub(crate) struct Elf<'a> {
    file: &'a [u8],
    pub header: Header,
    pub program_headers: Cow<'a, [ProgramHeader64<LE>]>,
    sections: Cow<'a, [SectionHeader64<LE>]>,
    section_names: usize,
    /// The `.symtab` and the `.dynsym` of a 32-bit file.
    widened_symbols: Option<[Vec<Sym64<LE>>; 2]>,
}

impl<'a> Elf<'a> {
    pub fn parse(file: &'a [u8]) -> Result<Self, ImageError> {
        let elf = if is_32_bit(file) { elf32::parse(file)? } else { Self::parse_64_bit(file)? };
        for (start, size) in elf.sections.iter().filter_map(|section| section.file_range(LE)) {
            check_length(file, start.saturating_add(size))?;
        }
        Ok(elf)
    }

    fn parse_64_bit(file: &'a [u8]) -> Result<Self, ImageError> {
        check_length(file, size_of::<Header>() as u64)?;
        // The class and the machine lie at the same offsets in every kind of ELF.
        match (u16_at(file, 18), has(file, 4, &[2])) {
            _ if has(file, 5, &[2]) => return Err(ImageError::BigEndian),
            (Some(3 | 40 | 62 | 183), true) => {}
            (Some(3 | 62), _) => return Err(ImageError::Not64Bit),
            (Some(243), _) => return Err(ImageError::OtherArchitecture("RISC-V")),
            _ => return Err(ImageError::OtherArchitecture("another architecture")),
        }
        let header = *Header::parse(file).map_err(malformed)?;
        check_linked(&header)?;
        let check_table = |start: u64, count: u16, size: u16| {
            check_length(file, start.saturating_add(u64::from(count) * u64::from(size)))
        };
        check_table(header.e_phoff(LE), header.e_phnum(LE), header.e_phentsize(LE))?;
        check_table(header.e_shoff(LE), header.e_shnum(LE), header.e_shentsize(LE))?;
        let sections = header.section_headers(LE, file).map_err(malformed)?;
        Ok(Self {
            file,
            header,
            program_headers: header.program_headers(LE, file).map_err(malformed)?.into(),
            sections: sections.into(),
            section_names: section_names(&header, sections.len(), file)?,
            widened_symbols: None,
        })
    }

    /// Its segments and sections. The caller moves the file into [`Binary::bytes`].
    pub fn to_binary(&self) -> Result<Binary, ImageError> {
        // Every name that is looked for is shorter, and thousands may share one of megabytes.
        const MAX_NAME: usize = 32;
        let names = self.section_bytes(self.section_names).unwrap_or_default();
        let segment = |it: Segment<'_>| Region {
            name: Box::default(),
            span: it.span,
            in_file: it.offset..it.offset + it.bytes.len() as u64,
            is_code: it.executable,
        };
        let section = |it: &SectionHeader64<LE>| {
            let name = c_string(names.get(it.sh_name(LE) as usize..).unwrap_or_default(), MAX_NAME);
            let in_file = match it.file_range(LE) {
                Some((start, size)) if !is_compressed(it) => start..start.saturating_add(size),
                _ => 0..0,
            };
            Region { name: name.into(), span: span(it), in_file, is_code: is_code(it) }
        };
        Ok(Binary {
            arch: self.arch(),
            is_i386: self.is_i386(),
            bytes: Vec::new(),
            segments: self.segments()?.into_iter().map(segment).collect(),
            sections: self.sections.iter().map(section).collect(),
            build_id: self.build_id().to_vec(),
        })
    }

    pub fn arch(&self) -> Arch {
        match self.header.e_machine(LE) {
            elf::EM_AARCH64 => Arch::Arm64,
            elf::EM_ARM => Arch::Arm,
            _ => Arch::X86,
        }
    }

    /// Whether this expects an operating system under it: it names a dynamic linker or an ABI, or
    /// it is a library, whose entry point of zero is its header. FreeBSD's kernel names a dynamic
    /// linker too.
    pub fn is_user_program(&self) -> bool {
        let (entry, has_header) = (self.header.e_entry(LE), self.loads_header());
        self.program_headers.iter().any(|it| it.p_type(LE) == elf::PT_INTERP) && entry >> 63 == 0
            || self.note(GNU, elf::NT_GNU_ABI_TAG).is_some()
            || self.header.e_type(LE) == elf::ET_DYN && entry == 0 && has_header
    }

    fn loaded(&self) -> impl Iterator<Item = &ProgramHeader64<LE>> {
        self.program_headers.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD && it.p_memsz(LE) > 0)
    }

    fn loads_header(&self) -> bool {
        self.loaded().any(|it| it.p_offset(LE) == 0)
    }

    /// How far from its own addresses it is loaded. An Arm kernel that is position-independent and
    /// linked at zero goes where it would as a raw image.
    pub fn load_bias(&self) -> u64 {
        let is_movable = self.header.e_type(LE) == elf::ET_DYN;
        match is_movable && self.loaded().any(|it| it.p_paddr(LE) == 0) {
            true => self.arch().raw_load_address(),
            false => 0,
        }
    }

    /// `.symtab` and its strings, as the file has them.
    pub fn symbol_table_bytes(&self) -> Option<[&'a [u8]; 2]> {
        let table = self.sections.iter().find(|it| it.sh_type(LE) == elf::SHT_SYMTAB)?;
        let strings = self.sections.get(table.sh_link(LE) as usize)?;
        Some([table.data(LE, self.file).ok()?, strings.data(LE, self.file).ok()?])
    }

    /// The loadable segments that take up memory.
    pub fn segments(&self) -> Result<Vec<Segment<'a>>, ImageError> {
        let bias = self.load_bias();
        let read = |segment: &ProgramHeader64<LE>| {
            let physical = segment.p_paddr(LE).saturating_add(bias);
            let (offset, length) = segment.file_range(LE);
            let (size, expected) = (self.file.len() as u64, offset.saturating_add(length));
            let bytes = slice_at(self.file, offset, length).or((length == 0).then_some(&[]));
            let end = |start: u64| {
                let end = start.checked_add(segment.p_memsz(LE).max(length));
                end.ok_or_else(|| malformed("a segment passes the end of the address space"))
            };
            Ok(Segment {
                bytes: bytes.ok_or(ImageError::Truncated { size, expected })?,
                span: segment.p_vaddr(LE)..end(segment.p_vaddr(LE))?,
                physical: physical..end(physical)?,
                executable: segment.p_flags(LE).contains(elf::PF_X),
                offset,
            })
        };
        self.loaded().map(read).collect()
    }

    /// Where the entry point is loaded. One that lies in no segment is taken to be physical.
    pub fn physical_entry(&self) -> Option<u64> {
        let (entry, segments) = (self.header.e_entry(LE), self.segments().ok()?);
        let segment = segments.iter().find(|segment| segment.span.contains(&entry));
        Some(segment.map_or(entry, |it| it.physical.start + (entry - it.span.start)))
    }

    /// The addresses of the section called `name`.
    pub fn section(&self, name: &str) -> Option<Range<u64>> {
        self.section_named(name).map(span)
    }

    /// The address and bytes of the section called `name`, unless it is compressed.
    pub fn contents(&self, name: &str) -> Option<(u64, &'a [u8])> {
        let section = self.section_named(name)?;
        (!is_compressed(section))
            .then_some((section.sh_addr(LE), section.data(LE, self.file).ok()?))
    }

    /// Linkers put the section table last, so this is the length of an embedded file.
    pub fn end_of_section_table(&self) -> u64 {
        let size = self.sections.len() * usize::from(self.header.e_shentsize(LE));
        self.header.e_shoff(LE).saturating_add(size as u64)
    }

    /// The addresses of each executable section.
    pub fn code_sections(&self) -> impl Iterator<Item = Range<u64>> {
        self.sections.iter().filter(|section| is_code(section)).map(span)
    }

    /// The address and bytes of each executable section, or else segment. A separate debug file has
    /// none. Sections may overlap, so those past the length of the file in all are left out.
    pub fn code(&self) -> Vec<(u64, &'a [u8])> {
        let mut code: Vec<_> = if self.sections.is_empty() {
            let segments = self.segments().unwrap_or_default().into_iter();
            segments.filter(|it| it.executable).map(|it| (it.span.start, it.bytes)).collect()
        } else {
            let sections = self.sections.iter().filter(|section| is_code(section));
            sections.filter_map(|it| Some((it.sh_addr(LE), it.data(LE, self.file).ok()?))).collect()
        };
        let mut total = 0;
        code.retain(|(_, bytes)| {
            total += bytes.len();
            !bytes.is_empty() && total <= self.file.len()
        });
        code
    }

    /// The MD5 of [`Self::code`]: of each part, the low 4 bytes of its address, which are all that
    /// a 32-bit wrapper keeps, and then its bytes. Empty if there is no code.
    pub fn code_digest(&self) -> Vec<u8> {
        let (code, mut digest) = (self.code(), Md5::new());
        for (address, bytes) in &code {
            digest.update(&address.to_le_bytes()[..4]);
            digest.update(bytes);
        }
        if code.is_empty() { Vec::new() } else { digest.finalize().to_vec() }
    }

    /// Without a section table, code cannot be told from constants.
    pub fn has_sections(&self) -> bool {
        !self.sections.is_empty()
    }

    /// Whether this is 32-bit x86 code.
    pub fn is_i386(&self) -> bool {
        self.header.e_machine(LE) == elf::EM_386
    }

    /// The entry point, without the Thumb bit.
    pub fn entry(&self) -> u64 {
        match self.arch() {
            Arch::Arm => self.header.e_entry(LE) & !THUMB_BIT,
            _ => self.header.e_entry(LE),
        }
    }

    /// The offsets in the file of Arm instructions: the executable sections, or else segments, less
    /// the literal pools that mapping symbols mark.
    pub fn instructions_in_file(&self) -> Vec<Range<u64>> {
        let in_file = |(offset, length): (u64, u64)| offset..offset.saturating_add(length);
        if self.sections.is_empty() {
            let loaded = self.program_headers.iter().filter(|it| it.p_type(LE) == elf::PT_LOAD);
            let code = loaded.filter(|it| it.p_flags(LE).contains(elf::PF_X));
            return code.map(|it| in_file(it.file_range(LE))).collect();
        }
        // From each of these offsets on, whether there are instructions.
        let mut marks = BTreeMap::new();
        let code = self.sections.iter().filter(|section| is_code(section));
        for span in code.filter_map(|it| it.file_range(LE)).map(in_file).filter(|it| !it.is_empty())
        {
            marks.insert(span.start, true);
            marks.entry(span.end).or_insert(false);
        }
        marks.extend(self.mapping_symbols().into_iter().flatten());
        let spans = marks.iter().zip(marks.keys().skip(1));
        spans.filter(|((_, is_code), _)| **is_code).map(|((&start, _), &end)| start..end).collect()
    }

    /// The offset of each mapping symbol in code, and whether it announces instructions.
    fn mapping_symbols(&self) -> Option<impl Iterator<Item = (u64, bool)>> {
        let (symbols, strings) = self.symbol_table(elf::SHT_SYMTAB).ok()?;
        Some(symbols.iter().filter_map(move |symbol| {
            let name = name_at(strings, symbol.st_name(LE) as usize);
            let index = usize::from(symbol.st_shndx(LE).0);
            let section = self.sections.get(index).filter(|it| is_code(it))?;
            let address = Some(symbol.st_value(LE)).filter(|it| span(section).contains(it))?;
            let offset = section.file_range(LE)?.0 + (address - section.sh_addr(LE));
            is_mapping_symbol(name).then_some((offset, !name.starts_with(b"$d")))
        }))
    }

    /// Where `symbol` is, without the Thumb bit.
    fn address_of(&self, symbol: &Sym64<LE>) -> u64 {
        match (self.arch(), symbol.st_type()) {
            (Arch::Arm, elf::STT_FUNC) => symbol.st_value(LE) & !THUMB_BIT,
            _ => symbol.st_value(LE),
        }
    }

    /// Empty if the file has none.
    pub fn build_id(&self) -> &'a [u8] {
        self.note(GNU, elf::NT_GNU_BUILD_ID).filter(|id| id.len() <= MAX_BUILD_ID).unwrap_or(&[])
    }

    /// The size that each compressed section claims to unpack to.
    pub fn unpacked_sizes(&self) -> impl Iterator<Item = u64> {
        self.sections.iter().filter(|it| is_compressed(it)).filter_map(|section| {
            let header = section.data(LE, self.file).ok()?;
            if is_32_bit(self.file) { u32_at(header, 4).map(u64::from) } else { u64_at(header, 8) }
        })
    }

    /// The contents of `.symtab`; empty if the file is stripped.
    pub fn symbols(&self, budget: SymbolBudget) -> Result<SymbolTable, ImageError> {
        Ok(self.table(self.definitions(elf::SHT_SYMTAB, budget)?))
    }

    /// The contents of `.symtab`, else of `.dynsym`, and `more`.
    pub fn program_symbols(
        &self,
        mut more: impl Iterator<Item = Definition>,
    ) -> Result<SymbolTable, ImageError> {
        let budget = SymbolBudget::for_file(self.file.len());
        let mut definitions = self.definitions(elf::SHT_SYMTAB, budget)?;
        if definitions.all.is_empty() {
            definitions = self.definitions(elf::SHT_DYNSYM, budget)?;
        }
        more.try_for_each(|definition| definitions.push(definition))?;
        Ok(self.table(definitions))
    }

    /// The extent of the function at `address` by `.symtab`, without the cost of its names.
    pub fn function_at(&self, address: u64) -> Option<Range<u64>> {
        let code = self.code_sections().find(|code| code.contains(&address))?;
        let (table, _) = self.symbol_table(elf::SHT_SYMTAB).ok()?;
        let symbols = table.iter().map(|it| (self.address_of(it), it.st_size(LE)));
        let symbols = symbols.filter(|(start, _)| code.contains(start));
        let sized = symbols.clone().find(|&(start, size)| address.wrapping_sub(start) < size);
        if let Some((start, size)) = sized {
            return Some(start..start.saturating_add(size));
        }
        let starts = symbols.map(|(start, _)| start);
        let end = starts.clone().filter(|&start| start > address).min().unwrap_or(code.end);
        starts.into_iter().any(|start| start == address).then_some(address..end)
    }

    fn table(&self, definitions: Definitions) -> SymbolTable {
        SymbolTable::new(definitions, self.code_sections().map(|code| code.end).collect())
    }

    /// The entries and the strings of the symbol table of this type. Empty if there is none.
    pub fn symbol_table(
        &self,
        kind: elf::SectionType,
    ) -> Result<(&[Sym64<LE>], &[u8]), ImageError> {
        let Some(table) = self.section_of_type(kind) else { return Ok((&[], &[])) };
        let symbols = match &self.widened_symbols {
            None => table.data_as_array(LE, self.file).map_err(malformed)?,
            Some(tables) => &tables[usize::from(kind == elf::SHT_DYNSYM)][..],
        };
        let strings = self.section_bytes(table.sh_link(LE) as usize);
        Ok((symbols, strings.ok_or_else(|| malformed("a symbol table has no strings"))?))
    }

    fn definitions(
        &self,
        source: elf::SectionType,
        budget: SymbolBudget,
    ) -> Result<Definitions, ImageError> {
        let (symbols, strings) = self.symbol_table(source)?;
        let is_dynamic = source == elf::SHT_DYNSYM;
        let versions = if is_dynamic { self.contents(".gnu.version") } else { None };
        let versions = versions.unwrap_or_default().1;
        let large_indices = self.section_of_type(elf::SHT_SYMTAB_SHNDX);
        let large_indices = large_indices.and_then(|it| it.data(LE, self.file).ok());
        let mut definitions = Definitions::new(budget);
        for (index, symbol) in symbols.iter().enumerate() {
            let name = name_at(strings, symbol.st_name(LE) as usize);
            let describes_file = [elf::STT_FILE, elf::STT_SECTION].contains(&symbol.st_type());
            let (address, size) = (self.address_of(symbol), symbol.st_size(LE));
            // `.dynsym` lacks most functions, so one without a size would swallow its neighbours.
            if describes_file
                || symbol.is_undefined(LE)
                || name.is_empty()
                || is_dynamic && size == 0
            {
                continue;
            }
            let section = match symbol.st_shndx(LE) {
                elf::SHN_XINDEX => large_indices.and_then(|table| u32_at(table, 4 * index)),
                number => (number.0 < SHN_LORESERVE).then_some(number.0.into()),
            };
            let kind = match section.and_then(|index| self.sections.get(index as usize)) {
                None => Kind::Absolute,
                Some(_) if symbol.st_type() == elf::STT_TLS => Kind::Absolute,
                Some(_) if symbol.st_type() == elf::STT_OBJECT => Kind::Data,
                Some(section) if is_code(section) && span(section).contains(&address) => Kind::Code,
                Some(_) => Kind::Data,
            };
            // `.symtab` spells versions out: `name@@DEFAULT` and `name@OLDER`.
            let name = String::from_utf8_lossy(name);
            let (name, version) = name.split_once('@').unwrap_or((&name, "@"));
            let hidden = u16_at(versions, 2 * index).is_some_and(|it| it & HIDDEN_VERSION != 0);
            let binding = match symbol.st_bind() {
                _ if hidden || !version.starts_with('@') => Binding::Superseded,
                elf::STB_LOCAL => Binding::Local,
                elf::STB_WEAK => Binding::Weak,
                _ => Binding::Global,
            };
            definitions.push(Definition::new(address, size, kind, binding, name))?;
        }
        Ok(definitions)
    }

    /// `object`'s own search reads each name to its end, and thousands may share one of megabytes.
    pub fn section_index(&self, name: &str) -> Option<usize> {
        let names = self.section_bytes(self.section_names)?;
        let name = [name.as_bytes(), b"\0"].concat();
        self.sections.iter().position(|it| has(names, it.sh_name(LE) as usize, &name))
    }

    fn section_named(&self, name: &str) -> Option<&SectionHeader64<LE>> {
        self.sections.get(self.section_index(name)?)
    }

    fn section_of_type(&self, kind: elf::SectionType) -> Option<&SectionHeader64<LE>> {
        self.sections.iter().find(|section| section.sh_type(LE) == kind)
    }

    fn section_bytes(&self, index: usize) -> Option<&'a [u8]> {
        self.sections.get(index)?.data(LE, self.file).ok()
    }

    /// Looks in segments too, because either kind of header may have been stripped.
    pub fn note(&self, owner: &[u8], kind: elf::NoteType) -> Option<&'a [u8]> {
        let in_sections = self.sections.iter().map(|section| section.notes(LE, self.file));
        let in_segments = self.program_headers.iter().map(|segment| segment.notes(LE, self.file));
        let each = |mut notes: NoteIterator<'a, Header>| {
            std::iter::from_fn(move || notes.next().ok().flatten())
        };
        let areas = in_sections.chain(in_segments).filter_map(|notes| notes.ok().flatten());
        let mut notes = areas.flat_map(each).take(MAX_NOTES);
        let note = notes.find(|note| note.n_type(LE) == kind && note.name_bytes() == owner)?;
        Some(note.desc())
    }
}

/// Whether `file` is an ELF for x86-64, with 64-bit tables.
pub(crate) fn is_64_bit(file: &[u8]) -> bool {
    file.starts_with(MAGIC) && has(file, 4, &[2]) && u16_at(file, 18) == Some(62)
}

/// Whether `file` is an ELF for 32-bit Arm or either kind of x86, with 32-bit tables.
pub(crate) fn is_32_bit(file: &[u8]) -> bool {
    file.starts_with(MAGIC) && has(file, 4, &[1]) && matches!(u16_at(file, 18), Some(3 | 40 | 62))
}

fn check_linked(header: &impl FileHeader<Endian = LE>) -> Result<(), ImageError> {
    match header.e_type(LE) {
        elf::ET_EXEC | elf::ET_DYN => Ok(()),
        _ => Err(ImageError::NotAKernel("an object file, a module or a core dump")),
    }
}

/// The index of the section that holds the names of all `count`.
fn section_names(
    header: &impl FileHeader<Endian = LE>,
    count: usize,
    file: &[u8],
) -> Result<usize, ImageError> {
    if count == 0 {
        return Ok(0);
    }
    let index = header.shstrndx(LE, file).map_err(malformed)? as usize;
    if index < count { Ok(index) } else { Err(malformed("its section names are missing")) }
}

fn is_compressed(section: &SectionHeader64<LE>) -> bool {
    section.sh_flags(LE).contains(elf::SHF_COMPRESSED)
}

fn span(section: &SectionHeader64<LE>) -> Range<u64> {
    section.sh_addr(LE)..section.sh_addr(LE).saturating_add(section.sh_size(LE))
}

fn is_code(section: &SectionHeader64<LE>) -> bool {
    section.sh_flags(LE).contains(elf::SHF_EXECINSTR)
}

/// The C string at `offset`, cut to the longest name.
pub(crate) fn name_at(strings: &[u8], offset: usize) -> &[u8] {
    c_string(strings.get(offset..).unwrap_or_default(), MAX_NAME_LENGTH)
}

pub(crate) fn malformed(cause: impl ToString) -> ImageError {
    ImageError::MalformedElf(cause.to_string())
}
