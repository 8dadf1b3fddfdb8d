//! Where the members of the kernel's structs lie, whichever format says so.
//!
//! BTF and DWARF are both reduced to the few C types that the readers use. As in C, the members
//! of an anonymous struct or union count as members of the type around it.

mod btf;
mod dwarf;

use std::collections::HashMap;

/// The tags of the structs and enums that are kept. C has one name space for both.
const WANTED: &[&str] = &[
    "address_space",
    "arch_optimized_insn",
    "arch_specific_insn",
    "backing_file",
    "bin_attribute",
    "bpf_ksym",
    "dentry",
    "fgraph_ops",
    "file",
    "folio",
    "fs_struct",
    "ftrace_ret_stack",
    "inode",
    "kprobe",
    "kretprobe_instance",
    "maple_arange_64",
    "maple_range_64",
    "maple_tree",
    "maple_type",
    "mem_section",
    "mm_struct",
    "mod_arch_specific",
    "mod_kallsyms",
    "mod_mem_type",
    "module",
    "module_layout",
    "module_memory",
    "module_notes_attrs",
    "module_state",
    "mount",
    "optimized_kprobe",
    "page",
    "pageflags",
    "path",
    "pcpu_hot",
    "pid",
    "pt_regs",
    "qstr",
    "rb_node",
    "rethook_node",
    "return_instance",
    "sched_entity",
    "signal_struct",
    "task_struct",
    "thread_struct",
    "upid",
    "uprobe_task",
    "uprobes_state",
    "vfsmount",
    "vm_area_struct",
    "vm_special_mapping",
    "xa_node",
    "xarray",
    "xol_area",
];
/// Linux nests anonymous types about three deep. A hostile one may contain itself.
const MAX_NESTING: u32 = 8;
/// `task_struct` has about 300.
const MAX_MEMBERS: usize = 4096;

/// A struct with its members' byte offsets, or an enum with its values.
#[derive(Debug, Default)]
struct Type {
    size: u64,
    members: HashMap<String, u64>,
}

/// The wanted types of one kernel.
#[derive(Debug)]
pub struct Types {
    wanted: &'static [&'static str],
    found: HashMap<&'static str, Type>,
}

/// None yet, of those that a guest's readers use.
impl Default for Types {
    fn default() -> Self {
        Self { wanted: WANTED, found: HashMap::new() }
    }
}

impl Types {
    /// The byte offset of a struct's member, or the value of an enum's.
    pub fn get(&self, tag: &str, member: &str) -> Option<u64> {
        self.find(tag)?.members.get(member).copied()
    }

    /// The size of a struct in bytes.
    pub fn size(&self, tag: &str) -> Option<u64> {
        self.find(tag).map(|it| it.size)
    }

    fn find(&self, tag: &str) -> Option<&Type> {
        debug_assert!(self.wanted.contains(&tag), "{tag} is not kept");
        self.found.get(tag)
    }

    /// `tag`, if it is wanted and still unknown. A driver may reuse a tag for a type of its own,
    /// but the core is linked first, so the first definition is the right one.
    fn missing(&self, tag: &[u8]) -> Option<&'static str> {
        self.wanted
            .iter()
            .copied()
            .find(|it| it.as_bytes() == tag)
            .filter(|it| !self.found.contains_key(it))
    }
}
