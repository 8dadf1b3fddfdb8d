//! Probes the functions of a module from when Linux has loaded it until it frees it.
//!
//! This runs on the vCPU that is stopped in the loader. Unlike a sample, it allocates.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use tprof_introspect::Arch;
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::linux::Module;
use tprof_introspect::os::linux::entry::Entry;

use super::breakpoints::Hooks;
use crate::capture::{guest_string, module_functions, read_range};
use crate::settings::{Hook, MAX_HOOKS, ModuleProbe, Purpose};

const ARCH: Arch = if cfg!(target_arch = "x86_64") { Arch::X86 } else { Arch::Arm64 };
/// No more of a function is searched for jumps to its start.
const MAX_FUNCTION_BYTES: u64 = 256 << 10;

/// A run's probes of modules.
pub(super) struct ModuleProbes(Vec<State>);

struct State {
    probe: ModuleProbe,
    is_found: AtomicBool,
    /// Whether some of its functions have got no breakpoint.
    is_partial: AtomicBool,
}

impl ModuleProbes {
    pub(super) fn new(probes: Vec<ModuleProbe>) -> Self {
        let state = |probe| State { probe, is_found: false.into(), is_partial: false.into() };
        Self(probes.into_iter().map(state).collect())
    }

    /// Adds to `hooks` the functions of `module` that are to be probed.
    pub(super) fn load(
        &self,
        module: &Module,
        hooks: &Hooks,
        memory: &impl VirtualMemory,
        bias: u64,
    ) {
        let (name, mut symbols) = (guest_string(&module.name), None);
        for State { probe, is_found, is_partial } in &self.0 {
            let Some(glob) = probe.functions_in(&name) else { continue };
            let symbols = &*symbols.get_or_insert_with(|| module_functions(module, memory));
            let starts = Entry::starts(symbols, |name| glob.matches(name));
            let add = |&offset: &u64| {
                let start = module.range.start + offset;
                let size = symbols.lookup(offset).map_or(0, |it| it.size).min(MAX_FUNCTION_BYTES);
                let code = read_range(&(start..start.saturating_add(size)), memory);
                let entry = Entry::in_module(ARCH, VirtAddr(start.wrapping_sub(bias)), code);
                let (index, name) = (probe.event, probe.event_name.clone());
                hooks.add(&Hook { name, is_freed: false, entry, purpose: Purpose::Event(index) })
            };
            is_found.fetch_or(!starts.is_empty(), SeqCst);
            is_partial.fetch_or(!starts.iter().all(add), SeqCst);
        }
    }

    /// Whether the event with this index has functions that have got no breakpoint.
    pub(super) fn is_partial(&self, event: usize) -> bool {
        self.0.iter().any(|it| it.probe.event == event && it.is_partial.load(SeqCst))
    }

    /// What the user must know at the end of the run.
    pub(super) fn notices(&self) -> impl Iterator<Item = String> {
        self.0.iter().filter_map(|State { probe, is_found, is_partial }| {
            let name = &probe.event_name;
            match (probe.is_in_kernel || is_found.load(SeqCst), is_partial.load(SeqCst)) {
                (false, _) => {
                    Some(format!("{name} is in neither the kernel nor a module that was loaded, __init code aside"))
                }
                (_, true) => {
                    Some(format!("{name} has missed functions: a run watches at most {MAX_HOOKS}"))
                }
                _ => None,
            }
        })
    }
}
