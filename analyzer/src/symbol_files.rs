//! Gives a profile's frames names and source lines after the run, from the user's symbol files.
//!
//! What the files add is one more batch, so it is checked and stored like the recorder's own.

use std::collections::BTreeMap;
use std::path::PathBuf;

use foldhash::HashSet;
use tprof_introspect::symbols::file::{Identity, LoadError, ModuleFile, SymbolFiles};
use tprof_introspect::symbols::{
    Build, ModuleLines, ObjectFiles, ObjectSymbols, OtherModuleBuild, Symbolizer,
};
use tprof_profile::{Batch, InvalidBatch, Object};

use crate::symbol_index::Position;
use crate::{Profile, printable};

/// Frames by number, with their positions.
type Frames = Vec<(u32, Position)>;

/// Why symbol files gave a profile no names.
#[derive(Debug, thiserror::Error)]
pub enum SymbolsError {
    #[error("the profile has no kernel to add names to; leave the kernel's files out of --symbols")]
    NoKernel,
    #[error(
        "{}: it is from another build, or was never sampled (no object has its build id); give \
         the program that ran",
        printable(&.0.to_string_lossy())
    )]
    OtherProgram(PathBuf),
    #[error(
        "{}: it has no build id, and nothing that was sampled is known to have its code; give the \
         program that ran to --symbols when recording, or link it with --build-id",
        printable(&.0.to_string_lossy())
    )]
    OtherCode(PathBuf),
    #[error(transparent)]
    OtherModule(#[from] OtherModuleBuild),
    #[error(transparent)]
    Load(#[from] LoadError),
    #[error("the names do not fit in the profile: {0}; give fewer files to --symbols")]
    Full(#[from] InvalidBatch),
}

impl Profile {
    /// Looks up the frames that have no name or no lines in the files and folders at `paths`, which
    /// must be of the builds that were profiled. After an error the profile is as it was.
    pub fn add_symbols(&mut self, paths: &[PathBuf]) -> Result<(), SymbolsError> {
        if paths.is_empty() {
            return Ok(());
        }
        let (mut batch, mut paths) = (Batch::default(), paths.to_vec());
        paths.retain(|path| self.read_perf_map(path, &mut batch).is_none());
        let files = self.load(&paths)?;
        let module_lines = self.match_modules(&files.modules)?;
        let files = ObjectFiles::from(&files);
        let mut symbolizer = Symbolizer::after(self.strings.len(), self.locations);
        let mut sources = HashSet::default();
        for (object, frames) in self.frames_by_build().into_values() {
            let symbols = files.load(object);
            for (frame, position) in frames {
                if self.symbol(frame as usize).is_none() {
                    symbolizer.add_symbol(&mut batch, &symbols.table, position);
                }
                sources.extend(self.add_lines(
                    &mut symbolizer,
                    &mut batch,
                    &symbols,
                    position,
                    frame,
                ));
            }
        }
        for (number, frame) in (0..).zip(&self.frames) {
            let in_file = |it: Position| module_lines.find(&self.objects[it.0 as usize], it);
            if let Some((symbols, position)) = self.position(frame).and_then(in_file) {
                sources.extend(self.add_lines(
                    &mut symbolizer,
                    &mut batch,
                    symbols,
                    position,
                    number,
                ));
            }
        }
        self.add(batch)?;
        self.trusted_sources.extend(sources);
        Ok(())
    }

    /// Adds the lines of `frame` unless it has some, and returns its source file.
    fn add_lines(
        &self,
        symbolizer: &mut Symbolizer,
        batch: &mut Batch,
        symbols: &ObjectSymbols,
        position: Position,
        frame: u32,
    ) -> Option<String> {
        match self.lines.contains_key(&(frame as usize)) {
            true => symbols.source_path(position.1),
            false => symbolizer.add_lines(batch, symbols, position, frame),
        }
    }

    fn match_modules(&self, files: &[ModuleFile]) -> Result<ModuleLines, OtherModuleBuild> {
        let mut lines = ModuleLines::default();
        for function in &self.symbols {
            lines.add_function(files, &self.objects[function.object as usize], function)?;
        }
        Ok(lines)
    }

    fn object_of(&self, build: Build<'_>) -> Option<&Object> {
        self.objects.iter().find(|it| Build::of(it) == Some(build))
    }

    /// What a symbol file of the kernel must agree with.
    pub(crate) fn kernel_identity(&self) -> Identity<'_> {
        let mut identity =
            self.object_of(Build::Kernel).map(Identity::from_object).unwrap_or_default();
        let release = self.run.as_ref().map(|run| run.kernel_release.as_str());
        identity.release = release.filter(|it| !it.is_empty());
        identity
    }

    fn load(&self, paths: &[PathBuf]) -> Result<SymbolFiles, SymbolsError> {
        let files = SymbolFiles::load(paths, &self.kernel_identity())?;
        if self.object_of(Build::Kernel).is_none() && !files.kernel.is_empty() {
            return Err(SymbolsError::NoKernel);
        }
        for (path, index) in &files.named {
            let file = &files.programs[*index];
            if !self.objects.iter().any(|object| Build::matches(object, file)) {
                return Err(match file.build_id() {
                    [] => SymbolsError::OtherCode(path.clone()),
                    _ => SymbolsError::OtherProgram(path.clone()),
                });
            }
        }
        Ok(files)
    }

    /// For each build, one of its objects and the frames of all of them.
    fn frames_by_build(&self) -> BTreeMap<Build<'_>, (&Object, Frames)> {
        let mut builds = BTreeMap::new();
        for (number, frame) in (0..).zip(&self.frames) {
            let Some(position) = self.position(frame) else { continue };
            let object = &self.objects[position.0 as usize];
            if let Some(build) = Build::of(object) {
                builds.entry(build).or_insert((object, Vec::new())).1.push((number, position));
            }
        }
        builds
    }
}
