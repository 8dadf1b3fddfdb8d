//! The threads whose stacks may explain a hang.

use serde::{Deserialize, Serialize};
use tprof_introspect::os::linux::{WaitState, Waiting};

use super::backtrace::Builder;
use super::{Backtrace, Capturer, Guest, GuestMemory, Vcpu};

/// The most threads whose stacks are walked, and the most different stacks that are kept.
const MAX_WALKED: usize = 8192;
const MAX_STACKS: usize = 32;

/// Some of a Linux's threads that are not running.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TaskList {
    /// The uninterruptible ones come first.
    pub tasks: Vec<WaitingTask>,
    /// How many more there are.
    pub left_out: usize,
}

/// A thread that is not running.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct WaitingTask {
    /// Why not.
    pub state: WaitState,
    /// Its name and stack.
    pub backtrace: Backtrace,
    /// How many more threads of its name are in the same state and place.
    pub alike: usize,
}

impl TaskList {
    /// Every uninterruptible thread, and with `has_command` all that are neither the kernel's nor
    /// init's. `None` if `cpu` gives no way to list them.
    pub fn of(guest: &Guest, cpu: &mut impl Vcpu, has_command: bool) -> Option<Self> {
        let mut capturer = Capturer::new(guest, true);
        let (ram, paging) = (cpu.guest_memory(), capturer.lasting_tables(cpu)?);
        let (threads, memory, mut addresses) = (guest.threads()?, ram.through(paging), Vec::new());
        threads.list(&memory, &mut addresses);
        let is_stuck = |it: &Waiting| it.state == WaitState::Uninterruptible;
        let is_commands = |it: &Waiting| has_command && !it.is_kernel_thread && !it.is_init();
        let all = addresses.into_iter().filter_map(|it| threads.waiting(&memory, it));
        let mut wanted: Vec<_> = all.filter(|it| is_stuck(it) || is_commands(it)).collect();
        wanted.sort_by_key(|it| !is_stuck(it));

        let (mut builder, mut list) = (Builder::new(guest), Self::default());
        for thread in wanted.iter().take(MAX_WALKED) {
            capturer.capture_waiting((&ram, paging), thread, &mut builder);
            let mut backtrace = std::mem::take(&mut builder.backtrace);
            if !threads.has_stood_still(&memory, thread) {
                (backtrace.frames, backtrace.is_cut) = (Vec::new(), true);
            }
            list.add(WaitingTask { state: thread.state, backtrace, alike: 0 });
        }
        list.left_out = wanted.len() - list.tasks.iter().map(|it| 1 + it.alike).sum::<usize>();
        Some(list)
    }

    fn add(&mut self, task: WaitingTask) {
        if let Some(known) = self.tasks.iter_mut().find(|it| it.is_like(&task)) {
            known.alike += 1;
        } else if self.tasks.len() < MAX_STACKS {
            self.tasks.push(task);
        }
    }
}

impl WaitingTask {
    fn is_like(&self, other: &Self) -> bool {
        let both = [&self.backtrace, &other.backtrace];
        let [name, other_name] = both.map(|it| it.task.as_ref().map(|(name, _)| name));
        let [places, others] = both.map(|it| it.frames.iter().map(|frame| frame.lookup_address));
        self.state == other.state && name == other_name && places.eq(others)
    }
}
