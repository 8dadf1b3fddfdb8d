//! What the first page of an ELF says, read without allocating from a file or from a process.
//!
//! Linkers put the program headers and the build id's note right behind the ELF header, and the
//! first segment maps all three. So a process carries the identity of each file that it runs.

use std::hash::Hasher;

use arrayvec::ArrayVec;
use object::LittleEndian as LE;
use object::elf::{self, FileHeader32, FileHeader64, ProgramHeader64};
use object::read::elf::{FileHeader, NoteIterator, ProgramHeader};
use rustc_hash::FxHasher;
use serde::{Deserialize, Serialize};

use crate::bytes::slice_at;
use crate::image::elf::{Elf, MAX_BUILD_ID, THUMB_BIT};
use crate::memory::{VirtAddr, VirtualMemory};

/// Linkers make about 14.
const MAX_SEGMENTS: usize = 32;
const MAX_CODE_SEGMENTS: usize = 8;
const MAX_NOTE_BYTES: usize = 512;

/// The instruction set of a program.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) enum Machine {
    X86_64,
    Arm64,
    I386,
    Arm,
}

impl Machine {
    /// The bytes in an address.
    pub fn word_size(self) -> u8 {
        match self {
            Self::X86_64 | Self::Arm64 => 8,
            Self::I386 | Self::Arm => 4,
        }
    }
}

/// An executable segment.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(super) struct Code {
    pub address: u64,
    pub size: u64,
    pub offset: u64,
    /// Zero in a separate debug file.
    pub size_in_file: u64,
}

/// The identity and layout of a linked ELF. Addresses are link-time addresses.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Header {
    build_id: ArrayVec<u8, MAX_BUILD_ID>,
    /// A hash of the headers, which hold the size of every part. It stands in for a build id.
    pub(super) digest: u64,
    pub(super) machine: Machine,
    pub(super) entry: u64,
    /// The address of the header itself, if it is loaded.
    pub(super) base: Option<u64>,
    pub(super) code: ArrayVec<Code, MAX_CODE_SEGMENTS>,
    /// Whether it names a dynamic linker or an ABI, or is a library.
    needs_system: bool,
}

impl Header {
    /// Reads the header of a whole file, if that is sound.
    pub fn of(file: &[u8]) -> Option<Self> {
        let mut header = Self::in_file(|at, into| {
            into.copy_from_slice(slice_at(file, at, into.len() as u64)?);
            Some(())
        })?;
        // A linker script may leave the note out of every segment.
        header.set_build_id(Elf::parse(file).ok()?.build_id());
        Some(header)
    }

    /// The same for 64-bit code in a 32-bit ELF.
    pub(super) fn of_32_bit(file: &[u8]) -> Option<Self> {
        let elf = Elf::parse(file).ok()?;
        let mut header = Self::new(&elf.header, &elf.program_headers[..])?;
        header.set_build_id(elf.build_id());
        Some(header)
    }

    /// Reads a file through `read`, which fills a buffer from an offset.
    pub fn in_file(read: impl Fn(u64, &mut [u8]) -> Option<()>) -> Option<Self> {
        Self::read(read, false)
    }

    /// Reads the header that is mapped at `at`. It is `None` if a part of it is not present.
    pub(super) fn in_memory(memory: &impl VirtualMemory, at: u64) -> Option<Self> {
        Self::read(|offset, into| memory.read(VirtAddr(at) + offset, into), true)
    }

    /// If it `is_mapped`, notes lie by their addresses, and one that cannot be read makes the whole
    /// header `None`.
    fn read(read: impl Fn(u64, &mut [u8]) -> Option<()>, is_mapped: bool) -> Option<Self> {
        let mut bytes = [0; size_of::<FileHeader64<LE>>()];
        read(0, &mut bytes)?;
        match FileHeader64::<LE>::parse(&bytes[..]) {
            Ok(raw) => Self::read_tables(raw, read, is_mapped),
            Err(_) => {
                Self::read_tables(FileHeader32::<LE>::parse(&bytes[..]).ok()?, read, is_mapped)
            }
        }
    }

    fn read_tables<Raw: FileHeader<Endian = LE>>(
        raw: &Raw,
        read: impl Fn(u64, &mut [u8]) -> Option<()>,
        is_mapped: bool,
    ) -> Option<Self> {
        let mut table = [0; MAX_SEGMENTS * size_of::<ProgramHeader64<LE>>()];
        let length = usize::from(raw.e_phnum(LE)) * size_of::<Raw::ProgramHeader>();
        let table = table.get_mut(..length)?;
        read(raw.e_phoff(LE).into(), table)?;
        let segments: &[Raw::ProgramHeader] = object::pod::slice_from_all_bytes(table).ok()?;
        let mut header = Self::new(raw, segments)?;
        for segment in segments.iter().filter(|it| it.p_type(LE) == elf::PT_NOTE) {
            let mut notes = [0; MAX_NOTE_BYTES];
            let (offset, size) = segment.file_range(LE);
            let notes = &mut notes[..usize::try_from(size).ok()?.min(MAX_NOTE_BYTES)];
            if is_mapped {
                let address: u64 = segment.p_vaddr(LE).into();
                read(address.checked_sub(header.base?)?, notes)?;
            } else {
                read(offset, notes);
            }
            header.take_notes::<Raw>(notes, segment.p_align(LE));
        }
        Some(header)
    }

    /// All but what the notes say.
    fn new<Raw: FileHeader<Endian = LE>>(
        raw: &Raw,
        segments: &[Raw::ProgramHeader],
    ) -> Option<Self> {
        let machine = match (raw.e_machine(LE), raw.is_type_64()) {
            (elf::EM_X86_64, true) => Machine::X86_64,
            (elf::EM_AARCH64, true) => Machine::Arm64,
            (elf::EM_386, false) => Machine::I386,
            (elf::EM_ARM, false) => Machine::Arm,
            _ => return None,
        };
        [elf::ET_EXEC, elf::ET_DYN].contains(&raw.e_type(LE)).then_some(())?;
        let of_type = |kind| segments.iter().filter(move |it| it.p_type(LE) == kind);
        let first = of_type(elf::PT_LOAD).find(|it| it.file_range(LE).0 == 0);
        let code = of_type(elf::PT_LOAD).filter(|it| it.p_flags(LE).contains(elf::PF_X));
        let code = code.take(MAX_CODE_SEGMENTS).map(|it| Code {
            address: it.p_vaddr(LE).into(),
            size: it.p_memsz(LE).into(),
            offset: it.p_offset(LE).into(),
            size_in_file: it.p_filesz(LE).into(),
        });

        let mut hasher = FxHasher::default();
        hasher.write(object::bytes_of(raw));
        hasher.write(object::bytes_of_slice(segments));
        let entry: u64 = raw.e_entry(LE).into();
        Some(Self {
            build_id: ArrayVec::new(),
            digest: hasher.finish(),
            machine,
            entry: if machine == Machine::Arm { entry & !THUMB_BIT } else { entry },
            base: first.map(|it| it.p_vaddr(LE).into()),
            code: code.collect(),
            needs_system: of_type(elf::PT_INTERP).next().is_some() && entry >> 63 == 0
                || raw.e_type(LE) == elf::ET_DYN && entry == 0 && first.is_some(),
        })
    }

    fn take_notes<Raw: FileHeader<Endian = LE>>(&mut self, bytes: &[u8], alignment: Raw::Word) {
        let Ok(mut notes) = NoteIterator::<Raw>::new(LE, alignment, bytes) else { return };
        while let Ok(Some(note)) = notes.next() {
            match (note.name(), note.n_type(LE)) {
                (b"GNU", elf::NT_GNU_BUILD_ID) => self.set_build_id(note.desc()),
                (b"GNU", elf::NT_GNU_ABI_TAG) => self.needs_system = true,
                _ => {}
            }
        }
    }

    fn set_build_id(&mut self, id: &[u8]) {
        self.build_id = id.try_into().unwrap_or_default();
    }

    /// Empty if there is none.
    pub fn build_id(&self) -> &[u8] {
        &self.build_id
    }

    /// Whether the file holds its code, as a separate debug file does not.
    pub fn holds_code(&self) -> bool {
        self.code.iter().any(|code| code.size_in_file > 0)
    }

    /// Whether this is a user program and not a kernel. A static program need not say so; then, if
    /// `under_linux`, it is one if it lies in the lower half and maps its own header.
    pub fn is_user_program(&self, under_linux: bool) -> bool {
        self.needs_system || under_linux && self.base.is_some() && self.entry >> 63 == 0
    }

    #[inline]
    pub(super) fn has_code_at(&self, address: u64) -> bool {
        self.code.iter().any(|code| address.wrapping_sub(code.address) < code.size)
    }

    /// The address of the code at `offset` in the file.
    pub(super) fn code_address(&self, offset: u64) -> Option<u64> {
        self.code.iter().find_map(|code| {
            let within = offset.checked_sub(code.offset).filter(|&it| it < code.size_in_file)?;
            code.address.checked_add(within)
        })
    }
}
