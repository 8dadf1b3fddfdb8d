//! Recovers Linux's own symbol table from a stripped kernel.
//!
//! The build (scripts/kallsyms.c) leaves these arrays side by side in read-only data, each aligned
//! to 8 bytes, or to 4 in a 32-bit kernel and from Linux 7.0:
//!
//! | array | holds |
//! |---|---|
//! | addresses, before 6.4 | one for each symbol, ascending |
//! | `num_syms` | the number of symbols, in 32 bits |
//! | `names` | for each symbol a length and that many token numbers |
//! | `markers` | the 32-bit offset in `names` of every 256th symbol |
//! | `seqs_of_names`, 6.2 and 6.3 | an index of 3 bytes a symbol, at first 4 |
//! | `token_table` | 256 C strings |
//! | `token_index` | the 16-bit offset of each |
//! | addresses, from 6.4 | as above, and then `seqs_of_names` |
//!
//! Nothing points to them, and distributions backport layouts, so neither section headers nor the
//! version are consulted. The arrays are redundant enough to check each other instead: the token
//! index must describe the token table, the markers must describe the names, and the addresses
//! must ascend. The search starts from the tokens and works outwards.

mod addresses;
mod names;
mod tokens;

use crate::Arch;
use crate::symbols::{SymbolBudget, TooManySymbols};
use names::Names;
use tokens::Tokens;

/// The alignments that the arrays have had.
const ALIGNMENTS: [usize; 2] = [8, 4];

/// One line of /proc/kallsyms.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Entry {
    /// The link-time address.
    pub address: u64,
    /// The type letter, as `nm` prints it.
    pub kind: char,
    /// The name, not demangled.
    pub name: String,
}

/// Searches `image`, whose first byte is linked at the 8-byte aligned address `base`.
pub(crate) fn recover(
    image: &[u8],
    base: u64,
    arch: Arch,
    mut budget: SymbolBudget,
) -> Result<Option<Vec<Entry>>, TooManySymbols> {
    let Some((tokens, names, addresses)) = find(image, base, arch) else { return Ok(None) };
    // One byte may stand for a token of thousands, so all are measured before any is spelt out.
    names.compressed.iter().try_for_each(|name| budget.take(tokens.length(name)))?;
    let entry = |(compressed, address)| {
        let text = tokens.expand(compressed)?;
        let mut letters = text.chars();
        Some(Entry { address, kind: letters.next()?, name: letters.as_str().to_owned() })
    };
    Ok(names.compressed.into_iter().zip(addresses).map(entry).collect())
}

fn find(image: &[u8], base: u64, arch: Arch) -> Option<(Tokens<'_>, Names<'_>, Vec<u64>)> {
    let tokens = Tokens::find(image)?;
    let names = names::find(image, tokens.span.start)?;
    let arrays = names.count_at..tokens.span.end;
    let width = if arch == Arch::Arm { 4 } else { 8 };
    let addresses = addresses::find(image, base, width, arrays, names.compressed.len())?;
    Some((tokens, names, addresses))
}

/// The start of an aligned array of `length` bytes whose padding ends at `end`.
fn start_before(end: usize, length: usize, alignment: usize) -> Option<usize> {
    Some(end.checked_sub(length)? / alignment * alignment)
}
