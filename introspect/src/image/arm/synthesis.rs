//! Writes an ELF around a flat kernel: one segment, and a header for each section that was found.

use std::ops::Range;

use object::elf::{self, FileHeader64, ProgramHeader64, SectionHeader64};
use object::{LittleEndian as LE, U16, U32, U64, bytes_of, bytes_of_slice};

use super::flat::Flat;
use crate::Arch;
use crate::image::wrapper::size;

/// Where the kernel's bytes start in the file, after the headers.
const CONTENTS: usize = 4096;

pub(super) fn elf(linux: &Flat) -> Vec<u8> {
    let mut table = Sections::new(linux.start);
    for (name, span) in linux.code() {
        table.add(name, elf::SHT_PROGBITS, elf::SHF_ALLOC | elf::SHF_EXECINSTR, Some(span));
    }
    table.add(".notes", elf::SHT_NOTE, elf::SHF_ALLOC, linux.build_id_note());
    table.add(".BTF", elf::SHT_PROGBITS, elf::SHF_ALLOC, linux.btf());
    table.add(".data", elf::SHT_PROGBITS, elf::SHF_ALLOC | elf::SHF_WRITE, linux.data());

    let segment = ProgramHeader64 {
        p_type: U32::new(LE, elf::PT_LOAD),
        p_flags: U32::new(LE, elf::PF_R | elf::PF_W | elf::PF_X),
        p_offset: number(CONTENTS),
        p_vaddr: U64::new(LE, linux.start),
        p_paddr: U64::new(LE, linux.start),
        p_filesz: number(linux.bytes.len()),
        p_memsz: U64::new(LE, linux.size),
        p_align: number(CONTENTS),
    };
    let names_at = size_of::<FileHeader64<LE>>() + size_of_val(&segment);
    let (names, sections) = table.finish(names_at);
    let sections_at = (names_at + names.len()).next_multiple_of(8);
    let count = u16::try_from(sections.len()).expect("there are a dozen at most");
    let machine = if linux.arch == Arch::Arm { elf::EM_ARM } else { elf::EM_AARCH64 };
    let header = FileHeader64 {
        e_ident: elf::Ident {
            magic: elf::ELFMAG,
            class: elf::ELFCLASS64,
            data: elf::ELFDATA2LSB,
            version: elf::EV_CURRENT,
            os_abi: elf::ELFOSABI_NONE,
            abi_version: 0,
            padding: [0; 7],
        },
        e_type: U16::new(LE, elf::ET_EXEC),
        e_machine: U16::new(LE, machine),
        e_version: U32::new(LE, 1),
        e_entry: U64::new(LE, linux.start),
        e_phoff: number(size_of::<FileHeader64<LE>>()),
        e_shoff: number(sections_at),
        e_flags: Default::default(),
        e_ehsize: size::<FileHeader64<LE>>(),
        e_phentsize: size::<ProgramHeader64<LE>>(),
        e_phnum: U16::new(LE, 1),
        e_shentsize: size::<SectionHeader64<LE>>(),
        e_shnum: U16::new(LE, count),
        e_shstrndx: U16::new(LE, elf::SymbolSection(count - 1)),
    };

    let mut file = [bytes_of(&header), bytes_of(&segment), &names].concat();
    file.resize(sections_at, 0);
    file.extend_from_slice(bytes_of_slice(&sections));
    file.resize(CONTENTS, 0);
    file.extend_from_slice(&linux.bytes);
    file
}

struct Sections {
    /// The address of the segment.
    start: u64,
    names: Vec<u8>,
    headers: Vec<SectionHeader64<LE>>,
}

impl Sections {
    fn new(start: u64) -> Self {
        let mut table = Self { start, names: Vec::new(), headers: Vec::new() };
        table.push("", elf::SHT_NULL, 0..0);
        table
    }

    fn add(
        &mut self,
        name: &str,
        kind: elf::SectionType,
        flags: elf::SectionFlags,
        span: Option<Range<u64>>,
    ) {
        let Some(span) = span else { return };
        let offset = CONTENTS as u64 + (span.start - self.start);
        let header = self.push(name, kind, offset..offset + (span.end - span.start));
        (header.sh_flags, header.sh_addr) = (U64::new(LE, flags), U64::new(LE, span.start));
    }

    /// The names, which will be at the offset `names_at`, and the headers. Theirs is the last.
    fn finish(mut self, names_at: usize) -> (Vec<u8>, Vec<SectionHeader64<LE>>) {
        const NAME: &str = ".shstrtab";
        let end = names_at + self.names.len() + NAME.len() + 1;
        self.push(NAME, elf::SHT_STRTAB, names_at as u64..end as u64);
        (self.names, self.headers)
    }

    fn push(
        &mut self,
        name: &str,
        kind: elf::SectionType,
        in_file: Range<u64>,
    ) -> &mut SectionHeader64<LE> {
        let index = self.headers.len();
        self.headers.push(SectionHeader64 {
            sh_name: U32::new(LE, self.names.len().try_into().expect("the names are short")),
            sh_type: U32::new(LE, kind),
            sh_flags: Default::default(),
            sh_addr: number(0),
            sh_offset: U64::new(LE, in_file.start),
            sh_size: U64::new(LE, in_file.end - in_file.start),
            sh_link: U32::new(LE, 0),
            sh_info: U32::new(LE, 0),
            sh_addralign: number(0),
            sh_entsize: number(0),
        });
        self.names.extend(name.bytes().chain([0]));
        &mut self.headers[index]
    }
}

fn number(value: usize) -> U64<LE> {
    U64::new(LE, value as u64)
}
