//! The view as text, once an interval, for a pipe or a file.

use std::io;

use anyhow::{Context, Result};
use tprof_runner::{Stream, Update, Watcher};

use super::Dashboard;
use crate::{guest, terminal};

/// The rows of each event.
const ROWS: usize = 20;

pub struct Plain {
    dashboard: Dashboard,
    stream: Stream,
    /// Whether the guest has left a line on `stream` unfinished.
    is_mid_line: bool,
    failure: Option<io::Error>,
}

impl Plain {
    pub fn new(dashboard: Dashboard, stream: Stream) -> Self {
        Self { dashboard, stream, is_mid_line: false, failure: None }
    }

    pub fn finish(self) -> Result<()> {
        terminal::ignore_broken_pipe(self.failure.map_or(Ok(()), Err))
            .context("cannot write the view")
    }

    fn show(&mut self) {
        let start = if self.is_mid_line { "\n" } else { "" };
        self.write(format!("{start}{}", self.dashboard.text(usize::MAX, ROWS)).as_bytes());
    }

    /// Ends the run if the write fails.
    fn write(&mut self, bytes: &[u8]) {
        self.is_mid_line = bytes.last().map_or(self.is_mid_line, |&last| last != b'\n');
        if self.failure.is_none()
            && let Err(error) = self.stream.write_all(bytes)
        {
            terminal::stop_for(&error);
            self.failure = Some(error);
        }
    }
}

impl Watcher for Plain {
    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if stream != self.stream {
            return stream.write_all(bytes);
        }
        self.write(bytes);
        Ok(())
    }

    fn update(&mut self, update: Update<'_>) {
        let Update::Recorded(batch) = update else { return guest::show(update) };
        match self.dashboard.add(batch) {
            Ok(true) => self.show(),
            // The run's end cuts an interval short, and every sample belongs in some snapshot.
            Ok(false) if batch.end.is_some() && self.dashboard.live.has_new_samples() => {
                self.dashboard.live.end_interval();
                self.show();
            }
            Ok(false) => {}
            Err(error) => self.notice(&error.to_string()),
        }
    }
}
