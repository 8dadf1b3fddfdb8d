//! The walk of a kernel stack: which way to step from each frame, and when to give up.

use arrayvec::ArrayVec;

use super::cursor::Cursor;
use super::orc::Rule;
use super::{End, Registers, lookahead};
use crate::memory::VirtualMemory;
use crate::os::OsKind;
use crate::unwind::rules::Orc;
use crate::unwind::{Code, MAX_FRAMES, Rules, Visitor};

/// A search of the image's table takes some 20 reads of the guest, and hot stacks repeat. A prime
/// spreads addresses that share their alignment.
const CACHE_SLOTS: usize = 4093;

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
                (Some(_), _) if self.rules.os == OsKind::FreeBsd => cursor.leave_freebsd_code(),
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
