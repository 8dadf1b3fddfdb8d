//! Runs a guest's common instructions outside KVM, so that they can be counted at speed.
//!
//! [`Block`] and [`Counts`] say what has retired, whether it was interpreted or single-stepped, and
//! [`Flow::is`] and [`Operation::is`] hold the rules of what counts. Only x86-64 has an interpreter.

#![forbid(unsafe_code)]

mod retired;
#[cfg(target_arch = "x86_64")]
pub mod x86_64;

pub use retired::{Block, Counts, Flow, Instruction, Operation};
