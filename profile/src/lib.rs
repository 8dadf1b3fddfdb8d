//! The profile file of tprof-vmm: its records, writer and reader.

#![forbid(unsafe_code)]

mod records;

pub use records::*;
