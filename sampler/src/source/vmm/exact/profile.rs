//! Turns blocks of instructions into samples with stacks.
//!
//! A sample belongs to the instruction that has just retired. A sample of `calls` is an entry to
//! one of the kernel's functions. It belongs to the instruction that was reached, under the address
//! to which that will return, which makes it an edge of the call graph.

use tprof_introspect::memory::VirtAddr;
use tprof_machine::{Block, Flow};
use tprof_profile::Apart;

use super::call_tree::{CallTree, Label};
use super::merge::{Key, Merger};
use super::shadow::{Link, MAX_DEPTH, ShadowStack};
use super::sites::{Site, SiteKey, Sites};
use super::{ExactEvent, LazyContext};
use crate::capture::RawTask;
use crate::drain::Tally;
use crate::event::Retired;
use crate::ring::{PackedFrame, Writer};
use crate::source::vmm::cpu::Context;
use crate::source::vmm::{Position, Sampler};

pub(super) struct Profile<'a> {
    sampler: &'a Sampler,
    /// The events that every instruction of a kind is a sample of.
    constant: Vec<ExactEvent<'a>>,
    /// Those with a longer period, and how many of each have occurred since its last sample.
    periodic: Vec<(ExactEvent<'a>, u64)>,
    calls: Vec<ExactEvent<'a>>,
    /// Whether every call is a sample, so that their order does not matter.
    samples_all_calls: bool,
    shadow: ShadowStack,
    task: Option<RawTask>,
    /// Whether an interrupt is being counted apart. Its stacks then begin at its handler, since
    /// every place that it may interrupt would otherwise have a copy of them all.
    is_in_interrupt: bool,
    tree: CallTree,
    sites: Sites,
    merger: Merger<'a>,
}

impl<'a> Profile<'a> {
    pub(super) fn new(sampler: &'a Sampler, tally: &'a Tally, events: &[ExactEvent<'a>]) -> Self {
        let (calls, others): (Vec<_>, Vec<_>) =
            events.iter().copied().partition(|it| it.kind == Retired::Call);
        let (constant, periodic): (Vec<_>, Vec<_>) =
            others.into_iter().partition(|it| it.period == 1);
        let mut this = Self {
            sampler,
            constant,
            periodic: periodic.into_iter().map(|it| (it, 0)).collect(),
            samples_all_calls: calls.iter().all(|it| it.period == 1),
            calls,
            shadow: ShadowStack::new(),
            task: None,
            is_in_interrupt: false,
            tree: CallTree::new(),
            sites: Sites::new(),
            merger: Merger::new(&sampler.collector, tally),
        };
        this.relink();
        this
    }

    /// The vCPU has run unseen.
    pub(super) fn mark_stale(&mut self) {
        self.shadow.is_stale = true;
    }

    /// Makes the stack that of `task`, which the vCPU is running.
    pub(super) fn follow(
        &mut self,
        task: Option<RawTask>,
        apart: Option<Apart>,
        context: &mut Context<'_, '_>,
    ) {
        let is_in_interrupt = apart == Some(Apart::Interrupts);
        self.shadow.is_stale |=
            std::mem::replace(&mut self.is_in_interrupt, is_in_interrupt) != is_in_interrupt;
        let is_switched = !self.sampler.collector.guest.os.is_bare()
            && task.is_some_and(|new| self.task.is_none_or(|old| old.tid != new.tid));
        if self.shadow.is_stale || is_switched {
            self.walk(context);
        } else if task.is_some() && task != self.task {
            self.task = task;
            self.relink_with_room(context.ring);
        }
    }

    #[cold]
    fn walk(&mut self, context: &mut Context<'_, '_>) {
        self.make_room(context.ring);
        context.ring.begin(0, 0);
        context.capturer.capture_at(&Position::of(context.cpu), context.cpu, context.ring);
        self.seed(context.ring);
    }

    /// Starts at the entry to the function at `start`, and gives that function's frame.
    pub(super) fn enter(
        &mut self,
        start: VirtAddr,
        context: &mut Context<'_, '_>,
    ) -> Option<PackedFrame> {
        self.make_room(context.ring);
        context.ring.begin(0, 0);
        context.capture_entry(start, self.sampler.call_graph);
        self.is_in_interrupt = false;
        self.seed(context.ring);
        context.ring.sample.frames.first().copied()
    }

    /// Takes the stack that `ring` is building.
    fn seed(&mut self, ring: &Writer) {
        let callers = ring.sample.frames.get(1..).unwrap_or_default();
        match callers.iter().position(|it| self.is_in_interrupt && !it.unpack().frame.is_return) {
            Some(interrupted) => self.shadow.seed(&callers[..interrupted], false),
            None => self.shadow.seed(callers, ring.sample.is_cut),
        }
        self.task = ring.sample.task;
        self.relink();
    }

    #[cold]
    fn relink_with_room(&mut self, ring: &mut Writer) {
        self.make_room(ring);
        self.relink();
    }

    fn relink(&mut self) {
        let root = self.tree.root(Label { task: self.task, is_cut: self.shadow.is_cut });
        self.shadow.relink(root, |caller, frame| self.tree.callee(caller, frame));
    }

    #[inline]
    pub(super) fn ran(&mut self, block: &Block, apart: Option<Apart>, context: &mut LazyContext) {
        let Some(index) = self.sample(block, apart, context) else { return };
        let (site, shadow) = (&mut self.sites[index], &mut self.shadow);
        let (target, mut is_linked) = (VirtAddr(block.target), true);
        match (block.flow, &site.pushed) {
            (Flow::Call, &Some((frame, node))) => {
                is_linked = shadow.push(frame, Link::Called(block.sp_after), node);
            }
            (_, &Some((frame, node))) => is_linked = shadow.push(frame, Link::Trapped, node),
            (Flow::Return, _) if self.sampler.call_graph => {
                shadow.returned(block.sp_before, target)
            }
            (Flow::Leave, _) if self.sampler.call_graph => shadow.resumed(target),
            (Flow::Jump, _) => shadow.jumped(block.sp_after),
            _ => {}
        }
        if is_linked && !shadow.is_stale {
            if site.entered.is_none() {
                return;
            }
            if self.samples_all_calls && (site.entries.1 == 0 || site.entries.0 == shadow.node()) {
                site.entries = (shadow.node(), site.entries.1 + 1);
                return;
            }
        }
        let entered = site.entered;
        if self.shadow.is_stale {
            self.walk(&mut context.get());
        } else if !is_linked {
            self.relink_with_room(context.ring);
        }
        if let Some(callee) = entered {
            self.count_call(callee, block.is_user, apart, context.ring);
        }
    }

    /// Samples a block's instructions, leaves the stack as it is, and gives the block's site.
    #[inline]
    pub(super) fn sample(
        &mut self,
        block: &Block,
        apart: Option<Apart>,
        context: &mut LazyContext,
    ) -> Option<usize> {
        let key = SiteKey::new(block, self.shadow.node(), apart);
        let index = match key.and_then(|key| self.sites.find(key)) {
            Some(index) => index,
            None => self.add_site(block, apart, &mut context.get())?,
        };
        self.sites[index].hits += 1;
        if !self.periodic.is_empty() {
            self.sample_periodic(block, self.sites[index].leaf, apart, context.ring);
        }
        Some(index)
    }

    #[cold]
    fn add_site(
        &mut self,
        block: &Block,
        apart: Option<Apart>,
        context: &mut Context<'_, '_>,
    ) -> Option<usize> {
        self.make_room(context.ring);
        let (leaf, last) =
            (context.leaf(block.start, block.is_user)?, block.instructions().last()?);
        // If the ring had no room for what names the code, that must be tried again.
        let mut is_named = !context.ring.lacks_code();
        let (functions, callers) = (&self.sampler.functions, self.shadow.node());
        let bias = self.sampler.collector.guest.known_bias().unwrap_or_default();
        let back = match block.flow {
            _ if !self.sampler.call_graph => None,
            Flow::Call => Some(functions.caller(VirtAddr(last.next), bias)),
            Flow::Enter => Some(VirtAddr(last.next)),
            _ => None,
        };
        let pushed =
            back.map(|it| leaf.returning_to(it)).map(|it| (it, self.tree.callee(callers, it)));
        let is_taken = matches!(block.flow, Flow::Call | Flow::Jump | Flow::Return | Flow::Taken);
        let (from, to) = (VirtAddr(last.address), VirtAddr(block.target));
        let mut entered = None;
        if !self.calls.is_empty()
            && is_taken
            && functions.is_entry(block.flow == Flow::Call, from, to, bias)
        {
            entered = context.leaf(block.target, block.is_user);
            is_named &= !context.ring.lacks_code();
        }
        let key = if is_named { SiteKey::new(block, callers, apart) } else { None };
        let (entries, block) = ((callers, 0), *block);
        Some(self.sites.add(Site {
            key,
            hits: 0,
            pushed,
            entered,
            entries,
            leaf,
            callers,
            apart,
            block,
        }))
    }

    #[inline(never)]
    fn sample_periodic(
        &mut self,
        block: &Block,
        leaf: PackedFrame,
        apart: Option<Apart>,
        ring: &mut Writer,
    ) {
        let callers = self.shadow.node();
        for (event, since) in &mut self.periodic {
            for address in event.occurrences(block, apart) {
                *since += 1;
                if *since == event.period {
                    *since = 0;
                    let key = Key { event: event.index, callers, leaf: leaf.moved_to(address) };
                    self.merger.add(key, 1, &self.tree, ring);
                }
            }
        }
    }

    /// Counts an entry to the function of `leaf`, under the present stack.
    pub(super) fn count_call(
        &mut self,
        leaf: PackedFrame,
        is_user: bool,
        apart: Option<Apart>,
        ring: &mut Writer,
    ) {
        for event in self.calls.iter().filter(|it| it.source.apart == apart) {
            if event.source.count_occurrence(is_user, event.tally) {
                let key = Key { event: event.index, callers: self.shadow.node(), leaf };
                self.merger.add(key, 1, &self.tree, ring);
            }
        }
    }

    /// A fault or an interrupt has come before the instruction at `ip`.
    pub(super) fn divert(&mut self, ip: u64, is_user: bool, context: &mut Context<'_, '_>) {
        self.make_room(context.ring);
        if self.sampler.call_graph
            && let Some(frame) = context.leaf(ip, is_user)
        {
            let node = self.tree.callee(self.shadow.node(), frame);
            if !self.shadow.push(frame, Link::Trapped, node) {
                self.relink_with_room(context.ring);
            }
        }
    }

    /// Ensures room for one more site and one more whole stack.
    fn make_room(&mut self, ring: &mut Writer) {
        if !self.tree.has_room(MAX_DEPTH) {
            self.flush(ring);
        } else if self.sites.is_full() {
            self.merge_sites(ring);
        }
    }

    fn merge_sites(&mut self, ring: &mut Writer) {
        for site in self.sites.drain() {
            let Site { callers, apart, block, entries: (entered_under, entries), .. } = site;
            for event in &self.constant {
                for address in event.occurrences(&block, apart) {
                    let key =
                        Key { event: event.index, callers, leaf: site.leaf.moved_to(address) };
                    self.merger.add(key, site.hits, &self.tree, ring);
                }
            }
            let (Some(leaf), 1..) = (site.entered, entries) else { continue };
            for event in self.calls.iter().filter(|it| it.applies(block.is_user, apart)) {
                event.tally.count.add(entries);
                let key = Key { event: event.index, callers: entered_under, leaf };
                self.merger.add(key, entries, &self.tree, ring);
            }
        }
    }

    /// Sends all samples.
    pub(super) fn flush(&mut self, ring: &mut Writer) {
        self.merge_sites(ring);
        self.merger.flush(&self.tree, ring);
        self.tree.clear();
        self.relink();
    }
}
