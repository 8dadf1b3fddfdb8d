//! The walk of a kernel stack: which way to step from each frame, and when to give up.

use arrayvec::ArrayVec;

use super::cursor::Cursor;
use super::orc::Rule;
use super::rules::Orc;
use super::{Frame, MAX_FRAMES, OrcTables, Registers, Rules};
use crate::memory::VirtualMemory;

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
    /// None of those.
    Unknown,
}

/// Why a walk stopped.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End<R = Registers> {
    /// At the bottom of a kernel thread or an idle task, or in entry code that has no saved
    /// registers on its stack.
    Entry,
    /// Where user code entered the kernel. Its instruction, stack and frame pointers are right;
    /// the others are if the kernel had saved them or not yet changed them.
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
        Self { rules: rules.clone(), cache: Cache(vec![None; CACHE_SLOTS].into()) }
    }

    /// Walks from `registers`, in a kernel that runs `bias` above its link-time address. This
    /// neither allocates nor locks.
    ///
    /// `visit` gets up to [`MAX_FRAMES`] frames, leaf first, and says what code each is in. It
    /// gets no address where the kernel cannot have code, not even the leaf's.
    pub fn walk(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        registers: &Registers,
        mut visit: impl FnMut(Frame) -> Code,
    ) -> End {
        let mut cursor = Cursor::new(&self.rules, memory, bias, *registers);
        // A stack pointer may fall, from one stack to another, but no two frames share one.
        let mut seen = ArrayVec::<u64, MAX_FRAMES>::new();
        let mut highest = 0;
        while (cursor.sp() > highest || !seen.contains(&cursor.sp()))
            && seen.try_push(cursor.sp()).is_ok()
        {
            highest = highest.max(cursor.sp());
            let frame = cursor.frame();
            let code = self.rules.code.contains(&frame.address.0).then(|| visit(frame));
            let stepped = match (code, self.rules.orc) {
                (Some(Code::Image), _) if cursor.is_in_thunk() => cursor.leave_thunk(),
                (Some(Code::Image), Some(orc)) => {
                    cursor.follow(self.cache.rule(memory, orc, bias, cursor.linked()))
                }
                // Another module may take this one's place, so its rules are not kept.
                (Some(Code::Module(Some(tables))), Some(orc)) => {
                    let rule = orc.layout.find(memory, tables, frame.instruction().0);
                    cursor.follow(rule.unwrap_or(Rule::Undefined))
                }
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
