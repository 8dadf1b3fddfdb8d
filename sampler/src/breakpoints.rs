//! Which of a run's hooks want their breakpoints now.
//!
//! A hook waits until the kernel's code can take a breakpoint. A moment's is then wanted until it
//! has been hit, and any other while sampling is on. All vCPUs must ask for the same ones, so the
//! facts are shared, and each vCPU keeps a list that it renews when they change.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};

use tprof_introspect::memory::VirtAddr;
use tprof_machine::Cpu;

use crate::arch::{self, AddressSpace};
use crate::hook::{Hook, Purpose};
use crate::{Guest, Moment};

/// The hooks of one machine.
pub(crate) struct Hooks {
    /// Each with whether its code is ready.
    all: Vec<(Hook, AtomicBool)>,
    unready: AtomicUsize,
    /// For each [`Moment`], whether it has been.
    passed: [AtomicBool; 2],
}

impl Hooks {
    pub(crate) fn new(hooks: &[Hook]) -> Self {
        Self {
            all: hooks.iter().map(|&hook| (hook, AtomicBool::new(false))).collect(),
            unready: AtomicUsize::new(hooks.len()),
            passed: Default::default(),
        }
    }

    pub(crate) fn has(&self, purpose: Purpose) -> bool {
        self.all.iter().any(|(hook, _)| hook.purpose == purpose)
    }

    /// The hooks whose breakpoint is at this link-time address.
    pub(crate) fn at(&self, site: VirtAddr) -> impl Iterator<Item = Hook> {
        self.all.iter().map(|&(hook, _)| hook).filter(move |hook| hook.entry.site == site)
    }

    /// The moment that a hit at `site` is. If it could be both, the next hit is the stop.
    pub(crate) fn pass(&self, site: VirtAddr) -> Option<Moment> {
        self.at(site).find_map(|hook| match hook.purpose {
            Purpose::Moment(it) => (!self.passed[it as usize].swap(true, SeqCst)).then_some(it),
            _ => None,
        })
    }

    pub(crate) fn has_passed(&self, moment: Moment) -> bool {
        self.passed[moment as usize].load(SeqCst)
    }

    fn find_ready(&self, guest: &Guest, cpu: &mut Cpu) {
        // The search for Linux is long, and in vain until it runs in the upper half.
        let may_search = cpu.ip().0.cast_signed() < 0;
        let ram = cpu.ram();
        let memory = AddressSpace::new(&ram, cpu.paging());
        let bias = if may_search { arch::bias(guest, &memory, cpu) } else { guest.known_bias() };
        let Some(bias) = bias else { return };
        for (hook, is_ready) in &self.all {
            if !is_ready.load(SeqCst) && hook.entry.is_ready(&memory, bias) {
                // Once one of them has its breakpoint, the others would never see the NOP.
                let alike = self.all.iter().filter(|(other, _)| other.entry == hook.entry);
                let newly = alike.filter(|(_, is_ready)| !is_ready.swap(true, SeqCst)).count();
                self.unready.fetch_sub(newly, SeqCst);
            }
        }
    }
}

/// All that the list depends on.
#[derive(Clone, Copy, PartialEq, Eq)]
struct Facts {
    is_on: bool,
    unready: usize,
    passed: [bool; 2],
}

/// One vCPU's list.
pub(crate) struct Breakpoints<'a> {
    hooks: &'a Hooks,
    guest: &'a Guest,
    addresses: Vec<VirtAddr>,
    made_from: Option<Facts>,
}

impl<'a> Breakpoints<'a> {
    pub(crate) fn new(hooks: &'a Hooks, guest: &'a Guest) -> Self {
        Self { hooks, guest, addresses: Vec::with_capacity(hooks.all.len()), made_from: None }
    }

    /// The run-time addresses, each once.
    pub(crate) fn wanted(&mut self, is_on: bool, cpu: &mut Cpu) -> &[VirtAddr] {
        let hooks = self.hooks;
        if hooks.unready.load(SeqCst) > 0 {
            hooks.find_ready(self.guest, cpu);
        }
        let passed = [Moment::Start, Moment::Stop].map(|moment| hooks.has_passed(moment));
        let facts = Facts { is_on, unready: hooks.unready.load(SeqCst), passed };
        if self.made_from.replace(facts) != Some(facts) {
            let is_wanted = |hook: &Hook| match hook.purpose {
                Purpose::Moment(moment) => !passed[moment as usize],
                _ => is_on,
            };
            let ready = hooks.all.iter().filter(|(hook, it)| it.load(SeqCst) && is_wanted(hook));
            let placed = |(hook, _): &(Hook, _)| Some(hook.entry.site + self.guest.known_bias()?);
            self.addresses.clear();
            self.addresses.extend(ready.filter_map(placed));
            self.addresses.sort_unstable();
            self.addresses.dedup();
        }
        &self.addresses
    }
}
