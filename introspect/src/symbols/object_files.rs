//! Finds the files of a profile's object, and takes its names, lines and code from them.

use std::sync::Arc;
use std::time::SystemTime;

use tprof_profile::{Object, ObjectKind};

use super::SymbolTable;
use super::debug_files::{DebugFiles, DebugLink, crc, mini_debug_info};
use super::dwarf::DebugInfo;
use super::file::SymbolFiles;
use crate::image::elf::Elf;
use crate::image::{Kernel, machine_code};
use crate::user::Program;

/// What an object and a file must have in common to be the same code.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Build<'a> {
    /// The kernel. Its files are checked as they are loaded.
    Kernel,
    /// A program with this build id.
    Id(&'a [u8]),
    /// A program with no build id, and this hash of its code.
    CodeDigest(&'a [u8]),
}

impl<'a> Build<'a> {
    /// `None` if no file can be matched to `object`.
    pub fn of(object: &'a Object) -> Option<Self> {
        // Not `kind()`, which takes a kind that it doesn't know for a kernel.
        match ObjectKind::try_from(object.kind).ok()? {
            ObjectKind::Kernel => Some(Self::Kernel),
            ObjectKind::User => Self::program(&object.build_id, &object.code_digest),
            _ => None,
        }
    }

    /// Whether `file` is the program that `object` is, or its debug file.
    pub fn matches(object: &Object, file: &Program) -> bool {
        match Build::of(object) {
            Some(Build::Id(id)) => file.build_id() == id,
            // A debug file has no code to compare.
            Some(Build::CodeDigest(_))
                if file.build_id().is_empty() && file.code_digest().is_empty() =>
            {
                object.debug_link_crc.is_some_and(|it| it == crc(file))
            }
            Some(Build::CodeDigest(digest)) => file.code_digest() == digest,
            _ => false,
        }
    }

    fn program(id: &'a [u8], code_digest: &'a [u8]) -> Option<Self> {
        match (id, code_digest) {
            ([], []) => None,
            ([], _) => Some(Self::CodeDigest(code_digest)),
            _ => Some(Self::Id(id)),
        }
    }
}

/// The files on the host that may describe a guest's objects.
#[derive(Default)]
pub struct ObjectFiles<'a> {
    /// The kernel that was booted, and when its file was written.
    pub kernel: Option<(&'a Kernel, Option<SystemTime>)>,
    /// The kernel's names, from itself and from the user's files.
    pub kernel_symbols: Arc<SymbolTable>,
    /// The user's ELF with the kernel's DWARF, and when it was written.
    pub kernel_debug_file: Option<(&'a [u8], Option<SystemTime>)>,
    /// The programs that the guest has, under its own paths.
    pub guest_programs: &'a [Program],
    /// The user's programs and debug files, under any path.
    pub given_programs: &'a [Program],
    /// Where more debug files are looked for.
    pub debug_files: Option<&'a DebugFiles>,
}

/// The names and source lines of one object.
#[derive(Default)]
pub struct ObjectSymbols {
    /// Its functions.
    pub table: Arc<SymbolTable>,
    /// With the time at which its file was written.
    pub(super) debug_info: Option<(DebugInfo, Option<SystemTime>)>,
}

impl ObjectSymbols {
    /// When those of all programs, or of all modules, take this much memory, no more are read.
    pub const MAX_TOTAL_BYTES: usize = 2 << 30;

    /// Takes the names and lines that it lacks from a debug file of the same build.
    pub fn add(&mut self, file: &Program) {
        Arc::make_mut(&mut self.table).add(file.symbols());
        if !self.has_lines() {
            self.debug_info = DebugInfo::new(file.bytes()).map(|it| (it, file.modified));
        }
    }

    /// Whether any of its files has DWARF.
    pub fn has_lines(&self) -> bool {
        self.debug_info.is_some()
    }

    /// About how much memory it takes.
    pub fn bytes(&self) -> usize {
        self.table.bytes() + self.debug_info.as_ref().map_or(0, |it| it.0.bytes)
    }

    /// The source file of the innermost function at a link-time address.
    pub fn source_path(&self, address: u64) -> Option<String> {
        self.debug_info.as_ref()?.0.locate(address).into_iter().next()?.file
    }
}

impl<'a> From<&'a SymbolFiles> for ObjectFiles<'a> {
    fn from(files: &'a SymbolFiles) -> Self {
        let debug_file = files.kernel_elf.as_deref();
        Self {
            kernel_symbols: files.kernel.clone(),
            kernel_debug_file: debug_file.map(|elf| (elf, files.kernel_elf_modified)),
            given_programs: &files.programs,
            ..Self::default()
        }
    }
}

impl<'a> ObjectFiles<'a> {
    /// Reads the names of `object` and indexes its DWARF. That is slow, so keep the result.
    pub fn load(&self, object: &Object) -> ObjectSymbols {
        let (table, debug_info) = (self.own_symbols(object), self.debug_info(object));
        let mut symbols = ObjectSymbols { table, debug_info };
        if let Some(file) = self.debug_file(object) {
            symbols.add(&file);
        }
        symbols
    }

    /// The functions of `object`, from all sources. Where two disagree, the earlier wins.
    pub fn symbol_table(&self, object: &Object) -> Arc<SymbolTable> {
        let mut table = self.own_symbols(object);
        if let Some(file) = self.debug_file(object) {
            Arc::make_mut(&mut table).add(file.symbols());
        }
        table
    }

    /// The CRC of its debug file, if `object` is a program that has only that to tell it by.
    pub fn debug_link_crc(&self, object: &Object) -> Option<u32> {
        let link = |program| Some(DebugLink::of(program)?.crc);
        object.build_id.is_empty().then(|| self.programs(object).find_map(link))?
    }

    /// The debug file of a program, unless one of its known files is as good.
    fn debug_file(&self, object: &Object) -> Option<Program> {
        let files = self.debug_files?;
        let has_dwarf = |it: &Program| {
            Elf::parse(it.bytes()).is_ok_and(|it| it.section(".debug_info").is_some())
        };
        if object.kind() != ObjectKind::User || self.programs(object).any(has_dwarf) {
            return None;
        }
        let linked = || self.programs(object).find_map(|it| files.by_link(it));
        files.by_build_id(&object.build_id).or_else(linked)
    }

    /// The functions in the known files of `object`.
    fn own_symbols(&self, object: &Object) -> Arc<SymbolTable> {
        if Build::of(object) == Some(Build::Kernel) {
            return self.kernel_symbols.clone();
        }
        let mut table = SymbolTable::default();
        for program in self.programs(object) {
            table.add(program.symbols());
            if let Some(more) = mini_debug_info(program) {
                table.add(&more);
            }
        }
        table.into()
    }

    /// The `length` bytes of `object` at the link-time address `start`, before any patch.
    pub fn code(&self, object: &Object, start: u64, length: u64) -> Option<&'a [u8]> {
        let in_file = |elf| machine_code::in_file(elf, start, length);
        if Build::of(object) == Some(Build::Kernel) {
            let own = self.kernel.and_then(|(kernel, _)| kernel.code(start, length));
            return own.or_else(|| in_file(self.kernel_debug_file?.0));
        }
        self.programs(object).find_map(|program| in_file(program.bytes()))
    }

    /// From the first source that has any.
    fn debug_info(&self, object: &Object) -> Option<(DebugInfo, Option<SystemTime>)> {
        let index = |(elf, built)| Some((DebugInfo::new(elf)?, built));
        if Build::of(object) == Some(Build::Kernel) {
            let own = self.kernel.map(|(kernel, built)| (kernel.elf(), built));
            return index(self.kernel_debug_file.or(own)?);
        }
        self.programs(object).find_map(|program| index((program.bytes(), program.modified)))
    }

    /// The files that are builds of `object`, if it is a user program.
    fn programs(&self, object: &Object) -> impl Iterator<Item = &'a Program> {
        // Two programs may have the same code under different names, so without a build id only
        // the file that the guest ran counts, and those that the user vouches for.
        let ran = move |it: &&Program| !object.build_id.is_empty() || it.path() == object.name;
        let candidates = self.guest_programs.iter().filter(ran).chain(self.given_programs);
        candidates.filter(move |program| Build::matches(object, program))
    }
}
