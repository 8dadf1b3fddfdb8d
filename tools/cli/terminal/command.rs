//! Connects our terminal to the one that `--tty` gives the command.
//!
//! Ours is handed over only when the command starts. Until then Ctrl-C ends the boot, and the keys
//! that are typed ahead wait in the terminal.

use std::io::{self, IsTerminal};

use rustix::termios;
use tprof_runner::{RunHandle, Stage, Stream, Update, Watcher};

use super::keyboard::{RawMode, forward_keys};
use super::signals::forward_resizes;
use super::{is_screen, stop_for};

const ENTER_ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049h";
const LEAVE_ALTERNATE_SCREEN: &[u8] = b"\x1b[?1049l";
/// Undoes what a program that is cut off may have left on: the application modes of the cursor keys
/// and the keypad, mouse reports, bracketed paste, a hidden cursor and colours.
const RESET: &[u8] = b"\x1b[?1;1000;1002;1003;2004l\x1b>\x1b[?25h\x1b[m";

/// Tells the command the size of our window. Without one it gets a VT100's.
pub(super) fn send_window_size(handle: &RunHandle) {
    let sizes = [termios::tcgetwinsize(io::stdout()), termios::tcgetwinsize(io::stdin())];
    let mut sizes = sizes.into_iter().flatten().map(|it| (it.ws_row, it.ws_col));
    let (rows, columns) = sizes.find(|it| it.0 != 0 && it.1 != 0).unwrap_or((24, 80));
    handle.resize(rows, columns);
}

/// A watcher that lends our terminal to the command, and takes it back when dropped.
pub struct CommandTerminal<'a> {
    inner: &'a mut dyn Watcher,
    handle: RunHandle,
    /// Whether the keyboard is yet to be handed over.
    holds_keyboard: bool,
    raw: Option<RawMode>,
    has_output: bool,
    is_mid_line: bool,
    is_on_alternate_screen: bool,
}

impl<'a> CommandTerminal<'a> {
    pub fn new(inner: &'a mut dyn Watcher, handle: RunHandle, has_keyboard: bool) -> Self {
        Self {
            inner,
            handle,
            holds_keyboard: has_keyboard,
            raw: None,
            has_output: false,
            is_mid_line: false,
            is_on_alternate_screen: false,
        }
    }

    fn follow_screen(&mut self, bytes: &[u8]) {
        let Some(&last) = bytes.last() else { return };
        (self.has_output, self.is_mid_line) = (true, last != b'\n');
        let switches = [ENTER_ALTERNATE_SCREEN, LEAVE_ALTERNATE_SCREEN];
        if let Some(switch) = bytes.windows(switches[0].len()).rfind(|it| switches.contains(it)) {
            self.is_on_alternate_screen = switch == ENTER_ALTERNATE_SCREEN;
        }
    }

    /// Moves to where a message can be read and will stay.
    fn start_line(&mut self) {
        if std::mem::take(&mut self.is_on_alternate_screen) {
            draw(LEAVE_ALTERNATE_SCREEN);
        }
        if std::mem::take(&mut self.is_mid_line) {
            draw(b"\n");
        }
    }
}

fn draw(bytes: &[u8]) {
    if is_screen(Stream::Stdout) {
        _ = Stream::Stdout.write_all(bytes);
    }
}

impl Watcher for CommandTerminal<'_> {
    fn update(&mut self, update: Update<'_>) {
        match update {
            Update::Stage(Stage::Booting) => forward_resizes(&self.handle),
            Update::Stage(Stage::Running) if self.holds_keyboard => {
                self.holds_keyboard = false;
                match forward_keys(self.handle.clone(), "the command's") {
                    Ok(raw) => self.raw = Some(raw),
                    Err(error) => {
                        self.inner.notice(&format!("cannot use the terminal: {error}"));
                        stop_for(&error);
                    }
                }
            }
            Update::Notice(_) => self.start_line(),
            _ => {}
        }
        self.inner.update(update);
    }

    fn output(&mut self, stream: Stream, bytes: &[u8]) -> io::Result<()> {
        if stream != Stream::Stdout || !io::stdout().is_terminal() {
            return self.inner.output(stream, bytes);
        }
        self.follow_screen(bytes);
        // The command's terminal has processed these bytes already.
        match &self.raw {
            Some(raw) => raw.with_raw_output(|| self.inner.output(stream, bytes)),
            None => self.inner.output(stream, bytes),
        }
    }
}

impl Drop for CommandTerminal<'_> {
    fn drop(&mut self) {
        // The modes come first, since a write can block.
        self.raw = None;
        self.start_line();
        if self.has_output {
            draw(RESET);
        }
    }
}
