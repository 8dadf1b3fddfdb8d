//! Where the console's text goes, and its end, which is kept for when the guest fails.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use tprof_files::Log;

use crate::link::Init;
use crate::{Console, Error, Stream, Watcher};

const VERB: &str = "write the console to";
const KEPT_BYTES: usize = 64 << 10;
const SHOWN_LINES: usize = 60;

const PANIC: &str = "Kernel panic - not syncing: ";
/// Linux's last words, if it was told not to reboot.
const PANIC_END: &str = "---[ end Kernel panic";

/// The places that still take the console.
pub(crate) struct Outlets {
    /// Where the user sees it.
    stream: Option<Stream>,
    file: Option<(PathBuf, Log)>,
}

/// Whether those who read something are all still there.
#[derive(PartialEq, Eq)]
pub(crate) enum Readers {
    Present,
    /// One has closed its pipe, as `head` does.
    Left,
}

impl Readers {
    /// Judges a write to `place`.
    pub(crate) fn after(
        written: io::Result<()>,
        verb: &'static str,
        place: &Path,
    ) -> Result<Self, Error> {
        match written {
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(Self::Left),
            other => other.map(|()| Self::Present).map_err(Error::file(verb, place)),
        }
    }
}

/// What stands for a path in a message about `stream`.
pub(crate) fn place_of(stream: Stream) -> &'static Path {
    Path::new(match stream {
        Stream::Stdout => "standard output",
        Stream::Stderr => "standard error",
    })
}

impl Outlets {
    pub(crate) fn open(asked: Option<&Console>, init: Init) -> Result<Self, Error> {
        let stream = (init == Init::Own).then_some(Stream::Stdout);
        Ok(match asked {
            None => Self { stream, file: None },
            Some(Console::Stderr) => Self { stream: Some(Stream::Stderr), file: None },
            Some(Console::File(path)) => {
                let file = Log::open(path).map_err(Error::file(VERB, path))?;
                Self { stream, file: Some((path.clone(), file)) }
            }
        })
    }

    /// Empties the file of an earlier run's console.
    pub(crate) fn begin(&mut self) -> Result<(), Error> {
        let Some((path, file)) = &mut self.file else { return Ok(()) };
        file.begin().map_err(Error::file(VERB, path))
    }

    pub(crate) fn is_shown(&self) -> bool {
        self.stream.is_some()
    }

    /// An outlet whose reader has left is closed. The other goes on.
    pub(crate) fn write(
        &mut self,
        bytes: &[u8],
        watcher: &mut dyn Watcher,
    ) -> Result<Readers, Error> {
        let mut readers = Readers::Present;
        if let Some((path, file)) = &mut self.file
            && Readers::after(file.write_all(bytes), VERB, path)? == Readers::Left
        {
            (self.file, readers) = (None, Readers::Left);
        }
        if let Some(to) = self.stream
            && Readers::after(watcher.output(to, bytes), VERB, place_of(to))? == Readers::Left
        {
            (self.stream, readers) = (None, Readers::Left);
        }
        Ok(readers)
    }
}

#[derive(Default)]
pub(crate) struct Tail(Vec<u8>);

impl Tail {
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        self.0.extend(bytes);
        if self.0.len() > 2 * KEPT_BYTES {
            self.0.drain(..self.0.len() - KEPT_BYTES);
        }
    }

    pub(crate) fn last_lines(&self) -> Vec<String> {
        let text = String::from_utf8_lossy(&self.0);
        let lines = text.lines().map(str::trim_end).filter(|line| !line.is_empty());
        let mut last: Vec<_> = lines.rev().take(SHOWN_LINES).map(str::to_owned).collect();
        last.reverse();
        last
    }

    /// What Linux gave as the reason for its panic.
    pub(crate) fn panic_message(&self) -> Option<String> {
        let text = String::from_utf8_lossy(&self.0);
        let line = text.lines().rfind(|line| line.contains(PANIC) && !line.contains(PANIC_END))?;
        Some(line.split_once(PANIC)?.1.trim().to_owned())
    }

    /// Whether the last whole line closes a panic.
    pub(crate) fn ends_a_panic(&self) -> bool {
        let mut lines = self.0.rsplit(|&byte| byte == b'\n').skip(1);
        lines.next().is_some_and(|line| String::from_utf8_lossy(line).contains(PANIC_END))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_panic_is_found_after_a_flood_and_across_writes() {
        let mut tail = Tail::default();
        (0..100_000).for_each(|_| tail.push(b"noise\r\n"));
        tail.push(b"[ 1.5] Kernel panic - not sy");
        tail.push(b"ncing: no init\r\n[ 1.6] ---[ end Kernel panic - not syncing: no init ]---");
        assert!(!tail.ends_a_panic());
        tail.push(b"\r\n");
        assert!(tail.ends_a_panic());
        assert_eq!(tail.panic_message().as_deref(), Some("no init"));
        assert_eq!(tail.last_lines().len(), SHOWN_LINES);
        assert!(tail.0.len() <= 2 * KEPT_BYTES);
    }
}
