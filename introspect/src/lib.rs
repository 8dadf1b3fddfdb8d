//! Reads a guest from outside.
//!
//! | module | job |
//! |---|---|
//! | [`image`] | Parses a kernel file, before it boots. |
//! | [`symbols`] | Turns addresses into names and source lines. |
//! | [`paging`] | Walks the guest's page tables. |
//! | [`unwind`] | Walks kernel stacks. |
//! | [`user`] | Identifies user programs, and walks their stacks. |
//! | [`os`] | Knows each guest OS: where its kernel runs, its tasks, its modules and its log. |
//!
//! Guest memory arrives through the traits of [`memory`], so nothing here needs KVM, and every
//! architecture is compiled and tested on any host.
//!
//! Files and guest memory are untrusted: every read is checked and every search is bounded.

#![forbid(unsafe_code)]

mod arch;
mod bytes;
pub mod image;
pub mod memory;
pub mod os;
pub mod paging;
pub mod symbols;
pub mod unwind;
pub mod user;

pub use arch::Arch;
