//! Adds to the engine's batches the names, source lines and code that their frames need.

use std::collections::HashMap;

use tprof_introspect::Arch;
use tprof_introspect::symbols::{
    Build, DebugFiles, ModuleLines, ObjectFiles, ObjectSymbols, SymbolTable, Symbolizer,
};
use tprof_profile::{Batch, Frame, Mapping, Object, ObjectKind};

use super::code_extractor::{CodeExtractor, CodeSource};
use crate::debuginfod::Downloads;
use crate::image::Image;

/// Completes the batches of one profile, in order.
#[derive(Default)]
pub(super) struct BatchCompleter {
    /// As the engine sent them.
    objects: Vec<Object>,
    /// For each object, the one under whose number its symbols are kept. A guest can show one
    /// build under any number of paths.
    owners: Vec<u32>,
    by_build_id: HashMap<Vec<u8>, u32>,
    /// By owner, from its first frame on.
    symbols: HashMap<u32, ObjectSymbols>,
    program_symbol_bytes: usize,
    mappings: Vec<Mapping>,
    next_frame: u32,
    symbolizer: Symbolizer,
    module_lines: ModuleLines,
    extractor: CodeExtractor,
    /// What the user has yet to be told.
    pub(super) notices: Vec<String>,
    pub(super) downloads: Option<Downloads>,
}

impl BatchCompleter {
    pub(super) fn new(downloads: Option<Downloads>) -> Self {
        Self { symbolizer: Symbolizer::for_recording(), downloads, ..Self::default() }
    }

    pub(super) fn complete(&mut self, batch: &mut Batch, image: &Image) {
        let files = image.object_files();
        for object in &mut batch.objects {
            let number = self.objects.len().try_into().unwrap_or_default();
            object.debug_link_crc = files.debug_link_crc(object);
            self.objects.push(object.clone());
            self.owners.push(match Build::of(object) {
                Some(Build::Id(id)) => *self.by_build_id.entry(id.into()).or_insert(number),
                _ => number,
            });
            object.name = image.object_name(object).to_owned();
            if Build::of(object) == Some(Build::Kernel) {
                image.kernel.identity().store_in(object, number);
            }
        }
        self.mappings.extend(&batch.mappings);
        for function in &batch.symbols {
            if let Some(object) = self.objects.get(function.object as usize)
                && let Err(misfit) =
                    self.module_lines.add_function(&image.modules, object, function)
            {
                self.notices.push(misfit.to_string());
            }
        }
        let earlier = self.add_downloads();
        for &(number, frame) in &earlier {
            self.symbolize(number, frame, batch, &files);
        }
        for index in 0..batch.frames.len() {
            self.symbolize(self.next_frame, batch.frames[index], batch, &files);
            self.next_frame += 1;
        }
        let Self { objects, owners, symbols, extractor, .. } = self;
        let known = KnownObjects { files, objects, owners, symbols, arch: image.kernel.arch() };
        extractor.extract(batch, &known);
        for &(number, _) in earlier.iter().filter(|(_, frame)| !frame.is_return) {
            extractor.store_function(number, &known, &mut batch.code);
        }
    }

    fn symbolize(
        &mut self,
        number: u32,
        frame: Frame,
        batch: &mut Batch,
        files: &ObjectFiles,
    ) -> Option<()> {
        let &Mapping { object, bias, .. } = self.mappings.get(frame.mapping? as usize)?;
        let owner = *self.owners.get(object as usize)?;
        if !self.symbols.contains_key(&owner) {
            let symbols = self.load(owner, files);
            self.symbols.insert(owner, symbols);
        }
        let (symbols, position) = (self.symbols.get(&owner)?, (object, frame.lookup_address(bias)));
        self.symbolizer.add_symbol(batch, &symbols.table, position);
        let in_module = self.module_lines.find(&self.objects[object as usize], position);
        let (symbols, position) = in_module.unwrap_or((symbols, position));
        self.symbolizer.add_lines(batch, symbols, position, number).map(drop)
    }

    fn load(&mut self, object: u32, files: &ObjectFiles) -> ObjectSymbols {
        let record = &self.objects[object as usize];
        if record.kind() != ObjectKind::User {
            return files.load(record);
        } else if self.program_symbol_bytes > ObjectSymbols::MAX_TOTAL_BYTES {
            return ObjectSymbols::default();
        }
        let symbols = files.load(record);
        self.program_symbol_bytes += symbols.bytes();
        if let Some(downloads) = &mut self.downloads
            && !(symbols.has_lines() || record.build_id.is_empty())
        {
            downloads.ask(&record.build_id);
        }
        symbols
    }

    /// Reads the debug files that have come, and gives the earlier frames that they describe.
    fn add_downloads(&mut self) -> Vec<(u32, Frame)> {
        let mut changed = Vec::new();
        for (id, path) in self.downloads.iter_mut().flat_map(Downloads::take_arrived) {
            if self.program_symbol_bytes <= ObjectSymbols::MAX_TOTAL_BYTES
                && let Some(owner) = self.by_build_id.get(&id)
                && let Some(symbols) = self.symbols.get_mut(owner)
                && let Some(file) = DebugFiles::read(&path, &id)
            {
                symbols.add(&file);
                self.program_symbol_bytes += symbols.bytes();
                changed.push(*owner);
            }
        }
        if changed.is_empty() {
            return Vec::new();
        }
        let owner_of = |frame: &Frame| {
            self.owners.get(self.mappings.get(frame.mapping? as usize)?.object as usize)
        };
        let frames = (0..).zip(self.extractor.frames().iter().copied());
        frames.filter(|(_, frame)| owner_of(frame).is_some_and(|it| changed.contains(it))).collect()
    }
}

/// The profile's objects so far, by number.
struct KnownObjects<'a> {
    files: ObjectFiles<'a>,
    objects: &'a [Object],
    owners: &'a [u32],
    symbols: &'a HashMap<u32, ObjectSymbols>,
    arch: Arch,
}

impl CodeSource for KnownObjects<'_> {
    fn code(&self, object: u32, start: u64, length: u64) -> Option<&[u8]> {
        self.files.code(self.objects.get(object as usize)?, start, length)
    }

    fn symbols(&self, object: u32) -> Option<&SymbolTable> {
        Some(&self.symbols.get(self.owners.get(object as usize)?)?.table)
    }

    fn arch(&self) -> Arch {
        self.arch
    }
}
