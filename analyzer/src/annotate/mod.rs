//! A function's instructions, each with its share of the function's samples.
//!
//! ```text
//! samples -> each function of the name -> its bytes (code) -> rows (decode) -> a listing
//! ```

mod code;
mod decode;
mod listing;
mod source_text;
#[cfg(test)]
mod tests;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use tprof_introspect::symbols::ObjectFiles;
use tprof_introspect::symbols::file::{LoadError, SymbolFiles};
use tprof_profile::{Frame, Mapping, Symbol};

use self::code::FunctionCode;
use self::source_text::SourceFolders;
use crate::count::Count;
use crate::focus::UnknownSymbol;
use crate::names::ObjectName;
use crate::{Direction, Focus, Profile, printable};

/// Of more functions with one name, only the hottest are listed.
const MAX_FUNCTIONS: usize = 64;
/// No more are listed once this much code has been. Symbols may overlap, so each of them could
/// otherwise list the same bytes again.
const MAX_TOTAL_BYTES: usize = 1 << 18;

/// Why there is nothing to list.
#[derive(Debug, thiserror::Error)]
pub enum AnnotateError {
    #[error(transparent)]
    Unknown(#[from] UnknownSymbol),
    /// The function only called others, was inlined, or is a label such as `[vmm]`.
    #[error(
        "`{0}` has no samples of its own in a symbol of that name; `analyze --callees {0}` shows \
         what it called, and `--callers` what it was inlined into"
    )]
    NoOwnSamples(String),
    #[error(
        "the profile holds no code for `{0}`; record it again, or pass --symbols with the ELF file \
         that ran"
    )]
    NoCode(String),
    #[error(transparent)]
    Load(#[from] LoadError),
}

/// The functions of one name, ready to be listed.
pub struct Annotation<'p> {
    profile: &'p Profile,
    /// Hottest first.
    functions: Vec<(Function<'p>, FunctionCode)>,
    left_out: usize,
    folders: SourceFolders,
    is_hot_only: bool,
}

/// A function that has samples of its own.
struct Function<'p> {
    symbol: &'p Symbol,
    object: ObjectName<'p>,
    /// Where it was first met.
    mapping: Mapping,
    /// By offset, the samples of each event.
    samples: BTreeMap<u64, Vec<Count>>,
    /// By offset, a frame that was sampled.
    leaves: BTreeMap<u64, &'p Frame>,
    /// By offset, a frame that has a source line.
    frames: BTreeMap<u64, usize>,
}

impl Function<'_> {
    fn samples_of(&self, event: usize) -> Count {
        self.samples.values().map(|samples| samples[event]).sum()
    }
}

impl<'p> Annotation<'p> {
    /// Finds the functions called `name`. Code that `profile` lacks is looked for in
    /// `symbol_files`.
    pub fn new(
        profile: &'p Profile,
        name: &str,
        symbol_files: &[PathBuf],
    ) -> Result<Self, AnnotateError> {
        let mut functions = sampled_functions(profile, name);
        if functions.is_empty() {
            Focus::new(Direction::Callees, name).check(profile)?;
            return Err(AnnotateError::NoOwnSamples(printable(name).into()));
        }
        functions.sort_by_cached_key(|it| {
            Reverse(it.samples.values().flatten().copied().sum::<Count>())
        });
        let (found, mut bytes) = (functions.len(), 0);
        let with_code = |it: Function<'p>| {
            let code =
                (bytes < MAX_TOTAL_BYTES).then(|| FunctionCode::stored(profile, it.symbol))?;
            bytes += code.stretches().map(|(_, bytes)| bytes.len()).sum::<usize>();
            Some((it, code))
        };
        let functions: Vec<_> =
            functions.into_iter().take(MAX_FUNCTIONS).map_while(with_code).collect();
        let left_out = found - functions.len();
        let folders = SourceFolders::new();
        let mut annotation = Self { profile, functions, left_out, folders, is_hot_only: false };
        annotation.fill_from(symbol_files)?;
        match annotation.functions.iter().all(|(_, code)| code.is_empty()) {
            true => Err(AnnotateError::NoCode(printable(name).into())),
            false => Ok(annotation),
        }
    }

    /// The name of the function that has the most samples of its own, of the first event that has
    /// any in a function.
    pub fn hottest_function(profile: &Profile) -> Option<&str> {
        let mut counts = BTreeMap::<_, Count>::new();
        for (bucket, count) in profile.counts.iter() {
            if let Some(symbol) = profile.symbol(profile.leaf(bucket)) {
                *counts.entry((bucket.event, symbol.name.as_str())).or_default() += count;
            }
        }
        let hottest = counts.into_iter().min_by_key(|&((event, _), count)| (event, Reverse(count)));
        hottest.map(|((_, name), _)| name)
    }

    /// Leaves out all but the hot instructions, and a few around each.
    pub fn keep_only_hot(&mut self) {
        self.is_hot_only = true;
    }

    /// Lets source be read under `folder`, as it is under the working directory, and seeks a tree
    /// that has moved there.
    pub fn add_source_folder(&mut self, folder: &Path) -> io::Result<()> {
        self.folders.add(folder)
    }

    /// Writes the listings; with `colour`, hot lines stand out. `out` need not be buffered.
    pub fn write(&self, colour: bool, out: &mut dyn Write) -> io::Result<()> {
        let mut out = BufWriter::new(out);
        listing::write(self, colour, &mut out)?;
        out.flush()
    }

    fn fill_from(&mut self, paths: &[PathBuf]) -> Result<(), LoadError> {
        if paths.is_empty() || self.functions.iter().all(|(_, code)| code.is_whole()) {
            return Ok(());
        }
        let files = SymbolFiles::load(paths, &self.profile.kernel_identity())?;
        let files = ObjectFiles::from(&files);
        for (function, code) in &mut self.functions {
            code.fill_from(&files, &self.profile.objects[function.symbol.object as usize]);
        }
        Ok(())
    }
}

/// The loads of one module, or of one program, share their functions.
fn sampled_functions<'p>(profile: &'p Profile, name: &str) -> Vec<Function<'p>> {
    let locate = |number: usize| {
        let frame = &profile.frames[number];
        let symbol = profile.symbol(number).filter(|symbol| symbol.name == name)?;
        let place = profile.place(number);
        let (object, mapping) = (place.object?, profile.mappings[frame.mapping? as usize]);
        let record = &profile.objects[symbol.object as usize];
        let build = (&record.build_id, &record.code_digest);
        let offset = frame.lookup_address(mapping.bias).wrapping_sub(symbol.start);
        let (samples, leaves, frames) = Default::default();
        let function = Function { symbol, object, mapping, samples, leaves, frames };
        Some(((object, build, place.function, symbol.size), function, offset))
    };

    let mut counts: Vec<_> = profile.counts.iter().collect();
    counts.sort_unstable_by_key(|(bucket, _)| bucket.stack);
    let mut functions = BTreeMap::new();
    for (bucket, count) in counts {
        let leaf = profile.leaf(bucket);
        let Some((key, new, offset)) = locate(leaf) else { continue };
        let function = functions.entry(key).or_insert(new);
        function.leaves.insert(offset, &profile.frames[leaf]);
        let samples = function.samples.entry(offset);
        let samples = samples.or_insert_with(|| vec![Count::default(); profile.events.len()]);
        samples[bucket.event as usize] += count;
    }
    for frame in (0..profile.frames.len()).filter(|&frame| profile.line(frame).is_some()) {
        if let Some((key, _, offset)) = locate(frame)
            && let Some(function) = functions.get_mut(&key)
        {
            function.frames.insert(offset, frame);
        }
    }
    functions.into_values().collect()
}
