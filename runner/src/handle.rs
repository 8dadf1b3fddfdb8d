//! Controls a run from other threads: the keyboard's, the signal handler's, the timeout's.

use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::thread;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex, MutexGuard};

use crate::link::window::WindowEvent;
use crate::link::{self, Order};
use crate::{Interruption, Outcome};

/// How long a guest that is shutting down may go without copying out data.
const SHUTDOWN_TIMEOUT: Duration = Duration::from_secs(30);
/// How long an interrupted engine gets to stop.
const ENGINE_STOP_TIMEOUT: Duration = Duration::from_secs(20);
/// How long the supervisor then gets to finish.
const SUPERVISOR_STOP_TIMEOUT: Duration = Duration::from_secs(5);
/// A timeout gives the guest at least this long to start, which may take an emulated host's boot.
pub(crate) const START_TIMEOUT: Duration = Duration::from_secs(60);
/// A second interruption within this time is ignored: a shell passes a hang-up on, and
/// timeout(1) signals both its child and its group.
const DEBOUNCE: Duration = Duration::from_secs(1);

/// A handle on a run. It may be used before the run starts, and does nothing after it has ended.
#[derive(Clone, Default)]
pub struct RunHandle(Arc<Shared>);

#[derive(Default)]
struct Shared {
    /// Keeps the orders of several threads from interleaving.
    sending: Mutex<()>,
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    /// From the start of the run to its end.
    link: Option<Arc<UnixStream>>,
    is_disconnected: bool,
    is_over: bool,
    started: bool,
    wants_input: bool,
    interruption: Option<Interruption>,
    interrupted_at: Option<Instant>,
    /// The order that asks the guest to save its work, if it may have any. It is sent once.
    shutdown_order: Option<Order>,
    /// When a guest that has been asked will be stopped.
    shutdown_deadline: Option<Instant>,
}

impl RunHandle {
    pub(crate) fn new(shutdown_order: Option<Order>) -> Self {
        let handle = Self::default();
        handle.state().shutdown_order = shutdown_order;
        handle
    }

    /// Ends the run cleanly: unless the time has run out, the guest first saves its work. A
    /// call before the guest runs, or the user's second one a second or more later, does not wait.
    pub fn interrupt(&self, why: Interruption) {
        let mut state = self.state();
        let is_first = state.interruption.is_none();
        state.interruption.get_or_insert(why);
        let is_late = state.interrupted_at.get_or_insert_with(Instant::now).elapsed() >= DEBOUNCE;
        let is_from_user = matches!(why, Interruption::Quit | Interruption::Signal(_));
        let is_immediate = is_late && is_from_user || !state.started;
        drop(state);
        if is_immediate {
            self.disconnect();
        } else if why == Interruption::Timeout {
            self.send(&Order::Tasks);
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
        state.shutdown_deadline = Some(Instant::now() + SHUTDOWN_TIMEOUT);
        drop(state);
        let handle = self.clone();
        thread::spawn(move || {
            let time_left =
                || handle.state().shutdown_deadline?.checked_duration_since(Instant::now());
            while let Some(time) = time_left() {
                thread::sleep(time);
            }
            handle.stop();
        });
        self.send(&order);
    }

    pub(crate) fn is_shutting_down(&self) -> bool {
        self.state().shutdown_deadline.is_some()
    }

    /// Restarts the shutdown timeout, because the guest has made progress.
    pub(crate) fn extend_shutdown(&self) {
        if let Some(deadline) = &mut self.state().shutdown_deadline {
            *deadline = Instant::now() + SHUTDOWN_TIMEOUT;
        }
    }

    /// Stops the machine. After an interruption, the wait for the engine is bounded.
    fn stop(&self) {
        if self.interruption().is_some() {
            let handle = self.clone();
            thread::spawn(move || {
                thread::sleep(ENGINE_STOP_TIMEOUT);
                handle.disconnect();
            });
        }
        self.send(&Order::Stop);
    }

    /// Asks where each vCPU is, and where a Linux's tasks wait. The guest runs on.
    pub fn ask_for_stacks(&self) {
        self.send(&Order::Backtrace);
        self.send(&Order::Tasks);
    }

    /// Stops sampling if it is on, and else starts it.
    pub fn toggle_sampling(&self) {
        self.send(&Order::Window(WindowEvent::Toggle));
    }

    /// Has the watcher get an [`Update::CountersWanted`](crate::Update::CountersWanted).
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
        let is_cut_off = |state: &State| state.is_disconnected && state.interruption.is_some();
        let mut state = self.wait_until(|state| state.is_over || is_cut_off(state));
        self.0.changed.wait_while_for(&mut state, |it| !it.is_over, SUPERVISOR_STOP_TIMEOUT);
        if state.is_over { None } else { state.interruption.map(Outcome::interrupted) }
    }

    /// Gives input to the command, or else to the console. An empty slice is the end of input.
    pub fn input(&self, bytes: &[u8]) {
        self.send(&Order::Input(bytes.to_vec().into()));
    }

    /// Sets the size of the command's terminal. Call it once the guest is booting.
    pub fn resize(&self, rows: u16, columns: u16) {
        self.send(&Order::Resize { rows, columns });
    }

    pub(crate) fn connect(&self, link: UnixStream) {
        self.state().link = Some(Arc::new(link));
        if self.interruption().is_some() {
            self.disconnect();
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
        let handle = self.clone();
        thread::spawn(move || {
            handle.0.changed.wait_while_for(&mut handle.state(), |it| !it.started, time_to_start);
            if handle.has_started() {
                thread::sleep(timeout);
            }
            handle.interrupt(Interruption::Timeout);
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
        let _sending = self.0.sending.lock();
        let link = self.state().link.clone();
        if let Some(link) = link {
            _ = link::send(&*link, order);
        }
    }

    pub(crate) fn disconnect(&self) {
        let mut state = self.state();
        if let Some(link) = state.link.take() {
            _ = link.shutdown(Shutdown::Both);
        }
        state.is_disconnected = true;
        self.0.changed.notify_all();
    }

    pub(crate) fn set_over(&self) {
        self.state().is_over = true;
        self.0.changed.notify_all();
    }

    fn wait_until(&self, condition: impl Fn(&State) -> bool) -> MutexGuard<'_, State> {
        let mut state = self.state();
        self.0.changed.wait_while(&mut state, |state| !condition(state));
        state
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.state.lock()
    }
}

#[cfg(test)]
mod tests {
    use std::io::Read;

    use super::*;

    #[test]
    fn a_timeout_hangs_up_on_an_engine_that_never_starts() {
        let (handle, (mut link, _silent)) = (RunHandle::default(), UnixStream::pair().unwrap());
        link.set_read_timeout(Some(Duration::from_secs(100))).unwrap();
        handle.connect(link.try_clone().unwrap());
        handle.set_timeout(Duration::from_secs(1000), Duration::from_millis(1));
        assert_eq!(link.read(&mut [0]).unwrap(), 0);
        assert_eq!(handle.interruption(), Some(Interruption::Timeout));
    }
}
