//! Signals, and the other ways in which the outside ends a run.
//!
//! A signal that would end us ends the run instead, so that the profile is closed and the terminal
//! given back. That needs the main thread, which may be stuck in a write that nobody reads. So
//! other threads wait a while for it, and then [`leave`] without it.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::time::Duration;
use std::{fs, io, process, thread};

use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGXFSZ};
use signal_hook::iterator::Signals;
use tprof_runner::{Interruption, RunHandle};

use super::{is_hang_up, say};

/// How long a report may take after a signal that came when the run was over.
const REPORT_PATIENCE: Duration = Duration::from_secs(5);
/// How long [`leave`] tries to write.
const PARTING_PATIENCE: Duration = Duration::from_secs(1);

struct Target {
    /// The run that gets our signals.
    handle: Option<RunHandle>,
    /// It must end any later run too.
    interruption: Option<Interruption>,
    restore_terminal: Option<Box<dyn FnOnce() + Send>>,
}

fn target() -> MutexGuard<'static, Target> {
    static TARGET: Mutex<Target> =
        Mutex::new(Target { handle: None, interruption: None, restore_terminal: None });
    TARGET.lock().unwrap_or_else(PoisonError::into_inner)
}

/// How `signal` ends a run.
pub fn interruption(signal: i32) -> Interruption {
    Interruption::Signal(signal.try_into().unwrap_or(0))
}

/// The status with which a shell reports `signal`.
pub fn status_of(signal: i32) -> u8 {
    u8::try_from(128 + signal).unwrap_or(u8::MAX)
}

/// Makes a write past `ulimit -f` fail, as one to a full disk does, where it would kill us.
pub fn survive_file_size_limit() -> io::Result<()> {
    signal_hook::flag::register(SIGXFSZ, Arc::default()).map(drop)
}

/// Makes the signals that would end us end the run instead, so that the profile is kept.
/// SIGQUIT only asks for the stacks and SIGUSR1 for the counters; SIGUSR2 stops or starts sampling.
pub fn forward_signals(handle: RunHandle) -> io::Result<()> {
    let is_first = target().handle.replace(handle.clone()).is_none();
    let earlier = target().interruption;
    earlier.into_iter().for_each(|why| handle.interrupt(why));
    let give_up = move || handle.wait_until_over().map(|it| leave(&it.reason, it.status));
    thread::Builder::new().name("last resort".into()).spawn(give_up)?;
    if !is_first {
        return Ok(());
    }
    let hang_up = (!is_under_nohup()).then_some(SIGHUP);
    let others = [SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2];
    let mut signals = Signals::new(others.into_iter().chain(hang_up))?;
    let forward = move || signals.forever().for_each(obey);
    thread::Builder::new().name("signals".into()).spawn(forward).map(drop)
}

/// Whether SIGHUP is ignored. Bit N-1 of the mask stands for signal N (proc(5)).
fn is_under_nohup() -> bool {
    let status = fs::read("/proc/self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|it| u64::from_str_radix(it.trim(), 16).ok());
    mask.is_some_and(|it| it >> (SIGHUP - 1) & 1 != 0)
}

fn obey(signal: i32) {
    let Some(handle) = target().handle.clone() else { return };
    match signal {
        SIGQUIT => handle.ask_for_stacks(),
        SIGUSR1 => handle.ask_for_counters(),
        SIGUSR2 => handle.toggle_sampling(),
        _ => {
            let was_over = handle.is_over();
            interrupt(interruption(signal));
            if was_over {
                thread::sleep(REPORT_PATIENCE);
                leave("stopped by a signal", status_of(signal));
            }
        }
    }
}

fn interrupt(why: Interruption) {
    let mut target = target();
    target.interruption = Some(why);
    let handle = target.handle.clone();
    drop(target);
    handle.into_iter().for_each(|handle| handle.interrupt(why));
}

/// Ends the run, and any later one, because a write of what it shows has met `error`.
pub fn stop_for(error: &io::Error) {
    interrupt(match error.kind() {
        io::ErrorKind::BrokenPipe => Interruption::ClosedPipe,
        _ if is_hang_up(error) => interruption(SIGHUP),
        _ => Interruption::Quit,
    });
}

/// Has `restore` called if we must exit with no destructor run. It may be called late.
pub fn before_leaving(restore: impl FnOnce() + Send + 'static) {
    target().restore_terminal = Some(Box::new(restore));
}

/// Exits without the main thread. Our own last writes may be as stuck as it is.
fn leave(reason: &str, status: u8) {
    let words = format!("{reason}; gave up on output that nobody is reading");
    let (finished, waiting) = mpsc::channel::<()>();
    let restore = target().restore_terminal.take();
    _ = thread::Builder::new().spawn(move || {
        restore.into_iter().for_each(|restore| restore());
        say(&words);
        drop(finished);
    });
    _ = waiting.recv_timeout(PARTING_PATIENCE);
    process::exit(status.into());
}
