//! What differs between guest operating systems.

pub mod linux;
