//! Adds to the engine's batches the names, source lines and code that their frames need.

use std::collections::HashSet;

use tprof_guest_images::payload::STAGED_ROOT;
use tprof_introspect::image::Arch;
use tprof_introspect::source::Source;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::user::Program;
use tprof_profile::{Batch, Frame, Lines, Mapping, Object, ObjectKind, Symbol};

use crate::cutter::{Cutter, Files};
use crate::image::Image;

/// Where the names of one object are.
enum Origin {
    Kernel,
    Program(Object, SymbolTable, Option<Source>),
    /// The engine has given what there is.
    None,
}

/// Completes the batches of one profile, in order.
#[derive(Default)]
pub(crate) struct Namer {
    objects: Vec<Origin>,
    mappings: Vec<Mapping>,
    frames: u32,
    /// The symbols that have been stored, by object and start.
    named: HashSet<(u32, u64)>,
    lines: Lines,
    cutter: Cutter,
    /// Whether source lines and code are left out.
    is_names_only: bool,
}

/// The files of the objects so far.
struct Shelf<'a>(&'a [Origin], &'a Image);

impl Files for Shelf<'_> {
    fn builds(&self, object: u32) -> Vec<&[u8]> {
        match self.0.get(object as usize) {
            Some(Origin::Kernel) => vec![self.1.kernel.elf()],
            Some(Origin::Program(it, ..)) => self.1.programs_of(it).map(Program::bytes).collect(),
            _ => Vec::new(),
        }
    }

    fn symbols(&self, object: u32) -> Option<&SymbolTable> {
        match self.0.get(object as usize)? {
            Origin::Kernel => Some(&self.1.symbols),
            Origin::Program(_, symbols, _) => Some(symbols),
            Origin::None => None,
        }
    }

    fn arch(&self) -> Arch {
        self.1.kernel.arch()
    }
}

impl Namer {
    /// For a stack that is only to be printed, which is not worth indexing DWARF for.
    pub(crate) fn names_only() -> Self {
        Self { is_names_only: true, ..Self::default() }
    }

    pub(crate) fn complete(&mut self, batch: &mut Batch, image: &Image) {
        batch.objects.iter_mut().for_each(|object| self.add_object(object, image));
        self.mappings.extend(&batch.mappings);
        for index in 0..batch.frames.len() {
            self.name_frame(batch.frames[index], batch, image);
            self.frames += 1;
        }
        if !self.is_names_only {
            self.cutter.cut(batch, &Shelf(&self.objects, image));
        }
    }

    fn add_object(&mut self, object: &mut Object, image: &Image) {
        let number = self.objects.len().try_into().unwrap_or_default();
        self.objects.push(match object.kind() {
            ObjectKind::Kernel => {
                if !image.kernel.is_linux() {
                    object.name.clone_from(&image.name);
                }
                object.build_id = image.kernel.build_id().to_vec();
                let landmarks = image.kernel.landmarks().into_iter();
                object.landmarks =
                    landmarks.map(|(name, at)| Symbol::new(number, at, 0, name)).collect();
                Origin::Kernel
            }
            ObjectKind::User => {
                let mut symbols = SymbolTable::default();
                image.programs_of(object).for_each(|program| symbols.add(program.symbols()));
                let source = (image.programs_of(object).filter(|_| !self.is_names_only))
                    .find_map(|it| Source::new(it.bytes()));
                let origin = Origin::Program(object.clone(), symbols, source);
                // The built-in init has moved what we packed to the root.
                object.name = object.name.trim_start_matches(STAGED_ROOT).to_owned();
                origin
            }
            _ => Origin::None,
        });
    }

    fn name_frame(&mut self, frame: Frame, batch: &mut Batch, image: &Image) -> Option<()> {
        let &Mapping { object, bias, .. } = self.mappings.get(frame.mapping? as usize)?;
        let (symbols, source) = match self.objects.get(object as usize)? {
            Origin::Kernel if self.is_names_only => (&image.symbols, None),
            Origin::Kernel => (&image.symbols, image.source()),
            Origin::Program(_, symbols, source) => (symbols, source.as_ref()),
            Origin::None => return None,
        };
        let address = frame.lookup_address(bias);
        if let Some(it) = symbols.lookup(address).filter(|it| self.named.insert((object, it.start)))
        {
            batch.symbols.push(Symbol::new(object, it.start, it.size, it.name));
        }
        let places = source?.locate(address);
        let places = places.iter().map(|it| (it.function.as_deref(), it.file.as_deref(), it.line));
        self.lines.add(batch, self.frames, places);
        Some(())
    }
}
