//! The bytes of one function, put together from the profile's stretches of code.

use tprof_introspect::symbols::ObjectFiles;
use tprof_profile::{Object, Symbol};

use crate::Profile;

/// Of a longer function, the rest is listed without its code.
const MAX_BYTES: u64 = 1 << 18;

/// Where a byte comes from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    Guest,
    File,
    Missing,
}

pub struct FunctionCode {
    start: u64,
    bytes: Vec<u8>,
    origins: Vec<Origin>,
}

impl FunctionCode {
    pub fn stored(profile: &Profile, symbol: &Symbol) -> Self {
        let length = usize::try_from(symbol.size.min(MAX_BYTES)).unwrap_or_default();
        let (bytes, origins) = (vec![0; length], vec![Origin::Missing; length]);
        let mut function = Self { start: symbol.start, bytes, origins };
        for code in &profile.code {
            if profile.mappings[code.mapping as usize].object == symbol.object {
                let origin = if code.is_from_file { Origin::File } else { Origin::Guest };
                function.overlay(code.start, &code.bytes, origin);
            }
        }
        function
    }

    /// Copies `bytes`, which are at `start`, over the part of the function that they overlap.
    fn overlay(&mut self, start: u64, bytes: &[u8], origin: Origin) -> Option<()> {
        let from = bytes.get(self.start.saturating_sub(start).try_into().ok()?..)?;
        let at = usize::try_from(start.saturating_sub(self.start)).ok()?;
        let length = from.len().min(self.bytes.len().checked_sub(at)?);
        self.bytes[at..][..length].copy_from_slice(&from[..length]);
        self.origins[at..][..length].fill(origin);
        Some(())
    }

    /// Takes the missing bytes from the files of the function's `object`.
    pub fn fill_from(&mut self, files: &ObjectFiles, object: &Object) {
        let theirs = files.code(object, self.start, self.bytes.len() as u64);
        let ours = self.bytes.iter_mut().zip(&mut self.origins);
        for ((byte, origin), &new) in ours.zip(theirs.unwrap_or_default()) {
            if *origin == Origin::Missing {
                (*byte, *origin) = (new, Origin::File);
            }
        }
    }

    pub fn is_empty(&self) -> bool {
        self.origins.iter().all(|&origin| origin == Origin::Missing)
    }

    pub fn is_whole(&self) -> bool {
        !self.origins.contains(&Origin::Missing)
    }

    /// The stretches of known bytes, each with its offset.
    pub fn stretches(&self) -> impl Iterator<Item = (u64, &[u8])> {
        let runs = self.runs(|origin| origin != Origin::Missing);
        runs.map(|(at, length)| (at as u64, &self.bytes[at..][..length]))
    }

    /// The offset and length of each run of bytes whose origin is `wanted`.
    pub fn runs(&self, wanted: fn(Origin) -> bool) -> impl Iterator<Item = (usize, usize)> {
        let mut end = 0;
        self.origins.chunk_by(move |&a, &b| wanted(a) == wanted(b)).filter_map(move |run| {
            end += run.len();
            wanted(run[0]).then_some((end - run.len(), run.len()))
        })
    }
}
