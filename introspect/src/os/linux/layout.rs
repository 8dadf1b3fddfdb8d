//! What is learnt from a kernel's files before it boots.

use serde::{Deserialize, Serialize};

use super::addresses::Addresses;
use super::bpf::Programs;
use super::cpus::Cpus;
use super::kprobes::Kprobes;
use super::mm::MmOffsets;
use super::module::{Module, Modules};
use super::perf_maps::PerfMaps;
use super::returns::{GraphStack, ReturnHooks};
use super::task::Tasks;
use super::threads::Threads;
use super::types::Types;
use super::uprobes::Uprobes;
use super::vma::Vmas;
use crate::bytes::{has, u64_at};
use crate::image::elf::Elf;
use crate::image::{Binary, Kernel};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::symbols::SymbolTable;

/// Where one build of Linux keeps its records: link-time addresses and offsets.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Layout {
    /// Some writable data. Page-table isolation may leave text and constants mapped, but not this.
    pub(super) data: VirtAddr,
    pub(super) tasks: Option<Tasks>,
    pub(super) threads: Option<Threads>,
    pub(super) cpus: Cpus,
    pub(super) modules: Option<Modules>,
    pub(super) programs: Option<Programs>,
    pub(super) mm: Option<MmOffsets>,
    pub(super) vmas: Option<Vmas>,
    pub(super) kprobes: Option<Kprobes>,
    pub(super) return_hooks: Option<ReturnHooks>,
    pub(super) graph_stack: Option<GraphStack>,
    pub(super) uprobes: Option<Uprobes>,
    pub(super) perf_maps: Option<PerfMaps>,
}

impl Layout {
    /// Learns as much as the files tell, or gives `None` if `kernel` is not a Linux that we can see
    /// into. `debug_elf` must be a `vmlinux` of the same build.
    pub fn of(kernel: &Kernel, symbols: &SymbolTable, debug_elf: Option<&[u8]>) -> Option<Self> {
        if !kernel.is_linux() {
            return None;
        }
        let image = &kernel.binary;
        let addresses = Addresses::new(symbols);
        let data_section = || Some(VirtAddr(image.section(".data")?.span.start));
        let data = addresses.init_task.or_else(data_section)?;

        let build = |types: &Types| Self::from_types(data, &addresses, types);
        let from_dwarf = |file| {
            let enough = |types: &Types| build(types).is_complete(&addresses);
            Types::from_dwarf(|name| section(file, name), enough)
        };
        let types = (kernel.section(".BTF").and_then(Types::from_btf))
            .or_else(|| debug_elf.and_then(from_dwarf))
            .or_else(|| from_dwarf(kernel.elf()));

        let types = types.unwrap_or_default();
        let mut layout = Self { cpus: Cpus::new(image.arch, symbols, &types), ..build(&types) };
        if layout.tasks.is_none() {
            let init_task = addresses.init_task.and_then(|at| image.bytes_from(at.0));
            layout.tasks = init_task.and_then(|bytes| Tasks::infer(&addresses, bytes));
        }
        if let Some(size) = arm64_page_size(image) {
            if let Some(vmas) = &mut layout.vmas {
                vmas.page_size = size;
            }
            if let Some(maps) = &mut layout.perf_maps {
                maps.cache.page_size = size;
            }
        }
        Some(layout)
    }

    /// Whether [`Reader::mappings`](super::Reader::mappings) gives any.
    pub fn knows_mappings(&self) -> bool {
        self.vmas.is_some()
    }

    /// Whether modules can be read.
    pub fn knows_modules(&self) -> bool {
        self.modules.is_some()
    }

    /// The core text of the `struct module` at `address`.
    pub fn module_at(&self, memory: &impl VirtualMemory, address: VirtAddr) -> Option<Module> {
        self.modules.as_ref()?.core(memory, address)
    }

    pub(super) fn from_types(data: VirtAddr, addresses: &Addresses, types: &Types) -> Self {
        Self {
            data,
            tasks: Tasks::from_types(addresses, types),
            threads: Threads::new(addresses, types),
            cpus: Cpus::default(),
            modules: addresses.modules.and_then(|head| Modules::new(head, types)),
            programs: addresses.bpf_kallsyms.and_then(|head| Programs::new(head, types)),
            mm: MmOffsets::new(types),
            vmas: Vmas::new(types),
            kprobes: Kprobes::new(addresses, types),
            return_hooks: ReturnHooks::new(types),
            graph_stack: GraphStack::new(types),
            uprobes: Uprobes::new(types),
            perf_maps: addresses.mem_section.and_then(|it| PerfMaps::new(it, types)),
        }
    }

    /// Whether more types would add nothing.
    pub(super) fn is_complete(&self, addresses: &Addresses) -> bool {
        self.tasks.is_some() == addresses.current_task.or(addresses.pcpu_hot).is_some()
            && (self.threads.is_some() || addresses.init_mm.is_none())
            && self.modules.is_some() == addresses.modules.is_some()
            && self.programs.is_some() == addresses.bpf_kallsyms.is_some()
            && self.vmas.is_some()
            && (addresses.kprobe_table.is_none()
                || self.kprobes.is_some() && self.return_hooks.is_some())
            && (!addresses.has_graph_tracer || self.graph_stack.is_some())
            && (!addresses.has_uprobes || self.uprobes.is_some())
            && self.perf_maps.is_some() == addresses.mem_section.is_some()
    }
}

/// From the flags of the header that the image begins with (Documentation/arch/arm64/booting.rst).
fn arm64_page_size(image: &Binary) -> Option<u64> {
    let mut segments = image.segments.iter().map(|segment| image.contents(segment));
    let header = segments.find(|bytes| has(bytes, 56, b"ARM\x64"))?;
    Some(u64_at(header, 24)? >> 1 & 3).filter(|&size| size > 0).map(|size| 1024 << (2 * size))
}

pub(super) fn section<'a>(file: &'a [u8], name: &str) -> Option<&'a [u8]> {
    Some(Elf::parse(file).ok()?.contents(name)?.1)
}
