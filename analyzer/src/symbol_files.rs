//! Gives a profile's frames names and source lines after the run, from the user's symbol files.
//!
//! What the files add is one more batch, so it is checked and stored like the recorder's own.

use std::collections::BTreeMap;
use std::path::PathBuf;

use foldhash::HashMap;
use tprof_introspect::source::Source;
use tprof_introspect::symbol_file::{Identity, LoadError, SymbolFiles};
use tprof_introspect::symbols::SymbolTable;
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
    /// A file is unreadable, holds no symbols, or is of another build of the kernel.
    #[error(transparent)]
    Load(#[from] LoadError),
    /// The profile has no room for the names.
    #[error("the names do not fit in the profile: {0}; give fewer files to --symbols")]
    Full(#[from] InvalidBatch),
}

/// What makes a file the right one for an object.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Build<'p> {
    Kernel,
    Program { id: &'p [u8] },
}

impl<'p> Build<'p> {
    fn of(object: &'p Object) -> Option<Self> {
        // Not `kind()`, which takes a kind that it doesn't know for a kernel.
        match ObjectKind::try_from(object.kind).ok()? {
            ObjectKind::Kernel => Some(Self::Kernel),
            ObjectKind::User if !object.build_id.is_empty() => {
                Some(Self::Program { id: &object.build_id })
            }
            _ => None,
        }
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
        let kernel = (Build::Kernel, &files.kernel, files.kernel_elf.as_deref());
        let programs = (files.programs.iter())
            .map(|it| (Build::Program { id: it.build_id() }, it.symbols(), Some(it.bytes())));

        let mut batch = Batch::default();
        let mut lines = Lines::after(self.strings.len(), self.locations);
        for (build, symbols, elf) in [kernel].into_iter().chain(programs) {
            let Some(sites) = sites.get_mut(&build) else { continue };
            batch.symbols.extend(find_names(sites, symbols));
            let is_wanted = sites.iter().any(|site| site.lacks_lines);
            if let Some(source) = elf.filter(|_| is_wanted).and_then(Source::new) {
                find_lines(sites, &source, &mut lines, &mut batch);
            }
        }
        Ok(self.add(batch)?)
    }

    fn load(&self, paths: &[PathBuf]) -> Result<SymbolFiles, SymbolsError> {
        let object_of = |build| self.objects.iter().find(|it| Build::of(it) == Some(build));
        let kernel = object_of(Build::Kernel);
        let marks = kernel.iter().flat_map(|kernel| &kernel.landmarks);
        let landmarks = marks.map(|mark| (mark.name.as_str(), mark.start)).collect();
        let build_id = kernel.map_or(&[][..], |kernel| &kernel.build_id);
        let files = SymbolFiles::load(paths, &Identity::new(build_id, landmarks))?;
        if kernel.is_none() && !files.kernel.is_empty() {
            return Err(SymbolsError::NoKernel);
        }
        for (path, program) in &files.named {
            let build = files.programs.get(*program).map(|it| Build::Program { id: it.build_id() });
            if build.and_then(object_of).is_none() {
                return Err(SymbolsError::OtherProgram(path.clone()));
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

fn find_lines(sites: &mut [Site], source: &Source, lines: &mut Lines, batch: &mut Batch) {
    for site in sites.iter_mut().filter(|site| site.lacks_lines) {
        let found = source.locate(site.address);
        let locations =
            found.iter().map(|it| (it.function.as_deref(), it.file.as_deref(), it.line));
        lines.add(batch, site.frame, locations);
        site.lacks_lines = found.is_empty();
    }
}
