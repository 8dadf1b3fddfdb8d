//! The view as text, once an interval, for a pipe or a file.

use std::io;

use anyhow::{Context, Result};
use tprof_profile::Batch;
use tprof_runner::{Stream, Watcher, Whereabouts};

use super::Board;
use crate::guest::Notices;
use crate::terminal;

/// The rows of each event.
const ROWS: usize = 20;

pub struct Plain {
    board: Board,
    stream: Stream,
    /// Whether the guest has left a line on `stream` unfinished.
    is_mid_line: bool,
    failure: Option<io::Error>,
}

impl Plain {
    pub fn new(board: Board, stream: Stream) -> Self {
        Self { board, stream, is_mid_line: false, failure: None }
    }

    pub fn finish(self) -> Result<()> {
        terminal::unless_unread(self.failure.map_or(Ok(()), Err)).context("cannot write the view")
    }

    fn show(&mut self) {
        let start = if self.is_mid_line { "\n" } else { "" };
        self.write(format!("{start}{}", self.board.text(usize::MAX, ROWS)).as_bytes());
    }

    /// Ends the run once nobody can see it.
    fn write(&mut self, bytes: &[u8]) {
        self.is_mid_line = bytes.last().map_or(self.is_mid_line, |&last| last != b'\n');
        if self.failure.is_none()
            && let Err(error) = Notices.output(self.stream, bytes)
        {
            terminal::stop_for(&error);
            self.failure = Some(error);
        }
    }
}

impl Watcher for Plain {
    fn notice(&mut self, text: &str) {
        Notices.notice(text);
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if stream != self.stream {
            return Notices.output(stream, bytes);
        }
        self.write(bytes);
        Ok(())
    }

    fn whereabouts(&mut self, cpu: &Whereabouts) {
        Notices.whereabouts(cpu);
    }

    fn recorded(&mut self, batch: &Batch) {
        match self.board.add(batch) {
            Ok(true) => self.show(),
            // The run's end cuts an interval short, and every sample belongs in some snapshot.
            Ok(false) if batch.end.is_some() && self.board.live.has_news() => {
                self.board.live.turn();
                self.show();
            }
            Ok(false) => {}
            Err(error) => self.notice(&error.to_string()),
        }
    }
}
