//! All of the machine's `unsafe`.

#![allow(unsafe_code)]

pub(crate) mod ioctl;
pub(crate) mod perf;
pub(crate) mod signal;
