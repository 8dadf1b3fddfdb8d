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
//! # Playing the CPU
//!
//! | the CPU | the model |
//! |---|---|
//! | CPUID | [`Spec::edit_cpuid`], or [`Spec::inventory`] for the bare facts |
//! | RDMSR, WRMSR, RDPMC | [`Pmu::read_msr`], [`Pmu::write_msr`], [`Pmu::rdpmc`] |
//! | retires an instruction | [`Pmu::retire`] |
//! | runs for a while | [`Pmu::advance`]; [`Pmu::running`] says for how long it may |
//! | takes an interrupt | [`Pmu::take_interrupt`] after any of these, then [`Pmu::note_delivery`] |
//!
//! The local APIC is the owner's: see [`Pmu::masks_on_delivery`].
//!
//! An [`arm`] model counts in the same way. It has [`Spec::id_field`], [`Pmu::read_register`],
//! [`Pmu::write_register`] and [`Pmu::interrupt_level`] in place of the other rows.
//!
//! # Testing a driver
//!
//! A [`Quirk`] makes the hardware awkward. A [`Journal`] records what the driver does, and each
//! [`Check`] that it fails. `examples/driver.rs` tests a whole driver in this way.
//!
//! ```
//! use tprof_vpmu::{Check, Entry, Journal, Pmu};
//!
//! let mut pmu = Pmu::new(&"intel,quirk=firmware-counter".parse()?);
//! let mut journal = Journal::default();
//! journal.check = true;
//! pmu.keep_journal(journal);
//!
//! pmu.write_msr(0x38f, 0)?; // IA32_PERF_GLOBAL_CTRL: stops the firmware's counter too
//! pmu.finish();
//! let Some(Entry::Finding(finding)) = pmu.take_entry() else { panic!("nothing was found") };
//! assert_eq!(finding.check(), Check::ForeignCounterDisabled);
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! "SDM" is Intel's Software Developer's Manual, "APM" is AMD's Architecture Programmer's Manual,
//! and "Arm ARM" is the Arm Architecture Reference Manual.

#![forbid(unsafe_code)]

mod amd;
pub mod arm;
mod catalog;
mod check;
mod choice;
mod controls;
mod counters;
pub mod cpuid;
mod describe;
mod event;
mod family;
mod intel;
mod interrupt;
mod journal;
mod model;
mod passthrough;
mod pmu;
mod quirk;
mod spec;
mod syntax;
mod x86;

pub use catalog::Refusal;
pub use check::{Check, Finding};
pub use choice::Choice;
pub use counters::{Counter, Running};
pub use describe::Description;
pub use event::Event;
pub use family::{Family, Vendor};
pub use journal::{Activity, Entry, Journal};
pub use passthrough::{Filter, Passthrough, PassthroughError};
pub use pmu::Pmu;
pub use quirk::Quirk;
pub use spec::{Clock, Inventory, Spec};
pub use syntax::SpecError;
