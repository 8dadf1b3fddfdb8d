//! Searches a folder for symbols.
//!
//! A folder such as /boot or a root file system holds the files of many kernels and much else. So
//! what does not fit is passed over, by its first page where that tells, and a program is only
//! noted, to be read if it turns out to be needed.

use std::collections::HashSet;
use std::fs::File;
use std::io::Read;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;

use walkdir::WalkDir;

use super::load::{HEAD_SIZE, LoadError, MAX_IMAGE_MIB, SymbolFiles};
use super::{Identity, listing};
use crate::image::file::modified;
use crate::image::is_bzimage;
use crate::user::{Header, Program};

pub(super) const MAX_ENTRIES: usize = 500_000;
const MAX_DEPTH: usize = 32;

impl SymbolFiles {
    pub(super) fn add_folder(
        &mut self,
        folder: &Path,
        kernel: &Identity<'_>,
    ) -> Result<(), LoadError> {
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
        let file = File::open(path).ok()?;
        let Some(header) = Header::in_file(|at, into| file.read_exact_at(into, at).ok()) else {
            let mut head = Vec::new();
            file.take(HEAD_SIZE).read_to_end(&mut head).ok()?;
            (is_bzimage(&head) || listing::begins(&head)).then_some(())?;
            return self.add_file(path, in_guest, kernel).ok().map(drop);
        };
        let id = header.build_id();
        if id.is_empty() && !header.holds_code() {
            // Some tools leave a debug file's id where only its section headers find it.
            self.add_file(path, in_guest, kernel).ok().map(drop)
        } else if kernel.takes_for_program(&header) {
            let in_guest = in_guest.to_string_lossy().into_owned();
            let mut program = Program::unread(in_guest, header, Some(path.to_owned()), size);
            program.modified = modified(path);
            self.programs.push(program);
            Some(())
        } else if id == kernel.build_id || id.is_empty() || kernel.build_id.is_empty() {
            self.add_file(path, in_guest, kernel).ok().map(drop)
        } else {
            None
        }
    }
}
