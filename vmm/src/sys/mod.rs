//! All of the machine's `unsafe`.

#![allow(unsafe_code)]

#[cfg(target_arch = "x86_64")]
pub(crate) mod dry_run;
pub(crate) mod ioctl;
pub(crate) mod kvm_run;
pub(crate) mod memory;
pub(crate) mod sigsys;
