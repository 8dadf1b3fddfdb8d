//! The compressed names, which lie before the token table.
//!
//! Names cannot be read backwards, so each word before the table is tried as `num_syms`. That
//! number fixes where the markers must be, and a wrong guess seldom survives the first of them.

use super::{ALIGNMENTS, start_before};
use crate::bytes::u32_at;
use crate::symbols::MAX_SYMBOLS;

const NAMES_PER_MARKER: usize = 256;
/// The first marker is always zero, so it takes a second one to prove anything.
const MIN_SYMBOLS: usize = NAMES_PER_MARKER + 1;
/// The bytes that `seqs_of_names` has for each symbol between the markers and the tokens.
const SEQUENCE_WIDTHS: [usize; 3] = [0, 3, 4];
/// How far back to look. A distribution's kernel needs about 3 MiB.
const MAX_DISTANCE: usize = 64 << 20;

pub(super) struct Names<'a> {
    /// The offset of `num_syms` in the image.
    pub count_at: usize,
    /// Each symbol's token numbers.
    pub compressed: Vec<&'a [u8]>,
}

/// Finds the names that belong to the token table at offset `tokens`.
pub(super) fn find(image: &[u8], tokens: usize) -> Option<Names<'_>> {
    // Shared by all guesses, so that an image full of near misses cannot take quadratic time.
    let mut steps = 4 * MAX_SYMBOLS;
    for count_at in (0..tokens / 4).rev().take(MAX_DISTANCE / 4).map(|word| 4 * word) {
        let count = u32_at(image, count_at)? as usize;
        if !(MIN_SYMBOLS..=MAX_SYMBOLS).contains(&count) {
            continue;
        }
        for alignment in ALIGNMENTS {
            for sequence_width in SEQUENCE_WIDTHS {
                let guess = Candidate { count_at, count, alignment, sequence_width };
                if let Some(compressed) = guess.read(image, tokens, &mut steps) {
                    return Some(Names { count_at, compressed });
                }
            }
        }
    }
    None
}

struct Candidate {
    count_at: usize,
    count: usize,
    alignment: usize,
    sequence_width: usize,
}

impl Candidate {
    /// Splits the names, if they agree with every marker and end where the markers begin.
    fn read<'a>(&self, image: &'a [u8], tokens: usize, steps: &mut usize) -> Option<Vec<&'a [u8]>> {
        let Self { count_at, count, alignment, sequence_width } = *self;
        let sequences = start_before(tokens, sequence_width * count, alignment)?;
        let markers = start_before(sequences, 4 * count.div_ceil(NAMES_PER_MARKER), alignment)?;
        let all = image.get(count_at + alignment..markers)?;

        let mut rest = all;
        let mut names = Vec::new();
        for number in 0..count {
            if number % NAMES_PER_MARKER == 0 {
                let marker = u32_at(image, markers + 4 * (number / NAMES_PER_MARKER))?;
                if marker as usize != all.len() - rest.len() {
                    return None;
                }
            }
            *steps = steps.checked_sub(1)?;
            names.push(take_name(&mut rest)?);
        }
        (rest.len() < alignment).then_some(names)
    }
}

/// From Linux 6.1 a length above 127 takes two bytes, as in ULEB128. Before, names were shorter.
fn take_name<'a>(rest: &mut &'a [u8]) -> Option<&'a [u8]> {
    let length = match usize::from(*rest.split_off_first()?) {
        short @ ..0x80 => short,
        low => (low & 0x7f) | usize::from(*rest.split_off_first()?) << 7,
    };
    rest.split_off(..length).filter(|name| !name.is_empty())
}
