//! Events that come from stepping the guest: every instruction is seen, so nothing is estimated.
//!
//! ```text
//! step -> Scope (is it wanted?) -> totals -> ShadowStack (its callers) -> Merger -> ring
//! ```
//!
//! A sample belongs to the instruction that has just retired. A sample of `calls` is an entry to
//! one of the kernel's functions. It belongs to the instruction that was reached, under the address
//! to which that will return, which makes it an edge of the call graph.

mod merge;
mod scope;
mod shadow;

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::os::linux::entry::Entry;
use tprof_machine::{Flow, Step};
use tprof_sys::monotonic_ns;
use tprof_vpmu::Event;

use self::merge::{Label, Merger};
pub(super) use self::scope::SuspendedScopes;
use self::scope::{Scope, TaskKey};
use self::shadow::{Link, ShadowStack};
use super::cpu::Context;
use super::{Position, Sampler, arch};
use crate::capture::RawTask;
use crate::drain::Tally;
use crate::event::Retired;
use crate::ring::{PackedFrame, Writer};
use crate::settings::Purpose;

/// How long samples are held back to be merged.
const FLUSH_PERIOD_NS: u64 = 1_000_000_000;
/// A stack pointer further than this from a frame is on another stack. Linux's are 20 KiB apart.
const SAME_STACK: u64 = 8 << 10;

/// Whether `sp` has risen past the return address in `slot`.
fn has_left(slot: u64, sp: u64) -> bool {
    (1..=SAME_STACK).contains(&sp.wrapping_sub(slot))
}

impl Retired {
    fn event(self) -> Event {
        match self {
            Self::Any => Event::Instructions,
            Self::Branch => Event::Branches,
            Self::Conditional => Event::ConditionalBranches,
            Self::Taken => Event::TakenBranches,
            Self::Call => Event::Calls,
            Self::Return => Event::Returns,
        }
    }
}

/// An instruction's frame, and the task that runs it.
type Leaf = (PackedFrame, Option<RawTask>);

impl Context<'_, '_> {
    fn leaf(&mut self, position: &Position) -> Option<Leaf> {
        self.ring.begin(0, 0);
        self.capturer.capture_leaf(position, self.cpu, self.ring);
        Some((*self.ring.sample.frames.first()?, self.ring.sample.task))
    }
}

/// Counts and samples the steps of one vCPU.
pub(super) struct Stepper<'a> {
    sampler: &'a Sampler,
    tally: &'a Tally,
    index: u8,
    /// Whether there are samples to take, and not only totals.
    takes_samples: bool,
    is_confined: bool,
    scope: Option<Scope>,
    shadow: ShadowStack,
    /// The Linux task that the shadow is of.
    tid: Option<u32>,
    /// The instruction that is to retire next.
    next: Option<Position>,
    merger: Merger,
    flushed_ns: u64,
}

impl<'a> Stepper<'a> {
    /// `None` if no event comes from steps.
    pub(super) fn new(sampler: &'a Sampler, tally: &'a Tally, index: u8) -> Option<Self> {
        let source = sampler.collector.sources.iter().find(|source| source.retired.is_some())?;
        Some(Self {
            sampler,
            tally,
            index,
            takes_samples: !source.counts_only,
            is_confined: sampler.hooks.has(Purpose::Within),
            scope: None,
            shadow: ShadowStack::new(),
            tid: None,
            next: None,
            merger: Merger::new(),
            flushed_ns: monotonic_ns(),
        })
    }

    /// Whether the vCPU is where it should be stepped.
    pub(super) fn is_active(&self) -> bool {
        !self.is_confined || self.scope.is_some()
    }

    /// The vCPU has entered the function that confines the stepping, in a kernel that has moved by
    /// `bias`.
    pub(super) fn enter(&mut self, entry: &Entry, bias: u64, context: &mut Context<'_, '_>) {
        if self.scope.is_some() {
            return;
        }
        let position = Position::of(context.cpu);
        self.scope = Some(Scope::new(arch::sp(&position.registers), self.task(context)));
        let mut leaf = None;
        if self.takes_samples {
            context.ring.begin(0, 0);
            context.capture_entry(entry.start + bias, self.sampler.call_graph);
            leaf = self.seed(context.ring);
        }
        self.next = Some(position);
        self.count(|kind| kind == Retired::Call, position.is_user, leaf, context.ring);
        for address in entry.prologue() {
            let mut before = position;
            before.registers.ip = (address + bias).0;
            let leaf = self.locate(&before, context);
            self.count(|kind| kind == Retired::Any, position.is_user, leaf, context.ring);
        }
    }

    /// Linux has given the vCPU to another task.
    pub(super) fn resume(&mut self, context: &mut Context<'_, '_>) {
        if self.scope.is_none() {
            self.scope = self.task(context).and_then(|task| self.sampler.suspended.take(task));
            self.shadow.is_stale = true;
        }
    }

    pub(super) fn step(&mut self, step: &Step, context: &mut Context<'_, '_>) {
        if !self.is_active() || self.suspend_if_switched_out(context) {
            return;
        }
        let before = Position { registers: step.registers, is_user: step.is_user };
        let after = Position::of(context.cpu);
        let leaf = self.locate(&before, context);
        let is_its_own = |kind: Retired| kind != Retired::Call && step.is(kind.event());
        self.count(is_its_own, step.is_user, leaf, context.ring);
        let (source, target) = (VirtAddr(before.registers.ip), VirtAddr(after.registers.ip));
        let (sp_before, sp_after) = (arch::sp(&before.registers), arch::sp(&after.registers));
        let functions = &self.sampler.functions;
        let bias = self.sampler.collector.guest.known_bias().unwrap_or_default();
        if self.sampler.call_graph
            && let Some((frame, _)) = leaf
        {
            match step.flow {
                Flow::Call => {
                    let caller = frame.returning_to(functions.caller(step.next, bias));
                    self.shadow.push(caller, Link::Called(sp_after));
                }
                Flow::Return => self.shadow.returned(sp_before, target),
                Flow::Enter => self.shadow.push(frame.returning_to(step.next), Link::Trapped),
                Flow::Leave => self.shadow.resumed(target),
                Flow::Jump => self.shadow.jumped(sp_after),
                _ => {}
            }
        }
        let is_taken = matches!(
            step.flow,
            Flow::Call | Flow::Jump | Flow::Return | Flow::Conditional { taken: true }
        );
        if is_taken && functions.is_entry(step.flow == Flow::Call, source, target, bias) {
            let callee = leaf.and_then(|_| self.locate(&after, context));
            self.count(|kind| kind == Retired::Call, step.is_user, callee, context.ring);
        }
        let rise = if step.flow == Flow::Return { arch::RETURN_RISE } else { 0 };
        self.scope.take_if(|it| !it.follow(step.flow, sp_before, sp_after.wrapping_add(rise)));
        self.next = Some(after);
    }

    /// A fault or an interrupt has come before the next instruction.
    pub(super) fn divert(&mut self, context: &mut Context<'_, '_>) {
        if let Some(scope) = &mut self.scope {
            scope.trap();
        }
        let interrupted = self.next.replace(Position::of(context.cpu));
        if self.sampler.call_graph
            && let Some(position) = interrupted
            && let Some((frame, _)) = context.leaf(&position)
        {
            self.shadow.push(frame, Link::Trapped);
        }
    }

    /// Sends the samples that have waited for long enough.
    pub(super) fn tick(&mut self, now: u64, ring: &mut Writer) {
        if now.saturating_sub(self.flushed_ns) >= FLUSH_PERIOD_NS {
            self.flush(ring);
        }
    }

    /// Sampling has been switched off.
    pub(super) fn stop(&mut self, ring: &mut Writer) {
        self.flush(ring);
        (self.scope, self.shadow.is_stale) = (None, true);
    }

    fn flush(&mut self, ring: &mut Writer) {
        self.flushed_ns = monotonic_ns();
        self.merger.flush(self.sampler.collector.sample_time(self.flushed_ns), ring, self.tally);
    }

    /// The running task, if we would see it being switched in again.
    fn task(&self, context: &mut Context<'_, '_>) -> Option<TaskKey> {
        let is_followed = self.sampler.hooks.has(Purpose::Resume);
        let task = is_followed.then(|| context.capturer.task(context.cpu))??;
        Some(TaskKey::new(task.tid, self.index))
    }

    /// Suspends the scope, and returns true, if its task has just lost the vCPU.
    fn suspend_if_switched_out(&mut self, context: &mut Context<'_, '_>) -> bool {
        let Some(scope) = self.scope else { return false };
        if scope.task.zip(self.task(context)).is_none_or(|(own, running)| own == running) {
            return false;
        }
        self.scope = None;
        if self.sampler.suspended.put(scope).is_none() {
            let events = self.sampler.collector.sources.iter().zip(&self.tally.events);
            for (_, tally) in events.filter(|(it, _)| it.retired.is_some()) {
                tally.lost.add(1);
            }
        }
        true
    }

    /// The leaf at `position`, if samples are taken. The shadow then holds its callers.
    fn locate(&mut self, position: &Position, context: &mut Context<'_, '_>) -> Option<Leaf> {
        let (frame, task) = self.takes_samples.then(|| context.leaf(position))??;
        let is_new_task = !self.sampler.collector.guest.os.is_bare()
            && task.is_some_and(|it| Some(it.tid) != self.tid);
        if self.shadow.is_stale || is_new_task {
            context.ring.begin(0, 0);
            context.capturer.capture_at(position, context.cpu, context.ring);
            self.seed(context.ring);
        }
        Some((frame, task))
    }

    /// Takes the shadow from the stack that `ring` is building, and gives its leaf.
    fn seed(&mut self, ring: &Writer) -> Option<Leaf> {
        let (frames, task) = (&ring.sample.frames, ring.sample.task);
        self.shadow.seed(frames.get(1..).unwrap_or_default(), ring.sample.is_cut);
        self.tid = task.map(|it| it.tid);
        Some((*frames.first()?, task))
    }

    /// Counts one of each event whose kind `occurs`, and samples those whose period ends here.
    fn count(
        &mut self,
        occurs: impl Fn(Retired) -> bool,
        is_user: bool,
        leaf: Option<Leaf>,
        ring: &mut Writer,
    ) {
        for (event, source) in self.sampler.collector.sources.iter().enumerate() {
            if source.retired.is_some_and(&occurs)
                && source.count_occurrence(is_user, &self.tally.events[event])
                && let Some((frame, task)) = leaf
            {
                let label = Label { event, task, is_cut: self.shadow.is_cut };
                self.merger.add(label, self.shadow.callers(), frame);
                if self.merger.is_full() {
                    self.flush(ring);
                }
            }
        }
    }
}
