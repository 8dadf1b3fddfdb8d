//! Whose instructions these are: the command's own, an interrupt's, or another task's.
//!
//! When the timer ticks and what else runs depend on the host, so they are counted apart. An
//! interrupt lasts until its handler has returned. The task may lose its vCPU before that, and then
//! the rest belongs to the interrupt wherever the task runs again.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tprof_introspect::os::Task;
use tprof_profile::Apart;

/// Of two tasks whose ids are a multiple of this apart, only the one that ran last is remembered.
const SLOTS: usize = 1 << 15;
/// Linux's handler finishes a return thunk that it has interrupted, which raises the stack pointer.
/// A nested interrupt's is lower than that by at least the saved registers.
const MAX_RISE: u64 = 64;
const INIT: u32 = 1;

/// What is known of a task.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
struct TaskState {
    tid: u32,
    /// Whether it is a process other than init. One that exits stays so after its memory is gone.
    is_commands: bool,
    /// While it serves an interrupt, the stack pointer of the code that was interrupted.
    interrupted_sp: Option<u64>,
}

/// The tasks that are on no vCPU. A task is switched in only after it has been switched out, so its
/// slot is not read while it is being written.
pub(crate) struct SwitchedOutTasks(Vec<[AtomicU64; 2]>);

impl SwitchedOutTasks {
    pub(crate) fn new(is_used: bool) -> Self {
        let slots = if is_used { SLOTS } else { 0 };
        Self(std::iter::repeat_with(Default::default).take(slots).collect())
    }

    /// Their handlers may return while nobody is watching.
    pub(crate) fn forget_interrupts(&self) {
        for [_, sp] in &self.0 {
            sp.store(0, SeqCst);
        }
    }

    fn slot(&self, tid: u32) -> Option<&[AtomicU64; 2]> {
        // Each vCPU has an idle task with the id 0.
        if tid == 0 { None } else { self.0.get(tid as usize % SLOTS) }
    }

    fn put(&self, task: TaskState) {
        if let Some([owner, sp]) = self.slot(task.tid) {
            sp.store(task.interrupted_sp.unwrap_or(0), SeqCst);
            owner.store(u64::from(task.tid) << 1 | u64::from(task.is_commands), SeqCst);
        }
    }

    fn take(&self, tid: u32) -> TaskState {
        let unknown = TaskState { tid, ..TaskState::default() };
        let Some([owner, sp]) = self.slot(tid) else { return unknown };
        match owner.load(SeqCst) {
            owner if owner >> 1 != u64::from(tid) => unknown,
            owner => {
                let interrupted_sp = Some(sp.swap(0, SeqCst)).filter(|&sp| sp != 0);
                TaskState { tid, is_commands: owner & 1 != 0, interrupted_sp }
            }
        }
    }
}

pub(super) struct Attribution<'a> {
    /// The kinds that have events of their own.
    kinds: &'a [Apart],
    switched_out: &'a SwitchedOutTasks,
    /// `None` until the running task is known.
    task: Option<TaskState>,
}

impl<'a> Attribution<'a> {
    pub(super) fn new(kinds: &'a [Apart], switched_out: &'a SwitchedOutTasks) -> Self {
        Self { kinds, switched_out, task: None }
    }

    /// `None` for the command's own. Until the kernel has tasks, it has not begun.
    pub(super) fn apart(&self) -> Option<Apart> {
        let kind = match self.task.unwrap_or_default() {
            TaskState { interrupted_sp: Some(_), .. } => Apart::Interrupts,
            TaskState { is_commands: false, .. } => Apart::OtherTasks,
            _ => return None,
        };
        self.kinds.contains(&kind).then_some(kind)
    }

    /// `task` is running.
    pub(super) fn follow(&mut self, task: &Task) {
        if self.task.is_some_and(|it| it.tid != task.tid) {
            self.switch_out();
        }
        let state = self.task.get_or_insert_with(|| self.switched_out.take(task.tid));
        state.is_commands |= task.pid > INIT && task.mm.is_some();
    }

    /// The task has lost its vCPU.
    pub(super) fn switch_out(&mut self) {
        if let Some(task) = self.task.take() {
            self.switched_out.put(task);
        }
    }

    /// What the task does from now on is not seen.
    pub(super) fn forget(&mut self) {
        self.task = None;
    }

    /// An interrupt has come to code with this stack pointer.
    pub(super) fn interrupt(&mut self, sp: u64) {
        if let Some(task) = &mut self.task {
            task.interrupted_sp.get_or_insert(sp.max(1));
        }
    }

    /// A handler has returned. If it has set a signal up, a user's stack pointer has moved.
    pub(super) fn resume(&mut self, sp: u64, is_user: bool) {
        if let Some(task) = &mut self.task {
            task.interrupted_sp.take_if(|it| is_user || sp.wrapping_sub(*it) <= MAX_RISE);
        }
    }
}

#[cfg(test)]
mod tests {
    use tprof_introspect::memory::VirtAddr;

    use super::*;

    fn task(id: u32, has_memory: bool) -> Task {
        let mm = has_memory.then_some(VirtAddr(0x1000));
        Task { address: VirtAddr(0), pid: id, tid: id, comm: [0; _], mm }
    }

    #[test]
    fn a_task_that_is_preempted_ends_its_interrupt_on_another_vcpu() {
        let switched_out = SwitchedOutTasks::new(true);
        let [mut first, mut second] =
            [(); 2].map(|()| Attribution::new(&Apart::ALL, &switched_out));
        first.follow(&task(70, true));
        assert_eq!(first.apart(), None);
        first.interrupt(0x9000);
        first.follow(&task(12, false));
        assert_eq!(first.apart(), Some(Apart::OtherTasks));

        second.follow(&task(70, true));
        second.interrupt(0x8000);
        second.resume(0x8000, false);
        assert_eq!(second.apart(), Some(Apart::Interrupts));
        second.resume(0x9008, false);
        assert_eq!(second.apart(), None);
    }

    #[test]
    fn init_is_another_task_and_a_process_that_exits_is_not() {
        let switched_out = SwitchedOutTasks::new(true);
        let mut attribution = Attribution::new(&Apart::ALL, &switched_out);
        let aparts = [task(70, true), task(1, true), task(70, false), task(0, false)].map(|it| {
            attribution.follow(&it);
            attribution.apart()
        });
        assert_eq!(aparts, [None, Some(Apart::OtherTasks), None, Some(Apart::OtherTasks)]);
    }
}
