//! Page-table walkers, one for each architecture.

pub mod x86_64;
