//! Writes the profile file, adding the names that its frames need.

use std::fs::{self, File};
use std::io;
use std::path::{Path, PathBuf};

use rustix::fs::Access;
use tprof_profile::{Batch, Writer};

use crate::image::Image;
use crate::names::Namer;
use crate::{Error, Recording};

const VERB: &str = "write the profile";
/// The room that is kept for the record of how the run ended.
const END_BYTES: u64 = 512;

/// A place where a profile can be written. Nothing there has been touched yet.
struct Destination(PathBuf);

impl Destination {
    fn check(path: &Path) -> Result<Self, Error> {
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
    fn create(self) -> Result<Output, Error> {
        let path = self.0;
        if path.is_file() {
            let old = path.with_added_extension("old");
            fs::rename(&path, &old).map_err(Error::file("keep the last profile as", &old))?;
        }
        let writer = File::create(&path).and_then(Writer::new).map_err(Error::file(VERB, &path))?;
        Ok(Output { path, writer })
    }
}

struct Output {
    path: PathBuf,
    writer: Writer<File>,
}

pub(crate) struct Recorder {
    namer: Namer,
    /// Until the guest starts.
    destination: Option<Destination>,
    output: Option<Output>,
    max_size: u64,
    is_full: bool,
}

/// What became of a batch.
#[derive(PartialEq, Eq)]
pub(crate) enum Recorded {
    Yes,
    /// It is the first one that the file has no room for.
    Full,
    No,
}

impl Recorder {
    /// Checks that the file can be written, and leaves it alone until the first batch.
    pub(crate) fn new(recording: &Recording) -> Result<Self, Error> {
        let destination = recording.path.as_deref().map(Destination::check).transpose()?;
        let max_size = recording.max_size.unwrap_or(u64::MAX);
        Ok(Self { namer: Namer::default(), destination, output: None, max_size, is_full: false })
    }

    /// Completes `batch` and writes it. A full file still takes the first and the last one.
    pub(crate) fn record(&mut self, batch: &mut Batch, image: &Image) -> Result<Recorded, Error> {
        let is_needed = batch.run.is_some() || batch.end.is_some();
        let never_started = self.destination.is_some() && batch.run.is_none();
        if never_started || self.is_full && !is_needed {
            return Ok(Recorded::No);
        }
        batch.end.iter_mut().for_each(|end| end.reached_max_size = self.is_full);
        self.namer.complete(batch, image);
        if let Some(destination) = self.destination.take() {
            self.output = Some(destination.create()?);
        }
        let Some(Output { path, writer }) = &mut self.output else { return Ok(Recorded::Yes) };
        let is_limited = self.max_size != u64::MAX && !is_needed;
        if is_limited && writer.len() + batch.to_bytes().len() as u64 + END_BYTES > self.max_size {
            self.is_full = true;
            return Ok(Recorded::Full);
        }
        writer.write(batch).map(|()| Recorded::Yes).map_err(Error::file(VERB, path))
    }
}
