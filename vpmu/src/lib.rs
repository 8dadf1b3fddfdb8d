//! PMU models as pure state machines.
//!
//! A model has no clock and sees no guest. Its owner forwards the guest's register accesses, asks
//! which counters are running, measures their events however it can, and reports the amounts. The
//! model answers with the counts, status bits and interrupts that hardware would give.
//!
//! ```
//! use tprof_vpmu::{Pmu, Spec};
//!
//! let spec: Spec = "amd".parse()?;
//! let mut pmu = Pmu::new(&spec);
//! pmu.write_msr(0xc001_0201, (1 << 48) - 1000)?; // PERF_CTR0: 1000 short of overflow
//! pmu.write_msr(0xc001_0200, 0x53_0076)?; // PERF_CTL0: cycles, with the interrupt on
//!
//! pmu.advance(|_| 999);
//! assert!(!pmu.take_interrupt());
//! pmu.advance(|_| 1);
//! assert!(pmu.take_interrupt());
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! "SDM" is Intel's Software Developer's Manual, "APM" is AMD's Architecture Programmer's Manual.

#![forbid(unsafe_code)]

mod amd;
mod catalog;
mod check;
mod choice;
mod controls;
mod counters;
pub mod cpuid;
mod describe;
mod event;
mod intel;
mod interrupt;
mod inventory;
mod journal;
mod passthrough;
mod pmu;
mod quirk;
mod spec;
mod syntax;

pub use check::{Check, Finding};
pub use choice::Choice;
pub use counters::Counter;
pub use describe::Description;
pub use event::Event;
pub use inventory::Inventory;
pub use journal::{Activity, Entry, Journal};
pub use passthrough::{Filter, Passthrough, PassthroughError};
pub use pmu::{Pmu, Refusal, Running};
pub use quirk::Quirk;
pub use spec::{Clock, Spec, Vendor};
pub use syntax::SpecError;
