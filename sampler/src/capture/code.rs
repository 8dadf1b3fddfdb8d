//! The identity of the code that a frame is in.

use std::ops::Range;

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::{Bpf, Module, WaitState};
use tprof_introspect::symbols::SymbolTable;
use tprof_introspect::user::Placed;

/// The most bytes of modules' symbol tables that are held at once for one vCPU. The largest of
/// Debian's modules needs under half of this.
pub(crate) const TABLE_BYTES: usize = 8 << 20;

/// The identity of some code, at the place where it is loaded.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Code {
    /// The kernel's image, which is this far from where it was linked.
    Image(u64),
    Decompressor,
    /// The code that starts a further x86 CPU, or arm64's vectors under page-table isolation.
    Trampoline,
    /// A tracer's copy of `ftrace_caller`.
    FtraceTrampoline,
    /// Where a kprobe runs the instructions that it has displaced.
    KprobeSlot,
    Module(Module),
    Bpf(Bpf),
    User(Placed),
    /// User code without a file, and whether the process's perf map has been sent as it now is.
    Anonymous {
        has_map: bool,
    },
    /// A function of such a map, which is this far from its place in their one object.
    Jit(u64),
    /// That of a guest's own guest.
    NestedGuest,
    /// The host's kernel, or another VMM.
    Host(HostFunction),
    /// Not code: it stands for callers that could not be told.
    Gap,
    /// Not code: why a thread is not running.
    Wait(WaitState),
    /// Not code: the reason for an exit from the guest, with its port, address or MSR.
    Exit {
        action: &'static str,
        target: Option<u64>,
    },
}

/// A function of the host, or the unnamed code of one of its objects.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct HostFunction {
    pub(crate) object: Box<str>,
    /// Its run-time addresses, and its name.
    pub(crate) symbol: Option<(Range<u64>, Box<str>)>,
}

/// The size of a module's symbol and string tables together.
pub(crate) fn table_bytes(module: &Module) -> usize {
    let length = |table: &Range<u64>| table.end.saturating_sub(table.start);
    let total = length(&module.symtab).saturating_add(length(&module.strtab));
    total.try_into().unwrap_or(usize::MAX)
}

/// The functions of `module`, at addresses relative to its start. This allocates.
pub(crate) fn module_functions(module: &Module, memory: &impl VirtualMemory) -> SymbolTable {
    let [symtab, strtab] = [&module.symtab, &module.strtab].map(|range| read_range(range, memory));
    Module::functions(&module.range, &symtab, &strtab)
}

/// As much of `range` as can be read. This allocates.
pub(crate) fn read_range(range: &Range<u64>, memory: &impl VirtualMemory) -> Vec<u8> {
    let mut bytes = Vec::new();
    copy_table(range, memory, |piece| bytes.extend_from_slice(piece));
    bytes
}

/// Passes `range` to `take` in pieces, up to the first that cannot be read. Returns the total.
pub(crate) fn copy_table(
    range: &Range<u64>,
    memory: &impl VirtualMemory,
    mut take: impl FnMut(&[u8]),
) -> usize {
    let (mut page, mut copied) = ([0; 4096], 0);
    for at in range.clone().step_by(page.len()) {
        let length = usize::try_from(range.end - at).map_or(page.len(), |it| it.min(page.len()));
        if memory.read(VirtAddr(at), &mut page[..length]).is_none() {
            break;
        }
        take(&page[..length]);
        copied += length;
    }
    copied
}

/// A name from the guest, up to its first zero byte.
pub(crate) fn guest_string(bytes: &[u8]) -> String {
    String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()).into_owned()
}
