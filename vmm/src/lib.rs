//! The KVM machine of tprof-vmm.
//!
//! A [`Machine`] is built from a [`Config`] and runs once. It opens no file but `/dev/kvm`: what
//! the guest says goes to a [`Client`], and what it is told comes through a [`Handle`]. An
//! [`Observer`] lives on each vCPU's thread and may look at the [`Cpu`] whenever a kick has
//! stopped it. The machine knows nothing of profiles.

mod arch;
mod calibration;
mod client;
mod config;
mod control;
mod devices;
mod error;
mod event_loop;
mod exact;
mod machine;
mod observer;
#[cfg_attr(target_arch = "aarch64", expect(dead_code, reason = "only x86 changes code as it runs"))]
mod pause;
mod pmu;
mod ram;
mod seccomp;
mod snapshot;
mod statistics;
mod stop;
mod sys;
mod vcpu;

pub use arch::pmu::kvm_answers_rdpmc;
pub use arch::{Cpu, MAX_CPUS, has_hardware_virtualization, ring_tells_mode};
pub use calibration::open_guest_ring;
pub use client::Client;
pub use config::{Config, Module, Protocol, Transport};
pub use control::Handle;
pub use devices::disk::{Disk, DiskAccess, DiskFailure};
pub use devices::virtio::fs::FuseServer;
#[cfg(all(fuzzing, target_arch = "x86_64"))]
pub use devices::virtio::fuzzing;
pub use error::Error;
pub use exact::Diversion;
pub use machine::{Ending, Machine, check_kvm};
pub use observer::{Exit, Interest, LazyCpu, Observer, Site};
pub use pmu::{PmuUsage, countable_events};
pub use ram::Ram;
pub use seccomp::{Filter, check_seccomp, check_violations};
pub use snapshot::Snapshot;
pub use statistics::{Statistic, statistic_names};
pub use stop::{Stop, UnhandledExit};
pub use tprof_interpreter::{Block, Counts, Flow, Instruction, Operation};
