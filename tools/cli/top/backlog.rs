//! What would have been written to the terminal while the view had it.

use std::collections::VecDeque;
use std::io::{self, Write};

use tprof_analyzer::printable;

/// A guest can write without end, so only this much is kept.
const MAX_BYTES: usize = 1 << 20;
/// More than a pane can show.
const TAIL_BYTES: usize = 4 << 10;

#[derive(Default)]
pub struct Backlog {
    bytes: VecDeque<u8>,
    dropped: usize,
}

impl Backlog {
    pub fn push(&mut self, bytes: &[u8]) {
        self.bytes.extend(bytes);
        let excess = self.bytes.len().saturating_sub(MAX_BYTES);
        self.bytes.drain(..excess);
        self.dropped += excess;
    }

    /// Makes what comes next start a line.
    pub fn end_line(&mut self) {
        if self.bytes.back().is_some_and(|&last| last != b'\n') {
            self.push(b"\n");
        }
    }

    /// Up to `count` of the last lines, with control characters escaped.
    pub fn last_lines(&self, count: usize) -> Vec<String> {
        let start = self.bytes.len().saturating_sub(TAIL_BYTES);
        let tail: Vec<_> = self.bytes.range(start..).copied().collect();
        let tail = String::from_utf8_lossy(&tail);
        // A progress meter rewrites its line after a carriage return.
        let shown = |line: &str| {
            let last = line.rsplit('\r').find(|part| !part.is_empty()).unwrap_or_default();
            printable(&last.replace('\t', " ")).into_owned()
        };
        let mut lines: Vec<_> = tail.lines().rev().take(count).map(shown).collect();
        lines.reverse();
        lines
    }

    /// Writes it all, as it came.
    pub fn replay(&mut self, out: &mut impl Write) -> io::Result<()> {
        self.end_line();
        if self.dropped != 0 {
            let dropped = self.dropped;
            writeln!(out, "tprof-vmm: {dropped} bytes are left out; redirect output to keep it")?;
        }
        io::copy(&mut self.bytes, out).map(drop)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_last_lines_are_harmless() {
        let mut backlog = Backlog::default();
        backlog.push(b"old\n\x1b[2Jone\r\n10%\r20%");
        assert_eq!(backlog.last_lines(2), [r"\u{1b}[2Jone", "20%"]);
    }

    #[test]
    fn endless_output_keeps_its_end_and_says_so() {
        let (mut backlog, mut out) = (Backlog::default(), Vec::new());
        backlog.push(&vec![b'x'; MAX_BYTES]);
        backlog.push(b"end\n");
        backlog.replay(&mut out).unwrap();
        assert!(out.starts_with(b"tprof-vmm: 4 bytes are left out") && out.ends_with(b"xend\n"));
    }
}
