//! The trampolines of Linux's tracers.
//!
//! A *return trampoline* stands in for a traced function's return address. No call comes before it,
//! so it is never a caller: a walk asks for the address that it replaced, or else ends.
//! `ftrace_caller` is called from a traced function's first instruction, and on x86 each tracer
//! runs its own copy.

use std::ops::Range;

use serde::{Deserialize, Serialize};

use super::Visitor;
use super::spans::Spans;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::os::linux::SavedReturn;
use crate::symbols::SymbolTable;

/// The return trampoline of kretprobes, by each name that it has had.
const KRETPROBE: [&str; 3] =
    ["arch_rethook_trampoline", "__kretprobe_trampoline", "kretprobe_trampoline"];
const MAX_REGISTERS: u8 = 31;
const PAGE_SIZE: u64 = 4096;
/// So many bytes at the start of `ftrace_caller` only save registers, and are copied unchanged.
const FTRACE_PROLOGUE: usize = 32;

/// At link-time addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Trampolines {
    /// `return_to_handler`, the return trampoline of the function graph tracer.
    pub graph: Range<u64>,
    /// That of kretprobes.
    pub kretprobe: Range<u64>,
    /// `ftrace_caller` and its variants, on arm64.
    pub ftrace: Spans,
    /// What x86 copies of them, up to and with the first byte of the return.
    pub copied: Vec<Range<u64>>,
}

impl Trampolines {
    pub fn of(symbols: &SymbolTable) -> Self {
        let span = |name| {
            let symbol = symbols.lookup(symbols.address_of(name)?)?;
            Some(symbol.start..symbol.start.saturating_add(symbol.size))
        };
        let copied = |name| {
            let end = symbols.address_of(&format!("{name}_end"))?;
            Some(symbols.address_of(name)?..end.checked_add(1)?)
        };
        let is_ftrace = |name: &str| {
            matches!(name, "ftrace_regs_caller" | "ftrace_common" | "ftrace_call")
                || name.starts_with("ftrace_caller")
        };
        Self {
            graph: span("return_to_handler").unwrap_or_default(),
            kretprobe: KRETPROBE.into_iter().find_map(span).unwrap_or_default(),
            ftrace: symbols.iter().filter(|it| is_ftrace(it.name)).collect(),
            copied: ["ftrace_caller", "ftrace_regs_caller"]
                .into_iter()
                .filter_map(copied)
                .collect(),
        }
    }

    /// The return trampoline that holds `linked`.
    pub fn holding(&self, linked: u64) -> Option<&Range<u64>> {
        [&self.graph, &self.kretprobe].into_iter().find(|span| span.contains(&linked))
    }

    /// Whether a return trampoline starts at `linked`.
    pub fn starts_at(&self, linked: u64) -> bool {
        self.holding(linked).is_some_and(|span| span.start == linked)
    }

    /// The return address that a tracer took from `frame`.
    ///
    /// A kretprobe replaces it just before giving its record to the task. Until then the record is
    /// found by one of the general registers, which `register` gives by number.
    pub fn real_return<V: Visitor>(
        &self,
        visitor: &mut V,
        bias: u64,
        frame: u64,
        register: impl Fn(&mut V, u8) -> Option<u64>,
    ) -> Option<u64> {
        let is_real =
            |it: &SavedReturn| it.frame == frame && !self.starts_at(it.address.wrapping_sub(bias));
        let saved = visitor.saved_returns().iter().copied().find(is_real);
        let held = |number| {
            let address = register(visitor, number)?;
            visitor.return_hook_at(address)
        };
        saved.or_else(|| (0..MAX_REGISTERS).filter_map(held).find(is_real)).map(|it| it.address)
    }

    /// A copy has a page to itself (`create_trampoline` in arch/x86/kernel/ftrace.c).
    pub fn original_of_copy(
        &self,
        memory: &impl VirtualMemory,
        bias: u64,
        address: VirtAddr,
    ) -> Option<u64> {
        let prologue = |at| {
            let mut bytes = [0; FTRACE_PROLOGUE];
            memory.read(VirtAddr(at), &mut bytes).map(|()| bytes)
        };
        let offset = address.0 % PAGE_SIZE;
        self.copied.iter().find_map(|code| {
            let original = code.start.checked_add(offset).filter(|it| code.contains(it))?;
            (prologue(address.0 - offset)? == prologue(code.start.wrapping_add(bias))?)
                .then_some(original)
        })
    }
}
