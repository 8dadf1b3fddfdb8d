//! Writes the profile file, adding the names that its frames need.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tprof_profile::{Batch, Mapping, ObjectKind, Symbol, Writer};

use crate::Error;
use crate::plan::Image;

const VERB: &str = "write the profile";

/// A place where a profile can be written. Nothing there has been touched yet.
pub(crate) struct Destination(PathBuf);

impl Destination {
    pub(crate) fn check(path: &Path) -> Result<Self, Error> {
        // It is the file behind a link that gets replaced.
        let real = fs::canonicalize(path).unwrap_or_else(|_| path.to_owned());
        let folder =
            real.parent().filter(|it| !it.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let can_create = || tempfile::tempfile_in(folder).map(drop).map_err(|it| it.kind().into());
        let can_write = || rustix::fs::access(&real, Access::WRITE_OK).map_err(io::Error::from);
        let checked = match fs::metadata(&real) {
            Ok(it) if it.is_dir() => Err(io::ErrorKind::IsADirectory.into()),
            Ok(it) if it.is_file() => can_write().and_then(|()| can_create()),
            Ok(_) => can_write(),
            Err(error) if error.kind() == io::ErrorKind::NotFound => can_create(),
            Err(error) => Err(error),
        };
        checked.map_err(Error::file(VERB, path))?;
        Ok(Self(real))
    }

    /// Keeps an earlier profile as `NAME.old`, and starts the new one.
    pub(crate) fn create(self) -> Result<Recorder, Error> {
        let path = self.0;
        if path.is_file() {
            let old = path.with_added_extension("old");
            fs::rename(&path, &old).map_err(Error::file("keep the last profile as", &old))?;
        }
        let writer = File::create(&path).and_then(Writer::new).map_err(Error::file(VERB, &path))?;
        Ok(Recorder {
            path,
            writer,
            kernel: None,
            objects: 0,
            mappings: Vec::new(),
            named: HashSet::new(),
        })
    }
}

pub(crate) struct Recorder {
    path: PathBuf,
    writer: Writer<File>,
    /// The number of the kernel's object, once it has one.
    kernel: Option<u32>,
    objects: u32,
    mappings: Vec<Mapping>,
    /// The kernel symbols that the file has, by their start.
    named: HashSet<u64>,
}

impl Recorder {
    /// Completes `batch` and writes it.
    pub(crate) fn record(&mut self, batch: &mut Batch, image: &Image) -> Result<(), Error> {
        self.describe_objects(batch, image);
        self.name_frames(batch, image);
        self.writer.write(batch).map_err(Error::file(VERB, &self.path))
    }

    fn describe_objects(&mut self, batch: &mut Batch, image: &Image) {
        for object in &mut batch.objects {
            if object.kind() == ObjectKind::Kernel {
                let id = *self.kernel.insert(self.objects);
                if !image.kernel.is_linux() {
                    object.name.clone_from(&image.name);
                }
                object.build_id = image.kernel.build_id().to_vec();
                let landmarks = image.kernel.landmarks().into_iter();
                object.landmarks =
                    landmarks.map(|(name, at)| Symbol::new(id, at, 0, name)).collect();
            }
            self.objects += 1;
        }
    }

    fn name_frames(&mut self, batch: &mut Batch, image: &Image) {
        self.mappings.extend(&batch.mappings);
        for frame in &batch.frames {
            let mapping = frame.mapping.and_then(|index| self.mappings.get(index as usize));
            let Some(mapping) = mapping.filter(|it| Some(it.object) == self.kernel) else {
                continue;
            };
            let symbol = image.symbols.lookup(frame.lookup_address(mapping.bias));
            if let Some(it) = symbol.filter(|symbol| self.named.insert(symbol.start)) {
                batch.symbols.push(Symbol::new(mapping.object, it.start, it.size, it.name));
            }
        }
    }
}
