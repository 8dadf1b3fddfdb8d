//! Names and stacks for user code, and stacks for bare-metal kernels.
//!
//! The work has two sides. Whoever has the files parses each into a [`Program`], and keeps its
//! names for later. Only its [`UnwindInfo`] goes to where the guest runs, into the [`Programs`]
//! that all vCPUs share. There a [`UserWalker`] follows a stack in place, and says of each frame
//! which file its code came from and how far that has moved ([`Placed`]).

mod arm32;
mod arm64;
mod cfi;
mod compare;
mod go;
mod header;
mod i386;
mod initrd;
pub mod mapping;
mod partial;
mod perf_map;
mod place;
mod plt;
mod program;
mod programs;
mod recent;
mod state;
mod supply;
#[cfg(test)]
mod tests;
mod walk;
mod x86_64;

pub(crate) use cfi::function_starts;
pub(crate) use header::Header;
pub use perf_map::PerfMap;
pub use place::Placed;
pub use program::{Program, UnwindInfo};
pub use programs::{MAX_ADDED_PROGRAMS, Programs};
pub use state::Isa;
pub use supply::{ProgramKey, Supplier};
pub use walk::UserWalker;

const PAGE_SIZE: usize = 4096;
const PAGE: u64 = PAGE_SIZE as u64;

fn page_of(address: u64) -> u64 {
    address & !(PAGE - 1)
}
