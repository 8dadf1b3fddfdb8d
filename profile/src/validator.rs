//! Checks each batch against the ones before it, so that its users may index freely.

use crate::{Accel, Arch, Batch, Mode, Source, limits};

/// A rule of the format that a batch breaks.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum InvalidBatch {
    /// It is no Protocol Buffers message of the right shape.
    #[error("its records cannot be decoded")]
    Encoding,
    /// It refers to a record that has not appeared.
    #[error("it refers to {what} {index}, which does not exist")]
    Dangling {
        /// The kind of record.
        what: &'static str,
        /// Its number.
        index: usize,
    },
    /// It takes the profile past one of the [`limits`].
    #[error("it passes the limit of {limit} {what}")]
    TooMany {
        /// What there are too many of.
        what: &'static str,
        /// How many there may be.
        limit: usize,
    },
    /// It has an enumeration's value that this release would misreport.
    #[error("it has {what} {value}, which this release does not know; upgrade tprof-vmm")]
    UnknownValue {
        /// The enumeration.
        what: &'static str,
        /// The value.
        value: i32,
    },
    /// It has a `Run` and so had an earlier one.
    #[error("it describes a second run")]
    SecondRun,
    /// Its list of events is not as long as the earlier one.
    #[error("it changes the number of events")]
    EventsChanged,
}

/// Follows the batches of one profile.
#[derive(Debug, Default)]
pub struct Validator {
    counts: Counts,
    /// The number of frames in each stack.
    depths: Vec<u16>,
}

/// How many of each record have appeared.
#[derive(Clone, Copy, Debug, Default)]
struct Counts {
    cpus: Option<usize>,
    events: usize,
    objects: usize,
    landmarks: usize,
    marks: usize,
    mappings: usize,
    symbols: usize,
    tasks: usize,
    frames: usize,
    stacks: usize,
    strings: usize,
    locations: usize,
    sources: usize,
    code: usize,
    code_bytes: usize,
    targets: usize,
    troubles: usize,
    samples: usize,
}

impl Validator {
    /// Accepts `batch` as the profile's next, or refuses it and stays as it was.
    pub fn check(&mut self, batch: &Batch) -> Result<(), InvalidBatch> {
        let counts = self.counts.after(batch)?;
        check_enumerations(batch)?;
        counts.check_references(batch)?;
        self.add_stacks(batch).inspect_err(|_| self.depths.truncate(self.counts.stacks))?;
        self.counts = counts;
        Ok(())
    }

    /// A caller must come before its callee, which rules out cycles.
    fn add_stacks(&mut self, batch: &Batch) -> Result<(), InvalidBatch> {
        for stack in &batch.stacks {
            exists("stack", stack.caller, self.depths.len())?;
            let depth = 1 + stack.caller.map_or(0, |caller| self.depths[caller as usize]);
            within("frames in a stack", depth.into(), limits::STACK_DEPTH)?;
            self.depths.push(depth);
        }
        Ok(())
    }
}

impl Counts {
    fn after(self, batch: &Batch) -> Result<Self, InvalidBatch> {
        let cpus = match (&batch.run, self.cpus) {
            (Some(_), Some(_)) => return Err(InvalidBatch::SecondRun),
            (Some(run), None) => Some(within("vCPUs", run.cpus as usize, limits::CPUS)?),
            (None, cpus) => cpus,
        };
        if self.events != 0 && !batch.events.is_empty() && batch.events.len() != self.events {
            return Err(InvalidBatch::EventsChanged);
        }
        let landmarks: usize = batch.objects.iter().map(|object| object.landmarks.len()).sum();
        let marks: usize = batch.objects.iter().map(|object| object.outline.len()).sum();
        let locations: usize = batch.lines.iter().map(|lines| lines.locations.len()).sum();
        let code_bytes: usize = batch.code.iter().map(|code| code.bytes.len()).sum();
        let targets: usize = batch.code.iter().map(|code| code.targets.len()).sum();
        let weights = batch.samples.iter().map(|it| it.weight().max(it.span()));
        let weights = weights.map(|it| it.try_into().unwrap_or(usize::MAX));
        let samples = weights.fold(self.samples, usize::saturating_add);
        Ok(Self {
            cpus,
            events: within("events", self.events.max(batch.events.len()), limits::EVENTS)?,
            objects: within("objects", self.objects + batch.objects.len(), limits::OBJECTS)?,
            landmarks: within("landmarks", self.landmarks + landmarks, limits::LANDMARKS)?,
            marks: within("marks in outlines", self.marks + marks, limits::OUTLINE_MARKS)?,
            mappings: within("mappings", self.mappings + batch.mappings.len(), limits::MAPPINGS)?,
            symbols: within("symbols", self.symbols + batch.symbols.len(), limits::SYMBOLS)?,
            tasks: within("tasks", self.tasks + batch.tasks.len(), limits::TASKS)?,
            frames: within("frames", self.frames + batch.frames.len(), limits::FRAMES)?,
            stacks: within("stacks", self.stacks + batch.stacks.len(), limits::STACKS)?,
            strings: within("strings", self.strings + batch.strings.len(), limits::STRINGS)?,
            locations: within("locations", self.locations + locations, limits::LOCATIONS)?,
            sources: within("source files", self.sources + batch.sources.len(), limits::SOURCES)?,
            code: within("code records", self.code + batch.code.len(), limits::CODE_RECORDS)?,
            code_bytes: within("bytes of code", self.code_bytes + code_bytes, limits::CODE_BYTES)?,
            targets: within("branch targets", self.targets + targets, limits::TARGETS)?,
            troubles: within("troubles", self.troubles + batch.troubles.len(), limits::TROUBLES)?,
            samples: within("samples", samples, limits::SAMPLES)?,
        })
    }

    fn check_references(&self, batch: &Batch) -> Result<(), InvalidBatch> {
        batch.mappings.iter().try_for_each(|m| exists("object", Some(m.object), self.objects))?;
        batch.symbols.iter().try_for_each(|s| exists("object", Some(s.object), self.objects))?;
        batch.frames.iter().try_for_each(|f| exists("mapping", f.mapping, self.mappings))?;
        batch.stacks.iter().try_for_each(|s| exists("frame", Some(s.frame), self.frames))?;
        for sample in &batch.samples {
            exists("vCPU", Some(sample.cpu), self.cpus.unwrap_or(0))?;
            exists("event", Some(sample.event), self.events)?;
            exists("stack", Some(sample.stack), self.stacks)?;
            exists("task", sample.task, self.tasks)?;
        }
        for lines in &batch.lines {
            exists("frame", Some(lines.frame), self.frames)?;
            within("locations in a frame", lines.locations.len(), limits::FRAME_LOCATIONS)?;
            let mut strings = lines.locations.iter().flat_map(|it| [it.function, it.file]);
            strings.try_for_each(|string| exists("string", string, self.strings))?;
        }
        for source in &batch.sources {
            exists("object", Some(source.object), self.objects)?;
            exists("string", Some(source.file), self.strings)?;
        }
        for code in &batch.code {
            exists("mapping", Some(code.mapping), self.mappings)?;
            for target in &code.targets {
                exists("object", Some(target.object), self.objects)?;
            }
        }
        for trouble in &batch.troubles {
            within("lines in a trouble", trouble.lines.len(), limits::TROUBLE_LINES)?;
        }
        if batch.totals.as_ref().is_some_and(|totals| totals.events.len() > self.events) {
            return Err(InvalidBatch::Dangling { what: "event", index: self.events });
        }
        Ok(())
    }
}

/// An unknown value reads as the first, which for these four would misstate what was measured.
fn check_enumerations(batch: &Batch) -> Result<(), InvalidBatch> {
    fn known<E: TryFrom<i32>>(what: &'static str, value: i32) -> Result<(), InvalidBatch> {
        E::try_from(value).map(drop).map_err(|_| InvalidBatch::UnknownValue { what, value })
    }
    if let Some(run) = &batch.run {
        known::<Arch>("architecture", run.arch)?;
        known::<Accel>("accelerator", run.accel)?;
    }
    batch.events.iter().try_for_each(|event| known::<Source>("event source", event.source))?;
    batch.frames.iter().try_for_each(|frame| known::<Mode>("mode", frame.mode))
}

fn exists(what: &'static str, index: Option<u32>, count: usize) -> Result<(), InvalidBatch> {
    match index.map(|index| index as usize) {
        Some(index) if index >= count => Err(InvalidBatch::Dangling { what, index }),
        _ => Ok(()),
    }
}

fn within(what: &'static str, count: usize, limit: usize) -> Result<usize, InvalidBatch> {
    if count <= limit { Ok(count) } else { Err(InvalidBatch::TooMany { what, limit }) }
}
