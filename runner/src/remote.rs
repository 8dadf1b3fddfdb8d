//! Reaches a run from other threads: the keyboard's, the signal handler's, the timeout's.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::link::window::Cue;
use crate::link::{self, Order};
use crate::{Outcome, lock};

/// For how long a guest that is shutting down may send no file.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(30);
/// For how long an engine that was told to stop is waited for.
const GRACE: Duration = Duration::from_secs(20);
/// For how long after that the supervisor is.
const LAST_WORDS: Duration = Duration::from_secs(5);
/// A timeout gives the guest at least this long to start, which may take an emulated host's boot.
pub(crate) const TIME_TO_START: Duration = Duration::from_secs(60);
/// A second interruption within this time is the first one again: a shell passes a hang-up on, and
/// timeout(1) signals both its child and its group.
const ECHO: Duration = Duration::from_secs(1);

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
    /// The program that read the output has left, as `head` does.
    ClosedPipe,
}

/// A handle on a run. It may be used before the run starts, and does nothing after it has ended.
#[derive(Clone, Default)]
pub struct Remote(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Keeps orders whole.
    sending: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// From the start of the run to its end.
    link: Option<Arc<UnixStream>>,
    has_hung_up: bool,
    is_over: bool,
    started: bool,
    wants_input: bool,
    interruption: Option<Interruption>,
    interrupted_at: Option<Instant>,
    /// What asks the guest to save its work, if it may have any. It is sent once.
    shutdown_order: Option<Order>,
    /// When a guest that has been asked will be stopped.
    shutdown_deadline: Option<Instant>,
}

impl Remote {
    pub(crate) fn new(shutdown_order: Option<Order>) -> Self {
        let remote = Self::default();
        remote.state().shutdown_order = shutdown_order;
        remote
    }

    /// Ends the run in good order: unless the time has run out, the guest first saves its work. A
    /// call before the guest runs, or the user's second one a second or more later, does not wait.
    pub fn interrupt(&self, why: Interruption) {
        let mut state = self.state();
        let is_first = state.interruption.is_none();
        state.interruption.get_or_insert(why);
        let is_late = state.interrupted_at.get_or_insert_with(Instant::now).elapsed() >= ECHO;
        let is_users = matches!(why, Interruption::Quit | Interruption::Signal(_));
        let is_hasty = is_late && is_users || !state.started;
        drop(state);
        if is_hasty {
            self.hang_up();
        } else if why == Interruption::Timeout {
            self.stop();
        } else if is_first {
            self.shut_down();
        }
    }

    /// Has the guest save its work, and stops it if it has none or takes too long.
    pub(crate) fn shut_down(&self) {
        let mut state = self.state();
        if state.shutdown_deadline.is_some_and(|it| it > Instant::now()) {
            return;
        }
        let Some(order) = state.shutdown_order.take() else {
            drop(state);
            return self.stop();
        };
        state.shutdown_deadline = Some(Instant::now() + SHUTDOWN_PATIENCE);
        drop(state);
        let remote = self.clone();
        thread::spawn(move || {
            let time_left =
                || remote.state().shutdown_deadline?.checked_duration_since(Instant::now());
            while let Some(time) = time_left() {
                thread::sleep(time);
            }
            remote.stop();
        });
        self.send(&order);
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.state().shutdown_deadline.is_some()
    }

    /// The guest has made progress.
    pub(crate) fn extend_shutdown(&self) {
        if let Some(deadline) = &mut self.state().shutdown_deadline {
            *deadline = Instant::now() + SHUTDOWN_PATIENCE;
        }
    }

    /// Stops the machine. After an interruption, the engine is not waited for without end.
    fn stop(&self) {
        if self.interruption().is_some() {
            let remote = self.clone();
            thread::spawn(move || {
                thread::sleep(GRACE);
                remote.hang_up();
            });
        }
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

    /// Blocks until the guest has taken the input that it was given. False once the run is over.
    pub fn wait_until_input_is_wanted(&self) -> bool {
        let mut state = self.wait_until(|state| state.wants_input || state.is_over);
        std::mem::take(&mut state.wants_input) && !state.is_over
    }

    /// Whether [`Run::execute`](crate::Run::execute) has done its work.
    pub fn is_over(&self) -> bool {
        self.state().is_over
    }

    /// Blocks until the run is over. If it is interrupted and then cannot end, because nobody reads
    /// what it is writing, this gives up and returns the outcome that it would have had.
    pub fn wait_until_over(&self) -> Option<Outcome> {
        let is_cut_off = |state: &State| state.has_hung_up && state.interruption.is_some();
        let state = self.wait_until(|state| state.is_over || is_cut_off(state));
        let waited = self.0.changed.wait_timeout_while(state, LAST_WORDS, |state| !state.is_over);
        let (state, _) = waited.unwrap_or_else(PoisonError::into_inner);
        state.interruption.filter(|_| !state.is_over).map(Outcome::interrupted)
    }

    /// Gives input to the command, or else to the console. None at all is the end of input.
    pub fn input(&self, bytes: &[u8]) {
        self.send(&Order::Input(bytes.to_vec().into()));
    }

    pub(crate) fn connect(&self, link: UnixStream) {
        self.state().link = Some(Arc::new(link));
        if self.interruption().is_some() {
            self.hang_up();
        }
    }

    pub(crate) fn set_started(&self) {
        self.state().started = true;
        self.0.changed.notify_all();
    }

    pub(crate) fn has_started(&self) -> bool {
        self.state().started
    }

    /// Ends the run `timeout` after the guest has started, or if it has not within `time_to_start`.
    pub(crate) fn set_timeout(&self, timeout: Duration, time_to_start: Duration) {
        let remote = self.clone();
        thread::spawn(move || {
            let changed = &remote.0.changed;
            drop(changed.wait_timeout_while(remote.state(), time_to_start, |it| !it.started));
            if remote.has_started() {
                thread::sleep(timeout);
            }
            remote.interrupt(Interruption::Timeout);
        });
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
        let _turn = lock(&self.0.sending);
        let link = self.state().link.clone();
        let _ = link.map(|link| link::send(&*link, order));
    }

    pub(crate) fn hang_up(&self) {
        let mut state = self.state();
        let _ = state.link.take().map(|link| link.shutdown(Shutdown::Both));
        state.has_hung_up = true;
        self.0.changed.notify_all();
    }

    pub(crate) fn set_over(&self) {
        self.state().is_over = true;
        self.0.changed.notify_all();
    }

    fn wait_until(&self, is_so: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let waited = self.0.changed.wait_while(self.state(), |state| !is_so(state));
        waited.unwrap_or_else(PoisonError::into_inner)
    }

    fn state(&self) -> MutexGuard<'_, State> {
        lock(&self.0.state)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_timeout_hangs_up_on_an_engine_that_never_starts() {
        let (remote, (mut link, _silent)) = (Remote::default(), UnixStream::pair().unwrap());
        link.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
        remote.connect(link.try_clone().unwrap());
        remote.set_timeout(Duration::from_secs(1000), Duration::from_millis(1));
        assert_eq!(link.read(&mut [0]).unwrap(), 0);
        assert_eq!(remote.interruption(), Some(Interruption::Timeout));
    }
}
