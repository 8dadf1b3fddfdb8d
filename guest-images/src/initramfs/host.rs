//! Adds the host's files and programs to an archive.
//!
//! A file is stored once, at its real path, and each link on the way to it is mirrored. Every
//! path that worked on the host then works in the guest, `$ORIGIN` and busybox's applets included.

use std::collections::BTreeSet;
use std::fs::{self, File, Metadata};
use std::io::Read;
use std::os::unix::fs::MetadataExt;
use std::path::{self, Path, PathBuf};

use walkdir::WalkDir;

use tprof_introspect::Arch;

use super::{Archive, Entry, PackError};
use crate::libraries::{self, LOADER_CACHE};
use crate::needs::Needs;
use crate::rooted::{MAX_LINKS, Rooted};
use crate::target::{BuiltFor, HOST_ARCH};

/// The most that an archive takes from the host.
const MAX_BYTES: u64 = 2 << 30;
/// Linux gives up on a chain of `#!` interpreters at about this depth.
const MAX_INTERPRETERS: usize = 5;

/// The program after a script's `#!/usr/bin/env`.
#[derive(Debug)]
pub(super) struct EnvLookup {
    script: PathBuf,
    name: PathBuf,
    levels_left: usize,
    /// Whether the script was only found in a folder, and may do without.
    is_optional: bool,
}

impl Archive {
    /// Adds a host program at its own path, with all that it needs to start: an ELF's loader and
    /// shared libraries, or a script's interpreter and what that needs. None of them is run.
    pub fn program(&mut self, host_path: impl AsRef<Path>) -> Result<(), PackError> {
        self.host_program(host_path.as_ref())?;
        self.add_env_interpreters(|_, _| false).map(drop)
    }

    /// The same, but [`Archive::add_env_interpreters`] must follow.
    pub(crate) fn host_program(&mut self, host: &Path) -> Result<(), PackError> {
        self.add_program(host, MAX_INTERPRETERS)
    }

    /// Adds the programs that the scripts so far will look for on `PATH`, unless `is_supplied`.
    /// Gives the folders of the host's `PATH` that they were taken from.
    pub(crate) fn add_env_interpreters(
        &mut self,
        mut is_supplied: impl FnMut(&mut Self, &Path) -> bool,
    ) -> Result<BTreeSet<PathBuf>, PackError> {
        let mut folders = BTreeSet::new();
        while let Some(EnvLookup { script, name, levels_left, is_optional }) =
            self.env_lookups.pop()
        {
            if is_supplied(self, &name) {
                continue;
            }
            let found = self.finder.find(&name);
            folders.extend(found.as_deref().and_then(Path::parent).map(PathBuf::from));
            self.add_dependencies(is_optional, |it| {
                it.add_interpreter((&script, &name), found.as_deref(), levels_left)
            })?;
        }
        Ok(folders)
    }

    /// Runs `add`, which adds what a program needs. A folder may well hold programs that cannot run
    /// on this host, and never will: their needs are optional.
    fn add_dependencies(
        &mut self,
        is_optional: bool,
        add: impl FnOnce(&mut Self) -> Result<(), PackError>,
    ) -> Result<(), PackError> {
        let earlier = self.env_lookups.len();
        let result = add(self);
        for lookup in &mut self.env_lookups[earlier..] {
            lookup.is_optional = is_optional;
        }
        match result {
            Err(
                PackError::NoInterpreter { .. }
                | PackError::Libraries { .. }
                | PackError::WrongArch { .. },
            ) if is_optional => Ok(()),
            result => result,
        }
    }

    fn add_program(&mut self, host: &Path, levels_left: usize) -> Result<(), PackError> {
        let place = self.mirror_file(host)?;
        self.add_needs(host, &place, levels_left)
    }

    /// The same for a program of the target's root.
    pub(crate) fn rooted_program(&mut self, program: &Rooted) -> Result<(), PackError> {
        self.add_rooted_program(program, MAX_INTERPRETERS)
    }

    fn add_rooted_program(&mut self, file: &Rooted, levels_left: usize) -> Result<(), PackError> {
        let place = self.add_rooted(file)?;
        self.add_needs(&file.host, &place, levels_left)
    }

    fn arch(&self) -> Arch {
        self.arch.unwrap_or(HOST_ARCH)
    }

    /// Refuses a regular file that the guest's CPU cannot run.
    pub(crate) fn check_arch(&self, host: &Path) -> Result<(), PackError> {
        let built_for = match BuiltFor::of_file(host)? {
            it if it.runs_on(self.arch()) => return Ok(()),
            BuiltFor::Known(arch) => Some(arch),
            _ => None,
        };
        Err(PackError::WrongArch { program: host.into(), built_for, guest: self.arch() })
    }

    /// Adds a script's interpreter, if the target's root or else `on_host` has it.
    fn add_interpreter(
        &mut self,
        (script, name): (&Path, &Path),
        on_host: Option<&Path>,
        levels_left: usize,
    ) -> Result<(), PackError> {
        if let Some(program) = self.find_in_root(name) {
            return self.add_rooted_program(&program, levels_left);
        }
        let missing =
            || PackError::NoInterpreter { program: script.into(), interpreter: name.into() };
        let host = on_host.ok_or_else(missing)?;
        self.add_program(host, levels_left)?;
        self.check_arch(host)
    }

    /// Adds what the program at `place`, a copy of `host`, needs.
    fn add_needs(
        &mut self,
        host: &Path,
        place: &Path,
        levels_left: usize,
    ) -> Result<(), PackError> {
        let Some(Entry::File { contents, .. }) = self.entries.get(place) else { return Ok(()) };
        let missing = |interpreter| PackError::NoInterpreter { program: host.into(), interpreter };
        let built_for = BuiltFor::of(contents);
        // To a guest that cannot run it, a program is only data.
        if !built_for.runs_on(self.arch()) {
            return Ok(());
        }
        match (Needs::of(contents), built_for) {
            (Needs::Nothing, _) => Ok(()),
            (Needs::Loader(loader), BuiltFor::Known(arch))
                if arch != HOST_ARCH || self.target_root.is_some() =>
            {
                self.add_foreign_libraries(host, arch, &loader)
            }
            (Needs::Loader(loader), _) if loader.exists() => self.add_libraries(host, &loader),
            (Needs::Loader(loader), _) => Err(missing(loader)),
            (Needs::Script { interpreter, through_env }, _) => {
                let Some(levels_left) = levels_left.checked_sub(1) else {
                    return Err(PackError::InterpreterLoop(host.into()));
                };
                // Linux would refuse any other file, and a script must not fetch one for the guest.
                let on_host = is_executable(&interpreter).then_some(interpreter.as_path());
                self.add_interpreter((host, &interpreter), on_host, levels_left)?;
                if let Some(name) = through_env {
                    let (script, is_optional) = (host.into(), false);
                    self.env_lookups.push(EnvLookup { script, name, levels_left, is_optional });
                }
                Ok(())
            }
        }
    }

    fn add_libraries(&mut self, program: &Path, loader: &Path) -> Result<(), PackError> {
        let found = libraries::find(program, loader, &["/".into()])?;
        self.mirror_file(loader)?;
        // The program chose this path, and a link there must not fetch some other file for it.
        let real = found.configuration.canonicalize();
        if real.is_ok_and(|it| it.is_file() && it.file_name() == found.configuration.file_name()) {
            self.mirror_file(&found.configuration)?;
        }
        // Besides giving the host's answers, this cache hides that of an initrd beneath us, which
        // could pair our loader with another libc.
        if Path::new(LOADER_CACHE).is_file() {
            self.mirror_file(LOADER_CACHE.as_ref())?;
        }
        for library in found.libraries {
            let place = self.mirror_file(&library.path)?;
            // The guest has no LD_LIBRARY_PATH, and a program copied elsewhere has another
            // `$ORIGIN`.
            if let Some(name) = library.name {
                self.spare_link(found.default_folder.join(name), place);
            }
        }
        Ok(())
    }

    /// Mirrors the links on the way to `host`, and gives the place that they lead to.
    pub(crate) fn mirror_path(&mut self, host: &Path) -> Result<PathBuf, PackError> {
        let asked = path::absolute(host).map_err(PackError::reading(host))?;
        let real = host.canonicalize().map_err(PackError::reading(host))?;
        self.mirror_links(&asked, &mut { MAX_LINKS });
        let mut place = self.resolve(&asked);
        if real.is_dir() {
            return Ok(place);
        }
        // An earlier entry may stand where the host has a link.
        let real = self.resolve(&real);
        if place != real && !self.is_file(&place) {
            self.symlink(&asked, &real);
            place = real;
        }
        self.host_paths.insert(asked);
        Ok(place)
    }

    pub(crate) fn is_file(&self, place: &Path) -> bool {
        matches!(self.entries.get(place), Some(Entry::File { .. }))
    }

    fn mirror_links(&mut self, path: &Path, links_left: &mut usize) {
        let mut prefix = PathBuf::new();
        for component in path.components() {
            prefix.push(component);
            if let (Ok(target), 1..) = (prefix.read_link(), *links_left) {
                *links_left -= 1;
                self.mirror_links(&prefix.with_file_name(&target), links_left);
                self.insert_if_vacant(&prefix, Entry::Symlink { target });
            }
        }
    }

    /// Adds `host` at its own path, unless a file is there already, and gives its place.
    pub(super) fn mirror_file(&mut self, host: &Path) -> Result<PathBuf, PackError> {
        let place = self.mirror_path(host)?;
        if !self.is_file(&place) {
            self.add_file(host, &place)?;
        }
        Ok(place)
    }

    pub(super) fn add_file(&mut self, host: &Path, guest: &Path) -> Result<(), PackError> {
        let metadata = fs::metadata(host).map_err(PackError::reading(host))?;
        check(host, &metadata, self.host_bytes)?;
        // Files in /proc are longer than they claim, so the read has a bound of its own.
        let mut contents = Vec::new();
        File::open(host)
            .and_then(|file| file.take(MAX_BYTES - self.host_bytes + 1).read_to_end(&mut contents))
            .map_err(PackError::reading(host))?;
        self.host_bytes += contents.len() as u64;
        if self.host_bytes > MAX_BYTES {
            self.host_bytes = MAX_BYTES;
            return Err(PackError::TooLarge(host.into()));
        }
        let mode = metadata.mode() & 0o777;
        let modified = metadata.mtime().try_into().unwrap_or(0);
        self.insert(guest, Entry::File { mode, modified, contents, origin: Some(host.into()) });
        Ok(())
    }

    /// Copies a file or a folder to `guest`. Links inside a folder stay as they are.
    pub(crate) fn copy(&mut self, host: &Path, guest: &Path) -> Result<(), PackError> {
        for item in walk(host) {
            let (path, metadata) = item?;
            let guest: PathBuf =
                guest.iter().chain(path.iter().skip(host.iter().count())).collect();
            if metadata.is_dir() {
                self.dir(&guest, metadata.mode() & 0o1777);
            } else if metadata.is_symlink() {
                self.symlink(&guest, path.read_link().map_err(PackError::reading(&path))?);
            } else {
                self.add_file(&path, &guest)?;
                if metadata.mode() & 0o111 == 0 {
                    continue;
                }
                let place = self.resolve(&guest);
                self.add_dependencies(path != host, |it| {
                    it.add_needs(&path, &place, MAX_INTERPRETERS)
                })?;
            }
        }
        Ok(())
    }

    /// Refuses what [`Archive::copy`] would, from metadata alone and so before anything is read.
    pub(crate) fn check_copies<'a>(hosts: impl Iterator<Item = &'a Path>) -> Result<(), PackError> {
        let mut bytes = 0;
        for item in hosts.flat_map(walk) {
            let (path, metadata) = item?;
            if !metadata.is_dir() && !metadata.is_symlink() {
                check(&path, &metadata, bytes)?;
                bytes += metadata.len();
            }
        }
        Ok(())
    }

    /// The host file that the entry at `place` is a copy of.
    pub(crate) fn origin(&self, place: &Path) -> Option<&Path> {
        match self.entries.get(place)? {
            Entry::File { origin, .. } => origin.as_deref(),
            _ => None,
        }
    }

    /// The host's files that were copied to `place` or below it, each after its path from there.
    pub(crate) fn copies_in(&self, place: &Path) -> impl Iterator<Item = (&Path, &Path)> {
        self.entries.keys().filter_map(move |it| it.strip_prefix(place).ok().zip(self.origin(it)))
    }

    /// The guest's and the host's path of every ELF taken from the host.
    pub(crate) fn elf_files(&self) -> Vec<(PathBuf, PathBuf)> {
        let elf = |(place, entry): (&PathBuf, &Entry)| match entry {
            Entry::File { contents, origin: Some(host), .. }
                if contents.starts_with(b"\x7fELF") =>
            {
                Some((place.clone(), host.clone()))
            }
            _ => None,
        };
        self.entries.iter().filter_map(elf).collect()
    }

    /// The paths that programs use to reach their files through links, and those files' places.
    pub(crate) fn aliases(&mut self) -> Vec<(PathBuf, PathBuf)> {
        let paths = self.host_paths.clone().into_iter();
        let places = paths.map(|path| (path.clone(), self.resolve(&path)));
        places.filter(|(path, place)| path != place).collect()
    }
}

pub(crate) fn is_executable(host: &Path) -> bool {
    host.metadata().is_ok_and(|it| it.is_file() && it.mode() & 0o111 != 0)
}

/// Everything at and under `root`, parents first. No link is followed but `root` itself.
fn walk(root: &Path) -> impl Iterator<Item = Result<(PathBuf, Metadata), PackError>> {
    WalkDir::new(root).into_iter().map(move |item| {
        let item = item.map_err(|error| PackError::Read {
            path: error.path().unwrap_or(root).into(),
            error: error.into_io_error().unwrap_or_else(|| rustix::io::Errno::LOOP.into()),
        })?;
        let path = item.path();
        let metadata = if item.depth() == 0 { path.metadata() } else { path.symlink_metadata() };
        Ok((path.into(), metadata.map_err(PackError::reading(path))?))
    })
}

/// Whether a file may be read on top of `bytes` of others. Opening a FIFO would block.
fn check(path: &Path, metadata: &Metadata, bytes: u64) -> Result<(), PackError> {
    if metadata.is_dir() {
        Err(PackError::NotExecutable(path.into()))
    } else if !metadata.is_file() {
        Err(PackError::Special(path.into()))
    } else if metadata.len() > MAX_BYTES - bytes {
        Err(PackError::TooLarge(path.into()))
    } else {
        Ok(())
    }
}
