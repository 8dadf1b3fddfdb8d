//! A profile in memory: its records as they came, and its samples as counts.

use std::io::{self, BufReader, Read};
use std::sync::OnceLock;

use foldhash::{HashMap, HashSet};
use tprof_profile::{
    Arch, Batch, Code, End, Ending, Event, EventTotals, Frame, InvalidBatch, Location, Mapping,
    Object, ReadError, Reader, Run, Sample, SourceVersion, Stack, Symbol, Task, Totals, Trouble,
    Validator,
};

use crate::buckets::{self, Bucket, Buckets};
use crate::count::Count;
use crate::names::object_label;
use crate::symbol_index::FrameSymbols;
use crate::text::shorten;
use crate::time_range::{TimeFilter, TimeRange};

/// Longer names are shortened, because a name is compared and written once for each row it is in.
/// Linux's own limit, `KSYM_NAME_LEN`, is 512.
pub const NAME_CHARS: usize = 1024;
/// Likewise for a build id, which is a hash of some 20 bytes.
const BUILD_ID_BYTES: usize = 1024;
const TIMELINE_TOO_LONG: &str = "its samples do not fit in memory; keep fewer with --time";

/// What the batches of one run add up to. It grows with the distinct stacks, not the samples.
#[derive(Debug, Default)]
pub struct Profile {
    /// Has passed every batch, so an index that one record holds of another is in range.
    validator: Validator,
    pub(crate) run: Option<Run>,
    pub(crate) events: Vec<Event>,
    /// The number of the event `off-cpu`.
    pub(crate) off_cpu: Option<usize>,
    pub(crate) objects: Vec<Object>,
    /// For each object.
    pub(crate) object_labels: Vec<String>,
    pub(crate) mappings: Vec<Mapping>,
    pub(crate) symbols: Vec<Symbol>,
    pub(crate) tasks: Vec<Task>,
    pub(crate) frames: Vec<Frame>,
    /// Made when first needed, and dropped when frames or symbols are added.
    pub(crate) frame_symbols: OnceLock<FrameSymbols>,
    pub(crate) stacks: Vec<Stack>,
    pub(crate) strings: Vec<String>,
    pub(crate) code: Vec<Code>,
    pub(crate) sources: Vec<SourceVersion>,
    /// The source files that the user's own symbol files name.
    pub(crate) trusted_sources: HashSet<String>,
    /// By frame, innermost first.
    pub(crate) lines: HashMap<usize, Box<[Location]>>,
    /// How many locations the batches have held, which counts towards a limit.
    pub(crate) locations: usize,
    /// No count is 0, and the validator has bounded their sum.
    pub(crate) counts: Buckets,
    /// `None` unless they were asked for.
    pub(crate) samples: Option<Vec<Sample>>,
    pub(crate) time_filter: TimeFilter,
    pub(crate) totals: Option<Totals>,
    pub(crate) end: Option<End>,
    pub(crate) troubles: Vec<Trouble>,
    /// The length of a NetBSD file's last record, if it is not whole.
    pub(crate) stray_bytes: usize,
    /// `None` unless it was read from a file.
    pub(crate) ending: Option<Ending>,
}

impl Profile {
    /// The guest's instruction set.
    pub(crate) fn arch(&self) -> Arch {
        self.run.as_ref().map_or(Arch::X86_64, |run| run.arch())
    }

    /// Reads all that is intact of a profile file.
    pub fn read(input: impl Read) -> Result<Self, ReadError> {
        Self::read_within(input, TimeRange::default())
    }

    /// Reads a profile file as if it had no samples outside `range`. Its totals stay those of the
    /// whole run.
    pub fn read_within(input: impl Read, range: TimeRange) -> Result<Self, ReadError> {
        Self::read_into(Self { time_filter: TimeFilter::new(range), ..Self::default() }, input)
    }

    /// Like [`Self::read_within`], and keeps each sample with its time, for a format that
    /// [needs them](crate::Format::needs_timeline). Memory then grows with the run's length.
    pub fn read_timeline(input: impl Read, range: TimeRange) -> Result<Self, ReadError> {
        let (samples, time_filter) = (Some(Vec::new()), TimeFilter::new(range));
        Self::read_into(Self { samples, time_filter, ..Self::default() }, input)
    }

    fn read_into(mut profile: Self, input: impl Read) -> Result<Self, ReadError> {
        let mut reader = Reader::new(BufReader::new(input))?;
        profile.counts = buckets::count_all(|count| {
            while let Some(batch) = reader.next_batch()? {
                if let Some(samples) = &mut profile.samples {
                    (samples.try_reserve(batch.samples.len())).map_err(|_| {
                        io::Error::new(io::ErrorKind::OutOfMemory, TIMELINE_TOO_LONG)
                    })?;
                }
                count(&profile.store(batch));
            }
            Ok::<_, ReadError>(())
        })?;
        profile.ending = Some(reader.ending());
        profile.validator = reader.into_validator();
        Ok(profile)
    }

    /// Adds the run's next batch. One that is refused changes nothing.
    pub fn add(&mut self, batch: Batch) -> Result<(), InvalidBatch> {
        self.validator.check(&batch)?;
        for sample in self.store(batch) {
            self.counts.count(Bucket::of(&sample), Count::of(&sample));
        }
        Ok(())
    }

    /// Like [`Self::add`], but hands the samples back uncounted.
    pub(crate) fn add_records(&mut self, mut batch: Batch) -> Result<Vec<Sample>, InvalidBatch> {
        self.validator.check(&batch)?;
        let samples = std::mem::take(&mut batch.samples);
        self.store(batch);
        Ok(samples)
    }

    /// Stores the batch's records, and returns the samples that are to be counted.
    fn store(&mut self, mut batch: Batch) -> Vec<Sample> {
        let names = (batch.events.iter_mut().flat_map(|event| [&mut event.name, &mut event.unit]))
            .chain(batch.objects.iter_mut().map(|object| &mut object.name))
            .chain(batch.symbols.iter_mut().map(|symbol| &mut symbol.name))
            .chain(batch.code.iter_mut().flat_map(|code| &mut code.targets).map(|it| &mut it.name))
            .chain(&mut batch.strings)
            .chain(batch.tasks.iter_mut().map(|task| &mut task.comm));
        for name in names {
            shorten(name, NAME_CHARS);
        }
        for object in &mut batch.objects {
            object.build_id.truncate(BUILD_ID_BYTES);
            object.code_digest.truncate(BUILD_ID_BYTES);
        }

        batch.samples.retain(|sample| sample.weight() != 0 && sample.span() != 0);
        self.run = batch.run.or(self.run.take());
        if !batch.events.is_empty() {
            self.off_cpu = batch.events.iter().position(Event::is_off_cpu);
            self.events = batch.events;
        }
        let off_cpu = self.off_cpu.map(|event| (event, self.events[event].period));
        self.time_filter.trim(&mut batch.samples, off_cpu);
        if !(batch.frames.is_empty() && batch.symbols.is_empty()) {
            self.frame_symbols.take();
        }
        self.object_labels.extend(batch.objects.iter().map(object_label));
        self.objects.extend(batch.objects);
        self.mappings.extend(batch.mappings);
        self.symbols.extend(batch.symbols);
        self.tasks.extend(batch.tasks);
        self.frames.extend(batch.frames);
        self.stacks.extend(batch.stacks);
        self.strings.extend(batch.strings);
        self.code.extend(batch.code);
        self.sources.extend(batch.sources);
        for lines in batch.lines {
            self.locations += lines.locations.len();
            self.lines.insert(lines.frame as usize, lines.locations.into());
        }
        if let Some(samples) = &mut self.samples {
            samples.extend(&batch.samples);
        }
        self.totals = batch.totals.or(self.totals.take());
        self.end = batch.end.or(self.end.take());
        self.troubles.extend(batch.troubles);
        batch.samples
    }

    /// The number of the frame that `bucket`'s samples interrupted.
    pub(crate) fn leaf(&self, bucket: Bucket) -> usize {
        self.stacks[bucket.stack as usize].frame as usize
    }

    pub(crate) fn task(&self, bucket: Bucket) -> Option<&Task> {
        bucket.task.map(|task| &self.tasks[task as usize])
    }

    /// The name of `bucket`'s task, if it is known.
    pub(crate) fn comm(&self, bucket: Bucket) -> Option<&str> {
        self.task(bucket).map(|task| task.comm.as_str()).filter(|comm| !comm.is_empty())
    }

    /// All samples of `event`.
    pub(crate) fn count_of(&self, event: usize) -> Count {
        self.counts.iter().filter(|(it, _)| it.event as usize == event).map(|(_, it)| it).sum()
    }

    pub(crate) fn event_totals(&self, event: usize) -> Option<&EventTotals> {
        self.totals.as_ref()?.events.get(event)
    }
}
