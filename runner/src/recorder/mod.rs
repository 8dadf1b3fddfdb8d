//! Writes a profile: a header, then batches of samples with the names that they need, then an end.
//!
//! It does not know where the samples come from, or how the guest was started.

pub(crate) mod code_extractor;
mod completer;
mod destination;

use std::path::Path;
use std::time::SystemTime;

use tprof_introspect::Arch;
use tprof_profile::{Batch, End, Run, Trouble};

use self::completer::BatchCompleter;
pub(crate) use self::destination::old_name;
use self::destination::{Destination, Output};
use crate::debuginfod::Downloads;
use crate::image::Image;
use crate::{Error, Recording, Update, Watcher};

/// The room that is kept for the record of how the run ended.
const END_BYTES: u64 = 512;
/// More than the headers of the last batch's chunks take.
const FRAMING_BYTES: u64 = 64;

pub(crate) struct Recorder {
    completer: BatchCompleter,
    /// Until the file is created.
    destination: Option<Destination>,
    output: Option<Output>,
    max_size: Option<u64>,
    is_full: bool,
}

/// What [`Recorder::record`] did with a batch.
pub(crate) enum Recorded {
    Written,
    /// It is the first one that the file has no room for.
    ReachedMaxSize,
    Dropped,
}

impl Recorder {
    /// Checks that the path can be written, without touching it. With no path, batches are only
    /// given their names.
    pub(crate) fn new(recording: &Recording) -> Result<Self, Error> {
        let destination = recording.path.as_deref().map(Destination::check).transpose()?;
        let downloads = if recording.uses_debuginfod { Downloads::start() } else { Ok(None) };
        let failed = |it| Error::Refused(format!("cannot download from DEBUGINFOD_URLS: {it}"));
        let (completer, max_size) =
            (BatchCompleter::new(downloads.map_err(failed)?), recording.max_size);
        Ok(Self { completer, destination, output: None, max_size, is_full: false })
    }

    /// The downloads of debug files, whose names go into the next batch. A full file takes none.
    pub(crate) fn downloads(&mut self) -> Option<&mut Downloads> {
        if self.is_full { None } else { self.completer.downloads.as_mut() }
    }

    /// The profile's file, once it has been created.
    pub(crate) fn path(&self) -> Option<&Path> {
        self.output.as_ref().map(|it| it.path.as_path())
    }

    /// The same, if it is not the one that was asked for, because another run is writing that.
    pub(crate) fn redirected_path(&self) -> Option<&Path> {
        self.output.as_ref().filter(|it| it.is_redirected).map(|it| it.path.as_path())
    }

    /// Creates the file.
    pub(crate) fn begin(&mut self, header: Run, watcher: &mut dyn Watcher) -> Result<(), Error> {
        let mut first = Batch::default();
        first.run = Some(header);
        self.output = self.destination.take().map(|it| it.create(&first)).transpose()?;
        watcher.update(Update::Recorded(&first));
        if let Some(path) = self.redirected_path() {
            let shown = path.display();
            watcher.notice(&format!("another run is writing the profile; this one's is {shown}"));
            watcher.update(Update::ProfileRedirected(path));
        }
        Ok(())
    }

    /// Adds the names, lines and code that `batch` needs from `image`, and writes it.
    pub(crate) fn record(
        &mut self,
        mut batch: Batch,
        image: &Image,
        watcher: &mut dyn Watcher,
    ) -> Result<Recorded, Error> {
        let recorded = self.write(&mut batch, image)?;
        if matches!(recorded, Recorded::Written) {
            watcher.update(Update::Recorded(&batch));
        }
        self.completer.notices.drain(..).for_each(|text| watcher.notice(&text));
        Ok(recorded)
    }

    fn write(&mut self, batch: &mut Batch, image: &Image) -> Result<Recorded, Error> {
        if self.is_full || self.destination.is_some() {
            return Ok(Recorded::Dropped);
        }
        self.completer.complete(batch, image);
        let Some(output) = &mut self.output else { return Ok(Recorded::Written) };
        let size_with_end = || output.writer.len() + batch.to_bytes().len() as u64 + END_BYTES;
        if self.max_size.is_some_and(|max| size_with_end() > max) {
            self.is_full = true;
            return Ok(Recorded::ReachedMaxSize);
        }
        output.write(batch).map(|()| Recorded::Written)
    }

    /// Writes the last batch, even to a full file, and returns it. Does nothing if the file was
    /// never created.
    pub(crate) fn finish(
        &mut self,
        mut end: End,
        troubles: Vec<Trouble>,
    ) -> Result<Option<Batch>, Error> {
        if self.destination.is_some() {
            return Ok(None);
        }
        end.reached_max_size = self.is_full;
        let mut last = Batch::default();
        (last.end, last.troubles) = (Some(end), troubles);
        if let Some(output) = &mut self.output {
            if let Some(max) = self.max_size {
                trim_troubles(&mut last, max.saturating_sub(output.writer.len() + FRAMING_BYTES));
            }
            output.write(&last)?;
        }
        Ok(Some(last))
    }
}

/// Describes the kernel of `image`, for a run that starts now. The caller adds the rest.
pub(crate) fn header(image: &Image) -> Run {
    let mut run = Run::default();
    run.set_arch(match image.kernel.arch() {
        Arch::Arm64 => tprof_profile::Arch::Arm64,
        Arch::Arm => tprof_profile::Arch::Arm,
        Arch::X86 => tprof_profile::Arch::X86_64,
    });
    run.kernel.clone_from(&image.name);
    run.kernel_release = image.kernel.version().unwrap_or_default().to_owned();
    run.kernel_build_id = image.kernel.build_id().to_vec();
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    run.started_ns = now.as_nanos().try_into().unwrap_or_default();
    run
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
