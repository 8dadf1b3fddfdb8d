//! Loaded modules, from the list `modules` (include/linux/module.h).
//!
//! A module has two pieces of text: its core, and init text that is freed once it has started.
//! `struct module` describes them either in `core_layout` and `init_layout`, which each begin with
//! text, or in two elements of the array `mem`. The kernel zeroes the description of what it frees.

use std::ops::Range;

use arrayvec::ArrayVec;
use serde::{Deserialize, Serialize};

use super::types::Types;
use super::{list, pointer, read_name};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::OrcTables;

/// `sizeof(Elf64_Sym)`.
const SYMBOL_SIZE: u64 = 24;
/// The limit for the symbols and for their strings. The largest modules have a few MiB of each.
const MAX_TABLE: u64 = 16 << 20;
/// Modules are linked with `--build-id=sha1`.
const BUILD_ID_SIZE: usize = 20;
/// The sizes of the owner and of the id, `NT_GNU_BUILD_ID`, and the owner.
const BUILD_ID_HEADER: &[u8] = b"\x04\0\0\0\x14\0\0\0\x03\0\0\0GNU\0";
/// A module has two or three.
const MAX_NOTE_SECTIONS: u64 = 4;

/// One piece of a module's text.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Module {
    /// The module's name, as bytes from the guest.
    pub name: ArrayVec<u8, 64>,
    /// Its GNU build id, if sysfs shows that.
    pub build_id: Option<[u8; BUILD_ID_SIZE]>,
    /// The addresses of this text.
    pub range: Range<u64>,
    /// Whether it is the init text.
    pub is_init: bool,
    /// The unwind tables, which cover both pieces.
    pub orc: Option<OrcTables>,
    /// Where the array of `Elf64_Sym` is now: once the module has started, a table without the
    /// init symbols takes its place. At most 16 MiB; empty if unknown.
    pub symtab: Range<u64>,
    /// Where their names are now. At most 16 MiB; empty if unknown.
    pub strtab: Range<u64>,
}

/// The offsets of a pointer and a 32-bit length in `struct module`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Region {
    base: u64,
    size: u64,
}

impl Region {
    /// The core and init layouts, as long as their member `size` says.
    fn layouts(types: &Types, size: &str) -> Option<[Self; 2]> {
        let at = |layout| Self::at(types, types.get("module", layout)?, "module_layout", size);
        Some([at("core_layout")?, at("init_layout")?])
    }

    /// The core and init text in `mem`.
    fn memories(types: &Types) -> Option<[Self; 2]> {
        let at = |kind| {
            let index = types.get("mod_mem_type", kind)?;
            let element = index.checked_mul(types.size("module_memory")?)?;
            let offset = types.get("module", "mem")?.checked_add(element)?;
            Self::at(types, offset, "module_memory", "size")
        };
        Some([at("MOD_TEXT")?, at("MOD_INIT_TEXT")?])
    }

    fn at(types: &Types, offset: u64, tag: &str, size: &str) -> Option<Self> {
        let member = |name| offset.checked_add(types.get(tag, name)?);
        Some(Self { base: member("base")?, size: member(size)? })
    }

    fn holding(
        self,
        memory: &impl VirtualMemory,
        module: VirtAddr,
        address: VirtAddr,
    ) -> Option<Range<u64>> {
        let base = pointer(memory, module + self.base).filter(|&base| base <= address)?.0;
        let end = base.checked_add(memory.read_u32(module + self.size)?.into())?;
        (address.0 < end).then_some(base..end)
    }
}

/// Offsets in `struct module`.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Orc {
    count: u64,
    ips: u64,
    entries: u64,
}

impl Orc {
    fn new(types: &Types) -> Option<Self> {
        let arch = types.get("module", "arch")?;
        let at = |member| arch.checked_add(types.get("mod_arch_specific", member)?);
        Some(Self { count: at("num_orcs")?, ips: at("orc_unwind_ip")?, entries: at("orc_unwind")? })
    }

    fn read(&self, memory: &impl VirtualMemory, module: VirtAddr) -> Option<OrcTables> {
        Some(OrcTables {
            ips: pointer(memory, module + self.ips)?,
            entries: pointer(memory, module + self.entries)?,
            count: memory.read_u32(module + self.count)?,
        })
    }
}

/// The way to the files of `/sys/module/NAME/notes`, each of which points to one of the module's
/// note sections (kernel/module/sysfs.c).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Notes {
    pointer: u64,
    files: u64,
    file_size: u64,
    section: u64,
}

impl Notes {
    fn new(types: &Types) -> Option<Self> {
        Some(Self {
            pointer: types.get("module", "notes_attrs")?,
            files: types.get("module_notes_attrs", "attrs")?,
            file_size: types.size("bin_attribute")?,
            section: types.get("bin_attribute", "private")?,
        })
    }

    fn build_id(
        &self,
        memory: &impl VirtualMemory,
        module: VirtAddr,
    ) -> Option<[u8; BUILD_ID_SIZE]> {
        let files = pointer(memory, module + self.pointer)? + self.files;
        let mut note = [0; BUILD_ID_HEADER.len() + BUILD_ID_SIZE];
        (0..MAX_NOTE_SECTIONS).find_map(|index| {
            let file = files + index.wrapping_mul(self.file_size);
            memory.read(pointer(memory, file + self.section)?, &mut note)?;
            note.strip_prefix(BUILD_ID_HEADER)?.try_into().ok()
        })
    }
}

/// The length of a module's strings is not recorded, but what follows them is
/// (`layout_symtab` in kernel/module/kallsyms.c).
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
enum StringsEnd {
    /// The type letters follow, and this is the offset of the pointer to them.
    Typetab(u64),
    /// They are last in one of these.
    Layout([Region; 2]),
}

/// The offset of the pointer to a module's `mod_kallsyms`, and offsets in that.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Kallsyms {
    pointer: u64,
    symtab: u64,
    count: u64,
    strtab: u64,
    strings_end: StringsEnd,
}

impl Kallsyms {
    fn new(types: &Types) -> Option<Self> {
        let at = |member| types.get("mod_kallsyms", member);
        Some(Self {
            pointer: types.get("module", "kallsyms")?,
            symtab: at("symtab")?,
            count: at("num_symtab")?,
            strtab: at("strtab")?,
            strings_end: match at("typetab") {
                Some(offset) => StringsEnd::Typetab(offset),
                None => StringsEnd::Layout(Region::layouts(types, "size")?),
            },
        })
    }

    fn read(&self, memory: &impl VirtualMemory, module: VirtAddr) -> Option<[Range<u64>; 2]> {
        let tables = pointer(memory, module + self.pointer)?;
        let symtab = pointer(memory, tables + self.symtab)?;
        let strtab = pointer(memory, tables + self.strtab)?;
        let symtab_end = symtab + u64::from(memory.read_u32(tables + self.count)?) * SYMBOL_SIZE;
        let strtab_end = match self.strings_end {
            StringsEnd::Typetab(offset) => memory.read_u64(tables + offset)?,
            StringsEnd::Layout(layouts) => {
                layouts.iter().find_map(|layout| layout.holding(memory, module, strtab))?.end
            }
        };
        let table = |start, end: u64| (end.checked_sub(start)? <= MAX_TABLE).then_some(start..end);
        Some([table(symtab.0, symtab_end.0)?, table(strtab.0, strtab_end)?])
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub(super) struct Modules {
    pub head: VirtAddr,
    node: u64,
    state: u64,
    unformed: u64,
    name: u64,
    /// Core, then init.
    text: [Region; 2],
    orc: Option<Orc>,
    kallsyms: Option<Kallsyms>,
    notes: Option<Notes>,
}

impl Modules {
    pub fn new(head: VirtAddr, types: &Types) -> Option<Self> {
        Some(Self {
            head,
            node: types.get("module", "list")?,
            state: types.get("module", "state")?,
            unformed: types.get("module_state", "MODULE_STATE_UNFORMED")?,
            name: types.get("module", "name")?,
            text: Region::memories(types).or_else(|| Region::layouts(types, "text_size"))?,
            orc: Orc::new(types),
            kallsyms: Kallsyms::new(types),
            notes: Notes::new(types),
        })
    }

    /// The core text of the `struct module` at `module`, whatever its state.
    pub fn core(&self, memory: &impl VirtualMemory, module: VirtAddr) -> Option<Module> {
        let base = pointer(memory, module + self.text[0].base)?;
        self.read(memory, module, self.text[0].holding(memory, module, base)?, false)
    }

    /// The module with the list node `node`, if its text holds `address`.
    pub fn holding(
        &self,
        memory: &impl VirtualMemory,
        node: VirtAddr,
        address: VirtAddr,
    ) -> Option<Module> {
        let module = list::container(node, self.node);
        let (range, is_init) = (self.text.iter().zip([false, true]))
            .find_map(|(text, is_init)| Some((text.holding(memory, module, address)?, is_init)))?;
        if u64::from(memory.read_u32(module + self.state)?) == self.unformed {
            return None;
        }
        self.read(memory, module, range, is_init)
    }

    fn read(
        &self,
        memory: &impl VirtualMemory,
        module: VirtAddr,
        range: Range<u64>,
        is_init: bool,
    ) -> Option<Module> {
        let name = read_name(memory, module + self.name)?;
        let orc = self.orc.and_then(|orc| orc.read(memory, module));
        let [symtab, strtab] =
            self.kallsyms.and_then(|it| it.read(memory, module)).unwrap_or_default();
        let build_id = self.notes.and_then(|notes| notes.build_id(memory, module));
        Some(Module { name, build_id, range, is_init, orc, symtab, strtab })
    }
}
