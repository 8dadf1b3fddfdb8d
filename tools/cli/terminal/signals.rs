//! Signals, and the other ways in which the outside ends a run.
//!
//! A signal that would end us ends the run instead, so that the profile is closed and the terminal
//! given back. That needs the main thread, which may be stuck in a write that nobody reads. So
//! other threads wait a while for it, and then call [`exit_now`].

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, mpsc};
use std::time::Duration;
use std::{fs, io, process, thread};

use parking_lot::Mutex;
use signal_hook::consts::{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH, SIGXFSZ};
use signal_hook::iterator::Signals;
use tprof_runner::{Interruption, RunHandle};

use super::command::send_window_size;
use super::{is_hang_up, say};

/// How long a report may take after a signal that came when the run was over.
const REPORT_TIMEOUT: Duration = Duration::from_secs(5);
/// How long [`exit_now`] tries to write.
const EXIT_MESSAGE_TIMEOUT: Duration = Duration::from_secs(1);

struct Target {
    /// The run that gets our signals.
    handle: Option<RunHandle>,
    /// It must end any later run too.
    interruption: Option<Interruption>,
    restore_terminal: Option<Box<dyn FnOnce() + Send>>,
}

static TARGET: Mutex<Target> =
    Mutex::new(Target { handle: None, interruption: None, restore_terminal: None });

static FORWARDS_RESIZES: AtomicBool = AtomicBool::new(false);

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
    let is_first = TARGET.lock().handle.replace(handle.clone()).is_none();
    let earlier = TARGET.lock().interruption;
    if let Some(why) = earlier {
        handle.interrupt(why);
    }
    let watchdog = move || handle.wait_until_over().map(|it| exit_now(&it.reason, it.status));
    thread::Builder::new().name("watchdog".into()).spawn(watchdog)?;
    if !is_first {
        return Ok(());
    }
    let hang_up = (!is_under_nohup()).then_some(SIGHUP);
    let others = [SIGINT, SIGQUIT, SIGTERM, SIGUSR1, SIGUSR2, SIGWINCH];
    let mut signals = Signals::new(others.into_iter().chain(hang_up))?;
    let forward = move || signals.forever().for_each(handle_signal);
    thread::Builder::new().name("signals".into()).spawn(forward).map(drop)
}

/// Gives the command's terminal the size of ours, now and at each SIGWINCH.
pub(super) fn forward_resizes(handle: &RunHandle) {
    FORWARDS_RESIZES.store(true, Ordering::SeqCst);
    send_window_size(handle);
}

/// Whether SIGHUP is ignored. Bit N-1 of the mask stands for signal N (proc(5)).
fn is_under_nohup() -> bool {
    let status = fs::read("/proc/self/status").unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    let mask = mask.and_then(|it| u64::from_str_radix(it.trim(), 16).ok());
    mask.is_some_and(|it| it >> (SIGHUP - 1) & 1 != 0)
}

fn handle_signal(signal: i32) {
    let Some(handle) = TARGET.lock().handle.clone() else { return };
    match signal {
        SIGQUIT => handle.ask_for_stacks(),
        SIGUSR1 => handle.ask_for_counters(),
        SIGUSR2 => handle.toggle_sampling(),
        SIGWINCH if FORWARDS_RESIZES.load(Ordering::SeqCst) => send_window_size(&handle),
        SIGWINCH => {}
        _ => {
            let was_over = handle.is_over();
            interrupt(interruption(signal));
            if was_over {
                thread::sleep(REPORT_TIMEOUT);
                exit_now("stopped by a signal", status_of(signal));
            }
        }
    }
}

fn interrupt(why: Interruption) {
    let mut target = TARGET.lock();
    target.interruption = Some(why);
    let handle = target.handle.clone();
    drop(target);
    if let Some(handle) = handle {
        handle.interrupt(why);
    }
}

/// Ends the run, and any later one, because writing its output failed with `error`.
pub fn stop_for(error: &io::Error) {
    interrupt(match error.kind() {
        io::ErrorKind::BrokenPipe => Interruption::ClosedPipe,
        _ if is_hang_up(error) => interruption(SIGHUP),
        _ => Interruption::Quit,
    });
}

/// Has `restore` called if we must exit with no destructor run. It may be called late.
pub fn before_forced_exit(restore: impl FnOnce() + Send + 'static) {
    TARGET.lock().restore_terminal = Some(Box::new(restore));
}

/// Exits without the main thread. Our own last writes may be as stuck as it is.
fn exit_now(reason: &str, status: u8) {
    let message = format!("{reason}; gave up on output that nobody is reading");
    let (finished, waiting) = mpsc::channel::<()>();
    let restore = TARGET.lock().restore_terminal.take();
    _ = thread::Builder::new().spawn(move || {
        if let Some(restore) = restore {
            restore();
        }
        say(&message);
        drop(finished);
    });
    _ = waiting.recv_timeout(EXIT_MESSAGE_TIMEOUT);
    process::exit(status.into());
}
