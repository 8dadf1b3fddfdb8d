//! Names code without a file after the run, from a perf map that was not there while it ran.

use std::io::Read;
use std::path::Path;

use foldhash::HashSet;
use tprof_introspect::user::PerfMap;
use tprof_profile::{Batch, Symbol};

use crate::Profile;

const MAX_BYTES: u64 = 256 << 20;

impl Profile {
    /// Adds the names of the file at `path`, if it is the perf map of some code that was sampled.
    pub(crate) fn read_perf_map(&self, path: &Path, batch: &mut Batch) -> Option<()> {
        let is_named = |object: u32, name| self.objects[object as usize].name == name;
        let mut frames = (self.frames.iter().enumerate())
            .filter_map(|(number, it)| Some((number, it.lookup_address(0), self.position(it)?.0)))
            .filter(|it| is_named(it.2, PerfMap::NAMED_CODE) || is_named(it.2, PerfMap::OTHER_CODE))
            .peekable();
        frames.peek()?;
        // What is read from a pipe would be lost to the other readers.
        path.metadata().ok().filter(|it| it.is_file() && it.len() <= MAX_BYTES)?;
        let mut text = Vec::new();
        std::fs::File::open(path).ok()?.take(MAX_BYTES).read_to_end(&mut text).ok()?;
        let (map, mut added, mut fits) = (PerfMap::parse(&text)?, HashSet::default(), None);
        for (frame, address, object) in frames {
            let Some(it) = map.lookup(address) else { continue };
            fits = Some(());
            if is_named(object, PerfMap::OTHER_CODE)
                && self.symbol(frame).is_none()
                && added.insert(it.start)
            {
                batch.symbols.push(Symbol::new(object, it.start, it.size, it.name));
            }
        }
        fits
    }
}
