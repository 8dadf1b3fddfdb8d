//! Linux's own records: the running task, modules, BPF programs, a process's mappings and
//! perf map, and what tracers have displaced.
//!
//! These structs change with every version and configuration, so a [`Layout`] is learnt from the
//! kernel's own files: from its BTF, else from DWARF, else, for tasks alone, from the values in
//! `init_task`. Variants are told apart by the members and symbols that exist, never by version,
//! since distributions backport. Each kind of record is optional by itself.
//!
//! A [`Reader`] then follows the layout through guest memory. It cannot take the guest's locks, and
//! other vCPUs keep running, so any record may be half-written or freed. Every walk therefore has a
//! bound, and what it finds is checked against the address that was asked for.

mod addresses;
mod bpf;
pub(crate) mod btf;
mod cpus;
pub mod entry;
mod files;
pub(crate) mod image;
pub mod kallsyms;
pub mod kaslr;
mod kprobes;
mod layout;
mod list;
pub mod log;
mod mm;
mod module;
mod module_symbols;
mod page_cache;
mod perf_maps;
mod reader;
mod returns;
pub mod root_table;
mod task;
#[cfg(feature = "testing")]
pub mod testing;
#[cfg(test)]
mod tests;
mod threads;
mod types;
mod uprobes;
mod vma;
mod vma_tree;

use arrayvec::ArrayVec;
pub use bpf::Bpf;
pub use cpus::{CpuVariables, StackFields, TaskFields};
pub use layout::Layout;
pub use module::Module;
pub use perf_maps::CachedFile;
pub use reader::{Code, Reader};
pub use returns::{SavedReturn, SavedReturns};
pub use task::NAME_BYTES;
pub use threads::{MAX_THREADS, ThreadReader, WaitState, Waiting};
pub use types::Types;

use crate::bytes::c_string;
use crate::image::Kernel;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::symbols::SymbolTable;
use crate::unwind::Rules;
use kaslr::Locator;
use serde::{Deserialize, Serialize};

/// How to read one build of Linux.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Linux {
    /// How to find the image.
    pub locator: Option<Locator>,
    /// How to walk its stacks.
    pub rules: Rules,
    /// Where its tasks and modules are, if that could be found out.
    pub layout: Option<Layout>,
    /// The link-time address of this variable, which is -1 until a CPU panics.
    pub panic_cpu: Option<VirtAddr>,
    /// The link-time address of this variable.
    pub tainted_mask: Option<VirtAddr>,
}

impl Linux {
    pub(super) fn of(kernel: &Kernel, symbols: &SymbolTable, debug_elf: Option<&[u8]>) -> Self {
        Self {
            locator: kernel.locator(),
            rules: Rules::of(kernel, symbols),
            layout: Layout::of(kernel, symbols, debug_elf),
            panic_cpu: symbols.address_of("panic_cpu").map(VirtAddr),
            tainted_mask: symbols.address_of("tainted_mask").map(VirtAddr),
        }
    }
}

/// `address`, if it is in the kernel's half. Null is not, and nor is memory that a process
/// controls.
fn in_kernel(address: u64) -> Option<VirtAddr> {
    (address >> 63 == 1).then_some(VirtAddr(address))
}

/// Reads a pointer to the kernel's memory.
fn pointer(memory: &impl VirtualMemory, at: VirtAddr) -> Option<VirtAddr> {
    in_kernel(memory.read_u64(at)?)
}

/// Reads the string in an array of `char`.
fn read_name<const N: usize>(memory: &impl VirtualMemory, at: VirtAddr) -> Option<ArrayVec<u8, N>> {
    let mut bytes = [0; N];
    memory.read(at, &mut bytes)?;
    c_string(&bytes, N).try_into().ok()
}
