//! Carries one tprof-vmm run from its options to its outcome.
//!
//! A run has two halves, joined by one byte stream. The *supervisor* reads and writes every file
//! and looks up every name. The [`engine`] is the machine and its sampler, and touches no file.
//! With the machine's own KVM the engine is a thread; otherwise it is this same program on the
//! emulated host, where all work is ten times slower and so as little as possible is done. For an
//! Arm guest on an x86 machine it is an aarch64 build, so the supervisor takes the architecture
//! from the guest and never from its own.

use std::sync::{Mutex, MutexGuard, PoisonError};

mod backtrace;
pub mod engine;
mod error;
mod image;
mod link;
mod options;
mod plan;
mod pmu_journal;
mod recorder;
mod remote;
mod supervisor;
mod verdict;
mod watcher;

pub use backtrace::Whereabouts;
pub use engine::confinement::Confinement;
pub use error::Error;
pub use link::Stream;
pub use link::window::When;
pub use options::{Console, Options, Recording};
pub use plan::accel::{Accel, why_not_kvm};
pub use plan::arm_build::{UnfitArmBuild, find_arm_build};
pub use plan::boot::BootModule;
pub use plan::disk::DiskFile;
pub use pmu_journal::checker::Strictness;
pub use remote::{Interruption, Remote};
pub use supervisor::Run;
pub use tprof_introspect::image::Boot;
pub use verdict::output_matcher::Pattern;
pub use verdict::{Outcome, status};
pub use watcher::{Stage, Watcher};

/// The most RAM that a guest may have.
pub const MAX_MEMORY: u64 = 512 << 30;

/// A thread that panics must not keep the others from ending the run.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
