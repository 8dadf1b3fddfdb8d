//! Names a profile's kernel frames after the run, from the user's symbol files.

use std::collections::BTreeMap;
use std::path::PathBuf;

use tprof_introspect::symbol_file::{self, Identity, LoadError};
use tprof_profile::{Object, ObjectKind, Symbol};

use crate::profile::{NAME_CHARS, Profile};
use crate::text::shorten;

/// Why symbol files gave a profile no names.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum SymbolsError {
    /// The profile does not describe a kernel.
    #[error("the profile has no kernel to add names to; leave out --symbols")]
    NoKernel,
    /// A file is unreadable, holds no symbols, or is of another build.
    #[error(transparent)]
    Load(#[from] LoadError),
}

impl Profile {
    /// Looks up the kernel's unnamed frames in the files and folders at `paths`, which must be of
    /// the build that was profiled.
    pub fn add_kernel_symbols(&mut self, paths: &[PathBuf]) -> Result<(), SymbolsError> {
        if paths.is_empty() {
            return Ok(());
        }
        // Not `kind()`, which takes a kind that it doesn't know for a kernel.
        let is_kernel = |(_, object): &(u32, &Object)| object.kind == i32::from(ObjectKind::Kernel);
        let (number, kernel) =
            (0..).zip(&self.objects).find(is_kernel).ok_or(SymbolsError::NoKernel)?;
        let landmarks = kernel.landmarks.iter().map(|mark| (mark.name.as_str(), mark.start));
        let table =
            symbol_file::load(paths, &Identity::new(&kernel.build_id, landmarks.collect()))?;

        let found: BTreeMap<_, _> = (self.frames.iter().zip(self.frame_symbols()))
            .filter(|(_, symbol)| symbol.is_none())
            .filter_map(|(frame, _)| self.position(frame))
            .filter(|&(object, _)| object == number)
            .filter_map(|(_, address)| table.lookup(address))
            .map(|symbol| (symbol.start, symbol))
            .collect();
        for found in found.into_values() {
            let mut symbol = Symbol::new(number, found.start, found.size, found.name);
            shorten(&mut symbol.name, NAME_CHARS);
            self.symbols.push(symbol);
        }
        Ok(())
    }
}
