//! One run of the function that `--within` names, from its entry to its return.
//!
//! The run is over when the stack pointer rises past its return address. So recursion and tail
//! calls stay inside, and a `longjmp` leaves. A handler may have a stack anywhere, so nothing ends
//! the run until the handler has returned.
//!
//! A Linux task that loses its vCPU keeps its run. That is held in [`SuspendedScopes`] until
//! the task is switched in again, on any vCPU.

use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use tprof_machine::Flow;

use super::has_left;

const MAX_SUSPENDED: usize = 1024;
const VACANT: u64 = 0;

/// Tells Linux's tasks apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct TaskKey(u64);

impl TaskKey {
    /// Every CPU's idle task has the id 0, and stays on that CPU.
    pub(super) fn new(tid: u32, cpu: u8) -> Self {
        Self(if tid == 0 { 1 << 32 | u64::from(cpu) } else { tid.into() })
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Scope {
    /// Where the function's return address is.
    return_slot: u64,
    /// The handlers that have begun inside it, and not yet returned.
    traps: u64,
    /// Whose run it is, if tasks can be followed.
    pub(super) task: Option<TaskKey>,
}

impl Scope {
    pub(super) fn new(return_slot: u64, task: Option<TaskKey>) -> Self {
        Self { return_slot, traps: 0, task }
    }

    pub(super) fn trap(&mut self) {
        self.traps += 1;
    }

    /// Follows an instruction, given the stack pointer before and after it. False if it was the
    /// last.
    pub(super) fn follow(&mut self, flow: Flow, before: u64, after: u64) -> bool {
        match (flow, self.traps) {
            (Flow::Enter, _) => self.trap(),
            (Flow::Leave, 1..) => self.traps -= 1,
            // The function is itself a handler, unless this pops a frame that it has made.
            (Flow::Leave, 0) => return before < self.return_slot,
            (Flow::Return | Flow::Jump, 0) => return !has_left(self.return_slot, after),
            _ => {}
        }
        true
    }
}

#[derive(Default)]
struct Slot {
    task: AtomicU64,
    return_slot: AtomicU64,
    traps: AtomicU64,
}

/// The runs whose tasks are on no vCPU. A task is switched in only after it has been switched out,
/// so no slot is read while it is being written.
pub(crate) struct SuspendedScopes(Vec<Slot>);

impl SuspendedScopes {
    pub(crate) fn new() -> Self {
        Self(std::iter::repeat_with(Slot::default).take(MAX_SUSPENDED).collect())
    }

    /// `None` if there is no room.
    pub(super) fn put(&self, scope: Scope) -> Option<()> {
        let TaskKey(key) = scope.task?;
        let claim =
            |entry: &&Slot| entry.task.compare_exchange(VACANT, key, SeqCst, SeqCst).is_ok();
        let entry = self.0.iter().find(claim)?;
        entry.return_slot.store(scope.return_slot, SeqCst);
        entry.traps.store(scope.traps, SeqCst);
        Some(())
    }

    pub(super) fn take(&self, task: TaskKey) -> Option<Scope> {
        let entry = self.0.iter().find(|entry| entry.task.load(SeqCst) == task.0)?;
        let (return_slot, traps) = (entry.return_slot.load(SeqCst), entry.traps.load(SeqCst));
        entry.task.store(VACANT, SeqCst);
        Some(Scope { return_slot, traps, task: Some(task) })
    }

    /// Forgets them all: they may return while nobody is watching.
    pub(crate) fn clear(&self) {
        for entry in &self.0 {
            entry.task.store(VACANT, SeqCst);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_its_own_return_ends_a_run() {
        let mut scope = Scope::new(0x9000, None);
        assert!(scope.follow(Flow::Return, 0x8fe0, 0x8fe8), "from a recursive call");
        assert!(scope.follow(Flow::Jump, 0x9000, 0x9000), "a tail call");
        scope.trap();
        assert!(scope.follow(Flow::Return, 0x9800, 0x9808), "on a handler's stack");
        assert!(scope.follow(Flow::Leave, 0x9808, 0x9000));
        assert!(!scope.follow(Flow::Return, 0x9000, 0x9008));
    }

    #[test]
    fn a_suspended_scope_resumes_once_on_any_vcpu_but_an_idle_task_on_its_own() {
        let suspended = SuspendedScopes::new();
        let [task, idle] = [7, 0].map(|tid| Scope::new(0x9000, Some(TaskKey::new(tid, 0))));
        assert!(suspended.put(task).and(suspended.put(idle)).is_some());
        let mut woken = [(7, 1), (7, 1), (0, 1), (0, 0)].into_iter();
        for expected in [Some(task), None, None, Some(idle)] {
            let (tid, cpu) = woken.next().unwrap();
            assert_eq!(suspended.take(TaskKey::new(tid, cpu)), expected);
        }
    }
}
