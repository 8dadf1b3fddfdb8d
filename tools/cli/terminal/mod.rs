//! Our standard input, signals and messages.

mod command;
mod keyboard;
mod signals;

use std::io::{self, IsTerminal, Read, Write};
use std::os::fd::AsFd;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering};
use std::{env, thread};

use rustix::fs::FileType;
use rustix::io::Errno;
use rustix::termios;
use tprof_analyzer::printable;
use tprof_files::{stderr, stdin, stdout};
use tprof_runner::{RunHandle, Stream};

pub use self::command::CommandTerminal;
pub use self::keyboard::{forward_keys, has_keyboard};
pub use self::signals::{
    before_forced_exit, forward_signals, interruption, status_of, stop_for, survive_file_size_limit,
};

/// Why the guest did not get all of standard input.
static INPUT_FAILURE: OnceLock<io::Error> = OnceLock::new();

/// Writes one line to standard error. If that is closed there is nobody to tell.
pub fn say(text: &str) {
    _ = stderr().write_all(message(text).as_bytes());
}

/// The line that [`say`] writes.
pub fn message(text: &str) -> String {
    format!("tprof-vmm: {}\n", printable(text))
}

/// Writes to standard output.
pub fn print(text: &[u8]) -> io::Result<()> {
    ignore_broken_pipe(stdout().write_all(text))
}

/// A reader that leaves early, as `head` does, is not an error.
pub fn ignore_broken_pipe(written: io::Result<()>) -> io::Result<()> {
    match written {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        result => result,
    }
}

pub fn wants_colour(stream: Stream) -> bool {
    stream.fd().is_terminal()
        && env::var_os("NO_COLOR").is_none_or(|value| value.is_empty())
        && env::var_os("TERM").is_none_or(|name| name != "dumb")
}

/// Whether `stream` is a terminal that can be drawn on, and is ours to draw on.
pub fn is_screen(stream: Stream) -> bool {
    let is_ours = !is_background(stream.fd());
    stream.fd().is_terminal() && is_ours && env::var_os("TERM").is_some_and(|name| name != "dumb")
}

/// Whether another job has `terminal`.
pub fn is_background(terminal: impl AsFd) -> bool {
    termios::tcgetpgrp(terminal).is_ok_and(|group| group != rustix::process::getpgrp())
}

/// Whether another program reads our standard output. Some shells make pipes of sockets.
pub fn output_is_piped() -> bool {
    matches!(kind_of(io::stdout()), Some(FileType::Fifo | FileType::Socket))
}

fn kind_of(stream: impl AsFd) -> Option<FileType> {
    rustix::fs::fstat(stream).ok().map(|it| FileType::from_raw_mode(it.st_mode))
}

/// Whether `error` comes from a terminal that has gone away, of which every use gives EIO.
pub fn is_hang_up(error: &io::Error) -> bool {
    let answers = [termios::tcgetattr(io::stdout()).err(), termios::tcgetattr(io::stderr()).err()];
    Errno::from_io_error(error) == Some(Errno::IO) && answers.contains(&Some(Errno::IO))
}

/// A write can fail on a closed terminal before SIGHUP arrives. That ends the run in the same way.
pub fn stop_on_hang_up(written: io::Result<()>) -> io::Result<()> {
    match written {
        Err(error) if is_hang_up(&error) => {
            stop_for(&error);
            Ok(())
        }
        result => result,
    }
}

/// True only once: the thread that reads standard input for one run cannot be cancelled.
pub fn claim_input() -> bool {
    static IS_FREE: AtomicBool = AtomicBool::new(true);
    IS_FREE.swap(false, Ordering::Relaxed)
}

/// Passes standard input to the guest. Unless we `may_read` it, the guest's input is empty.
pub fn forward_stream(handle: RunHandle, may_read: bool) -> io::Result<()> {
    let input: Box<dyn Read + Send> =
        if may_read { Box::new(stdin()) } else { Box::new(io::empty()) };
    thread::Builder::new().name("input".into()).spawn(move || pass_stream(input, &handle)).map(drop)
}

/// Reads no faster than the guest does.
fn pass_stream(mut input: impl Read, handle: &RunHandle) {
    let mut buffer = vec![0; 64 << 10];
    while handle.wait_until_input_is_wanted() {
        let length = input.read(&mut buffer).unwrap_or_else(|error| {
            // nohup(1) leaves an input that cannot be read, and a terminal may go away or be taken.
            let has_none = Errno::from_io_error(&error) == Some(Errno::BADF)
                || kind_of(io::stdin()) == Some(FileType::CharacterDevice);
            if !has_none {
                _ = INPUT_FAILURE.set(error);
            }
            0
        });
        handle.input(&buffer[..length]);
        if length == 0 {
            return;
        }
    }
}

/// Fails if the guest took an error on our standard input for its end.
pub fn check_input() -> anyhow::Result<()> {
    INPUT_FAILURE.get().map_or(Ok(()), |error| anyhow::bail!("cannot read standard input: {error}"))
}
