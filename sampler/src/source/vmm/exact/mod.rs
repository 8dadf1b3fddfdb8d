//! Exact events: every instruction is seen, so nothing is estimated.
//!
//! ```text
//! counts -> Attribution (whose are they?) -> totals
//! block -> Scope (is it wanted?) -> Profile (under which callers?) -> Merger -> ring
//! ```

mod attribution;
mod call_tree;
mod merge;
mod profile;
mod scope;
mod shadow;
mod sites;

use tprof_introspect::os::Task;
use tprof_introspect::os::linux::entry::Entry;
use tprof_machine::{Block, Counts, Diversion, Flow, Instruction, Interest, LazyCpu};
use tprof_profile::Apart;
use tprof_sys::monotonic_ns;
use tprof_vpmu::Event;

use self::attribution::Attribution;
pub(super) use self::attribution::SwitchedOutTasks;
use self::profile::Profile;
pub(super) use self::scope::SuspendedScopes;
use self::scope::{Scope, TaskKey};
use super::cpu::Context;
use super::{Capturer, Position, Sampler, arch};
use crate::capture::RawTask;
use crate::drain::{EventTally, Tally};
use crate::event::Retired;
use crate::event_source::EventSource;
use crate::ring::{PackedFrame, Writer};
use crate::settings::Purpose;

/// How long samples are held back to be merged: this many times as long as the last took to send,
/// within these bounds. Otherwise sending a large profile each second would leave the guest no time.
const HOLD_RATIO: u64 = 20;
const MIN_HOLD_NS: u64 = 1_000_000_000;
const MAX_HOLD_NS: u64 = 30 * MIN_HOLD_NS;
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

/// An exact event on one vCPU.
#[derive(Clone, Copy)]
struct ExactEvent<'a> {
    index: usize,
    kind: Retired,
    period: u64,
    source: &'a EventSource,
    tally: &'a EventTally,
}

impl ExactEvent<'_> {
    fn applies(&self, is_user: bool, apart: Option<Apart>) -> bool {
        self.source.apart == apart && self.source.event.counts_in(is_user)
    }

    /// The addresses of the instructions in `block` that it counts.
    fn occurrences(
        &self,
        block: &Block,
        apart: Option<Apart>,
    ) -> impl Iterator<Item = u64> + use<> {
        let event = self.kind.event();
        let instructions = self.applies(block.is_user, apart).then(|| block.instructions());
        instructions.into_iter().flatten().filter(move |it| it.flow.is(event)).map(|it| it.address)
    }
}

/// A [`Context`] whose vCPU is brought up to date only if it is used.
pub(super) struct LazyContext<'a, 'cpu, 'guest> {
    pub(super) cpu: &'a mut LazyCpu<'cpu>,
    pub(super) capturer: &'a mut Capturer<'guest>,
    pub(super) ring: &'a mut Writer,
}

impl<'guest> LazyContext<'_, '_, 'guest> {
    fn get(&mut self) -> Context<'_, 'guest> {
        Context { cpu: self.cpu.get(), capturer: self.capturer, ring: self.ring }
    }
}

impl Context<'_, '_> {
    /// The frame of the instruction at `ip`, which the vCPU has just run or is about to.
    fn leaf(&mut self, ip: u64, is_user: bool) -> Option<PackedFrame> {
        let mut position = Position { is_user, ..Position::of(self.cpu) };
        position.registers.ip = ip;
        self.ring.begin(0, 0);
        self.capturer.capture_leaf(&position, self.cpu, self.ring);
        self.ring.sample.frames.first().copied()
    }
}

/// Where a vCPU is.
#[derive(Clone, Copy, Default)]
struct Place {
    ip: u64,
    sp: u64,
    is_user: bool,
}

/// Counts and samples the exact events of one vCPU.
pub(super) struct ExactCounter<'a> {
    sampler: &'a Sampler,
    index: u8,
    events: Vec<ExactEvent<'a>>,
    /// `None` if only totals are wanted.
    profile: Option<Profile<'a>>,
    attribution: Attribution<'a>,
    /// Whose the instructions are that run now.
    apart: Option<Apart>,
    /// Whether a handler may have returned since that was worked out.
    has_resumed: bool,
    is_confined: bool,
    scope: Option<Scope>,
    /// Where the next instruction is.
    next: Place,
    flush_at_ns: u64,
}

impl<'a> ExactCounter<'a> {
    /// `None` if no event is exact.
    pub(super) fn new(sampler: &'a Sampler, tally: &'a Tally, index: u8) -> Option<Self> {
        let sources = sampler.collector.sources.iter().zip(&tally.events).enumerate();
        let events = sources.filter_map(|(index, (source, tally))| {
            Some(ExactEvent {
                index,
                kind: source.retired?,
                period: source.own_period?,
                source,
                tally,
            })
        });
        let events: Vec<_> = events.collect();
        let takes_samples = !events.first()?.source.counts_only;
        Some(Self {
            sampler,
            index,
            profile: takes_samples.then(|| Profile::new(sampler, tally, &events)),
            events,
            attribution: Attribution::new(&sampler.apart, &sampler.switched_out),
            apart: None,
            has_resumed: false,
            is_confined: sampler.hooks.has(Purpose::Within),
            scope: None,
            next: Place::default(),
            flush_at_ns: monotonic_ns() + MIN_HOLD_NS,
        })
    }

    /// Whether the vCPU is where its instructions count.
    pub(super) fn is_active(&self) -> bool {
        !self.is_confined || self.scope.is_some()
    }

    /// The vCPU has entered the function that confines the counting, in a kernel that has moved by
    /// `bias`.
    pub(super) fn enter(&mut self, entry: &Entry, bias: u64, context: &mut Context<'_, '_>) {
        if self.scope.is_some() {
            return;
        }
        let Position { registers, is_user } = Position::of(context.cpu);
        let (sp, task) = (arch::sp(&registers), self.task(context));
        self.scope = Some(Scope::new(sp, self.key(task)));
        self.attribution.forget();
        self.apart = None;
        if let Some(profile) = &mut self.profile {
            if let Some(leaf) = profile.enter(entry.start + bias, context) {
                profile.count_call(leaf, is_user, None, context.ring);
            }
        } else {
            let calls = self.events.iter().filter(|it| it.kind == Retired::Call);
            for event in calls.filter(|it| it.applies(is_user, None)) {
                event.tally.count.add(1);
            }
        }
        let Context { cpu, capturer, ring } = context;
        let mut context = LazyContext { cpu: &mut LazyCpu::from(&mut **cpu), capturer, ring };
        for address in entry.prologue().map(|it| (it + bias).0) {
            let instruction = Instruction { address, next: address, flow: Flow::Straight };
            let block = Block::single(instruction, is_user, address, [sp; 2]);
            self.count(&block.counts());
            if let Some(profile) = &mut self.profile {
                profile.sample(&block, None, &mut context);
            }
        }
    }

    /// Linux has given the vCPU to another task.
    pub(super) fn resume(&mut self, context: &mut Context<'_, '_>) {
        if self.scope.is_none() {
            let task = self.task(context);
            self.scope = self.key(task).and_then(|task| self.sampler.suspended.take(task));
            self.lose_track();
        }
    }

    /// Works out whose the next instructions are.
    pub(super) fn before_steps(&mut self, context: &mut Context<'_, '_>) -> Interest {
        let task = self.task(context);
        if self.suspend_if_switched_out(task) {
            return Interest::default();
        }
        let Position { registers, is_user } = Position::of(context.cpu);
        self.next = Place { ip: registers.ip, sp: arch::sp(&registers), is_user };
        if let Some(task) = &task {
            self.attribution.follow(task);
        }
        if std::mem::take(&mut self.has_resumed) {
            self.attribution.resume(self.next.sp, is_user);
        }
        self.apart = self.attribution.apart();
        if let Some(profile) = &mut self.profile {
            let task = match self.sampler.collector.guest.os.is_bare() {
                true => context.leaf(registers.ip, is_user).and(context.ring.sample.task),
                false => task.map(RawTask::from),
            };
            profile.follow(task, self.apart, context);
        }
        Interest {
            wants_blocks: self.profile.is_some() || self.is_confined,
            watches: task.map(|it| context.capturer.task_places(&it)).unwrap_or_default(),
        }
    }

    /// False if the block has left the function that confines the counting.
    #[inline]
    pub(super) fn ran(&mut self, block: &Block, context: &mut LazyContext) -> bool {
        if let Some(profile) = &mut self.profile {
            profile.ran(block, self.apart, context);
        }
        let rise = if block.flow == Flow::Return { arch::RETURN_RISE } else { 0 };
        let sp_after = block.sp_after.wrapping_add(rise);
        self.next.ip = block.target;
        self.scope.take_if(|it| !it.follow(block.flow, block.sp_before, sp_after)).is_none()
    }

    /// A profile counts entries to functions itself, in place of calls.
    pub(super) fn count(&mut self, counts: &Counts) {
        self.has_resumed |= counts.matching(|flow| flow == Flow::Leave) > 0;
        for event in self.events.iter().filter(|it| it.applies(counts.is_user, self.apart)) {
            if event.kind != Retired::Call || self.profile.is_none() {
                event.tally.count.add(counts.matching(|flow| flow.is(event.kind.event())));
            }
        }
    }

    /// A fault or an interrupt has come before the next instruction.
    pub(super) fn divert(&mut self, why: Diversion, context: &mut Context<'_, '_>) {
        if let Some(scope) = &mut self.scope {
            scope.trap();
        }
        if why == Diversion::Interrupt {
            self.attribution.interrupt(self.next.sp);
        }
        if let Some(profile) = &mut self.profile {
            profile.divert(self.next.ip, self.next.is_user, context);
        }
    }

    /// Sends the samples that have waited for long enough.
    pub(super) fn tick(&mut self, now: u64, ring: &mut Writer) {
        if now >= self.flush_at_ns {
            self.flush(ring);
        }
    }

    /// Sampling has been switched off.
    pub(super) fn stop(&mut self, ring: &mut Writer) {
        self.flush(ring);
        self.scope = None;
        self.lose_track();
    }

    fn lose_track(&mut self) {
        self.attribution.forget();
        if let Some(profile) = &mut self.profile {
            profile.mark_stale();
        }
    }

    fn flush(&mut self, ring: &mut Writer) {
        let began = monotonic_ns();
        if let Some(profile) = &mut self.profile {
            profile.flush(ring);
        }
        let now = monotonic_ns();
        self.flush_at_ns = now + (HOLD_RATIO * (now - began)).clamp(MIN_HOLD_NS, MAX_HOLD_NS);
    }

    /// The running task of Linux, if anything depends on it.
    fn task(&self, context: &mut Context<'_, '_>) -> Option<Task> {
        let is_needed =
            self.profile.is_some() || self.is_confined || !self.sampler.apart.is_empty();
        if is_needed { context.capturer.task(context.cpu) } else { None }
    }

    /// `None` unless we would see the task being switched in again.
    fn key(&self, task: Option<Task>) -> Option<TaskKey> {
        let task = task?;
        self.sampler.hooks.has(Purpose::Resume).then(|| TaskKey::new(task.tid, self.index))
    }

    /// Suspends the scope, and returns true, if its task has just lost the vCPU.
    fn suspend_if_switched_out(&mut self, task: Option<Task>) -> bool {
        let Some(scope) = self.scope else { return false };
        if scope.task.zip(self.key(task)).is_none_or(|(own, running)| own == running) {
            return false;
        }
        self.scope = None;
        self.attribution.switch_out();
        if self.sampler.suspended.put(scope).is_none() {
            for event in self.events.iter().filter(|it| it.source.apart.is_none()) {
                event.tally.lost.add(1);
            }
        }
        true
    }
}
