//! Turns look-ups into a profile's records: symbols, source lines and the sources' checksums.

use std::collections::HashSet;
use std::path::Path;
use std::time::SystemTime;

use tprof_profile::{Batch, Lines, Symbol};

use super::source_file::SourceFile;
use super::{ObjectSymbols, SymbolTable};

/// After this much source, files get no checksum. A kernel's DWARF may name any number of them.
const MAX_SOURCE_BYTES: usize = 256 << 20;

/// Adds names and lines to the batches of one profile, each once. A position is an object's number
/// and a link-time address in it.
#[derive(Default)]
pub struct Symbolizer {
    /// The start of each symbol that has been added.
    added: HashSet<(u32, u64)>,
    lines: Lines,
    /// How much more source may be read for checksums that the DWARF lacks.
    source_bytes_left: usize,
}

impl Symbolizer {
    /// For a new profile. It reads source files, so that later edits can be told by checksum.
    pub fn for_recording() -> Self {
        Self { source_bytes_left: MAX_SOURCE_BYTES, ..Self::default() }
    }

    /// For a finished profile that holds this many strings and locations.
    pub fn after(strings: usize, locations: usize) -> Self {
        Self { lines: Lines::after(strings, locations), ..Self::default() }
    }

    /// Adds the function that holds a position, if `table` has one.
    pub fn add_symbol(&mut self, batch: &mut Batch, table: &SymbolTable, position: (u32, u64)) {
        let (object, address) = position;
        if let Some(it) = table.lookup(address)
            && self.added.insert((object, it.start))
        {
            batch.symbols.push(Symbol::new(object, it.start, it.size, it.name));
        }
    }

    /// Adds the source lines of `frame`, which is at this position. Returns the innermost one's
    /// file.
    pub fn add_lines(
        &mut self,
        batch: &mut Batch,
        symbols: &ObjectSymbols,
        (object, address): (u32, u64),
        frame: u32,
    ) -> Option<String> {
        let (debug_info, built) = symbols.debug_info.as_ref()?;
        let locations = debug_info.locate(address);
        let parts =
            locations.iter().map(|it| (it.function.as_deref(), it.file.as_deref(), it.line));
        self.lines.add(batch, frame, parts);
        let path = locations.into_iter().next()?.file?;
        self.lines.add_version(batch, object, &path, *built, || {
            let from_disk = || md5_as_built(&path, *built, &mut self.source_bytes_left);
            debug_info.md5(address, &path).or_else(from_disk)
        });
        Some(path)
    }
}

/// The checksum of the source file at `path`, unless that is newer than what was `built` from it.
fn md5_as_built(path: &str, built: Option<SystemTime>, bytes_left: &mut usize) -> Option<[u8; 16]> {
    if *bytes_left == 0 {
        return None;
    }
    let file = SourceFile::read(Path::new(path))?;
    *bytes_left = bytes_left.saturating_sub(file.bytes.len());
    built.is_none_or(|built| file.modified <= built).then(|| file.md5())
}
