//! Gives our terminal's keys to the guest as they are pressed.

use std::io::{self, IsTerminal, Read};
use std::sync::Arc;
use std::{mem, thread};

use parking_lot::Mutex;
use rustix::termios::{self, OptionalActions, OutputModes, Termios};
use tprof_files::stdin;
use tprof_runner::{Interruption, RunHandle};

use super::{before_forced_exit, is_background, say};

const CTRL_A: u8 = 1;

/// Whether standard input is a terminal that we may read. A background job that did is stopped.
pub fn has_keyboard() -> bool {
    io::stdin().is_terminal() && !is_background(io::stdin())
}

/// Hands the terminal over, and tells the user `whose` it now is.
pub fn forward_keys(handle: RunHandle, whose: &str) -> io::Result<RawMode> {
    say(&format!("this terminal is {whose}; Ctrl-A x quits"));
    let raw = RawMode::enter()?;
    thread::Builder::new().name("input".into()).spawn(move || pass_keys(&handle)).map(|_| raw)
}

/// The terminal passes each key on at once, for as long as this lives. It still processes output,
/// which our own messages need.
pub struct RawMode {
    modes: Termios,
    /// The earlier modes, until they are restored.
    saved: Arc<Mutex<Option<Termios>>>,
}

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut modes = before.clone();
        modes.make_raw();
        modes.output_modes = before.output_modes;
        let raw = Self { modes, saved: Arc::new(Mutex::new(Some(before))) };
        let saved = Arc::clone(&raw.saved);
        before_forced_exit(move || restore(&saved));
        raw.set(&raw.modes)?;
        Ok(raw)
    }

    fn set(&self, modes: &Termios) -> io::Result<()> {
        let saved = self.saved.lock();
        if saved.is_some() {
            termios::tcsetattr(io::stdin(), OptionalActions::Now, modes)?;
        }
        Ok(())
    }

    /// While `write` runs, the terminal adds no carriage return to a line feed.
    pub(super) fn with_raw_output<T>(&self, write: impl FnOnce() -> T) -> T {
        let mut modes = self.modes.clone();
        modes.output_modes.remove(OutputModes::OPOST);
        _ = self.set(&modes);
        let written = write();
        _ = self.set(&self.modes);
        written
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        restore(&self.saved);
    }
}

fn restore(saved: &Mutex<Option<Termios>>) {
    let mut saved = saved.lock();
    if let Some(modes) = saved.take() {
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &modes);
    }
}

/// Never waits for the guest, so that the user can still quit a hung one. What is read together is
/// sent together, since programs tell the Escape key from a sequence by its timing.
fn pass_keys(handle: &RunHandle) {
    let (mut filter, mut buffer) = (QuitFilter::default(), [0; 4096]);
    while let Ok(length @ 1..) = stdin().read(&mut buffer) {
        let (keys, quits) = filter.read(&buffer[..length]);
        if !keys.is_empty() {
            handle.input(&keys);
        }
        if quits {
            handle.interrupt(Interruption::Quit);
        }
    }
}

/// Takes Ctrl-A x out of the keys.
#[derive(Default)]
struct QuitFilter {
    follows_ctrl_a: bool,
}

impl QuitFilter {
    /// Gives the guest's keys, and whether the user quits.
    fn read(&mut self, pressed: &[u8]) -> (Vec<u8>, bool) {
        let (mut keys, mut quits) = (Vec::new(), false);
        for &key in pressed {
            match (mem::take(&mut self.follows_ctrl_a), key) {
                (false, CTRL_A) => self.follows_ctrl_a = true,
                (false, _) | (true, CTRL_A) => keys.push(key),
                (true, b'x') => quits = true,
                (true, _) => keys.extend([CTRL_A, key]),
            }
        }
        (keys, quits)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_ctrl_a_x_quits_even_across_reads() {
        let mut filter = QuitFilter::default();
        assert_eq!(filter.read(b"x\x01\x01x\x01k\x01"), (b"x\x01x\x01k".to_vec(), false));
        assert_eq!(filter.read(b"x"), (Vec::new(), true));
    }
}
