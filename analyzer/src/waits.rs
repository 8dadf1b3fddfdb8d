//! What the stack of a thread that is not running says: its state, where it waits, and for what.
//!
//! Every such stack ends in the scheduler, and most pass through a lock or a like primitive on the
//! way. So the function that waits is the innermost one that is neither.

use std::iter::successors;

use tprof_profile::{Mode, WAIT_STATES};

use crate::Profile;
use crate::buckets::Bucket;
use crate::names::{Function, ResolvedFrame};

/// The state of any other sample.
pub const RUNNING: &str = "running";
const RUNNABLE: &str = "runnable";

/// A kind of wait, and how the names of its functions begin, without their leading underscores. A
/// pattern that ends in a dot is a whole name.
type Kind = (Option<&'static str>, &'static [&'static str]);

/// The kernel's functions that wait for their caller. The outermost one that has a kind gives it.
#[rustfmt::skip]
const PRIMITIVES: &[Kind] = &[
    (Some("I/O"), &["io_schedule", "blk_io_schedule", "blk_wait_io", "bit_wait_io", "wait_on_buffer",
        "lock_buffer", "submit_bio_wait", "wait_for_completion_io"]),
    (Some("mutex"), &["mutex_lock", "ww_mutex_", "rt_mutex_", "rt_spin_lock", "rtlock_"]),
    (Some("rwsem"), &["rwsem_", "down_read", "down_write", "percpu_rwsem_", "percpu_down_", "rwbase_"]),
    (Some("semaphore"), &["down.", "down_common", "down_interruptible", "down_killable", "down_timeout"]),
    (Some("futex"), &["futex_", "do_futex"]),
    (Some("page"), &["folio_wait_", "folio_lock", "lock_page", "wait_on_page_", "migration_entry_wait"]),
    (Some("sleep"), &["do_nanosleep", "hrtimer_nanosleep", "common_nsleep", "msleep", "usleep_range"]),
    (Some("completion"), &["wait_for_completion"]),
    // The scheduler.
    (None, &["schedule.", "schedule_timeout", "schedule_hrtimeout", "schedule_preempt",
        "schedule_rtlock", "poll_schedule_timeout", "preempt_schedule", "arm64_preempt_schedule", "cond_resched", "switch_to",
        "do_sched_yield", "wait_for_common", "do_wait_for_common", "wait_woken", "wait_on_bit",
        "out_of_line_wait_on_bit", "bit_wait"]),
    // The ways into the kernel, which are all that lies between a primitive and a program.
    (None, &["entry_SYSCALL", "do_syscall_", "x64_sys_", "arm64_sys_", "do_sys_futex", "se_sys_",
        "invoke_syscall", "do_el0_", "el0_", "el0t_", "el1_", "el1h_", "asm_", "sysvec_",
        "common_interrupt", "irqentry_", "raw_irqentry_", "exit_to_user_mode", "do_notify_resume",
        "arm64_exit_to_user_mode", "syscall_exit_to_user_mode", "do_restart_poll", "restart_syscall"]),
];

/// Functions that wait for themselves, or whose callees do. The innermost gives the kind, if no
/// primitive has.
#[rustfmt::skip]
const WAITERS: &[Kind] = &[
    (Some("pipe"), &["pipe_read", "pipe_write", "pipe_wait", "anon_pipe_", "fifo_"]),
    (Some("I/O"), &["jbd2_log_wait_commit", "xlog_wait", "xlog_force", "xfs_log_force",
        "wb_wait_for_completion", "inode_dio_wait", "read_events", "io_cqring_wait"]),
    (Some("poll"), &["do_poll", "do_sys_poll", "do_select", "core_sys_select", "ep_poll", "do_epoll_wait"]),
    (Some("socket"), &["sock_", "sk_wait_", "sk_stream_wait_", "unix_", "inet_", "skb_wait_"]),
    (Some("child"), &["do_wait.", "kernel_wait"]),
    (Some("terminal"), &["n_tty_"]),
    (Some("signal"), &["do_signal_stop", "ptrace_stop", "sigsuspend", "do_sigtimedwait", "do_sys_pause"]),
];

/// A program's functions that wait for their caller, besides all that the C library has.
#[rustfmt::skip]
const USER_PRIMITIVES: &[&str] = &[
    "pthread_", "lll_", "futex", "sem_wait", "new_sem_wait", "syscall", "internal_syscall", "GI_",
    "clock_nanosleep", "nanosleep", "usleep.", "sleep.", "std::sys::", "std::sync::",
    "std::thread::sleep", "runtime.futex",
];
const C_LIBRARIES: &[&str] = &["libc.so", "libc-", "libpthread", "ld-musl"];

/// What a sample of `off-cpu` waits for.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Wait {
    /// `sleeping`, `uninterruptible` or `runnable`.
    pub state: &'static str,
    /// Such as `mutex`. It is `cpu` for a runnable thread.
    pub kind: &'static str,
    /// The frame of the function that waits. If the stack has none, it is the outermost.
    pub frame: usize,
}

impl Profile {
    /// `None` unless `bucket` is of `off-cpu`.
    pub(crate) fn wait(&self, bucket: Bucket) -> Option<Wait> {
        if self.off_cpu != Some(bucket.event as usize) {
            return None;
        }
        let stacks = successors(Some(bucket.stack), |&it| self.stacks[it as usize].caller);
        let mut frames = stacks.map(|it| self.stacks[it as usize].frame as usize);
        let mut frame = frames.next()?;
        let label = self.place(frame).function;
        let state = WAIT_STATES.into_iter().find(|&it| label == Function::Label(it))?;
        let state = state.trim_matches(['[', ']']);

        let mut kind = None;
        for next in frames.by_ref() {
            frame = next;
            let Some(own_kind) = primitive(self.place(frame)) else { break };
            kind = own_kind.or(kind);
        }
        let places = [frame].into_iter().chain(frames).map(|it| self.place(it));
        let mut in_kernel = places.take_while(|it| it.mode == Mode::Kernel);
        let kind = kind.or_else(|| in_kernel.find_map(|it| look_up(WAITERS, it.function)?));
        Some(Wait {
            state,
            kind: if state == RUNNABLE { "cpu" } else { kind.unwrap_or("other") },
            frame,
        })
    }

    /// The frame that has `bucket`'s samples as its own: the one that was interrupted, or that waits.
    pub(crate) fn own_frame(&self, bucket: Bucket) -> usize {
        self.wait(bucket).map_or_else(|| self.leaf(bucket), |wait| wait.frame)
    }
}

/// `Some` if the code at `place` waits for its caller, with the kind of wait if it tells that.
fn primitive(place: ResolvedFrame<'_>) -> Option<Option<&'static str>> {
    if place.mode == Mode::Kernel {
        return look_up(PRIMITIVES, place.function);
    }
    let file = place.object.map_or("", |it| it.short());
    let is_in_library = C_LIBRARIES.iter().any(|it| file.starts_with(it));
    (is_in_library || matches(USER_PRIMITIVES, place.function)).then_some(None)
}

fn look_up(kinds: &[Kind], function: Function<'_>) -> Option<Option<&'static str>> {
    kinds.iter().find(|(_, patterns)| matches(patterns, function)).map(|(kind, _)| *kind)
}

fn matches(patterns: &[&str], function: Function<'_>) -> bool {
    let name = function.name().trim_start_matches('_');
    patterns.iter().any(|it| name.starts_with(it) || it.strip_suffix('.') == Some(name))
}
