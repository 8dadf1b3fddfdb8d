//! Turns blocks of instructions into samples with stacks.
//!
//! A sample belongs to the instruction that has just retired. A sample of `calls` is an entry to
//! one of the kernel's functions. It belongs to the instruction that was reached, under the address
//! to which that will return, which makes it an edge of the call graph.
//!
//! A block that has run before under the same callers costs one lookup of its [`Site`]. Its hits
//! become samples of its instructions when they are sent.

use rustc_hash::{FxBuildHasher, FxHashMap};
use tprof_introspect::memory::VirtAddr;
use tprof_machine::{Block, Flow};
use tprof_profile::Apart;

use super::call_tree::{CallTree, Label, NodeId};
use super::merge::{Key, Merger};
use super::shadow::{Link, MAX_DEPTH, ShadowStack};
use super::{ExactEvent, LazyContext};
use crate::capture::RawTask;
use crate::drain::Tally;
use crate::event::Retired;
use crate::ring::{PackedFrame, Writer};
use crate::source::vmm::cpu::Context;
use crate::source::vmm::{Position, Sampler};

const SITES: usize = 50_000;

/// A block, with the stack that it has run under and the place that it has led to.
#[derive(Clone, Copy)]
struct Site {
    hits: u64,
    end: SiteEnd,
    /// Its first instruction.
    leaf: PackedFrame,
    callers: NodeId,
    apart: Option<Apart>,
    block: Block,
}

/// What a site's last instruction does.
#[derive(Clone, Copy)]
pub(super) struct SiteEnd {
    /// For a call or a system call: the frame that it adds, and the stack that results.
    pushed: Option<(PackedFrame, NodeId)>,
    /// The function that it enters, if any.
    entered: Option<PackedFrame>,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct SiteKey {
    block: u64,
    target: u64,
    callers: NodeId,
    apart: u8,
}

pub(super) struct Profile<'a> {
    sampler: &'a Sampler,
    /// The events that every instruction of a kind is a sample of.
    constant: Vec<ExactEvent<'a>>,
    /// Those with a longer period, and how many of each have occurred since its last sample.
    periodic: Vec<(ExactEvent<'a>, u64)>,
    calls: Vec<ExactEvent<'a>>,
    shadow: ShadowStack,
    task: Option<RawTask>,
    tree: CallTree,
    sites: Vec<Site>,
    site_indices: FxHashMap<SiteKey, usize>,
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
            calls,
            shadow: ShadowStack::new(),
            task: None,
            tree: CallTree::new(),
            sites: Vec::with_capacity(SITES),
            site_indices: FxHashMap::with_capacity_and_hasher(SITES, FxBuildHasher),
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
    pub(super) fn follow(&mut self, task: Option<RawTask>, context: &mut Context<'_, '_>) {
        let is_switched = !self.sampler.collector.guest.os.is_bare()
            && task.is_some_and(|new| self.task.is_none_or(|old| old.tid != new.tid));
        if self.shadow.is_stale || is_switched {
            self.walk(context);
        } else if task.is_some() && task != self.task {
            self.task = task;
            self.make_room(context.ring);
            self.relink();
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
        self.seed(context.ring);
        context.ring.sample.frames.first().copied()
    }

    /// Takes the stack that `ring` is building.
    fn seed(&mut self, ring: &Writer) {
        self.shadow.seed(ring.sample.frames.get(1..).unwrap_or_default(), ring.sample.is_cut);
        self.task = ring.sample.task;
        self.relink();
    }

    fn relink(&mut self) {
        let root = self.tree.root(Label { task: self.task, is_cut: self.shadow.is_cut });
        self.shadow.relink(root, |caller, frame| self.tree.callee(caller, frame));
    }

    #[inline]
    pub(super) fn ran(&mut self, block: &Block, apart: Option<Apart>, context: &mut LazyContext) {
        let Some(SiteEnd { pushed, entered }) = self.sample(block, apart, context) else { return };
        let target = VirtAddr(block.target);
        match (block.flow, pushed) {
            _ if !self.sampler.call_graph => {}
            (Flow::Call, Some(it)) => self.push(it, Link::Called(block.sp_after), context.ring),
            (_, Some(it)) => self.push(it, Link::Trapped, context.ring),
            (Flow::Return, _) => self.shadow.returned(block.sp_before, target),
            (Flow::Leave, _) => self.shadow.resumed(target),
            (Flow::Jump, _) => self.shadow.jumped(block.sp_after),
            _ => {}
        }
        if self.shadow.is_stale {
            self.walk(&mut context.get());
        }
        if let Some(callee) = entered {
            self.count_call(callee, block.is_user, apart, context.ring);
        }
    }

    /// Samples a block's instructions, and leaves the stack as it is.
    #[inline]
    pub(super) fn sample(
        &mut self,
        block: &Block,
        apart: Option<Apart>,
        context: &mut LazyContext,
    ) -> Option<SiteEnd> {
        let index = self.key(block, apart).and_then(|key| self.site_indices.get(&key));
        let (leaf, end) = match index {
            Some(&index) => {
                let site = &mut self.sites[index];
                site.hits += 1;
                (site.leaf, site.end)
            }
            None => {
                let site = self.add_site(block, apart, &mut context.get())?;
                (site.leaf, site.end)
            }
        };
        if !self.periodic.is_empty() {
            self.sample_periodic(block, leaf, apart, context.ring);
        }
        Some(end)
    }

    #[inline]
    fn key(&self, block: &Block, apart: Option<Apart>) -> Option<SiteKey> {
        let (callers, apart) = (self.shadow.node(), apart.map_or(0, |it| 1 + it as u8));
        Some(SiteKey { block: block.id()?, target: block.target, callers, apart })
    }

    #[cold]
    fn add_site(
        &mut self,
        block: &Block,
        apart: Option<Apart>,
        context: &mut Context<'_, '_>,
    ) -> Option<Site> {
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
        let site =
            Site { hits: 1, end: SiteEnd { pushed, entered }, leaf, callers, apart, block: *block };
        match self.key(block, apart) {
            Some(key) if is_named => {
                self.site_indices.insert(key, self.sites.len());
                self.sites.push(site);
            }
            _ => self.merge(&site, context.ring),
        }
        Some(site)
    }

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
    #[inline]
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
            self.push((frame, node), Link::Trapped, context.ring);
        }
    }

    #[inline]
    fn push(&mut self, (frame, node): (PackedFrame, NodeId), link: Link, ring: &mut Writer) {
        if !self.shadow.push(frame, link, node) {
            self.make_room(ring);
            self.relink();
        }
    }

    /// Ensures room for one more site and one more whole stack.
    fn make_room(&mut self, ring: &mut Writer) {
        if self.sites.len() == SITES || !self.tree.has_room(MAX_DEPTH) {
            self.flush(ring);
        }
    }

    fn merge(&mut self, site: &Site, ring: &mut Writer) {
        for event in &self.constant {
            for address in event.occurrences(&site.block, site.apart) {
                let (callers, leaf) = (site.callers, site.leaf.moved_to(address));
                self.merger.add(
                    Key { event: event.index, callers, leaf },
                    site.hits,
                    &self.tree,
                    ring,
                );
            }
        }
    }

    /// Sends all samples.
    pub(super) fn flush(&mut self, ring: &mut Writer) {
        while let Some(site) = self.sites.pop() {
            self.merge(&site, ring);
        }
        self.merger.flush(&self.tree, ring);
        self.site_indices.clear();
        self.tree.clear();
        self.relink();
    }
}
