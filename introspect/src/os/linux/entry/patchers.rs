//! The functions with which x86 Linux checks or copies its own code before it patches that.
//!
//! A breakpoint that one of them finds would stop ftrace for good, panic the kernel, or be copied
//! into a kprobe. So it is removed when the function is entered.

use serde::{Deserialize, Serialize};

use super::Entry;
use crate::image::Kernel;
use crate::memory::{VirtAddr, VirtualMemory};
use crate::symbols::SymbolTable;

/// The offset of `addr` in `struct kprobe`, after two list nodes and a count.
const KPROBE_ADDRESS: u64 = 40;

/// How a function's arguments name the code that it is about to read.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Patcher {
    /// The first is its address.
    Address,
    /// The first two are a static call and its trampoline.
    StaticCall,
    /// The first is a `struct jump_entry`.
    JumpLabel,
    /// The first is a `struct kprobe`. The whole function around it is decoded.
    Kprobe,
    /// Its arguments do not name the code.
    Anywhere,
}

const FUNCTIONS: [(&str, Patcher); 5] = [
    ("bpf_arch_text_poke", Patcher::Address),
    ("arch_static_call_transform", Patcher::StaticCall),
    ("arch_jump_label_transform", Patcher::JumpLabel),
    ("arch_jump_label_transform_queue", Patcher::JumpLabel),
    ("arch_prepare_kprobe", Patcher::Kprobe),
];

impl Patcher {
    /// Those that `kernel` has.
    pub fn all(kernel: &Kernel, symbols: &SymbolTable) -> Vec<(Entry, Self)> {
        // Never the compiler's copies, which may take other arguments.
        let find = |(name, patcher)| {
            let entry = Entry::at(kernel, symbols, symbols.address_of(name)?);
            entry.is_in_x86_linux.then_some((entry, patcher))
        };
        let ftrace = find(("ftrace_verify_code", Self::Address))
            .or_else(|| find(("ftrace_modify_all_code", Self::Anywhere)));
        FUNCTIONS.into_iter().filter_map(find).chain(ftrace).collect()
    }

    /// Whether it could ever meet a breakpoint at `entry`.
    pub fn may_read(self, entry: &Entry) -> bool {
        self == Self::Kprobe || entry.is_patchable
    }

    /// Whether it will, now that it is entered with `arguments`.
    pub fn will_read(
        self,
        entry: &Entry,
        arguments: [VirtAddr; 2],
        memory: &impl VirtualMemory,
        bias: u64,
    ) -> bool {
        let [first, second] = arguments;
        let end = if self == Self::Kprobe { entry.end } else { entry.site + 1 };
        let is_near = |at: u64| (entry.start.0..end.0).contains(&at.wrapping_sub(bias));
        self.may_read(entry)
            && match self {
                Self::Address => is_near(first.0),
                Self::StaticCall => is_near(first.0) || is_near(second.0),
                // The address is relative to the entry since Linux 4.20.
                Self::JumpLabel => {
                    let relative = |it: u32| first.0.wrapping_add_signed(it.cast_signed().into());
                    memory.read_u32(first).map(relative).is_some_and(is_near)
                        || memory.read_u64(first).is_some_and(is_near)
                }
                Self::Kprobe => memory.read_u64(first + KPROBE_ADDRESS).is_some_and(is_near),
                Self::Anywhere => true,
            }
    }
}
