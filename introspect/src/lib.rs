//! Reads a guest from outside: images, page tables, symbols.
//!
//! Naming a sample takes three things. [`image`] opens the kernel file and finds the [`symbols`]
//! in it, from its ELF symbol table or its [`kallsyms`]; a [`symbols::file`] can add more. All of
//! those have link-time addresses, so [`kaslr`] asks the running guest how far the kernel has
//! moved. It reads the guest through [`paging`] and the traits of [`memory`], which is why nothing
//! here needs KVM.
//!
//! Files and guest memory are untrusted: every read is checked and every search is bounded.

#![forbid(unsafe_code)]

mod allowance;
mod btf;
mod bytes;
mod elf;
pub mod entry;
pub mod file;
pub mod image;
pub mod kallsyms;
pub mod kaslr;
pub mod kernel_log;
pub mod linux;
pub mod machine_code;
pub mod mapping;
pub mod memory;
pub mod outline;
pub mod paging;
pub mod symbols;
pub mod unwind;
pub mod user;
