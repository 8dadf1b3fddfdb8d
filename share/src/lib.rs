//! The host's side of file sharing.
//!
//! An [`Export`] is a host folder, and what the guest may do in it. [`software`], [`named_by`] and
//! [`Share`] make the exports of a run. A [`FileServer`] answers the guest's FUSE requests for
//! them. Its root has a folder for each export, named by its index, and [`GENERATED`].
//!
//! The guest's kernel is not trusted, so every rule is enforced here and none by a mount option:
//!
//! - A file is reached one name at a time from its export's root, and no link is ever followed.
//! - Requests are served one at a time, so the guest cannot race a check.
//! - The descriptors and the memory that a guest can make us hold are bounded.

#![forbid(unsafe_code)]

mod changes;
mod defaults;
mod export;
mod folder;
mod fuse;
mod nodes;
mod programs;
mod server;
#[cfg(test)]
mod tests;
mod tree;

pub use defaults::{Software, named_by, software};
pub use export::{Access, Export, ExportError, Share};
pub use nodes::FileId;
pub use programs::SharedProgram;
pub use server::FileServer;
pub use tree::{GENERATED, Host};
