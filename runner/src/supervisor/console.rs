//! Where the console's text goes.

use std::io::Write;
use std::path::PathBuf;

use tprof_files::Log;

use crate::error::is_broken_pipe;
use crate::link::Init;
use crate::{Error, LogTarget, Stream, Watcher};

const VERB: &str = "write the console to";

pub(crate) struct ConsoleSinks {
    /// Where the user sees it.
    stream: Option<Stream>,
    file: Option<(PathBuf, Log)>,
}

impl ConsoleSinks {
    pub(crate) fn open(asked: Option<&LogTarget>, init: Init) -> Result<Self, Error> {
        let stream = (init == Init::Own).then_some(Stream::Stdout);
        Ok(match asked {
            None => Self { stream, file: None },
            Some(LogTarget::Stderr) => Self { stream: Some(Stream::Stderr), file: None },
            Some(LogTarget::File(path)) => {
                let file = Log::open(path).map_err(Error::file(VERB, path))?;
                Self { stream, file: Some((path.clone(), file)) }
            }
        })
    }

    /// Empties the file of an earlier run's console.
    pub(crate) fn begin(&mut self) -> Result<(), Error> {
        let Some((path, file)) = &mut self.file else { return Ok(()) };
        file.begin().map_err(Error::file(VERB, path))
    }

    pub(crate) fn is_shown(&self) -> bool {
        self.stream.is_some()
    }

    /// Drops a sink whose pipe has been closed, and returns whether there was one.
    pub(crate) fn write(&mut self, bytes: &[u8], watcher: &mut dyn Watcher) -> Result<bool, Error> {
        let mut is_closed = false;
        if let Some((path, file)) = &mut self.file
            && is_broken_pipe(file.write_all(bytes), VERB, path)?
        {
            (self.file, is_closed) = (None, true);
        }
        if let Some(to) = self.stream
            && is_broken_pipe(watcher.output(to, bytes), VERB, to.name())?
        {
            (self.stream, is_closed) = (None, true);
        }
        Ok(is_closed)
    }
}
