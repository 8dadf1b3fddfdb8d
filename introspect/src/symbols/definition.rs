//! Symbols as their sources give them, and the choice between names for one address.

use std::fmt::{self, Write};
use std::sync::Arc;

use super::{MAX_NAME_LENGTH, SymbolBudget, TooManySymbols};

/// Linux's sections of code, with the symbols at their two ends. Every kernel has the first two,
/// and the rest are arm64's (arch/arm64/kernel/vmlinux.lds.S). Each holds its own alternatives.
pub(crate) const LINUX_CODE: [(&str, &str, &str); 6] = [
    (".text", "_stext", "_etext"),
    (".init.text", "_sinittext", "_einittext"),
    (".exit.text", "__exittext_begin", "__exittext_end"),
    (".idmap.text", "__idmap_text_start", "__idmap_text_end"),
    (".entry.tramp.text", "__entry_tramp_text_start", "__entry_tramp_text_end"),
    (".hibernate_exit.text", "__hibernate_exit_text_start", "__hibernate_exit_text_end"),
];

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    Code,
    Data,
    /// A number and not a place, such as a per-CPU offset. It neither slides nor ends a function.
    Absolute,
}

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Binding {
    Global,
    Local,
    Weak,
    /// Of a version that only old programs link to, such as `cfree` beside `free`.
    Superseded,
}

#[derive(Clone, Debug)]
pub(crate) struct Definition {
    pub address: u64,
    /// Zero if unknown.
    pub size: u64,
    pub kind: Kind,
    pub binding: Binding,
    pub name: Arc<str>,
}

impl Definition {
    pub fn new(address: u64, size: u64, kind: Kind, binding: Binding, name: &str) -> Self {
        let name = &name[..name.floor_char_boundary(MAX_NAME_LENGTH)];
        // mold has symbols of its own for PLT stubs.
        let name = match name.strip_suffix("$plt").or_else(|| name.strip_suffix("$pltgot")) {
            Some(callee) => format!("{}@plt", demangle(callee).as_deref().unwrap_or(callee)).into(),
            None => demangle(name).map_or_else(|| name.into(), Arc::from),
        };
        Self { address, size, kind, binding, name }
    }

    /// Takes the kind and binding from a type letter of `nm`.
    pub fn listed(address: u64, size: u64, letter: char, name: &str) -> Self {
        let kind = match letter {
            't' | 'T' | 'w' | 'W' | 'i' => Kind::Code,
            'a' | 'A' | 'N' => Kind::Absolute,
            _ => Kind::Data,
        };
        let binding = match letter {
            'w' | 'W' | 'v' | 'V' => Binding::Weak,
            'A'..='Z' | 'i' | 'u' => Binding::Global,
            _ => Binding::Local,
        };
        Self::new(address, size, kind, binding, name)
    }

    /// Whether this may name a sample. The bounds of a text section are typed as code too.
    pub(super) fn names_code(&self) -> bool {
        // arm64's position-independent start-up code has aliases for some of them.
        let name = self.name.strip_prefix("__pi_").unwrap_or(&self.name);
        let bound = matches!(name, "_text" | "_stext" | "_etext" | "_sinittext" | "_einittext")
            || matches!(name, "etext" | "__etext" | "__executable_start")
            || name.starts_with("__") && name.ends_with("text_start")
            || name.starts_with("__") && name.ends_with("text_begin")
            || name.starts_with("__") && name.ends_with("text_end");
        self.kind == Kind::Code && !name.is_empty() && (self.size != 0 || !bound)
    }

    /// Orders aliases, the most useful first. It is total, so the order of a file never matters.
    pub(super) fn rank(&self) -> impl Ord {
        let name = &*self.name;
        // Real functions have such names too, so they only lose to an alias.
        let like_a_bound = name.strip_prefix("__").is_some_and(|rest| {
            ["start_", "stop_", "end_", "pfx_"].iter().any(|prefix| rest.starts_with(prefix))
                || ["_start", "_begin", "_end", "_array"]
                    .iter()
                    .any(|suffix| rest.ends_with(suffix))
        });
        // A system call without arguments is also `__do_sys_*` and `__ia32_sys_*`.
        let system_call = name.starts_with("__x64_sys_") || name.starts_with("__arm64_sys_");
        let underscores = name.bytes().take_while(|&byte| byte == b'_').count();
        (self.size == 0, !system_call, like_a_bound, underscores, self.binding, name, self.size)
    }
}

/// The definitions of one source, kept within the limits.
pub(crate) struct Definitions {
    /// Added to only by [`Self::push`].
    pub all: Vec<Definition>,
    budget: SymbolBudget,
}

impl Definitions {
    pub fn new(budget: SymbolBudget) -> Self {
        Self { all: Vec::new(), budget }
    }

    pub fn push(&mut self, definition: Definition) -> Result<(), TooManySymbols> {
        if is_mapping_symbol(definition.name.as_bytes()) {
            return Ok(());
        }
        self.budget.take(definition.name.len())?;
        // The demangler may have written this much before it gave up.
        if looks_mangled(&definition.name) {
            self.budget.spend(MAX_NAME_LENGTH)?;
        }
        self.all.push(definition);
        Ok(())
    }

    /// Type letters overstate what is code: `W` is also weak data, and the linker's own symbols
    /// borrow the letter of a nearby section. Linux's bounds, if present, say what really is.
    pub(super) fn confine_linux_code(&mut self) {
        let address =
            |name| self.all.iter().filter(|it| &*it.name == name).map(|it| it.address).min();
        let later = LINUX_CODE.map(|(_, start, end)| Some(address(start)?..address(end)?));
        let (Some(text_end), [_, Some(_), ..]) = (address("_etext"), &later) else { return };
        for definition in self.all.iter_mut().filter(|it| it.kind == Kind::Code) {
            let address = definition.address;
            if address >= text_end && !later.iter().flatten().any(|it| it.contains(&address)) {
                definition.kind = Kind::Data;
            }
        }
    }
}

/// Whether `name` only says what follows it in Arm code: `$x`, `$a` or `$t` for instructions of
/// each kind, and `$d` for data. Linux puts a prefix before those of its hypervisor and start-up
/// code.
pub(crate) fn is_mapping_symbol(name: &[u8]) -> bool {
    let prefixes: [&[u8]; 3] = [b"__kvm_nvhe_", b"__pi_", b"__efistub_"];
    let name = prefixes.iter().find_map(|prefix| name.strip_prefix(*prefix)).unwrap_or(name);
    matches!(name, [b'$', b'a' | b'd' | b't' | b'x'] | [b'$', b'a' | b'd' | b't' | b'x', b'.', ..])
}

fn looks_mangled(name: &str) -> bool {
    name.starts_with("_Z") || name.starts_with("_R")
}

/// Gives `None` for a name that is not mangled, or would be too long.
pub(crate) fn demangle(name: &str) -> Option<String> {
    if !looks_mangled(name) || name.len() > MAX_NAME_LENGTH {
        return None;
    }
    let mut text = Bounded(String::new());
    // Rust's older scheme is a subset of C++'s, so it goes first.
    if let Ok(rust) = rustc_demangle::try_demangle(name) {
        write!(text, "{rust:#}").ok()?;
    } else {
        let options = cpp_demangle::DemangleOptions::new();
        cpp_demangle::Symbol::new(name).ok()?.structured_demangle(&mut text, &options).ok()?;
    }
    Some(text.0)
}

/// Back-references let a short mangled name expand exponentially.
struct Bounded(String);

impl Write for Bounded {
    fn write_str(&mut self, text: &str) -> fmt::Result {
        if self.0.len() + text.len() > MAX_NAME_LENGTH {
            return Err(fmt::Error);
        }
        self.0.write_str(text)
    }
}
