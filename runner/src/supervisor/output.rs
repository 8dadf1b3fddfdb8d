//! Passes on what the guest writes, and searches it for the user's patterns.

use super::Supervisor;
use crate::link::{Init, Order};
use crate::sink::Sink;
use crate::{Error, Interruption, LogTarget, Stream, Watcher, lines};

pub(super) const WRITE_CONSOLE: &str = "write the console to";

/// The console goes where the user asks, and to standard output if the guest has its own init.
pub(super) fn console_sinks(asked: Option<&LogTarget>, init: Init) -> Result<Vec<Sink>, Error> {
    let mut sinks = Vec::from_iter(asked.map(|it| Sink::open(it, WRITE_CONSOLE)).transpose()?);
    if init == Init::Own && asked != Some(&LogTarget::Stderr) {
        sinks.push(Sink::Stream(Stream::Stdout));
    }
    Ok(sinks)
}

impl Supervisor {
    fn match_patterns(&mut self, source: usize, bytes: &[u8]) {
        if self.matcher.read(source, bytes) {
            self.handle.shut_down();
        }
        for event in self.triggers.read(source, bytes) {
            self.handle.send(&Order::Window(event));
        }
    }

    pub(super) fn console_output(
        &mut self,
        bytes: &[u8],
        watcher: &mut dyn Watcher,
    ) -> Result<(), Error> {
        self.match_patterns(lines::CONSOLE, bytes);
        self.tail.push(bytes);
        if self.panic_may_hang && self.tail.ends_a_panic() {
            self.handle.send(&Order::Stop);
        }
        let count = self.console.len();
        for mut sink in std::mem::take(&mut self.console) {
            if sink.write(bytes, WRITE_CONSOLE, watcher)? {
                self.console.push(sink);
            }
        }
        // A closed pipe ends the run, unless a command's status or a verdict is still to come.
        if self.console.len() < count && self.init == Init::Own && !self.matcher.is_waiting() {
            self.handle.interrupt(Interruption::ClosedPipe);
        }
        Ok(())
    }

    pub(super) fn command_output(
        &mut self,
        stream: Stream,
        bytes: &[u8],
        watcher: &mut dyn Watcher,
    ) -> Result<(), Error> {
        self.match_patterns(lines::source(stream), bytes);
        if !Sink::Stream(stream).write(bytes, "pass output on to", watcher)? {
            // The command gets SIGPIPE, as it would outside.
            self.has_closed_output = true;
            self.handle.send(&Order::Close(stream));
        }
        Ok(())
    }
}
