//! What a walk needs to know of a kernel, gathered from its image.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::OrcTables;
use super::spans::Spans;
use super::trampolines::Trampolines;
use super::x86_64::orc::{ENTRY_SIZE, IP_SIZE, Layout};
use crate::bytes::slice_at;
use crate::image::{Binary, Kernel};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::os::OsKind;
use crate::symbols::SymbolTable;

/// Linux and FreeBSD keep their image, modules and generated code in the top 2 GiB.
const KERNEL_CODE: Range<u64> = 0xffff_ffff_8000_0000..u64::MAX;

/// How to walk a kernel's stacks. This is small: the tables stay in the guest.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rules {
    pub(super) os: OsKind,
    /// Where there can be code at all, at run time.
    pub(super) code: Range<u64>,
    pub(super) orc: Option<Orc>,
    pub(super) places: SpecialCode,
}

/// The image's ORC tables, at link-time addresses.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub(super) struct Orc {
    pub layout: Layout,
    pub ips: VirtAddr,
    pub entries: VirtAddr,
    pub count: u32,
}

/// The code of a kernel that its tables describe badly, at link-time addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct SpecialCode {
    /// The thunks that stand in for returns and indirect branches.
    pub thunks: Spans,
    /// `clear_bhb_loop`, which has a frame pointer and no rules. Every system call runs it on
    /// Intel CPUs that are open to branch history injection.
    pub framed: Spans,
    /// Where CPUs and tasks start.
    pub starts: Spans,
    /// Where the kernel is entered and left.
    pub entry_text: Range<u64>,
    /// The same in FreeBSD, where it is not in one piece.
    pub entry_stubs: Spans,
    /// Start-up code, which is freed while the first idle task still has frames of it.
    pub init_text: Range<u64>,
    /// The first instruction of a new task.
    pub fork: Option<u64>,
    /// From a system call's first instruction to its `sysret`.
    pub syscall: Range<u64>,
    /// Where its way out begins.
    pub sysret: Option<u64>,
    pub trampolines: Trampolines,
}

impl Rules {
    /// Chooses ORC if `kernel` has it in a known layout, and frame pointers otherwise.
    pub fn of(kernel: &Kernel, symbols: &SymbolTable) -> Self {
        let os = kernel.os();
        let (code, orc, places) = match os {
            OsKind::Linux => {
                (KERNEL_CODE, Orc::of(&kernel.binary, symbols), SpecialCode::of(symbols))
            }
            OsKind::FreeBsd => (KERNEL_CODE, None, SpecialCode::of_freebsd(symbols)),
            OsKind::Bare => (kernel.text(), None, SpecialCode::default()),
        };
        Self { os, code, orc, places }
    }

    /// Whether the kernel can have code at `address`, once it is up.
    pub fn may_be_code(&self, address: VirtAddr) -> bool {
        self.code.contains(&address.0)
    }

    /// If `address` is in a tracer's copy of x86's `ftrace_caller`, its link-time address in the
    /// original. The kernel runs `bias` above where it was linked.
    pub fn ftrace_original(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        address: VirtAddr,
    ) -> Option<u64> {
        self.places.trampolines.original_of_copy(memory, bias, address)
    }
}

impl Orc {
    fn of(binary: &Binary, symbols: &SymbolTable) -> Option<Self> {
        let table = |name: &str| {
            let bound = |which| symbols.address_of(&format!("__{which}_{name}"));
            let section = binary.section(&format!(".{name}")).map(|it| it.span.clone());
            section.or_else(|| Some(bound("start")?..bound("stop")?))
        };
        let (ips, entries) = (table("orc_unwind_ip")?, table("orc_unwind")?);
        let count = u32::try_from(ips.end.checked_sub(ips.start)? / IP_SIZE).ok()?;
        let length = u64::from(count) * ENTRY_SIZE as u64;
        let layout = Layout::detect(slice_at(binary.bytes_from(entries.start)?, 0, length)?)?;
        Some(Self { layout, ips: VirtAddr(ips.start), entries: VirtAddr(entries.start), count })
    }

    pub fn tables(self, bias: u64) -> OrcTables {
        OrcTables { ips: self.ips + bias, entries: self.entries + bias, count: self.count }
    }
}

impl SpecialCode {
    fn of(symbols: &SymbolTable) -> Self {
        let address = |name| symbols.address_of(name);
        // From 6.5, `ret_from_fork` is a C function that the assembly calls.
        let fork = address("ret_from_fork_asm").or_else(|| address("ret_from_fork"));
        let boot = [
            "startup_64",
            "secondary_startup_64",
            "secondary_startup_64_no_verify",
            "common_startup_64",
        ];
        let starts = boot.into_iter().filter_map(address).chain(fork);
        let starts = starts.filter_map(|start| symbols.lookup(start));
        let between = |start, end| address(start).zip(address(end)).map_or(0..0, |it| it.0..it.1);
        let syscall = address("entry_SYSCALL_64").and_then(|start| symbols.lookup(start));
        let thunks = symbols.iter().filter(|it| is_thunk(it.name));
        Self {
            thunks: thunks.collect(),
            framed: symbols.iter().filter(|it| it.name == "clear_bhb_loop").collect(),
            starts: starts.collect(),
            entry_text: between("__entry_text_start", "__entry_text_end"),
            entry_stubs: Spans::default(),
            init_text: between("_sinittext", "_einittext"),
            fork,
            syscall: syscall.map_or(0..0, |first| {
                let end = address("entry_SYSRETQ_end");
                first.start..end.unwrap_or(first.start.saturating_add(first.size))
            }),
            sysret: address("syscall_return_via_sysret"),
            trampolines: Trampolines::of(symbols),
        }
    }

    /// FreeBSD's functions have sizes, be they in C or in assembly. Its entry code has only labels.
    fn of_freebsd(symbols: &SymbolTable) -> Self {
        let labels = symbols.iter().filter(|it| symbols.stated_size(it.start).is_none());
        let syscall =
            symbols.address_of("Xfast_syscall_pti").or(symbols.address_of("Xfast_syscall"));
        let starts = ["btext", "init_secondary"].into_iter();
        let syscall = syscall.zip(symbols.address_of("Xfast_syscall32"));
        Self {
            entry_stubs: labels.collect(),
            starts: starts.filter_map(|it| symbols.lookup(symbols.address_of(it)?)).collect(),
            syscall: syscall.map_or(0..0, |(start, end)| start..end),
            ..Self::default()
        }
    }
}

/// Whether arch/x86/lib/retpoline.S defines `name`, in any version.
fn is_thunk(name: &str) -> bool {
    let name = name.strip_prefix("__pfx_").unwrap_or(name);
    let owners = ["__x86", "call_depth", "entry", "its", "retbleed", "srso", "srso_alias", "zen"];
    let jobs = ["_return_thunk", "_return_skl", "_safe_ret", "_untrain_ret"];
    ["__x86_indirect_", "__x86_retpoline_"].iter().any(|prefix| name.starts_with(prefix))
        || jobs.iter().filter_map(|job| name.strip_suffix(job)).any(|it| owners.contains(&it))
}
