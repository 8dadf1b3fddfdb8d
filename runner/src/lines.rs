//! Splits the guest's output into lines, for matching.

use crate::Stream;

/// A longer line is searched in pieces of this size.
const MAX_LINE: usize = 64 << 10;
/// What each piece shares with the next, so that a match across the cut is found.
const OVERLAP: usize = 4 << 10;

/// The unfinished line of the console, standard output and standard error.
#[derive(Default)]
pub(crate) struct Lines([Vec<u8>; 3]);

/// The console's source number.
pub(crate) const CONSOLE: usize = 0;

/// The source number of the command's `stream`.
pub(crate) fn source(stream: Stream) -> usize {
    1 + stream as usize
}

impl Lines {
    /// Adds `bytes` to a [`source`], and gives `each` the lines that they finish.
    pub(crate) fn read(&mut self, source: usize, bytes: &[u8], mut each: impl FnMut(&str)) {
        let line = &mut self.0[source];
        for piece in bytes.split_inclusive(|&byte| byte == b'\n') {
            line.extend(piece);
            if line.ends_with(b"\n") {
                each(&text(line));
                line.clear();
            } else if line.len() > MAX_LINE {
                each(&text(line));
                line.drain(..line.len() - OVERLAP);
            }
        }
    }

    /// What follows the last newline of a [`source`], if anything does.
    pub(crate) fn unfinished(&self, source: usize) -> Option<String> {
        Some(text(&self.0[source])).filter(|it| !it.is_empty())
    }
}

/// Serial drivers put their CR on either side of the LF.
fn text(line: &[u8]) -> String {
    String::from_utf8_lossy(line).trim_matches(['\r', '\n']).to_owned()
}
