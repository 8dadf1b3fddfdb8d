//! Keeps tprof-vmm from damaging its user's files.
//!
//! A command lists what it reads and writes in a [`FileSet`], which refuses an output that is also
//! something else. It then writes each output in one of three ways: as a [`Replacement`], which
//! takes the old file's place only once it is whole; as a [`Log`], which can be read as it grows;
//! or to [`stdout`] or [`stderr`], which wait even if they are non-blocking.

#![forbid(unsafe_code)]

mod blocking;
mod draft;
mod identity;
mod output;
mod set;

pub use blocking::{Blocking, stderr, stdin, stdout};
pub use draft::{Draft, hidden_name, rename_to_new};
pub use identity::{follow_links, open_folder, open_parent, real_path};
pub use output::{Log, Replacement};
pub use set::{Clash, FileSet, Usage};
