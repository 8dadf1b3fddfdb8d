//! The symbols of Linux that lead to its records.

use crate::memory::VirtAddr;
use crate::symbols::SymbolTable;

/// Link-time addresses, and the options that the presence of a symbol shows.
#[derive(Default)]
pub(super) struct Addresses {
    pub init_task: Option<VirtAddr>,
    pub init_mm: Option<VirtAddr>,
    pub current_task: Option<VirtAddr>,
    pub pcpu_hot: Option<VirtAddr>,
    pub modules: Option<VirtAddr>,
    pub bpf_kallsyms: Option<VirtAddr>,
    pub kprobe_table: Option<VirtAddr>,
    pub mem_section: Option<VirtAddr>,
    pub optprobe_template_length: Option<u64>,
    pub has_graph_tracer: bool,
    pub has_uprobes: bool,
    pub is_smp: bool,
    pub has_canary: bool,
}

impl Addresses {
    pub fn new(symbols: &SymbolTable) -> Self {
        let address = |name| symbols.address_of(name).map(VirtAddr);
        let template = address("optprobe_template_entry").zip(address("optprobe_template_end"));
        Self {
            init_task: address("init_task"),
            init_mm: address("init_mm"),
            current_task: address("current_task").or_else(|| address("__entry_task")),
            pcpu_hot: address("pcpu_hot"),
            modules: address("modules"),
            bpf_kallsyms: address("bpf_kallsyms"),
            kprobe_table: address("kprobe_table"),
            mem_section: address("mem_section"),
            optprobe_template_length: template.and_then(|(start, end)| end.0.checked_sub(start.0)),
            has_graph_tracer: address("return_to_handler").is_some(),
            has_uprobes: address("uprobe_notify_resume").is_some(),
            is_smp: address("__per_cpu_offset").is_some(),
            has_canary: address("__stack_chk_fail").is_some(),
        }
    }
}
