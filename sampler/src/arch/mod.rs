//! What a probe must know of the architecture that it runs on. Each file has the same names.

#[cfg_attr(target_arch = "aarch64", path = "aarch64.rs")]
#[cfg_attr(target_arch = "x86_64", path = "x86_64.rs")]
mod host;

pub(crate) use host::*;
