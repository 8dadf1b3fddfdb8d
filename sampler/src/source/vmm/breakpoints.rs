//! Which of a run's hooks want their breakpoints now, and which may have missed entries.
//!
//! A trigger's breakpoint is wanted until it has been hit, and any other while sampling is on. It
//! can be set once the kernel's code is there, and is removed while Linux patches that code. If the
//! guest runs without a breakpoint that is wanted, the counts that depend on it are partial.
//!
//! All vCPUs must ask for the same breakpoints, so the facts are shared, and each vCPU keeps a list
//! that it renews when they change.

use std::ops::Range;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::os::linux::entry::{Patch, Patcher};
use tprof_machine::Cpu;

use super::arch::{self, Host};
use crate::capture::{Architecture, Guest, GuestMemory};
use crate::settings::{Hook, MAX_HOOKS, Purpose, Trigger};

/// The most functions of modules in a whole run. One that is loaded again counts again.
const MAX_ADDED: usize = 4 * MAX_HOOKS;

const TOO_EARLY: &str = "the guest ran before the breakpoint could be set";
const PATCHED: &str = "the guest patched the function, and the breakpoint gave way";

/// Whether a hook can have its breakpoint.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Readiness {
    Ready,
    /// When its code is mapped, and is not being patched.
    WhenSettled,
    /// When Linux has replaced this code.
    WhenPatched(Patch),
    /// Its memory may hold anything by now.
    Never,
}

impl Readiness {
    fn pack(self) -> u64 {
        match self {
            Self::Ready => 0,
            Self::WhenSettled => 1,
            Self::WhenPatched([a, b, c, d, e]) => u64::from_le_bytes([2, a, b, c, d, e, 0, 0]),
            Self::Never => 3,
        }
    }

    fn unpack(packed: u64) -> Self {
        match packed.to_le_bytes() {
            [0, ..] => Self::Ready,
            [1, ..] => Self::WhenSettled,
            [2, code @ .., _, _] => Self::WhenPatched(code),
            _ => Self::Never,
        }
    }
}

struct HookState {
    hook: Hook,
    readiness: AtomicU64,
    has_been_ready: AtomicBool,
    /// Whether its module has gone.
    is_removed: AtomicBool,
    /// The first reason for which entries may have been missed.
    gap: OnceLock<&'static str>,
}

impl HookState {
    fn new(hook: &Hook) -> Self {
        let first = hook.entry.early_call.map_or(Readiness::WhenSettled, Readiness::WhenPatched);
        Self {
            hook: hook.clone(),
            readiness: AtomicU64::new(first.pack()),
            has_been_ready: AtomicBool::new(false),
            is_removed: AtomicBool::new(false),
            gap: OnceLock::new(),
        }
    }

    fn readiness(&self) -> Readiness {
        Readiness::unpack(self.readiness.load(SeqCst))
    }

    fn is_ready(&self) -> bool {
        self.readiness() == Readiness::Ready
    }

    fn note_gap(&self, why: &'static str) {
        match self.hook.purpose {
            Purpose::Guard(_) => {}
            // No module is loaded that early.
            Purpose::ModuleLoaded | Purpose::ModuleFreed if why == TOO_EARLY => {}
            _ => _ = self.gap.set(why),
        }
    }
}

/// The hooks of one machine.
pub(super) struct Hooks {
    fixed: Vec<HookState>,
    /// Those in modules, filled from the start.
    added: Box<[OnceLock<Box<HookState>>]>,
    /// Goes up after each change of a hook's readiness.
    changes: AtomicU64,
    /// For each [`Trigger`], whether it has fired.
    fired: [AtomicBool; 2],
}

impl Hooks {
    pub(super) fn new(hooks: &[Hook]) -> Self {
        let (changes, fired) = Default::default();
        let added = (0..MAX_ADDED).map(|_| OnceLock::new()).collect();
        Self { fixed: hooks.iter().map(HookState::new).collect(), added, changes, fired }
    }

    fn all(&self) -> impl Iterator<Item = &HookState> {
        self.fixed.iter().chain(self.added.iter().map_while(OnceLock::get).map(Box::as_ref))
    }

    fn live(&self) -> impl Iterator<Item = &HookState> {
        self.all().filter(|it| !it.is_removed.load(SeqCst))
    }

    /// Adds a hook in a module that has yet to run. False if there is no room.
    pub(super) fn add(&self, hook: &Hook) -> bool {
        let mut state =
            Some(Box::new(HookState::new(hook))).filter(|_| self.live().count() < MAX_HOOKS);
        let Some(new) = &state else { return false };
        new.readiness.store(Readiness::Ready.pack(), SeqCst);
        new.has_been_ready.store(true, SeqCst);
        for slot in &self.added {
            state = state.and_then(|it| slot.set(it).err());
        }
        self.changes.fetch_add(1, SeqCst);
        state.is_none()
    }

    /// Removes those in a module's `code`, which is given by link-time addresses.
    pub(super) fn remove(&self, code: &Range<u64>) {
        for state in self.live().skip(self.fixed.len()) {
            state.is_removed.fetch_or(code.contains(&state.hook.entry.site.0), SeqCst);
        }
        self.changes.fetch_add(1, SeqCst);
    }

    pub(super) fn has(&self, purpose: Purpose) -> bool {
        self.live().any(|it| it.hook.purpose == purpose)
    }

    /// The hooks whose breakpoint is at this link-time address.
    pub(super) fn at(&self, site: VirtAddr) -> impl Iterator<Item = &Hook> {
        self.live().map(|it| &it.hook).filter(move |hook| hook.entry.site == site)
    }

    /// The trigger that a hit at `site` fires. If it could be both, the next hit is the stop.
    pub(super) fn fire(&self, site: VirtAddr) -> Option<Trigger> {
        self.at(site).find_map(|hook| match hook.purpose {
            Purpose::Trigger(it) => (!self.fired[it as usize].swap(true, SeqCst)).then_some(it),
            _ => None,
        })
    }

    pub(super) fn has_fired(&self, trigger: Trigger) -> bool {
        self.fired[trigger as usize].load(SeqCst)
    }

    /// Whether the event with this index, which may come from steps, can have missed something.
    pub(super) fn is_partial(&self, event: usize, is_stepped: bool) -> bool {
        self.all().filter(|it| it.gap.get().is_some()).any(|it| match it.hook.purpose {
            Purpose::Event(index) => index == event,
            Purpose::Within | Purpose::Resume => is_stepped,
            Purpose::Trigger(_) | Purpose::ModuleLoaded | Purpose::ModuleFreed => true,
            Purpose::Guard(_) => false,
        })
    }

    /// A line for the user about each hook that can have missed entries.
    pub(super) fn notices(&self) -> impl Iterator<Item = String> {
        self.all().filter_map(|HookState { hook, gap, .. }| {
            Some(format!("{} may have missed entries: {}", hook.name, gap.get()?))
        })
    }

    fn is_wanted(&self, hook: &Hook, is_on: bool) -> bool {
        match hook.purpose {
            Purpose::Trigger(trigger) => !self.has_fired(trigger),
            Purpose::Guard(patcher) => self.live().any(|it| {
                !matches!(it.hook.purpose, Purpose::Guard(_))
                    && patcher.may_read(&it.hook.entry)
                    && it.has_been_ready.load(SeqCst)
                    && self.is_wanted(&it.hook, is_on)
            }),
            Purpose::ModuleLoaded | Purpose::ModuleFreed => true,
            _ => is_on,
        }
    }

    fn withdraw(&self, state: &HookState, until: Readiness, why: &'static str) {
        state.note_gap(why);
        state.readiness.store(until.pack(), SeqCst);
        self.changes.fetch_add(1, SeqCst);
    }

    /// `cpu` has entered a patcher, so the breakpoints that it would find must go.
    pub(super) fn withdraw_for_patch(
        &self,
        patcher: Patcher,
        is_on: bool,
        bias: u64,
        cpu: &mut Cpu,
    ) {
        let (arguments, memory) = (cpu.arguments(), cpu.memory());
        for state @ HookState { hook, .. } in self.live() {
            if patcher.will_read(&hook.entry, arguments, &memory, bias)
                && self.is_wanted(hook, is_on)
                && state.readiness() != Readiness::Never
            {
                let code = hook.entry.settled_code(&memory, bias);
                let until = code.map_or(Readiness::WhenSettled, Readiness::WhenPatched);
                self.withdraw(state, until, PATCHED);
            }
        }
    }

    fn find_ready(&self, guest: &Guest, cpu: &mut Cpu) {
        // The search for Linux is slow, and cannot succeed until it runs in the upper half.
        let may_search = cpu.ip().0.cast_signed() < 0;
        let ram = cpu.ram();
        let memory = ram.through(cpu.paging());
        let bias = if may_search { Host::bias(guest, &memory, cpu) } else { guest.known_bias() };
        let Some(bias) = bias else { return };
        for state in self.live() {
            let (before, code) =
                (state.readiness(), || state.hook.entry.settled_code(&memory, bias));
            let is_ready = match before {
                Readiness::Ready | Readiness::Never => false,
                Readiness::WhenSettled => code().is_some(),
                Readiness::WhenPatched(old) => code().is_some_and(|code| code != old),
            };
            let (before, ready) = (before.pack(), Readiness::Ready.pack());
            if is_ready && state.readiness.compare_exchange(before, ready, SeqCst, SeqCst).is_ok() {
                state.has_been_ready.store(true, SeqCst);
                self.changes.fetch_add(1, SeqCst);
            }
        }
    }
}

/// All that the list depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
struct ListKey {
    is_on: bool,
    changes: u64,
    fired: [bool; 2],
}

/// One vCPU's list.
pub(super) struct Breakpoints<'a> {
    hooks: &'a Hooks,
    guest: &'a Guest,
    addresses: Vec<VirtAddr>,
    made_from: Option<ListKey>,
    /// Whether every hook was ready then.
    is_complete: bool,
}

impl<'a> Breakpoints<'a> {
    pub(super) fn new(hooks: &'a Hooks, guest: &'a Guest) -> Self {
        let addresses = Vec::with_capacity(hooks.live().count());
        Self { hooks, guest, addresses, made_from: None, is_complete: false }
    }

    fn was_on(&self) -> bool {
        self.made_from.is_some_and(|it| it.is_on)
    }

    /// The run-time addresses, each once.
    pub(super) fn wanted(&mut self, is_on: bool, cpu: &mut Cpu) -> &[VirtAddr] {
        let hooks = self.hooks;
        let changes = hooks.changes.load(SeqCst);
        if !self.is_complete || self.made_from.is_some_and(|it| it.changes != changes) {
            self.note_gaps(cpu);
            hooks.find_ready(self.guest, cpu);
        }
        let fired = [Trigger::Start, Trigger::Stop].map(|trigger| hooks.has_fired(trigger));
        let key = ListKey { is_on, changes: hooks.changes.load(SeqCst), fired };
        if self.made_from.replace(key) != Some(key) {
            self.is_complete = hooks.live().all(HookState::is_ready);
            let set = hooks.live().filter(|it| it.is_ready() && hooks.is_wanted(&it.hook, is_on));
            let placed = |it: &HookState| Some(it.hook.entry.site + self.guest.known_bias()?);
            self.addresses.clear();
            self.addresses.extend(set.filter_map(placed));
            self.addresses.sort_unstable();
            self.addresses.dedup();
        }
        &self.addresses
    }

    /// Notes the hooks that were wanted, and not ready, when the vCPU last ran.
    pub(super) fn note_gaps(&self, cpu: &mut Cpu) {
        let is_before_linux = self.guest.os.is_linux() && !arch::may_have_started_linux(cpu);
        if self.made_from.is_none() || is_before_linux {
            return;
        }
        for state in self.hooks.live() {
            if !state.is_ready() && self.hooks.is_wanted(&state.hook, self.was_on()) {
                state.note_gap(TOO_EARLY);
            }
        }
    }

    /// The machine has found the breakpoint at `address` missing, or could not set it.
    pub(super) fn lose(&self, address: VirtAddr, why: &'static str) {
        let Some(bias) = self.guest.known_bias() else { return };
        let (hooks, site) = (self.hooks, address + bias.wrapping_neg());
        for state @ HookState { hook, .. } in hooks.live() {
            if hook.entry.site == site && state.is_ready() && hooks.is_wanted(hook, self.was_on()) {
                let until = if hook.is_freed { Readiness::Never } else { Readiness::WhenSettled };
                hooks.withdraw(state, until, why);
            }
        }
    }
}
