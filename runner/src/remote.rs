//! Reaches a run from other threads: the keyboard's, the signal handler's, the timeout's.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::{Duration, Instant};

use crate::link::{self, Order};
use crate::window::Cue;
use crate::{Outcome, lock};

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
}

impl Remote {
    /// Ends the run in good order. A call before the guest runs, or another one a second or more
    /// later, does not wait for the engine.
    pub fn interrupt(&self, why: Interruption) {
        let mut state = self.state();
        let is_first = state.interruption.is_none();
        state.interruption.get_or_insert(why);
        let is_insistent = state.interrupted_at.get_or_insert_with(Instant::now).elapsed() >= ECHO;
        let is_hasty = is_insistent || !state.started;
        drop(state);
        if is_hasty {
            return self.hang_up();
        } else if !is_first {
            return;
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
