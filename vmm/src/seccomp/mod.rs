//! Confinement: the system calls that each thread keeps once the guest runs.
//!
//! A guest that took a thread over would have that thread's system calls, and all of the process's
//! memory, through which it can reach the other threads. So there are two layers: a short list for
//! each of a machine's threads, and a longer one for the whole process. Filters stack, are
//! inherited and cannot be lifted (seccomp(2)). The process's must come first, because Linux will
//! not put one filter on threads whose filters already differ.
//!
//! A forbidden call is not made. It fails with `EPERM` and is remembered, and the machine then
//! stops with [`Error::Forbidden`]. Exiting at once would lose the samples and leave the
//! terminal raw, and would not hinder an attacker, who can read the lists.

mod lists;
mod program;
mod requests;
#[cfg(test)]
mod tests;

use std::io;
use std::sync::OnceLock;

use syscalls::Sysno;
use tprof_sys::monotonic_ns;

use crate::Error;
use crate::error::Doing;
use crate::sys::sigsys::{self, Violation};

/// What a thread, or the process, has left to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Filter {
    /// A thread that computes, waits, and reads and writes descriptors that are open.
    Worker,
    /// One that also uses a [`Handle`](crate::Handle), or runs a machine's event loop.
    Devices,
    /// One that serves a disk's requests.
    Disk,
    /// A vCPU's thread.
    Vcpu {
        /// Whether it may open perf events on itself, as an emulated PMU does when the guest asks.
        opens_counters: bool,
    },
    /// Every thread of the process. It may still run a machine, and use files and the terminal.
    Process {
        /// The one other process that it may send signals to.
        child: Option<u32>,
        /// Whether it has yet to attach BPF programs to its own vCPUs.
        loads_bpf: bool,
    },
    /// The thread that has attached them, and those that it starts. It is [`Self::Attached`] for
    /// these alone.
    BpfReader,
    /// Every thread of a process that samples another's VM, often as root. It may read files and
    /// use the terminal, but writes only to what it has open.
    Attached {
        /// The only threads that it may trace.
        threads: &'static [u32],
    },
    /// Every thread of a process that has more runs to prepare, all on the machine's own KVM.
    Repeater,
    /// Every thread of a process that has yet to start programs, and those programs. They lose only
    /// the network, other processes' memory and the calls that administer the host.
    Launcher,
}

impl Filter {
    /// Confines the calling thread, or the process, for good. This takes over `SIGSYS`.
    pub fn apply(self) -> Result<(), Error> {
        // Filters add up to a limit, and no thread of an earlier run may be in the way.
        static IS_CONFINED: OnceLock<()> = OnceLock::new();
        let is_for_many_runs = matches!(self, Self::Repeater | Self::Launcher);
        if is_for_many_runs && IS_CONFINED.set(()).is_err() {
            return Ok(());
        }
        sigsys::install().doing("install signal handlers")?;
        // rustix's first look at a clock finds the vDSO, by a `prctl` or in /proc.
        monotonic_ns();
        let program = program::compile(lists::of(self)).map_err(io::Error::other);
        let install = match self {
            Self::Process { .. } | Self::Attached { .. } | Self::Repeater | Self::Launcher => {
                seccompiler::apply_filter_all_threads
            }
            _ => seccompiler::apply_filter,
        };
        program.and_then(|it| install(&it).map_err(io::Error::other)).map_err(Error::NoSeccomp)
    }
}

/// Says why no [`Filter`] can be applied here, if none can.
pub fn check_seccomp() -> Result<(), Error> {
    sigsys::probe().map_err(Error::NoSeccomp)
}

/// Fails if a thread of this process has ever made a call that its [`Filter`] forbids.
pub fn check_violations() -> Result<(), Error> {
    let Some(violation) = sigsys::first() else { return Ok(()) };
    Err(Error::Forbidden { thread: violation.thread(), call: describe(violation) })
}

fn describe(&Violation { number, second_argument, .. }: &Violation) -> String {
    match usize::try_from(number).ok().and_then(Sysno::new) {
        Some(Sysno::ioctl) => format!("ioctl {:#x}", second_argument & u64::from(u32::MAX)),
        Some(call) => call.name().to_owned(),
        None => format!("number {number}"),
    }
}
