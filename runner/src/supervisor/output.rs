//! Passes on what the guest writes, and searches it for the user's patterns.

use super::Supervisor;
use crate::error::is_broken_pipe;
use crate::link::{Init, Order};
use crate::{Error, Interruption, Stream, Watcher, lines};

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
        let is_closed = self.console.write(bytes, watcher)?;
        // A closed pipe ends the run, unless a command's status or a verdict is still to come.
        if is_closed && self.init == Init::Own && !self.matcher.is_waiting() {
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
        let written = watcher.output(stream, bytes);
        if is_broken_pipe(written, "pass output on to", stream.name())? {
            // The command gets SIGPIPE, as it would outside.
            self.has_closed_output = true;
            self.handle.send(&Order::Close(stream));
        }
        Ok(())
    }
}
