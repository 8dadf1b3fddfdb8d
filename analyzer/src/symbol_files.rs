//! Gives a profile's frames names and source lines after the run, from the user's symbol files.
//!
//! What the files add is one more batch, so it is checked and stored like the recorder's own.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::time::SystemTime;

use foldhash::{HashMap, HashSet};
use tprof_introspect::image::outline::Outline;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::symbols::dwarf::Source;
use tprof_introspect::symbols::file::{Identity, LoadError, SymbolFiles};
use tprof_introspect::user::Program;
use tprof_profile::{Batch, InvalidBatch, Lines, Object, ObjectKind, Symbol};

use crate::{Profile, printable};

/// Why symbol files gave a profile no names.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SymbolsError {
    /// A file has a kernel's names, and the profile does not describe a kernel.
    #[error("the profile has no kernel to add names to; leave the kernel's files out of --symbols")]
    NoKernel,
    /// No object of the profile has this program's build id.
    #[error(
        "{}: it is from another build, or was never sampled (no object has its build id); give \
         the program that ran",
        printable(&.0.to_string_lossy())
    )]
    OtherProgram(PathBuf),
    /// A program has no build id, and no object of the profile is known to have its code.
    #[error(
        "{}: it has no build id, and nothing that was sampled is known to have its code; give the \
         program that ran to --symbols when recording, or link it with --build-id",
        printable(&.0.to_string_lossy())
    )]
    OtherCode(PathBuf),
    /// A file is unreadable, holds no symbols, or is of another build of the kernel.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The profile has no room for the names.
    #[error("the names do not fit in the profile: {0}; give fewer files to --symbols")]
    Full(#[from] InvalidBatch),
}

/// What makes a file the right one for an object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Build<'p> {
    Kernel,
    Program { id: &'p [u8], code_digest: &'p [u8] },
}

impl<'p> Build<'p> {
    pub(crate) fn of(object: &'p Object) -> Option<Self> {
        // Not `kind()`, which takes a kind that it doesn't know for a kernel.
        match ObjectKind::try_from(object.kind).ok()? {
            ObjectKind::Kernel => Some(Self::Kernel),
            ObjectKind::User => Self::program(&object.build_id, &object.code_digest),
            _ => None,
        }
    }

    pub(crate) fn of_file(file: &'p Program) -> Option<Self> {
        Self::program(file.build_id(), file.code_digest())
    }

    fn program(id: &'p [u8], code_digest: &'p [u8]) -> Option<Self> {
        (id.len() + code_digest.len() > 0).then_some(Self::Program { id, code_digest })
    }
}

/// A frame, and what it lacks.
struct Site {
    frame: u32,
    object: u32,
    address: u64,
    lacks_name: bool,
    lacks_lines: bool,
}

impl Profile {
    /// Looks up the frames that have no name or no lines in the files and folders at `paths`, which
    /// must be of the builds that were profiled. After an error the profile is as it was.
    pub fn add_symbols(&mut self, paths: &[PathBuf]) -> Result<(), SymbolsError> {
        if paths.is_empty() {
            return Ok(());
        }
        let files = self.load(paths)?;
        let mut sites = self.sites();
        let kernel_elf = files.kernel_elf.as_deref().map(|elf| (elf, files.kernel_elf_modified));
        let mut added = Added {
            batch: Batch::default(),
            lines: Lines::after(self.strings.len(), self.locations),
            sources: HashSet::default(),
        };
        if let Some(sites) = sites.get_mut(&Build::Kernel) {
            added.add(sites, &files.kernel, kernel_elf);
        }
        for file in &files.programs {
            if let Some(sites) = Build::of_file(file).and_then(|build| sites.get_mut(&build)) {
                added.add(sites, file.symbols(), Some((file.bytes(), file.modified)));
            }
        }
        self.add(added.batch)?;
        self.own_sources.extend(added.sources);
        Ok(())
    }

    fn object_of(&self, build: Build<'_>) -> Option<&Object> {
        self.objects.iter().find(|it| Build::of(it) == Some(build))
    }

    /// What a symbol file of the kernel must agree with.
    pub(crate) fn kernel_identity(&self) -> Identity<'_> {
        let Some(kernel) = self.object_of(Build::Kernel) else {
            return Identity::new(&[], Vec::new());
        };
        let landmarks = kernel.landmarks.iter().map(|mark| (mark.name.as_str(), mark.start));
        let mut identity = Identity::new(&kernel.build_id, landmarks.collect());
        identity.code_digest.clone_from(&kernel.code_digest);
        identity.outline = Outline::from_numbers(&kernel.outline);
        identity
    }

    fn load(&self, paths: &[PathBuf]) -> Result<SymbolFiles, SymbolsError> {
        let files = SymbolFiles::load(paths, &self.kernel_identity())?;
        if self.object_of(Build::Kernel).is_none() && !files.kernel.is_empty() {
            return Err(SymbolsError::NoKernel);
        }
        for (path, index) in &files.named {
            let file = &files.programs[*index];
            if Build::of_file(file).and_then(|build| self.object_of(build)).is_none() {
                return Err(match file.build_id() {
                    [] => SymbolsError::OtherCode(path.clone()),
                    _ => SymbolsError::OtherProgram(path.clone()),
                });
            }
        }
        Ok(files)
    }

    fn sites(&self) -> HashMap<Build<'_>, Vec<Site>> {
        let mut sites = HashMap::<_, Vec<_>>::default();
        for ((number, frame), symbol) in (0..).zip(&self.frames).zip(self.frame_symbols()) {
            let Some((object, address)) = self.position(frame) else { continue };
            let Some(build) = Build::of(&self.objects[object as usize]) else { continue };
            sites.entry(build).or_default().push(Site {
                frame: number,
                object,
                address,
                lacks_name: symbol.is_none(),
                lacks_lines: !self.lines.contains_key(&(number as usize)),
            });
        }
        sites
    }
}

/// What the files have given so far.
struct Added {
    batch: Batch,
    lines: Lines,
    /// The source files that they name for some frame, whether or not that had lines.
    sources: HashSet<String>,
}

impl Added {
    /// `elf` may have DWARF, and comes with the time at which it was written.
    fn add(
        &mut self,
        sites: &mut [Site],
        symbols: &SymbolTable,
        elf: Option<(&[u8], Option<SystemTime>)>,
    ) {
        self.batch.symbols.extend(find_names(sites, symbols));
        let Some((elf, built)) = elf else { return };
        let Some(source) = Source::new(elf) else { return };
        for site in sites {
            let found = source.locate(site.address);
            let Some(path) = found.first().map(|it| it.file.as_deref()) else { continue };
            self.sources.extend(path.map(str::to_owned));
            if !std::mem::take(&mut site.lacks_lines) {
                continue;
            }
            let parts =
                found.iter().map(|it| (it.function.as_deref(), it.file.as_deref(), it.line));
            self.lines.add(&mut self.batch, site.frame, parts);
            if let Some(path) = path {
                let md5 = || source.md5(site.address, path);
                self.lines.add_version(&mut self.batch, site.object, path, built, md5);
            }
        }
    }
}

fn find_names(sites: &mut [Site], table: &SymbolTable) -> impl Iterator<Item = Symbol> {
    let mut found = BTreeMap::new();
    for site in sites.iter_mut().filter(|site| site.lacks_name) {
        let Some(symbol) = table.lookup(site.address) else { continue };
        let record = || Symbol::new(site.object, symbol.start, symbol.size, symbol.name);
        found.entry((site.object, symbol.start)).or_insert_with(record);
        site.lacks_name = false;
    }
    found.into_values()
}
