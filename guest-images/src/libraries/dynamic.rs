//! What an ELF's dynamic section asks of its loader (System V ABI, "Dynamic Section").

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use object::elf::{self, FileHeader32, FileHeader64};
use object::read::elf::{Dyn, FileHeader, ProgramHeader};
use object::{Endianness, ReadCache, ReadRef, StringTable};

/// Far more than a linker writes. They bound the work that a made-up file can cause.
const MAX_ENTRIES: usize = 4096;
const LONGEST_STRING: usize = 64 << 10;

/// A loader passes over a library that differs from the program in this.
#[derive(Clone, Copy, PartialEq)]
pub(super) struct Abi {
    machine: elf::Machine,
    pub(super) is_64_bit: bool,
}

impl Abi {
    /// Debian's name for it, in the paths of libraries.
    pub(super) fn triple(self) -> &'static str {
        match self.machine {
            elf::EM_386 => "i386-linux-gnu",
            elf::EM_AARCH64 => "aarch64-linux-gnu",
            elf::EM_ARM => "arm-linux-gnueabihf",
            _ if self.is_64_bit => "x86_64-linux-gnu",
            _ => "x86_64-linux-gnux32",
        }
    }

    /// What `$PLATFORM` may stand for, which depends on the guest's CPU.
    pub(super) fn platforms(self) -> &'static [&'static str] {
        match self.machine {
            elf::EM_386 => &["i686"],
            elf::EM_AARCH64 => &["aarch64"],
            elf::EM_ARM => &["v7l", "v8l"],
            _ => &["x86_64", "haswell"],
        }
    }
}

pub(super) struct Dynamic {
    pub(super) abi: Abi,
    pub(super) needed: Vec<OsString>,
    pub(super) soname: Option<OsString>,
    pub(super) rpath: Option<OsString>,
    pub(super) runpath: Option<OsString>,
}

impl Dynamic {
    /// Reads only the parts of the file that it takes.
    pub(super) fn of_file(path: &Path) -> Option<Self> {
        // Opening a FIFO would block.
        let file = path.is_file().then(|| File::open(path))?.ok()?;
        Self::of(&ReadCache::new(file))
    }

    pub(super) fn of<'a>(data: impl ReadRef<'a>) -> Option<Self> {
        let wide = Self::read::<FileHeader64<Endianness>>(data);
        wide.or_else(|| Self::read::<FileHeader32<Endianness>>(data))
    }

    /// Like the loader, it goes by the segments: a program need have no sections.
    fn read<'a, Elf: FileHeader>(data: impl ReadRef<'a>) -> Option<Self> {
        let header = Elf::parse(data).ok()?;
        let endian = header.endian().ok()?;
        let abi = Abi { machine: header.e_machine(endian), is_64_bit: header.is_type_64() };
        let mut dynamic =
            Self { abi, needed: Vec::new(), soname: None, rpath: None, runpath: None };

        let segments = header.program_headers(endian, data).ok()?;
        let Some(segment) = segments.iter().find(|it| it.p_type(endian) == elf::PT_DYNAMIC) else {
            return Some(dynamic);
        };
        let table = segment.dynamic(endian, data).ok()??;
        let table = &table[..table.iter().take_while(|it| it.tag(endian) != elf::DT_NULL).count()];
        if table.len() > MAX_ENTRIES {
            return None;
        }
        let value = |tag| table.iter().find(|it| it.tag(endian) == tag).map(|it| it.val(endian));
        let (address, size) = (value(elf::DT_STRTAB)?, value(elf::DT_STRSZ)?);
        let mut loaded = segments.iter().filter(|it| it.p_type(endian) == elf::PT_LOAD);
        let offset = loaded.find_map(|segment| {
            let (start, length) = segment.file_range(endian);
            let within = address.checked_sub(segment.p_vaddr(endian).into())?;
            if within < length { start.checked_add(within) } else { None }
        })?;
        let strings: StringTable = StringTable::new(data.read_bytes_at(offset, size).ok()?);

        for entry in table {
            let text = || {
                let text = entry.string(endian, strings).ok()?;
                (text.len() <= LONGEST_STRING).then(|| OsStr::from_bytes(text).to_owned())
            };
            match entry.tag(endian) {
                elf::DT_NEEDED | elf::DT_FILTER => dynamic.needed.push(text()?),
                elf::DT_SONAME => dynamic.soname = Some(text()?),
                elf::DT_RPATH => dynamic.rpath = Some(text()?),
                elf::DT_RUNPATH => dynamic.runpath = Some(text()?),
                _ => {}
            }
        }
        Some(dynamic)
    }
}
