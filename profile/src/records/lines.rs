//! The source lines of frames.
//!
//! Thousands of frames share a few paths and inlined functions, so these are stored once, in
//! [`Batch::strings`], and a [`Location`] holds their numbers.

use std::collections::{HashMap, HashSet};
use std::time::{SystemTime, UNIX_EPOCH};

use prost::Message;

use crate::{Batch, limits};

/// Where a frame's code comes from. Of several for one frame, the last counts.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct FrameLines {
    /// The frame.
    #[prost(uint32, tag = "1")]
    pub frame: u32,
    /// Innermost first: the inlined functions, and last the real one.
    #[prost(message, repeated, tag = "2")]
    pub locations: Vec<Location>,
}

/// A place in the source.
#[derive(Clone, Copy, PartialEq, Eq, Hash, Message)]
#[non_exhaustive]
pub struct Location {
    /// The string that is the function's demangled name.
    #[prost(uint32, optional, tag = "1")]
    pub function: Option<u32>,
    /// The string that is the file's path.
    #[prost(uint32, optional, tag = "2")]
    pub file: Option<u32>,
    /// The line, counted from 1.
    #[prost(uint32, optional, tag = "3")]
    pub line: Option<u32>,
}

/// What tells whether a source file is still the one that an object was built from. Of several for
/// one object and file, the last counts.
#[derive(Clone, PartialEq, Message)]
#[non_exhaustive]
pub struct SourceVersion {
    /// The object.
    #[prost(uint32, tag = "1")]
    pub object: u32,
    /// The string that is the file's path.
    #[prost(uint32, tag = "2")]
    pub file: u32,
    /// The MD5 of the file as it was built. Empty if unknown.
    #[prost(bytes = "vec", tag = "3")]
    pub md5: Vec<u8>,
    /// When the object's file was written, in nanoseconds since the Unix epoch.
    #[prost(uint64, optional, tag = "4")]
    pub built_ns: Option<u64>,
}

/// Adds source lines to the batches of one profile, and numbers their strings.
#[derive(Debug, Default)]
pub struct Lines {
    numbers: HashMap<String, u32>,
    /// The objects and files that have a [`SourceVersion`].
    versioned: HashSet<(u32, u32)>,
    strings: usize,
    locations: usize,
}

impl Lines {
    /// For a profile that already holds this many strings and locations.
    pub fn after(strings: usize, locations: usize) -> Self {
        Self { strings, locations, ..Self::default() }
    }

    /// Gives `frame` these locations: function, file and line, innermost first.
    ///
    /// The batch stays within the [`limits`]: of too many locations the outermost inlined ones are
    /// left out, and once the profile is full its frames get no more lines.
    pub fn add<'a>(
        &mut self,
        batch: &mut Batch,
        frame: u32,
        locations: impl IntoIterator<Item = (Option<&'a str>, Option<&'a str>, Option<u32>)>,
    ) {
        let mut kept = Vec::new();
        for location in locations {
            kept.truncate(limits::FRAME_LOCATIONS - 1);
            kept.push(location);
        }
        let has_room = self.locations + kept.len() <= limits::LOCATIONS
            && self.strings + 2 * kept.len() <= limits::STRINGS;
        if kept.is_empty() || !has_room {
            return;
        }
        self.locations += kept.len();
        let mut number = |text: Option<&str>| self.number(batch, text?);
        let locations = (kept.into_iter())
            .map(|(name, file, line)| Location { function: number(name), file: number(file), line })
            .collect();
        batch.lines.push(FrameLines { frame, locations });
    }

    /// Notes which version of `path`, a file of some added location, `object` was built from. `md5`
    /// is asked only the first time.
    pub fn add_version(
        &mut self,
        batch: &mut Batch,
        object: u32,
        path: &str,
        built: Option<SystemTime>,
        md5: impl FnOnce() -> Option<[u8; 16]>,
    ) {
        // Half of the room is left for the lines that a reader adds.
        if let Some(&file) = self.numbers.get(path)
            && self.versioned.len() < limits::SOURCES / 2
            && self.versioned.insert((object, file))
        {
            let since_epoch = built.and_then(|time| time.duration_since(UNIX_EPOCH).ok());
            let built_ns = since_epoch.and_then(|it| it.as_nanos().try_into().ok());
            let md5 = md5().map(Vec::from).unwrap_or_default();
            batch.sources.push(SourceVersion { object, file, md5, built_ns });
        }
    }

    fn number(&mut self, batch: &mut Batch, text: &str) -> Option<u32> {
        if let Some(&number) = self.numbers.get(text) {
            return Some(number);
        }
        let number = self.strings.try_into().ok()?;
        self.strings += 1;
        self.numbers.insert(text.to_owned(), number);
        batch.strings.push(text.to_owned());
        Some(number)
    }
}
