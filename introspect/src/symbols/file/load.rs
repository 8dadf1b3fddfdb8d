//! Gathers names from the files and folders that the user gave.
//!
//! A file that was named is expected to be a user program or to fit the kernel. In a folder it is
//! enough that one file does either.
//!
//! A folder such as /boot or a root file system holds the files of many kernels and much else. So
//! what does not fit is passed over, by its first page where that tells, and a program or a
//! module is only noted, to be read if it turns out to be needed.

use std::collections::HashSet;
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use walkdir::WalkDir;

use super::contents::{self, Contents, MAX_IMAGE_MIB};
use super::{Identity, ModuleFile, SymbolFile, SymbolFileError};
use crate::image::elf::Elf;
use crate::image::elf::relocatable::is_relocatable;
use crate::image::file;
use crate::symbols::SymbolTable;
use crate::user::{Header, Program};

const MAX_ENTRIES: usize = 500_000;
const MAX_DEPTH: usize = 32;

/// Why a path gave no names.
#[derive(Debug, thiserror::Error)]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum LoadError {
    #[error("{}: {cause}", path.display())]
    Unreadable { path: PathBuf, cause: io::Error },
    #[error("{}: {cause}", path.display())]
    Unfit { path: PathBuf, cause: SymbolFileError },
    #[error(
        "{}: no file here is a program or a module, or has this kernel's symbols; name one to see why not",
        .0.display()
    )]
    NoneFits(PathBuf),
    #[error(
        "{}: it holds over {MAX_ENTRIES} files; name the folders in it that matter",
        .0.display()
    )]
    TooManyFiles(PathBuf),
}

/// What the user's files hold.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct SymbolFiles {
    /// The kernel's names. On a conflict the earlier file wins.
    pub kernel: Arc<SymbolTable>,
    /// The first ELF that fits the kernel and has DWARF.
    pub kernel_elf: Option<Vec<u8>>,
    /// When that was last written.
    pub kernel_elf_modified: Option<SystemTime>,
    /// The user programs and their debug files. The path of one from a folder is taken from there,
    /// as if the folder were the guest's root.
    pub programs: Vec<Program>,
    /// The programs that were named singly, each with its index in `programs`.
    pub named: Vec<(PathBuf, usize)>,
    /// Linux's modules.
    pub modules: Vec<ModuleFile>,
}

impl SymbolFiles {
    /// Reads `paths` in order, and the files under a folder in the order of their names.
    pub fn load(paths: &[PathBuf], kernel: &Identity<'_>) -> Result<Self, LoadError> {
        let mut files = Self::default();
        for path in paths {
            if path.is_dir() {
                files.add_folder(path, kernel)?;
            } else if let Some(index) = files.add_file(path, path, kernel)? {
                files.named.push((path.clone(), index));
            }
        }
        Ok(files)
    }

    /// Gives the file's index in `programs`, if it is one.
    fn add_file(
        &mut self,
        path: &Path,
        in_guest: &Path,
        kernel: &Identity<'_>,
    ) -> Result<Option<usize>, LoadError> {
        let unfit = |cause| LoadError::Unfit { path: path.to_owned(), cause };
        let Contents { bytes, size_on_disk } = Contents::read(path)
            .map_err(|cause| LoadError::Unreadable { path: path.to_owned(), cause })?;
        if is_relocatable(&bytes) {
            let module = ModuleFile::parse(path, bytes, size_on_disk, kernel.release);
            self.modules.push(module.map_err(unfit)?);
            return Ok(None);
        }
        if Header::of(&bytes).is_some_and(|header| kernel.takes_for_program(&header)) {
            let index = self.programs.len();
            if let Some(mut program) = Program::parse(in_guest.to_string_lossy(), bytes) {
                program.modified = file::modified(path);
                self.programs.push(program);
            }
            return Ok(Some(index));
        }
        let symbols = SymbolFile::parse(&bytes).and_then(|it| it.fit(kernel)).map_err(unfit)?;
        Arc::make_mut(&mut self.kernel).add(&symbols);
        let has_dwarf = Elf::parse(&bytes).is_ok_and(|elf| elf.section(".debug_info").is_some());
        if has_dwarf && self.kernel_elf.is_none() {
            (self.kernel_elf, self.kernel_elf_modified) = (Some(bytes), file::modified(path));
        }
        Ok(None)
    }

    fn add_folder(&mut self, folder: &Path, kernel: &Identity<'_>) -> Result<(), LoadError> {
        folder.read_dir().map_err(|cause| LoadError::Unreadable { path: folder.into(), cause })?;
        let entries = WalkDir::new(folder).max_depth(MAX_DEPTH).sort_by_file_name().into_iter();
        let entries: Vec<_> = entries.take(MAX_ENTRIES + 1).flatten().collect();
        if entries.len() > MAX_ENTRIES {
            return Err(LoadError::TooManyFiles(folder.to_owned()));
        }
        // Links deep in a root file system lead out of it, to this machine's files. One at the top
        // is the user's own; it comes last, so that a file is known by its real name.
        let files = entries.iter().filter(|it| it.file_type().is_file());
        let links = entries.iter().filter(|it| it.depth() == 1 && it.file_type().is_symlink());
        let (mut seen, mut any_fits) = (HashSet::new(), false);
        for path in files.chain(links).map(|entry| entry.path()) {
            let Ok(about) = path.metadata() else { continue };
            // Reading a FIFO, or one of the empty files of /proc, could wait for ever.
            let readable = about.is_file() && (1..=MAX_IMAGE_MIB << 20).contains(&about.len());
            if readable && seen.insert((about.dev(), about.ino())) {
                let in_guest = Path::new("/").join(path.strip_prefix(folder).unwrap_or(path));
                any_fits |= self.add_found(path, &in_guest, about.len(), kernel).is_some();
            }
        }
        if any_fits { Ok(()) } else { Err(LoadError::NoneFits(folder.to_owned())) }
    }

    fn add_found(
        &mut self,
        path: &Path,
        in_guest: &Path,
        size: u64,
        kernel: &Identity<'_>,
    ) -> Option<()> {
        if let Some(module) = ModuleFile::found(path, kernel.release) {
            self.modules.push(module);
            return Some(());
        }
        let file = File::open(path).ok()?;
        let may_fit = match Header::in_file(|at, into| file.read_exact_at(into, at).ok()) {
            None => contents::may_have_names(&file)?,
            // Some tools leave a debug file's id where only its section headers find it.
            Some(header) if header.build_id().is_empty() && !header.holds_code() => true,
            Some(header) if kernel.takes_for_program(&header) => {
                let in_guest = in_guest.to_string_lossy().into_owned();
                let mut program = Program::unread(in_guest, header, Some(path.to_owned()), size);
                program.modified = file::modified(path);
                self.programs.push(program);
                return Some(());
            }
            Some(header) => {
                let id = header.build_id();
                id == kernel.build_id || id.is_empty() || kernel.build_id.is_empty()
            }
        };
        if may_fit { self.add_file(path, in_guest, kernel).ok().map(drop) } else { None }
    }
}
