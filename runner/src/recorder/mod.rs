//! Writes the profile file, adding the names that its frames need.

pub(crate) mod code_extractor;
mod completer;
mod destination;

use std::path::Path;

use tprof_profile::Batch;

use self::completer::BatchCompleter;
pub(crate) use self::destination::old_name;
use self::destination::{Destination, Output, VERB};
use crate::image::Image;
use crate::{Error, Recording};

/// The room that is kept for the record of how the run ended.
const END_BYTES: u64 = 512;
/// More than the headers of the last batch's chunks take.
const FRAMING_BYTES: u64 = 64;

pub(crate) struct Recorder {
    completer: BatchCompleter,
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
        Ok(Self {
            completer: BatchCompleter::new(),
            destination,
            output: None,
            max_size,
            is_full: false,
        })
    }

    /// The profile's file, once it has been begun.
    pub(crate) fn path(&self) -> Option<&Path> {
        self.output.as_ref().map(|it| it.path.as_path())
    }

    /// The same, if another run had the file that was asked for.
    pub(crate) fn diversion(&self) -> Option<&Path> {
        self.path().filter(|_| self.output.as_ref().is_some_and(|it| it.is_diverted))
    }

    /// Completes `batch` and writes it. A full file still takes the first and the last one.
    pub(crate) fn record(&mut self, batch: &mut Batch, image: &Image) -> Result<Recorded, Error> {
        let is_needed = batch.run.is_some() || batch.end.is_some();
        let never_started = self.destination.is_some() && batch.run.is_none();
        if never_started || self.is_full && !is_needed {
            return Ok(Recorded::No);
        }
        batch.end.iter_mut().for_each(|end| end.reached_max_size = self.is_full);
        self.completer.complete(batch, image);
        if let Some(destination) = self.destination.take() {
            self.output = Some(destination.create(batch)?);
            return Ok(Recorded::Yes);
        }
        let Some(Output { path, writer, .. }) = &mut self.output else { return Ok(Recorded::Yes) };
        let is_limited = self.max_size != u64::MAX && !is_needed;
        if is_limited && writer.len() + batch.to_bytes().len() as u64 + END_BYTES > self.max_size {
            self.is_full = true;
            return Ok(Recorded::Full);
        }
        if batch.end.is_some() {
            trim_troubles(batch, self.max_size.saturating_sub(writer.len() + FRAMING_BYTES));
        }
        writer.write(batch).map(|()| Recorded::Yes).map_err(Error::file(VERB, path))
    }
}

/// Drops lines of the kernel's reports, from the last on, until `batch` fits in `room` bytes.
/// Each report keeps its kind and count.
fn trim_troubles(batch: &mut Batch, room: u64) {
    while batch.to_bytes().len() as u64 > room
        && let Some(longest) = batch.troubles.iter_mut().max_by_key(|it| it.lines.len())
        && longest.lines.pop().is_some()
    {}
}

#[cfg(test)]
mod tests {
    use tprof_profile::Trouble;

    use super::*;

    #[test]
    fn reports_lose_their_last_lines_to_fit_and_keep_their_kinds() {
        let mut batch = Batch::default();
        let report = |kind| Trouble::new(kind, 1, vec!["x".repeat(100); 10]);
        batch.troubles = vec![report("oops"), report("warning")];
        for (room, lines) in [(9999, [10, 10]), (350, [2, 1]), (0, [0, 0])] {
            trim_troubles(&mut batch, room);
            assert_eq!([0, 1].map(|index| batch.troubles[index].lines.len()), lines);
        }
    }
}
