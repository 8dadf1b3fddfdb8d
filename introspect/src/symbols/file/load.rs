//! Gathers names from the files and folders that the user gave.
//!
//! A file that was named is expected to be a user program or to fit the kernel. In a folder it is
//! enough that one file does either.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::SystemTime;

use super::folder::MAX_ENTRIES;
use super::{Identity, SymbolFile, SymbolFileError, is_image};
use crate::image::elf::Elf;
use crate::image::file;
use crate::symbols::SymbolTable;
use crate::user::{Header, Program};

/// A `vmlinux` with DWARF can pass 1 GiB.
pub(super) const MAX_IMAGE_MIB: u64 = 4096;
const MAX_LISTING_MIB: u64 = 256;
/// Enough to tell an image from a listing.
pub(super) const HEAD_SIZE: u64 = 4096;

/// Why a path gave no names.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum LoadError {
    /// It could not be read.
    #[error("{}: {cause}", path.display())]
    Unreadable {
        /// The file or folder.
        path: PathBuf,
        /// The system's reason, or the limit that it passes.
        cause: io::Error,
    },
    /// It is no symbol file, or not this kernel's.
    #[error("{}: {cause}", path.display())]
    Unfit {
        /// The file.
        path: PathBuf,
        /// What is wrong with it.
        cause: SymbolFileError,
    },
    /// No file in this folder fits.
    #[error(
        "{}: no file here is a program or has this kernel's symbols; name one to see why not",
        .0.display()
    )]
    NoneFits(PathBuf),
    /// This folder is too large to search.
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
    pub(super) fn add_file(
        &mut self,
        path: &Path,
        in_guest: &Path,
        kernel: &Identity<'_>,
    ) -> Result<Option<usize>, LoadError> {
        let unfit = |cause| LoadError::Unfit { path: path.to_owned(), cause };
        let bytes =
            read(path).map_err(|cause| LoadError::Unreadable { path: path.to_owned(), cause })?;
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
}

fn read(path: &Path) -> io::Result<Vec<u8>> {
    let file = File::open(path)?;
    let mut bytes = Vec::new();
    (&file).take(HEAD_SIZE).read_to_end(&mut bytes)?;
    let limit_mib = match is_image(&bytes) {
        true => MAX_IMAGE_MIB,
        // No listing holds a NUL, so the head is enough to have an initrd or a disk refused.
        false if bytes.contains(&0) => return Ok(bytes),
        false => MAX_LISTING_MIB,
    };
    file::read_rest(&file, bytes, limit_mib << 20)
}
