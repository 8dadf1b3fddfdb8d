//! Carries one tprof-vmm run from its options to its outcome.
//!
//! A run has two halves, joined by one byte stream. The *supervisor* reads and writes every file
//! and looks up every name. The [`engine`] is the machine and its sampler, and touches no file.
//! With the machine's own KVM the engine is a thread; otherwise it is this same program on the
//! emulated host, where all work is ten times slower and so as little as possible is done. For an
//! Arm guest on an x86 machine it is an aarch64 build, so the supervisor takes the architecture
//! from the guest and never from its own.

use std::sync::{Mutex, MutexGuard, PoisonError};

mod accel;
mod arch;
mod arm_build;
mod bench;
mod boot;
mod checker;
mod confinement;
mod console;
mod cutter;
mod disk;
pub mod engine;
mod error;
mod files;
mod header;
mod image;
mod lines;
mod link;
mod names;
mod options;
mod outcome;
mod plan;
mod recorder;
mod referee;
mod remote;
mod shutdown;
mod supervisor;
mod trace;
mod trouble;
mod watcher;
mod whereabouts;
mod window;

pub use accel::{Accel, why_not_kvm};
pub use arm_build::{UnfitArmBuild, find_arm_build};
pub use boot::BootModule;
pub use checker::Strictness;
pub use confinement::Confinement;
pub use disk::DiskFile;
pub use error::Error;
pub use link::Stream;
pub use options::{Console, Options, Recording};
pub use outcome::{Outcome, status};
pub use referee::Pattern;
pub use remote::{Interruption, Remote};
pub use supervisor::Run;
pub use tprof_introspect::image::Boot;
pub use watcher::{Stage, Watcher};
pub use whereabouts::Whereabouts;
pub use window::When;

/// The most RAM that a guest may have.
pub const MAX_MEMORY: u64 = 512 << 30;

/// A thread that panics must not keep the others from ending the run.
fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
