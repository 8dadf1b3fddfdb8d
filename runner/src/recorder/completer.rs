//! Adds to the engine's batches the names, source lines and code that their frames need.

use std::collections::HashMap;

use tprof_introspect::Arch;
use tprof_introspect::symbols::{
    Build, ModuleLines, ObjectFiles, ObjectSymbols, SymbolTable, Symbolizer,
};
use tprof_profile::{Batch, Frame, Mapping, Object};

use super::code_extractor::{CodeExtractor, CodeSource};
use crate::image::Image;

/// Completes the batches of one profile, in order.
pub(super) struct BatchCompleter {
    /// As the engine sent them.
    objects: Vec<Object>,
    /// By object, from its first frame on.
    symbols: HashMap<u32, ObjectSymbols>,
    mappings: Vec<Mapping>,
    next_frame: u32,
    symbolizer: Symbolizer,
    module_lines: ModuleLines,
    extractor: CodeExtractor,
    /// What the user has yet to be told.
    pub(super) notices: Vec<String>,
}

impl BatchCompleter {
    pub(super) fn new() -> Self {
        let (objects, symbols, mappings, next_frame, module_lines, extractor, notices) =
            Default::default();
        let symbolizer = Symbolizer::for_recording();
        Self {
            objects,
            symbols,
            mappings,
            next_frame,
            symbolizer,
            module_lines,
            extractor,
            notices,
        }
    }

    pub(super) fn complete(&mut self, batch: &mut Batch, image: &Image) {
        for object in &mut batch.objects {
            let number = self.objects.len().try_into().unwrap_or_default();
            self.objects.push(object.clone());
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
        let files = image.object_files();
        for index in 0..batch.frames.len() {
            self.symbolize(batch.frames[index], batch, &files);
            self.next_frame += 1;
        }
        let (objects, symbols, arch) = (&self.objects, &self.symbols, image.kernel.arch());
        self.extractor.extract(batch, &KnownObjects { files, objects, symbols, arch });
    }

    fn symbolize(&mut self, frame: Frame, batch: &mut Batch, files: &ObjectFiles) -> Option<()> {
        let &Mapping { object, bias, .. } = self.mappings.get(frame.mapping? as usize)?;
        let record = self.objects.get(object as usize)?;
        let symbols = self.symbols.entry(object).or_insert_with(|| files.load(record));
        let position = (object, frame.lookup_address(bias));
        self.symbolizer.add_symbol(batch, &symbols.table, position);
        let (symbols, position) =
            self.module_lines.find(record, position).unwrap_or((symbols, position));
        self.symbolizer.add_lines(batch, symbols, position, self.next_frame).map(drop)
    }
}

/// The profile's objects so far, by number.
struct KnownObjects<'a> {
    files: ObjectFiles<'a>,
    objects: &'a [Object],
    symbols: &'a HashMap<u32, ObjectSymbols>,
    arch: Arch,
}

impl CodeSource for KnownObjects<'_> {
    fn code(&self, object: u32, start: u64, length: u64) -> Option<&[u8]> {
        self.files.code(self.objects.get(object as usize)?, start, length)
    }

    fn symbols(&self, object: u32) -> Option<&SymbolTable> {
        Some(&self.symbols.get(&object)?.table)
    }

    fn arch(&self) -> Arch {
        self.arch
    }
}
