//! Our standard input, signals and messages.

use std::io::{self, IsTerminal, Read, Write};
use std::thread;

use rustix::termios::{self, OptionalActions, Termios};
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM};
use signal_hook::iterator::Signals;
use tprof_analyzer::printable;
use tprof_runner::{Interruption, Remote};

const CTRL_A: u8 = 1;

/// Writes one line to standard error. If that is closed there is nobody to tell.
pub fn say(text: &str) {
    _ = writeln!(io::stderr(), "tprof-vmm: {}", printable(text));
}

/// Makes the signals that would end us end the run instead, so that the profile is kept.
/// SIGQUIT only asks for the stacks.
pub fn forward_signals(remote: Remote) -> io::Result<()> {
    let mut signals = Signals::new([SIGHUP, SIGINT, SIGQUIT, SIGTERM])?;
    let forward = move || {
        for signal in signals.forever() {
            match signal {
                SIGQUIT => remote.ask_for_stacks(),
                _ => remote.interrupt(Interruption::Signal(signal.try_into().unwrap_or(0))),
            }
        }
    };
    thread::Builder::new().name("signals".into()).spawn(forward).map(drop)
}

/// The terminal passes each key on at once, for as long as this lives.
pub struct RawMode(Termios);

impl RawMode {
    fn enter() -> io::Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        raw.output_modes = before.output_modes;
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

/// Passes standard input to the guest. An `interactive` one gets a terminal's keys as they come.
pub fn forward_input(remote: Remote, interactive: bool) -> io::Result<Option<RawMode>> {
    let is_terminal = io::stdin().is_terminal();
    // A background job that reads its terminal is stopped.
    let owner = termios::tcgetpgrp(io::stdin());
    let may_read = !is_terminal || !owner.is_ok_and(|group| group != rustix::process::getpgrp());
    let thread = thread::Builder::new().name("input".into());
    if interactive && is_terminal && may_read {
        say("this terminal is the guest's console; Ctrl-A x quits");
        let raw = RawMode::enter()?;
        return thread.spawn(move || pass_keys(&remote)).map(|_| Some(raw));
    }
    let input: Box<dyn Read + Send> =
        if may_read { Box::new(io::stdin()) } else { Box::new(io::empty()) };
    thread.spawn(move || pass_stream(input, &remote)).map(|_| None)
}

/// Reads no faster than the guest does.
fn pass_stream(mut input: impl Read, remote: &Remote) {
    let mut buffer = vec![0; 64 << 10];
    loop {
        remote.wait_until_input_is_wanted();
        let length = input.read(&mut buffer).unwrap_or(0);
        remote.input(&buffer[..length]);
        if length == 0 {
            return;
        }
    }
}

/// Never waits for the guest, so that a hung one can still be left.
fn pass_keys(remote: &Remote) {
    let mut keys = io::stdin().lock().bytes().map_while(Result::ok);
    while let Some(key) = keys.next() {
        match (key, (key == CTRL_A).then(|| keys.next()).flatten()) {
            (_, Some(b'x')) => remote.interrupt(Interruption::Quit),
            (_, None | Some(CTRL_A)) => remote.input(&[key]),
            (_, Some(other)) => remote.input(&[key, other]),
        }
    }
}
