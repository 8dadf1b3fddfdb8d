//! Page-table walkers, one for each architecture.

pub mod arm;
mod space;
pub mod x86_64;

pub use space::{AddressSpace, Translate};
