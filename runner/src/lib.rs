//! Carries one tprof-vmm run from its options to its outcome.
//!
//! A run has two halves, joined by one byte stream. The *supervisor* reads and writes every file
//! and looks up every name. The [`engine`] is the machine and its sampler, and touches no file.
//! With the machine's own KVM the engine is a thread; otherwise it is this same program on the
//! emulated host, which is ten times slower, so the engine does as little as possible. For an Arm
//! guest on an x86 machine it is an aarch64 build, so the supervisor takes the architecture from
//! the guest and never from its own.

mod arm_build;
mod attach;
mod backtrace;
mod confinement;
pub mod debuginfod;
pub mod engine;
mod error;
mod handle;
mod host;
mod image;
mod lines;
mod link;
mod options;
mod outcome;
mod plan;
mod pmu_journal;
mod recorder;
mod run;
mod sink;
pub mod status;
mod supervisor;
mod verdict;
mod watcher;

pub use arm_build::{ArmBuildError, find_arm_build};
pub use attach::{AttachOptions, Attachment};
pub use backtrace::{TaskBacktrace, VcpuBacktrace, WaitingTasks};
pub use confinement::Confinement;
pub use error::Error;
pub use handle::RunHandle;
pub use host::why_not_kvm;
pub use link::Stream;
pub use options::{
    Accel, BootModule, DiskFile, LogTarget, Options, Pattern, Recording, Strictness, When,
};
pub use outcome::{Interruption, Outcome};
pub use run::Run;
pub use tprof_introspect::image::Boot;
pub use tprof_introspect::os::OsKind;
pub use tprof_machine::Transport;
pub use watcher::{Stage, Update, Watcher};

/// The most RAM that a guest may have.
pub const MAX_MEMORY: u64 = 512 << 30;
