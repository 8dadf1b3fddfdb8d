//! What differs between guest operating systems.
//!
//! Each has a folder here, and a variant of [`GuestOs`], through which other crates read a running
//! guest. [`OsKind`] is its tag: that much is known from a kernel's header.

mod bare;
pub mod freebsd;
mod kind;
pub mod linux;
mod task;

pub use kind::OsKind;
use serde::{Deserialize, Serialize};
pub use task::Task;

use crate::image::Kernel;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::symbols::SymbolTable;
use crate::symbols::file::Identity;
use crate::unwind::Rules;
use crate::user::Program;
use freebsd::FreeBsd;
use linux::{Layout, Linux, Reader};

/// How to read one kernel in a running guest. It holds no names, so it is small enough to send to
/// where the guest runs. Wherever a `bias` is asked for, it is the KASLR slide.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum GuestOs {
    /// Linux.
    Linux(Box<Linux>),
    /// FreeBSD.
    FreeBsd(Box<FreeBsd>),
    /// The kernel stays where it was linked, has no tasks, and is unwound like a user program.
    Bare,
}

impl GuestOs {
    /// Learns what the files tell. `debug_elf` must be of the same build as `kernel`.
    pub fn of(kernel: &Kernel, symbols: &SymbolTable, debug_elf: Option<&[u8]>) -> Self {
        match kernel.os() {
            OsKind::Linux => Self::Linux(Box::new(Linux::of(kernel, symbols, debug_elf))),
            OsKind::FreeBsd => Self::FreeBsd(Box::new(FreeBsd::of(kernel, symbols))),
            OsKind::Bare => Self::Bare,
        }
    }

    /// Whether there is no operating system that we know.
    pub fn is_bare(&self) -> bool {
        matches!(self, Self::Bare)
    }

    /// Whether it is Linux.
    pub fn is_linux(&self) -> bool {
        matches!(self, Self::Linux(_))
    }

    /// Whether the kernel may run away from its link-time address.
    pub fn is_relocatable(&self) -> bool {
        match self {
            Self::Linux(linux) => linux.locator.as_ref().is_some_and(|it| it.is_relocatable()),
            _ => false,
        }
    }

    /// Searches for the bias of a relocatable kernel. `None` until it has mapped itself.
    pub fn find_bias(&self, memory: &impl VirtualMemory) -> Option<u64> {
        match self {
            Self::Linux(linux) => linux.locator.as_ref()?.find(memory),
            _ => None,
        }
    }

    /// Searches for the bias that puts `ip` in Linux's code.
    pub fn find_bias_around(&self, memory: &impl VirtualMemory, ip: VirtAddr) -> Option<u64> {
        match self {
            Self::Linux(linux) => linux.locator.as_ref()?.find_around(memory, ip),
            _ => None,
        }
    }

    /// How to walk the kernel's stacks, unless it is unwound like a user program.
    pub fn unwind_rules(&self) -> Option<&Rules> {
        match self {
            Self::Linux(linux) => Some(&linux.rules),
            Self::FreeBsd(freebsd) => Some(&freebsd.rules),
            Self::Bare => None,
        }
    }

    /// Where Linux keeps its records, if that is known.
    pub fn layout(&self) -> Option<&Layout> {
        match self {
            Self::Linux(linux) => linux.layout.as_ref(),
            _ => None,
        }
    }

    /// A reader of tasks, modules and mappings for one vCPU, if their layout is known.
    pub fn reader(&self) -> Option<Reader> {
        self.layout().map(Reader::new)
    }

    /// Whether the kernel has panicked. `read` gives the 32 bits at a link-time address.
    pub fn has_panicked(&self, read: impl FnOnce(VirtAddr) -> Option<u32>) -> Option<bool> {
        match self {
            Self::Linux(linux) => Some(read(linux.panic_cpu?)? != u32::MAX),
            Self::FreeBsd(freebsd) => Some(read(freebsd.panicstr?)? != 0),
            Self::Bare => None,
        }
    }

    /// The kernel's taint flags. `read` gives the 32 bits at a link-time address.
    pub fn taint(&self, read: impl FnOnce(VirtAddr) -> Option<u32>) -> Option<u64> {
        match self {
            Self::Linux(linux) => read(linux.tainted_mask?).map(u64::from),
            _ => None,
        }
    }
}

impl Kernel {
    /// What a symbol file is checked against.
    pub fn identity(&self) -> Identity<'_> {
        match self.os() {
            // Linux patches its code, so a digest of that would not match.
            OsKind::Linux => Identity {
                release: self.version(),
                ..Identity::new(self.build_id(), self.landmarks())
            },
            OsKind::FreeBsd | OsKind::Bare => bare::identity(self),
        }
    }

    /// The code in this file that is unwound as a program: Linux's vDSOs, or the whole of a
    /// bare-metal kernel, which is called `name`.
    pub fn programs(&self, name: &str) -> Vec<Program> {
        match self.os() {
            OsKind::Linux => Program::vdsos(self),
            OsKind::FreeBsd => Vec::new(),
            OsKind::Bare => Program::of_bare_kernel(name, self).into_iter().collect(),
        }
    }
}
