//! Reaches a run from other threads: the keyboard's, the signal handler's, the timeout's.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, OnceLock, PoisonError};
use std::thread;
use std::time::Duration;

use crate::link::{self, Order};
use crate::window::Cue;

/// For how long an engine that was told to stop is waited for.
const GRACE: Duration = Duration::from_secs(20);

/// Why a run was ended from outside.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Interruption {
    /// The user left the console.
    Quit,
    /// We got this signal.
    Signal(u8),
    /// The time ran out.
    Timeout,
}

/// A handle on a run. It may be used before the run starts, and does nothing after it has ended.
#[derive(Clone, Default)]
pub struct Remote(Arc<Shared>);

#[derive(Default)]
struct Shared {
    link: OnceLock<UnixStream>,
    /// Keeps orders whole.
    sending: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    started: bool,
    wants_input: bool,
    interruption: Option<Interruption>,
}

impl Remote {
    /// Ends the run in good order. A second call, or one before the guest runs, does not wait for
    /// the engine.
    pub fn interrupt(&self, why: Interruption) {
        let mut state = self.state();
        let is_orderly = state.started && state.interruption.is_none();
        state.interruption.get_or_insert(why);
        drop(state);
        if !is_orderly {
            return self.hang_up();
        }
        let remote = self.clone();
        thread::spawn(move || {
            thread::sleep(GRACE);
            remote.hang_up();
        });
        self.send(&Order::Stop);
    }

    /// Asks where each vCPU is. The guest runs on.
    pub fn ask_for_stacks(&self) {
        self.send(&Order::Glance);
    }

    /// Stops sampling if it is on, and else starts it.
    pub fn toggle_sampling(&self) {
        self.send(&Order::Cue(Cue::Toggle));
    }

    /// Has [`Watcher::counters_wanted`](crate::Watcher::counters_wanted) called.
    pub fn ask_for_counters(&self) {
        self.send(&Order::Counters);
    }

    /// Blocks until the guest has taken the input that it was given.
    pub fn wait_until_input_is_wanted(&self) {
        let wanted = self.0.changed.wait_while(self.state(), |state| !state.wants_input);
        wanted.unwrap_or_else(PoisonError::into_inner).wants_input = false;
    }

    /// Gives input to the command, or else to the console. None at all is the end of input.
    pub fn input(&self, bytes: &[u8]) {
        self.send(&Order::Input(bytes.to_vec().into()));
    }

    pub(crate) fn connect(&self, link: UnixStream) {
        self.0.link.get_or_init(|| link);
        if self.interruption().is_some() {
            self.hang_up();
        }
    }

    pub(crate) fn set_started(&self) {
        self.state().started = true;
    }

    pub(crate) fn want_input(&self) {
        self.state().wants_input = true;
        self.0.changed.notify_all();
    }

    pub(crate) fn interruption(&self) -> Option<Interruption> {
        self.state().interruption
    }

    /// If the engine is gone, the supervisor finds out by reading.
    pub(crate) fn send(&self, order: &Order) {
        let _turn = self.0.sending.lock();
        let _ = self.0.link.get().map(|link| link::send(link, order));
    }

    pub(crate) fn hang_up(&self) {
        let _ = self.0.link.get().map(|link| link.shutdown(Shutdown::Both));
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
