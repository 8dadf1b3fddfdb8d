//! One frame of a walk, and the ways from it to the next.

use super::instructions::{depth_outside_frame, follows_call};
use super::orc::{Anchor, Rule, Saved, SavedBp, Step};
use super::saved::Interrupted;
use super::{End, Frame, Registers, Rules};
use crate::memory::{VirtAddr, VirtualMemory};

/// `call_depth_return_thunk` pushes 16 words, and may have a retpoline's target under them.
const MAX_THUNK_DEPTH: u64 = 17;
/// `entry_SYSCALL_64` keeps the user's stack pointer through `endbr64`, `swapgs` and the start of
/// the instruction that saves it.
const SYSCALL_PRELUDE: u64 = 8;

/// An [`End`] whose registers stay in the cursor.
pub(super) enum Stop {
    Entry,
    User,
    Cut,
}

/// Each step moves the cursor to the next frame, or says why there is none.
pub(super) struct Cursor<'a, M> {
    rules: &'a Rules,
    memory: &'a M,
    bias: u64,
    /// After a return, only the instruction, stack and frame pointers are the frame's own.
    registers: Registers,
    is_return: bool,
}

impl<'a, M: VirtualMemory> Cursor<'a, M> {
    pub fn new(rules: &'a Rules, memory: &'a M, bias: u64, registers: Registers) -> Self {
        Self { rules, memory, bias, registers, is_return: false }
    }

    pub fn frame(&self) -> Frame {
        Frame { address: VirtAddr(self.registers.ip), is_return: self.is_return }
    }

    pub fn end(self, stop: Stop) -> End {
        match stop {
            Stop::Entry => End::Entry,
            Stop::User => End::User(self.registers),
            Stop::Cut => End::Cut,
        }
    }

    pub fn sp(&self) -> u64 {
        self.registers.general[Registers::SP]
    }

    fn bp(&self) -> u64 {
        self.registers.general[Registers::BP]
    }

    /// The link-time address of the frame's instruction.
    pub fn linked(&self) -> u64 {
        self.frame().instruction().0.wrapping_sub(self.bias)
    }

    pub fn is_in_thunk(&self) -> bool {
        !self.is_return && self.rules.places.thunks.contains(self.linked())
    }

    /// Steps by an ORC rule.
    pub fn follow(&mut self, rule: Rule) -> Result<(), Stop> {
        let (places, linked) = (&self.rules.places, self.linked());
        // Of the code with an empty hint, only that at the bottom of a stack makes calls.
        let is_bottom = || {
            self.is_return || places.entry_text.contains(&linked) || places.starts.contains(linked)
        };
        match rule {
            Rule::Step(step) => self.step(step),
            Rule::Bottom => Err(self.bottom()),
            Rule::Empty if is_bottom() => Err(self.bottom()),
            Rule::Undefined if places.framed.contains(linked) => self.follow_frame_pointer(),
            Rule::Empty | Rule::Undefined => self.leave_stub(),
        }
    }

    fn bottom(&mut self) -> Stop {
        let into_syscall = self.rules.places.syscall.map(|at| self.linked().wrapping_sub(at));
        if into_syscall.is_some_and(|distance| distance < SYSCALL_PRELUDE) {
            // `syscall` puts the user's instruction pointer in rcx.
            self.registers.ip = self.registers.general[Registers::CX];
            Stop::User
        } else {
            Stop::Entry
        }
    }

    fn step(&mut self, step: Step) -> Result<(), Stop> {
        let plus = |base: u64, offset: i16| base.wrapping_add_signed(offset.into());
        let anchor = match step.anchor {
            Anchor::Register(Registers::SP, offset) => plus(self.sp(), offset),
            Anchor::Register(Registers::BP, offset) => plus(self.bp(), offset),
            Anchor::Register(..) if self.is_return => return Err(Stop::Cut),
            Anchor::Register(index, offset) => plus(self.registers.general[index], offset),
            Anchor::OldStack(offset) => plus(self.word(self.sp())?, offset),
            Anchor::Realigned(offset) => self.word(plus(self.bp(), offset))?,
        };
        let interrupted = match step.saved {
            Saved::Call => {
                self.registers.general[Registers::BP] = match step.bp {
                    SavedBp::Unchanged => self.bp(),
                    SavedBp::FromAnchor(offset) => self.word(plus(anchor, offset))?,
                    SavedBp::FromBp(offset) => self.word(plus(self.bp(), offset))?,
                };
                self.return_through(anchor.wrapping_sub(8))?;
                self.is_return &= !step.signal;
                return Ok(());
            }
            Saved::Registers => Interrupted::from_pt_regs(self.memory, anchor),
            // `error_entry` and `paranoid_entry` push the other registers under their own return
            // address. What they jump to finds more on the stack than the call's rule says.
            Saved::Iret => Interrupted::from_iret(self.memory, anchor, &self.registers)
                .or_else(|| Interrupted::from_pt_regs(self.memory, self.sp())),
        };
        self.resume(interrupted, step.signal)
    }

    /// Steps by the chain of frame pointers.
    pub fn follow_frame_pointer(&mut self) -> Result<(), Stop> {
        if !self.is_return
            && let Some(depth) = depth_outside_frame(self.memory, self.registers.ip)
            && let slot = self.sp().wrapping_add(depth * 8)
            && self.holds_return_address(slot)
        {
            return self.return_through(slot);
        }
        if self.rules.places.starts.contains(self.linked()) {
            return Err(Stop::Entry);
        }
        match (self.bp(), self.rules.is_linux) {
            // The psABI marks the deepest frame so.
            (0, false) if self.is_return => Err(Stop::Entry),
            // System-call entry clears the frame pointer, and calls with `pt_regs` on top.
            (0, true) => self.resume(Interrupted::from_pt_regs(self.memory, self.sp()), true),
            // Interrupt entry points it one byte into `pt_regs` (arch/x86/include/asm/frame.h).
            (bp, true) if bp & 1 == 1 => {
                self.resume(Interrupted::from_pt_regs(self.memory, bp - 1), true)
            }
            (bp, _) if self.holds_return_address(bp.wrapping_add(8)) => {
                self.registers.general[Registers::BP] = self.word(bp)?;
                self.return_through(bp.wrapping_add(8))
            }
            _ => Err(Stop::Cut),
        }
    }

    /// Steps out of a thunk, whose rules are missing or wrong.
    ///
    /// A thunk pushes only addresses within thunks and the target of a branch, which is the start
    /// of a function. The first word that is neither is its caller's return address.
    pub fn leave_thunk(&mut self) -> Result<(), Stop> {
        for depth in 0..=MAX_THUNK_DEPTH {
            let slot = self.sp().wrapping_add(depth * 8);
            let word = self.word(slot)?;
            if !self.rules.code.contains(&word) {
                break;
            }
            let is_own = self.rules.places.thunks.contains(word.wrapping_sub(self.bias));
            if !is_own && self.holds_return_address(slot) {
                return self.return_through(slot);
            }
        }
        Err(Stop::Cut)
    }

    /// Steps out of code with no rule, if it has pushed nothing: a static call's trampoline, or
    /// the target of a call through a null pointer.
    pub fn leave_stub(&mut self) -> Result<(), Stop> {
        if self.is_return || !self.holds_return_address(self.sp()) {
            return Err(Stop::Cut);
        }
        self.return_through(self.sp())
    }

    fn holds_return_address(&self, slot: u64) -> bool {
        self.word(slot).is_ok_and(|address| {
            // New tasks and CPUs get return addresses that no call has pushed.
            let (starts, linked) = (&self.rules.places.starts, address.wrapping_sub(self.bias));
            self.rules.code.contains(&address)
                && (follows_call(self.memory, address)
                    || starts.contains(linked)
                    || starts.contains(linked.wrapping_sub(1)))
        })
    }

    fn return_through(&mut self, slot: u64) -> Result<(), Stop> {
        let ip = self.word(slot)?;
        self.registers.ip = ip;
        self.registers.general[Registers::SP] = slot.wrapping_add(8);
        // A new task returns to the very start of a function, with no call before it.
        self.is_return = self.rules.places.fork != Some(ip.wrapping_sub(self.bias));
        Ok(())
    }

    fn resume(&mut self, interrupted: Option<Interrupted>, signal: bool) -> Result<(), Stop> {
        let Interrupted { registers, is_user } = interrupted.ok_or(Stop::Cut)?;
        (self.registers, self.is_return) = (registers, !signal);
        if is_user { Err(Stop::User) } else { Ok(()) }
    }

    fn word(&self, at: u64) -> Result<u64, Stop> {
        self.memory.read_u64(VirtAddr(at)).ok_or(Stop::Cut)
    }
}
