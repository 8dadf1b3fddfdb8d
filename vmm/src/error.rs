//! Why a machine could not be built or run. A guest's own failure is a [`Stop`](crate::Stop).

use std::io;

use tprof_introspect::memory::VirtAddr;

/// A failure of the VMM or its host.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// `/dev/kvm` is missing or closed to us.
    #[error("cannot open /dev/kvm: {0}")]
    NoKvm(io::Error),
    /// KVM is too old.
    #[error("this KVM lacks {0}; use --accel emulated")]
    Lacks(&'static str),
    /// A system call failed.
    #[error("cannot {0}: {1}")]
    Host(&'static str, io::Error),
    /// The guest's RAM could not be mapped.
    #[error("cannot reserve {} MiB for the guest ({cause}); lower --memory", bytes >> 20)]
    NoMemory {
        /// The size asked for.
        bytes: u64,
        /// The host's answer.
        cause: String,
    },
    /// The kernel, its initrd or its command line cannot be laid out in RAM.
    #[error("cannot load the kernel: {0}")]
    Load(String),
    /// This host cannot give the guest the PMU that was asked for.
    #[error("cannot give the guest this PMU: {0}")]
    Pmu(String),
    /// The guest's functions cannot be watched.
    #[error("cannot probe the guest: {0}")]
    Probes(String),
    /// The guest does something that this host cannot count exactly.
    #[error("cannot single-step the guest at {0}: {1}")]
    Step(VirtAddr, String),
    /// A seccomp filter could not be applied.
    #[error("cannot apply a seccomp filter: {0}; --no-seccomp runs without")]
    NoSeccomp(io::Error),
    /// A thread made a system call that its filter forbids. The call had no effect.
    #[error(
        "thread {thread} made the forbidden system call {call}; if you trust the guest, report \
         this and use --no-seccomp"
    )]
    Forbidden {
        /// The thread's name.
        thread: String,
        /// The call's name, and for an ioctl its request.
        call: String,
    },
}

/// Says what a failed system call was for.
pub(crate) trait Doing<T> {
    fn doing(self, what: &'static str) -> Result<T, Error>;
}

impl<T, E: Into<io::Error>> Doing<T> for Result<T, E> {
    fn doing(self, what: &'static str) -> Result<T, Error> {
        self.map_err(|cause| Error::Host(what, cause.into()))
    }
}
