//! Gathers names from the files and folders that the user gave.
//!
//! A file that was named is expected to fit. A folder such as /boot holds the files of many kernels
//! and much else, so there it is enough that one does.

use std::fs::{self, File};
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use super::{Identity, SymbolFile, SymbolFileError, is_image};
use crate::symbols::SymbolTable;

/// A `vmlinux` with DWARF can pass 1 GiB.
const MAX_IMAGE_MIB: u64 = 4096;
const MAX_LISTING_MIB: u64 = 256;
/// Enough to tell an image from a listing.
const HEAD_SIZE: u64 = 4096;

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
    #[error("{}: no file here has this kernel's symbols; name one to see why not", .0.display())]
    NoneFits(PathBuf),
}

/// Merges the names in `paths`; on a conflict the earlier wins. The files directly in a folder are
/// taken in the order of their names.
pub fn load(paths: &[PathBuf], target: &Identity<'_>) -> Result<SymbolTable, LoadError> {
    let mut table = SymbolTable::default();
    for path in paths {
        let load = if path.is_dir() { load_folder } else { load_file };
        table.add(&load(path, target)?);
    }
    Ok(table)
}

fn load_folder(folder: &Path, target: &Identity<'_>) -> Result<SymbolTable, LoadError> {
    let entries = fs::read_dir(folder)
        .map_err(|cause| LoadError::Unreadable { path: folder.to_owned(), cause })?;
    // Only regular files: opening a FIFO would wait for ever.
    let mut files: Vec<_> =
        entries.flatten().map(|it| it.path()).filter(|it| it.is_file()).collect();
    files.sort();
    let mut table = SymbolTable::default();
    for fitting in files.iter().filter_map(|file| load_file(file, target).ok()) {
        table.add(&fitting);
    }
    if table.is_empty() { Err(LoadError::NoneFits(folder.to_owned())) } else { Ok(table) }
}

fn load_file(path: &Path, target: &Identity<'_>) -> Result<SymbolTable, LoadError> {
    let bytes =
        read(path).map_err(|cause| LoadError::Unreadable { path: path.to_owned(), cause })?;
    SymbolFile::parse(&bytes)
        .and_then(|file| file.fit(target))
        .map_err(|cause| LoadError::Unfit { path: path.to_owned(), cause })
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
    // A pipe or a file in /proc claims to be empty, so the read is bounded as well.
    let limit = limit_mib << 20;
    if file.metadata()?.len() <= limit {
        file.take(limit).read_to_end(&mut bytes)?;
        if bytes.len() as u64 <= limit {
            return Ok(bytes);
        }
    }
    let message = format!("larger than the limit of {limit_mib} MiB; give a System.map instead");
    Err(io::Error::new(io::ErrorKind::FileTooLarge, message))
}
