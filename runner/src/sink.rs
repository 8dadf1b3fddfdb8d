//! A stream or a file that takes the console, the command's output or the PMU trace.

use std::io::{ErrorKind, Write};
use std::path::{Path, PathBuf};

use tprof_files::Log;

use crate::{Error, LogTarget, Stream, Watcher};

/// In each method, `verb` is for the error's message.
pub(crate) enum Sink {
    Stream(Stream),
    File(PathBuf, Log),
}

impl Sink {
    pub(crate) fn open(target: &LogTarget, verb: &'static str) -> Result<Self, Error> {
        let LogTarget::File(path) = target else { return Ok(Self::Stream(Stream::Stderr)) };
        Ok(Self::File(path.clone(), Log::open(path).map_err(Error::file(verb, path))?))
    }

    /// The path, or what stands for it in a message.
    pub(crate) fn name(&self) -> &Path {
        match self {
            Self::Stream(Stream::Stdout) => Path::new("standard output"),
            Self::Stream(Stream::Stderr) => Path::new("standard error"),
            Self::File(path, _) => path,
        }
    }

    /// Empties the file of an earlier run's text.
    pub(crate) fn begin(&mut self, verb: &'static str) -> Result<(), Error> {
        let Self::File(path, file) = self else { return Ok(()) };
        file.begin().map_err(Error::file(verb, path))
    }

    /// Returns false if the reader has closed its pipe, as `head` does.
    pub(crate) fn write(
        &mut self,
        bytes: &[u8],
        verb: &'static str,
        watcher: &mut dyn Watcher,
    ) -> Result<bool, Error> {
        let written = match self {
            Self::Stream(stream) => watcher.output(*stream, bytes),
            Self::File(_, file) => file.write_all(bytes),
        };
        match written {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => Ok(false),
            other => other.map(|()| true).map_err(Error::file(verb, self.name())),
        }
    }
}
