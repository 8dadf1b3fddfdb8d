//! Adds to the engine's batches the names, source lines and code that their frames need.

use std::collections::HashSet;
use std::path::Path;
use std::time::SystemTime;

use tprof_guest_images::payload::STAGED_ROOT;
use tprof_introspect::Arch;
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::symbols::dwarf::Source;
use tprof_introspect::symbols::source_file::SourceFile;
use tprof_introspect::user::Program;
use tprof_profile::{Batch, Frame, Lines, Mapping, Object, ObjectKind, Symbol};

use crate::image::Image;
use crate::recorder::cutter::{Cutter, Files};

/// After this much source, files get no checksum. A kernel's DWARF may name any number of them.
const MOST_SOURCE_BYTES: usize = 256 << 20;

/// Where the names of one object are.
enum Origin {
    Kernel,
    /// With the DWARF, the time of the file that has it.
    Program(Box<Object>, SymbolTable, Option<(Source, Option<SystemTime>)>),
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
    /// How much source has been read for its checksums.
    source_bytes: usize,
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
                let identity = image.kernel.identity();
                let landmark = |&(name, at): &(&str, u64)| Symbol::new(number, at, 0, name);
                object.build_id = identity.build_id.to_vec();
                object.landmarks = identity.landmarks.iter().map(landmark).collect();
                object.outline = identity.outline.to_numbers();
                object.code_digest = identity.code_digest;
                Origin::Kernel
            }
            ObjectKind::User => {
                let mut symbols = SymbolTable::default();
                image.programs_of(object).for_each(|program| symbols.add(program.symbols()));
                let source = (image.programs_of(object).filter(|_| !self.is_names_only))
                    .find_map(|it| Some((Source::new(it.bytes())?, it.modified)));
                let origin = Origin::Program(Box::new(object.clone()), symbols, source);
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
            Origin::Kernel => (&image.symbols, image.source().map(|it| (it, image.built))),
            Origin::Program(_, symbols, source) => {
                (symbols, source.as_ref().map(|(it, built)| (it, *built)))
            }
            Origin::None => return None,
        };
        let address = frame.lookup_address(bias);
        if let Some(it) = symbols.lookup(address).filter(|it| self.named.insert((object, it.start)))
        {
            batch.symbols.push(Symbol::new(object, it.start, it.size, it.name));
        }
        let (source, built) = source?;
        let places = source.locate(address);
        let parts = places.iter().map(|it| (it.function.as_deref(), it.file.as_deref(), it.line));
        self.lines.add(batch, self.frames, parts);
        let path = places.first()?.file.as_deref()?;
        self.lines.add_version(batch, object, path, built, || {
            source.md5(address, path).or_else(|| md5_as_built(path, built, &mut self.source_bytes))
        });
        Some(())
    }
}

/// The checksum of the source file at `path`, unless that is newer than what was `built` from it.
fn md5_as_built(path: &str, built: Option<SystemTime>, bytes_read: &mut usize) -> Option<[u8; 16]> {
    if *bytes_read > MOST_SOURCE_BYTES {
        return None;
    }
    let file = SourceFile::read(Path::new(path))?;
    *bytes_read += file.bytes.len();
    built.is_none_or(|built| file.modified <= built).then(|| file.md5())
}
