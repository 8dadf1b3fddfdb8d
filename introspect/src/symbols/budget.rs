//! The limits on the symbols of one source.
//!
//! Names may overlap in a string table, be spelt in tokens and grow when demangled, so a small file
//! can hold gigabytes of them. Beside the fixed limits they therefore have a [`ByteBudget`].

use crate::image::budget::ByteBudget;

/// The most symbols. A distribution's kernel has about 200,000.
pub(crate) const MAX_SYMBOLS: usize = 4 << 20;
/// The most bytes of names.
const MAX_NAME_BYTES: usize = 256 << 20;
/// The longest name kept whole. Linux allows 512 bytes.
pub(crate) const MAX_NAME_LENGTH: usize = 4096;

const GRANT: u64 = 16 << 20;
/// About what a table has for a symbol, beside its name.
const RECORD_SIZE: usize = 128;

/// A source has more symbols, or more bytes of names, than any real program of its size.
#[derive(Debug)]
pub(crate) struct TooManySymbols;

/// What a source may still add.
#[derive(Clone, Copy)]
pub(crate) struct SymbolBudget {
    symbols: usize,
    name_bytes: usize,
    bytes_left: ByteBudget,
}

impl SymbolBudget {
    pub fn for_file(size: usize) -> Self {
        let bytes_left = ByteBudget::new(GRANT).earn(size);
        Self { symbols: MAX_SYMBOLS, name_bytes: MAX_NAME_BYTES, bytes_left }
    }

    /// Counts a symbol whose name has `length` bytes.
    pub fn take(&mut self, length: usize) -> Result<(), TooManySymbols> {
        self.symbols = self.symbols.checked_sub(1).ok_or(TooManySymbols)?;
        self.name_bytes = self.name_bytes.checked_sub(length).ok_or(TooManySymbols)?;
        self.spend(RECORD_SIZE + length)
    }

    /// Counts bytes that were made, be they kept or not.
    pub fn spend(&mut self, bytes: usize) -> Result<(), TooManySymbols> {
        self.bytes_left = self.bytes_left.spend(bytes).ok_or(TooManySymbols)?;
        Ok(())
    }
}
