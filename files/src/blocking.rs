//! Reads and writes that wait, even on a non-blocking descriptor.
//!
//! `O_NONBLOCK` is shared with every process that has the same open file, and any of them may set
//! it at any time. Clearing it would break the one that did, so we poll instead.

use std::io::{self, Read, Write};
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// A descriptor that never answers "try again". It has no buffer.
#[derive(Debug)]
pub struct Blocking<T>(pub T);

/// Our standard input.
pub fn stdin() -> Blocking<io::Stdin> {
    Blocking(io::stdin())
}

/// Our standard output.
pub fn stdout() -> Blocking<io::Stdout> {
    Blocking(io::stdout())
}

/// Our standard error.
pub fn stderr() -> Blocking<io::Stderr> {
    Blocking(io::stderr())
}

impl<T: AsFd> Blocking<T> {
    fn transfer(
        &self,
        ready: PollFlags,
        mut attempt: impl FnMut(BorrowedFd<'_>) -> Result<usize, Errno>,
    ) -> io::Result<usize> {
        loop {
            match attempt(self.0.as_fd()) {
                Err(Errno::AGAIN) => match poll(&mut [PollFd::new(&self.0, ready)], None) {
                    Ok(_) | Err(Errno::INTR) => {}
                    Err(error) => return Err(error.into()),
                },
                Err(Errno::INTR) => {}
                done => return Ok(done?),
            }
        }
    }
}

impl<T: AsFd> Read for Blocking<T> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        self.transfer(PollFlags::IN, |fd| rustix::io::read(fd, &mut *into))
    }
}

impl<T: AsFd> Write for Blocking<T> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.transfer(PollFlags::OUT, |fd| rustix::io::write(fd, bytes))
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
