//! Writes the profile file, adding the names that its frames need.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tprof_profile::{Batch, Writer};

use crate::Error;
use crate::image::Image;
use crate::names::Namer;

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
        Ok(Recorder { path, writer, namer: Namer::default() })
    }
}

pub(crate) struct Recorder {
    path: PathBuf,
    writer: Writer<File>,
    namer: Namer,
}

impl Recorder {
    /// Completes `batch` and writes it.
    pub(crate) fn record(&mut self, batch: &mut Batch, image: &Image) -> Result<(), Error> {
        self.namer.complete(batch, image);
        self.writer.write(batch).map_err(Error::file(VERB, &self.path))
    }
}
