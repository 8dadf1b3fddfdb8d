//! The walk of a kernel stack: which way to step from each frame, and when to give up.

use arrayvec::ArrayVec;

use super::cursor::Cursor;
use super::orc::Rule;
use super::rules::Orc;
use super::{Frame, MAX_FRAMES, OrcTables, Registers, Rules, arm64, lookahead};
use crate::linux::SavedReturn;
use crate::memory::{VirtAddr, VirtualMemory};

/// A search of the image's table takes some 20 reads of the guest, and hot stacks repeat. A prime
/// spreads addresses that share their alignment.
const CACHE_SLOTS: usize = 4093;

/// The kind of code that a frame is in.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Code {
    /// The kernel's image.
    Image,
    /// A module, with its tables if it has any.
    Module(Option<OrcTables>),
    /// A BPF program or a trampoline. These keep frame pointers.
    Generated,
    /// A copy of the image's instruction that was linked at this address.
    Copy(u64),
    /// Where a kprobe runs the instructions that it has displaced.
    KprobeSlot(KprobeSlot),
    /// None of those.
    Unknown,
}

/// A place in a kprobe's slot.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct KprobeSlot {
    /// How many bytes are left of the code that calls the probe's handler.
    pub template_left: u64,
    /// The place in the probed function that the code after those stands for.
    pub original: VirtAddr,
}

/// Takes the frames of a walk, and tells it what the stack does not.
pub trait Visitor {
    /// Takes the next frame, and says what code it is in.
    fn visit(&mut self, frame: Frame) -> Code;

    /// The return addresses that tracers have taken off this stack.
    fn saved_returns(&mut self) -> &[SavedReturn] {
        &[]
    }

    /// What a kretprobe's record would hold, if there is one at this address.
    fn return_hook_at(&self, _: u64) -> Option<SavedReturn> {
        None
    }

    /// A register that few arm64 walks need, as it is where the walk starts.
    fn register(&mut self, _: arm64::Register) -> Option<u64> {
        None
    }
}

impl<F: FnMut(Frame) -> Code> Visitor for F {
    fn visit(&mut self, frame: Frame) -> Code {
        self(frame)
    }
}

/// Why a walk stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End<R = Registers> {
    /// At the bottom of a kernel thread or an idle task.
    Entry,
    /// Where user code entered the kernel. Its instruction pointer is right. Its stack and frame
    /// pointers are right or zero; the others are if the kernel had saved them or not yet changed
    /// them.
    User(R),
    /// Short of either.
    Cut,
}

/// Walks the kernel stacks of one vCPU.
pub struct KernelWalker {
    rules: Rules,
    cache: Cache,
}

impl KernelWalker {
    /// Allocates all that walks will need.
    pub fn new(rules: &Rules) -> Self {
        lookahead::prepare();
        Self { rules: rules.clone(), cache: Cache(vec![None; CACHE_SLOTS].into()) }
    }

    /// Walks from `registers`, in a kernel that runs `bias` above its link-time address. This
    /// neither allocates nor locks.
    ///
    /// `visitor` gets up to [`MAX_FRAMES`] frames, leaf first. It gets no address where the kernel
    /// cannot have code, not even the leaf's.
    pub fn walk(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        registers: &Registers,
        visitor: impl Visitor,
    ) -> End {
        let mut cursor = Cursor::new(&self.rules, memory, bias, *registers, visitor);
        // A stack pointer may fall, from one stack to another, but no two frames share one.
        let mut seen = ArrayVec::<u64, MAX_FRAMES>::new();
        let mut highest = 0;
        for _ in 0..MAX_FRAMES {
            let (frame, sp) = (cursor.frame(), cursor.sp());
            if sp <= highest && seen.contains(&sp) {
                break;
            }
            let code = self.rules.may_be_code(frame.address).then(|| cursor.visit());
            let trampoline = self.rules.places.trampolines.holding(cursor.linked());
            // These two may have nothing of their own on the stack.
            if trampoline.is_none() && !matches!(code, Some(Code::KprobeSlot(_))) {
                seen.push(sp);
                highest = highest.max(sp);
            }
            let stepped = match (code, self.rules.orc) {
                (Some(Code::KprobeSlot(slot)), _) => cursor.leave_kprobe_slot(slot),
                (Some(Code::Image), _) if trampoline.is_some() => cursor.leave_return_trampoline(),
                (Some(Code::Image), _) if cursor.is_in_thunk() => cursor.leave_thunk(),
                (Some(Code::Image), Some(orc)) => cursor
                    .follow_table(|at| self.cache.rule(memory, orc, bias, at.wrapping_sub(bias))),
                (Some(Code::Copy(linked)), Some(orc)) => {
                    cursor.follow(self.cache.rule(memory, orc, bias, linked))
                }
                // Another module may take this one's place, so its rules are not kept.
                (Some(Code::Module(Some(tables))), Some(orc)) => cursor.follow_table(|at| {
                    orc.layout.find(memory, tables, at).unwrap_or(Rule::Undefined)
                }),
                (Some(Code::Generated), _) | (Some(_), None) => cursor.follow_frame_pointer(),
                (Some(Code::Module(None) | Code::Unknown) | None, _) => cursor.leave_stub(),
            };
            if let Err(stop) = stepped {
                return cursor.end(stop);
            }
        }
        End::Cut
    }
}

/// The image's rules, by link-time address.
struct Cache(Box<[Option<(u64, Rule)>]>);

impl Cache {
    fn rule(&mut self, memory: &impl VirtualMemory, orc: Orc, bias: u64, linked: u64) -> Rule {
        let slot = &mut self.0[usize::try_from(linked).unwrap_or(0) % CACHE_SLOTS];
        if slot.is_none_or(|(address, _)| address != linked) {
            let found = orc.layout.find(memory, orc.tables(bias), linked.wrapping_add(bias));
            *slot = found.map(|rule| (linked, rule));
        }
        slot.map_or(Rule::Undefined, |(_, rule)| rule)
    }
}
