//! Events that come from stepping the guest: every instruction is seen, so nothing is estimated.
//!
//! ```text
//! step -> Scope (is it wanted?) -> totals -> Shadow (its callers) -> Merger -> ring
//! ```
//!
//! A sample belongs to the instruction that has just retired. A sample of `calls` is an entry to
//! one of the [`Functions`]. It belongs to the instruction that was reached, under the address to
//! which that will return, which makes it an edge of the call graph.

mod functions;
mod merge;
mod scope;
mod shadow;

use tprof_introspect::memory::VirtAddr;
use tprof_introspect::os::linux::entry::Entry;
use tprof_machine::{Cpu, Flow, Step};
use tprof_sys::monotonic_ns;
use tprof_vpmu::Event;

pub(crate) use self::functions::Functions;
use self::merge::{Label, Merger};
pub(crate) use self::scope::Sleepers;
use self::scope::{Scope, TaskKey};
use self::shadow::{Link, Shadow};
use crate::capture::{Capturer, Position};
use crate::event::Retired;
use crate::hook::Purpose;
use crate::ring::{Packed, RawTask, Writer};
use crate::tally::Tally;
use crate::{Sampler, arch};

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

/// A vCPU, and what its probe lends to look at it.
pub(crate) struct View<'a, 'guest> {
    pub(crate) cpu: &'a mut Cpu,
    pub(crate) capturer: &'a mut Capturer<'guest>,
    pub(crate) ring: &'a mut Writer,
}

/// An instruction's frame, and the task that runs it.
type Leaf = (Packed, Option<RawTask>);

impl View<'_, '_> {
    fn leaf(&mut self, position: &Position) -> Option<Leaf> {
        self.ring.begin(0, 0);
        self.capturer.capture_leaf(position, self.cpu, self.ring);
        Some((*self.ring.draft.frames().first()?, self.ring.draft.task))
    }
}

/// Counts and samples the steps of one vCPU.
pub(crate) struct Stepper<'a> {
    sampler: &'a Sampler,
    tally: &'a Tally,
    index: u8,
    /// Whether there are samples to take, and not only totals.
    takes_samples: bool,
    is_confined: bool,
    scope: Option<Scope>,
    shadow: Shadow,
    /// The Linux task that the shadow is of.
    tid: Option<u32>,
    /// The instruction that is to retire next.
    next: Option<Position>,
    merger: Merger,
    flushed_ns: u64,
}

impl<'a> Stepper<'a> {
    /// `None` if no event comes from steps.
    pub(crate) fn new(sampler: &'a Sampler, tally: &'a Tally, index: u8) -> Option<Self> {
        let source = sampler.sources.iter().find(|source| source.retired.is_some())?;
        Some(Self {
            sampler,
            tally,
            index,
            takes_samples: !source.counts_only,
            is_confined: sampler.hooks.has(Purpose::Within),
            scope: None,
            shadow: Shadow::new(),
            tid: None,
            next: None,
            merger: Merger::new(),
            flushed_ns: monotonic_ns(),
        })
    }

    /// Whether the vCPU is where it should be stepped.
    pub(crate) fn is_active(&self) -> bool {
        !self.is_confined || self.scope.is_some()
    }

    /// The vCPU has entered the function that confines the stepping, in a kernel that has moved by
    /// `bias`.
    pub(crate) fn enter(&mut self, entry: &Entry, bias: u64, view: &mut View<'_, '_>) {
        if self.scope.is_some() {
            return;
        }
        let position = Position::of(view.cpu);
        self.scope = Some(Scope::new(position.sp(), self.task(view)));
        let mut leaf = None;
        if self.takes_samples {
            view.ring.begin(0, 0);
            view.capturer.capture_entry(entry.start + bias, view.cpu, view.ring);
            leaf = self.seed(view.ring);
        }
        self.next = Some(position);
        self.count(|kind| kind == Retired::Call, position.is_user, leaf, view.ring);
        for address in entry.prologue() {
            let mut before = position;
            before.registers.ip = (address + bias).0;
            let leaf = self.locate(&before, view);
            self.count(|kind| kind == Retired::Any, position.is_user, leaf, view.ring);
        }
    }

    /// Linux has given the vCPU to another task.
    pub(crate) fn resume(&mut self, view: &mut View<'_, '_>) {
        if self.scope.is_none() {
            self.scope = self.task(view).and_then(|task| self.sampler.sleepers.take(task));
            self.shadow.is_stale = true;
        }
    }

    pub(crate) fn step(&mut self, step: &Step, view: &mut View<'_, '_>) {
        if !self.is_active() || self.falls_asleep(view) {
            return;
        }
        let before = Position { registers: step.registers, is_user: step.is_user };
        let after = Position::of(view.cpu);
        let leaf = self.locate(&before, view);
        let is_its_own = |kind: Retired| kind != Retired::Call && step.is(kind.event());
        self.count(is_its_own, step.is_user, leaf, view.ring);
        let (source, target) = (VirtAddr(before.registers.ip), VirtAddr(after.registers.ip));
        let (functions, bias) = (&self.sampler.functions, self.sampler.guest.known_bias());
        let bias = bias.unwrap_or_default();
        if let Some((frame, _)) = leaf.filter(|_| self.sampler.call_graph) {
            match step.flow {
                Flow::Call => {
                    let caller = frame.returning_to(functions.caller(step.next, bias));
                    self.shadow.push(caller, Link::Called(after.sp()));
                }
                Flow::Return => self.shadow.returned(before.sp(), target),
                Flow::Enter => self.shadow.push(frame.returning_to(step.next), Link::Trapped),
                Flow::Leave => self.shadow.resumed(target),
                Flow::Jump => self.shadow.jumped(after.sp()),
                _ => {}
            }
        }
        if functions.is_entry(step.flow, source, target, bias) {
            let callee = leaf.and_then(|_| self.locate(&after, view));
            self.count(|kind| kind == Retired::Call, step.is_user, callee, view.ring);
        }
        let rise = if step.flow == Flow::Return { arch::RETURN_RISE } else { 0 };
        self.scope.take_if(|it| !it.follow(step.flow, before.sp(), after.sp().wrapping_add(rise)));
        self.next = Some(after);
    }

    /// A fault or an interrupt has come before the next instruction.
    pub(crate) fn divert(&mut self, view: &mut View<'_, '_>) {
        self.scope.iter_mut().for_each(Scope::trap);
        let interrupted = self.next.replace(Position::of(view.cpu));
        if let Some(position) = interrupted.filter(|_| self.sampler.call_graph)
            && let Some((frame, _)) = view.leaf(&position)
        {
            self.shadow.push(frame, Link::Trapped);
        }
    }

    /// Sends the samples that have waited for long enough.
    pub(crate) fn tick(&mut self, now: u64, ring: &mut Writer) {
        if now.saturating_sub(self.flushed_ns) >= FLUSH_PERIOD_NS {
            self.flush(ring);
        }
    }

    /// Sampling has been switched off.
    pub(crate) fn stop(&mut self, ring: &mut Writer) {
        self.flush(ring);
        (self.scope, self.shadow.is_stale) = (None, true);
    }

    fn flush(&mut self, ring: &mut Writer) {
        self.flushed_ns = monotonic_ns();
        self.merger.flush(self.flushed_ns.saturating_sub(self.sampler.epoch_ns), ring, self.tally);
    }

    /// The running task, if we would see it being switched in again.
    fn task(&self, view: &mut View<'_, '_>) -> Option<TaskKey> {
        let is_followed = self.sampler.hooks.has(Purpose::Resume);
        let task = is_followed.then(|| view.capturer.task(view.cpu))??;
        Some(TaskKey::new(task.tid, self.index))
    }

    /// Puts the scope aside if its task has just lost the vCPU.
    fn falls_asleep(&mut self, view: &mut View<'_, '_>) -> bool {
        let Some(scope) = self.scope else { return false };
        if scope.task.zip(self.task(view)).is_none_or(|(own, running)| own == running) {
            return false;
        }
        self.scope = None;
        if self.sampler.sleepers.put(scope).is_none() {
            let events = self.sampler.sources.iter().zip(&self.tally.events);
            events.filter(|(it, _)| it.retired.is_some()).for_each(|(_, tally)| tally.lost.add(1));
        }
        true
    }

    /// The leaf at `position`, if samples are taken. The shadow then holds its callers.
    fn locate(&mut self, position: &Position, view: &mut View<'_, '_>) -> Option<Leaf> {
        let (frame, task) = self.takes_samples.then(|| view.leaf(position))??;
        let is_new_task =
            !self.sampler.guest.os.is_bare() && task.is_some_and(|it| Some(it.tid) != self.tid);
        if self.shadow.is_stale || is_new_task {
            view.ring.begin(0, 0);
            view.capturer.capture_at(position, view.cpu, view.ring);
            self.seed(view.ring);
        }
        Some((frame, task))
    }

    /// Takes the shadow from the stack that `ring` is drafting, and gives its leaf.
    fn seed(&mut self, ring: &Writer) -> Option<Leaf> {
        let (frames, task) = (ring.draft.frames(), ring.draft.task);
        self.shadow.seed(frames.get(1..).unwrap_or_default(), ring.draft.is_cut);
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
        for (event, source) in self.sampler.sources.iter().enumerate() {
            if source.retired.is_some_and(&occurs)
                && source.occur(is_user, &self.tally.events[event])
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
