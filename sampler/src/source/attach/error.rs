//! Why a running VM cannot be sampled.

use std::io;

/// Why a running VM cannot be sampled. It displays as one line, with the cure if there is one.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each variant's message says what it is")]
pub enum AttachError {
    #[error("no KVM guest that you may see has the pid or name {0:?}; tprof-vmm attach lists them")]
    NoSuchVm(String),
    #[error("several guests are called {0:?}; give the pid of one")]
    Ambiguous(String),
    #[error("process {0} has no KVM vCPU; an emulator without KVM cannot be profiled")]
    NoVcpus(u32),
    #[error("process {0} has several VMs, or more than {max} vCPUs", max = u8::MAX)]
    TooManyVcpus(u32),
    #[error(
        "you may not read process {0}; run this with sudo, or for a VM of your own: \
         sudo sysctl kernel.yama.ptrace_scope=0"
    )]
    Forbidden(u32),
    #[error("the VM has ended")]
    Ended,
    #[error("no vCPU of the VM runs; if it is paused, resume it")]
    NotRunning,
    #[error("the VM's state seems to be encrypted, so it cannot be read")]
    Protected,
    #[error("cannot use BPF: {0}")]
    NoBpf(String),
    #[error("cannot use ptrace: {0}")]
    NoPtrace(String),
    #[error("{0}, and {1}")]
    Neither(Box<Self>, Box<Self>),
    #[error("{0} needs {1}")]
    Needs(String, &'static str),
    #[error(transparent)]
    Sampling(#[from] crate::Error),
    #[error("cannot {0}: {1}")]
    System(&'static str, io::Error),
}

impl AttachError {
    /// For `map_err`, where the process `pid` is being looked into.
    pub(super) fn of_process(pid: u32) -> impl Fn(io::Error) -> Self {
        const NO_SUCH_PROCESS: i32 = 3;
        move |cause| match (cause.kind(), cause.raw_os_error()) {
            (io::ErrorKind::PermissionDenied, _) => Self::Forbidden(pid),
            (io::ErrorKind::NotFound, _) | (_, Some(NO_SUCH_PROCESS)) => Self::Ended,
            _ => Self::System("look into the VMM's process", cause),
        }
    }
}
