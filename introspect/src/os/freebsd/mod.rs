//! FreeBSD on amd64: its kernel's file, and the running thread.
//!
//! The kernel exports some offsets as constants, for debuggers that have no types
//! (sys/kern/kern_proc.c). Those are all that is needed of its structs.

use serde::{Deserialize, Serialize};

use super::Task;
use super::linux::image::release as first_word;
use crate::Arch;
use crate::bytes::{has, u32_at};
use crate::image::{Binary, Kernel};
use crate::memory::{PhysAddr, VirtAddr, VirtualMemory};
use crate::symbols::SymbolTable;
use crate::unwind::Rules;

/// Where the kernel expects the start of RAM to be mapped.
pub const KERNBASE: u64 = 0xffff_ffff_8000_0000;
/// The byte of an ELF's header that names its system, and FreeBSD's number.
const EI_OSABI: usize = 7;
const ELFOSABI_FREEBSD: u8 = 9;
/// MAXCOMLEN.
const NAME_LENGTH: usize = 19;

pub(crate) fn is_kernel(binary: &Binary) -> bool {
    binary.arch == Arch::X86
        && has(&binary.bytes, EI_OSABI, &[ELFOSABI_FREEBSD])
        && binary.segments.iter().all(|it| it.span.start >= KERNBASE)
}

pub(crate) fn release(binary: &Binary, symbols: &SymbolTable) -> Option<String> {
    first_word(binary.bytes_from(symbols.address_of("osrelease")?)?)
}

/// How to read one build of FreeBSD.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct FreeBsd {
    /// How to walk its stacks.
    pub rules: Rules,
    offsets: Option<Offsets>,
    /// The address of this variable, which is null until a CPU panics.
    pub(super) panicstr: Option<VirtAddr>,
    /// That of the variable with the physical address of the kernel's own root table.
    root_table: Option<VirtAddr>,
}

/// Of members in `struct thread` and `struct proc`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Offsets {
    td_proc: u64,
    td_tid: u64,
    p_pid: u64,
    p_comm: u64,
}

impl Offsets {
    fn of(binary: &Binary, symbols: &SymbolTable) -> Option<Self> {
        let constant =
            |name| u32_at(binary.bytes_from(symbols.address_of(name)?)?, 0).map(u64::from);
        Some(Self {
            // This is not exported, but has always come just before the list of the process's threads.
            td_proc: constant("thread_off_td_plist")?.checked_sub(8)?,
            td_tid: constant("thread_off_td_tid")?,
            p_pid: constant("proc_off_p_pid")?,
            p_comm: constant("proc_off_p_comm")?,
        })
    }
}

impl FreeBsd {
    pub(super) fn of(kernel: &Kernel, symbols: &SymbolTable) -> Self {
        Self {
            rules: Rules::of(kernel, symbols),
            offsets: Offsets::of(&kernel.binary, symbols),
            panicstr: symbols.address_of("panicstr").map(VirtAddr),
            root_table: symbols.address_of("KPML4phys").map(VirtAddr),
        }
    }

    /// The thread that runs on the CPU whose `struct pcpu` is at `pcpu`. That starts with
    /// `pc_curthread`.
    pub fn task(&self, memory: &impl VirtualMemory, pcpu: VirtAddr) -> Option<Task> {
        let pointer = |at| memory.read_u64(at).filter(|it| it >> 63 == 1).map(VirtAddr);
        let (offsets, thread) = (self.offsets?, pointer(pcpu)?);
        let process = pointer(thread + offsets.td_proc)?;
        let comm = Task::read_name(memory, process + offsets.p_comm, NAME_LENGTH)?;
        let pid = memory.read_u32(process + offsets.p_pid)?;
        let tid = memory.read_u32(thread + offsets.td_tid)?;
        Some(Task { address: thread, pid, tid, comm, mm: None })
    }

    /// The root of page tables that map all of the kernel, which those of a process under
    /// page-table isolation do not.
    pub fn root_table(&self, memory: &impl VirtualMemory) -> Option<PhysAddr> {
        let mut root = [0; 8];
        memory.read_physical(PhysAddr(self.root_table?.0.checked_sub(KERNBASE)?), &mut root)?;
        Some(PhysAddr(u64::from_le_bytes(root)))
    }
}
