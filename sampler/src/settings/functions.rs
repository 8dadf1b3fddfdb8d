//! Which branches enter a function, as an `mcount` hook at its head would see them.
//!
//! Call instructions do not tell. A tail call is a jump. A retpoline calls a thunk, which calls
//! into itself and then *returns* to the function. So an entry is told by where a branch leads:
//! to a function's first instruction, by a call, or by any other branch from outside it.
//!
//! Only the kernel's image has known bounds. In other code, each call is an entry.

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};
use tprof_introspect::memory::VirtAddr;
use tprof_introspect::symbols::{Symbol, SymbolTable};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
enum Role {
    Function,
    /// The unlikely paths of the function that starts here, which the compiler has moved away.
    ColdPartOf(u64),
    /// It stands in for an indirect branch or a return.
    Thunk,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
struct Span {
    start: u64,
    size: u64,
    role: Role,
}

impl Span {
    /// The start of the function that it is, or is part of.
    fn owner(&self) -> u64 {
        if let Role::ColdPartOf(owner) = self.role { owner } else { self.start }
    }
}

/// The bounds of the kernel's functions: ascending, disjoint, and at link-time addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Functions(Vec<Span>);

impl Functions {
    pub(crate) fn new(symbols: &SymbolTable) -> Self {
        let starts: FxHashMap<_, _> = symbols.iter().map(|it| (it.name, it.start)).collect();
        let span = |Symbol { start, size, name }| {
            let role = match owner_of_cold_part(name) {
                Some(owner) => Role::ColdPartOf(starts.get(owner).copied().unwrap_or(start)),
                None if is_thunk(name) => Role::Thunk,
                None => Role::Function,
            };
            Span { start, size, role }
        };
        Self(symbols.iter().map(span).collect())
    }

    /// Whether a taken branch at `from` that led to `to` has entered a function. The kernel runs
    /// `bias` above its link-time address.
    pub(crate) fn is_entry(&self, is_call: bool, from: VirtAddr, to: VirtAddr, bias: u64) -> bool {
        let [from, to] = [from, to].map(|address| address.0.wrapping_sub(bias));
        let Some(target) = self.at(to) else { return is_call };
        let is_from_outside = self.at(from).is_none_or(|it| it.owner() != target.start);
        match target.role {
            Role::Function if to == target.start => is_call || is_from_outside,
            // Assembly may have a second way in. A call from within is an inlined retpoline.
            Role::Function => is_call && is_from_outside,
            Role::ColdPartOf(_) | Role::Thunk => false,
        }
    }

    /// The return address that names the caller of a call which returns to `next`. For a call in a
    /// cold part, that is one in the head of its function.
    pub(crate) fn caller(&self, next: VirtAddr, bias: u64) -> VirtAddr {
        match self.at(next.0.wrapping_sub(bias).wrapping_sub(1)).map(|it| it.role) {
            Some(Role::ColdPartOf(owner)) => VirtAddr(owner) + bias + 1,
            _ => next,
        }
    }

    fn at(&self, address: u64) -> Option<&Span> {
        let last = self.0.partition_point(|it| it.start <= address).checked_sub(1)?;
        self.0.get(last).filter(|it| address - it.start < it.size)
    }
}

/// `f` for `f.cold` or `f.cold.1`.
fn owner_of_cold_part(name: &str) -> Option<&str> {
    let (owner, rest) = name.rsplit_once(".cold")?;
    (rest.is_empty() || rest.starts_with('.')).then_some(owner)
}

/// The names are GCC's, Clang's, and those of Linux's arch/x86/lib/retpoline.S.
fn is_thunk(name: &str) -> bool {
    const INDIRECT: [&str; 2] = ["__x86_indirect_", "__llvm_retpoline_"];
    // C functions such as `srso_show_state` have these prefixes too.
    const MITIGATIONS: [&str; 5] = ["__x86_", "srso_", "retbleed_", "its_", "call_depth_"];
    const RETURNS: [&str; 3] = ["_return_thunk", "_safe_ret", "_untrain_ret"];
    let starts_with_any = |prefixes: &[&str]| prefixes.iter().any(|it| name.starts_with(it));
    starts_with_any(&INDIRECT)
        || starts_with_any(&MITIGATIONS) && RETURNS.iter().any(|it| name.ends_with(it))
}
