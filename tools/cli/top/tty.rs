//! Takes the terminal over, and gives it back whatever happens.
//!
//! Fatal signals end the run instead of the process, so the [`Tty`] is dropped as after an error. A
//! panic gives the terminal back before its message is printed, or that would vanish with the
//! alternate screen.

use std::fs::File;
use std::io;
use std::panic;
use std::sync::{Arc, Once};
use std::time::Duration;

use ratatui::crossterm::terminal::{EnterAlternateScreen, LeaveAlternateScreen};
use ratatui::crossterm::{cursor, execute};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::termios::{self, OptionalActions, Termios};
use tprof_files::Blocking;
use tprof_runner::Stream;

use crate::terminal;

pub const ESCAPE: u8 = 0x1b;

pub struct Tty {
    screen: File,
    /// Standard input may be the command's.
    keyboard: File,
    saved_modes: Termios,
    restored: Once,
}

impl Tty {
    /// Puts the terminal of `stream` in raw mode, on its alternate screen.
    pub fn take(stream: Stream) -> io::Result<Arc<Self>> {
        let screen = File::from(stream.fd().try_clone_to_owned()?);
        let keyboard = File::open("/dev/tty").or_else(|_| screen.try_clone())?;
        let saved_modes = termios::tcgetattr(&keyboard)?;
        let mut raw = saved_modes.clone();
        raw.make_raw();
        let tty = Arc::new(Self { screen, keyboard, saved_modes, restored: Once::new() });

        let weak = Arc::downgrade(&tty);
        let restore = move || {
            if let Some(tty) = weak.upgrade() {
                tty.restore();
            }
        };
        terminal::before_forced_exit(restore.clone());
        let report = panic::take_hook();
        panic::set_hook(Box::new(move |panic| {
            restore();
            report(panic);
        }));
        termios::tcsetattr(&tty.keyboard, OptionalActions::Now, &raw)?;
        execute!(tty.screen(), EnterAlternateScreen)?;
        Ok(tty)
    }

    pub fn screen(&self) -> Blocking<&File> {
        Blocking(&self.screen)
    }

    pub fn restore(&self) {
        self.restored.call_once(|| {
            // The modes come first, since a write can block.
            _ = termios::tcsetattr(&self.keyboard, OptionalActions::Now, &self.saved_modes);
            _ = execute!(self.screen(), LeaveAlternateScreen, cursor::Show);
        });
    }

    pub fn is_restored(&self) -> bool {
        self.restored.is_completed()
    }

    /// Columns and rows. A serial line does not know its size, and is taken for a VT100.
    pub fn size(&self) -> (u16, u16) {
        let size = termios::tcgetwinsize(&self.screen).map(|size| (size.ws_col, size.ws_row));
        size.ok().filter(|&(columns, rows)| columns != 0 && rows != 0).unwrap_or((80, 24))
    }

    /// The keys that come within `timeout`, as [`decode`] gives them. It fails once the terminal
    /// has hung up, where crossterm's reader would never return.
    pub fn keys(&self, timeout: Duration) -> io::Result<Vec<u8>> {
        let timeout = Timespec::try_from(timeout).map_err(io::Error::other)?;
        match poll(&mut [PollFd::new(&self.keyboard, PollFlags::IN)], Some(&timeout)) {
            Ok(0) | Err(rustix::io::Errno::INTR) => return Ok(Vec::new()),
            ready => ready?,
        };
        let mut keys = [0; 64];
        match rustix::io::read(&self.keyboard, &mut keys)? {
            0 => Err(io::ErrorKind::UnexpectedEof.into()),
            count => Ok(decode(&keys[..count])),
        }
    }
}

/// The up and down arrows become `k` and `j`, as in vi. Any other escape sequence ends the keys.
fn decode(mut typed: &[u8]) -> Vec<u8> {
    let mut keys = Vec::new();
    loop {
        let (key, rest) = match typed {
            [ESCAPE, b'[' | b'O', b'A', rest @ ..] => (b'k', rest),
            [ESCAPE, b'[' | b'O', b'B', rest @ ..] => (b'j', rest),
            [] | [ESCAPE, _, ..] => return keys,
            [key, rest @ ..] => (*key, rest),
        };
        keys.push(key);
        typed = rest;
    }
}

impl Drop for Tty {
    fn drop(&mut self) {
        self.restore();
    }
}
