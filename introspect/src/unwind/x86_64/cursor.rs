//! One frame of a walk, and the ways from it to the next.

use super::instructions::{depth_outside_frame, follows_call};
use super::lookahead::{Exit, Lookahead, trampoline_exit};
use super::orc::{Anchor, Rule, Saved, SavedBp, Step};
use super::saved::{DI_IN_PT_REGS, Interrupted, LINUX};
use super::{End, Registers, freebsd};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::os::OsKind;
use crate::unwind::{Code, Frame, KprobeSlot, Rules, Visitor};

/// `call_depth_return_thunk` pushes 16 words, and may have a retpoline's target under them.
const MAX_THUNK_DEPTH: u64 = 17;
/// `entry_SYSCALL_64` keeps the user's stack pointer through `endbr64`, `swapgs` and the start of
/// the instruction that saves it.
const SYSCALL_PRELUDE: u64 = 8;
const INT3: u8 = 0xcc;

/// An [`End`] whose registers stay in the cursor.
pub(super) enum Stop {
    Entry,
    User,
    Cut,
}

/// Each step moves the cursor to the next frame, or says why there is none.
pub(super) struct Cursor<'a, M, V> {
    rules: &'a Rules,
    memory: &'a M,
    bias: u64,
    visitor: V,
    /// After a return, only the instruction, stack and frame pointers are the frame's own.
    registers: Registers,
    is_return: bool,
    /// Those of the last frame that was stopped, and made no call.
    stopped: Registers,
    /// Whether the frame was reached through saved registers.
    is_resumed: bool,
}

impl<'a, M: VirtualMemory, V: Visitor> Cursor<'a, M, V> {
    pub fn new(
        rules: &'a Rules,
        memory: &'a M,
        bias: u64,
        registers: Registers,
        visitor: V,
    ) -> Self {
        let (stopped, is_return, is_resumed) = (registers, false, false);
        Self { rules, memory, bias, visitor, registers, is_return, stopped, is_resumed }
    }

    pub fn visit(&mut self) -> Code {
        self.visitor.visit(self.frame())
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

    /// Steps by the ORC rule that `rule_at` gives for an address.
    ///
    /// A kprobe's `int3` traps one byte on, though the instruction under it has not run. If that is
    /// a one-byte `push`, it is also where the code is once it has. The stack tells which.
    pub fn follow_table(&mut self, mut rule_at: impl FnMut(u64) -> Rule) -> Result<(), Stop> {
        let at = self.frame().instruction().0;
        if self.is_resumed
            && self.memory.read_u8(VirtAddr(at.wrapping_sub(1))) == Some(INT3)
            && let Rule::Step(step @ Step { saved: Saved::Call, .. }) = rule_at(at.wrapping_sub(1))
            && self.anchor(step).is_ok_and(|it| self.holds_return_address(it.wrapping_sub(8)))
        {
            return self.step(step);
        }
        self.follow(rule_at(at))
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
        let (places, linked) = (&self.rules.places, self.linked());
        // From `syscall` to `sysret`, rcx has the user's instruction pointer or `pt_regs` has.
        let user_ip = self.registers.general[Registers::CX];
        if self.is_return || places.starts.contains(linked) || !places.entry_text.contains(&linked)
        {
            Stop::Entry
        } else if places.syscall.contains(&linked) && user_ip.cast_signed() > 0 {
            self.registers.general[Registers::SP] = self.user_sp_in_syscall().unwrap_or(0);
            self.registers.ip = user_ip;
            Stop::User
        } else {
            // Something was interrupted, but no rule leads to its registers.
            Stop::Cut
        }
    }

    /// The user's stack pointer, in system-call entry or exit code that has no rule.
    fn user_sp_in_syscall(&self) -> Option<u64> {
        let (places, linked, sp) = (&self.rules.places, self.linked(), self.sp());
        if linked < places.sysret.unwrap_or(u64::MAX) {
            return (linked - places.syscall.start < SYSCALL_PRELUDE).then_some(sp);
        }
        if sp.cast_signed() > 0 {
            return Some(sp);
        }
        // The way out moves to another stack, and keeps its place in `pt_regs` in rdi.
        let start = self.registers.general[Registers::DI].checked_sub(DI_IN_PT_REGS)?;
        let saved = Interrupted::from_pt_regs(self.memory, start)?;
        saved.is_user.then_some(saved.registers.general[Registers::SP])
    }

    fn anchor(&self, step: Step) -> Result<u64, Stop> {
        Ok(match step.anchor {
            Anchor::Register(Registers::SP, offset) => plus(self.sp(), offset),
            Anchor::Register(Registers::BP, offset) => plus(self.bp(), offset),
            Anchor::Register(..) if self.is_return => return Err(Stop::Cut),
            Anchor::Register(index, offset) => plus(self.registers.general[index], offset),
            Anchor::OldStack(offset) => plus(self.word(self.sp())?, offset),
            Anchor::Realigned(offset) => self.word(plus(self.bp(), offset))?,
        })
    }

    fn step(&mut self, step: Step) -> Result<(), Stop> {
        let anchor = self.anchor(step)?;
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
            Saved::Iret => Interrupted::from_iret(self.memory, anchor, &self.registers, &LINUX)
                .or_else(|| Interrupted::from_pt_regs(self.memory, self.sp())),
        };
        self.resume(interrupted, step.signal)
    }

    /// Steps out of any of FreeBSD's code.
    pub fn leave_freebsd_code(&mut self) -> Result<(), Stop> {
        let (places, linked, now) = (&self.rules.places, self.linked(), &self.registers);
        if places.starts.contains(linked) {
            return Err(Stop::Entry);
        }
        let is_stub = places.entry_stubs.contains(linked);
        let interrupted = match (self.is_return, is_stub) {
            (true, _) => freebsd::under_call(self.memory, now),
            _ if places.syscall.contains(&linked) => freebsd::in_system_call(self.memory, now),
            (false, true) => freebsd::in_handler(self.memory, now),
            (false, false) => None,
        };
        match interrupted {
            Some(_) => self.resume(interrupted, true),
            // The frame pointer of entry code is not its own, but at the bottom of a stack it is 0.
            None if is_stub && !(self.is_return && self.bp() == 0) => self.leave_stub(),
            None => self.follow_frame_pointer(),
        }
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
        let is_thunk = |ip: u64| self.rules.places.thunks.contains(ip.wrapping_sub(self.bias));
        if !self.is_return
            && let now = [self.registers.ip, self.sp(), self.bp()]
            && let Some(exit) =
                (Lookahead { memory: self.memory, bits: 64 }).leaf_exit(now, is_thunk)
        {
            self.take(exit)?;
            return self.pop_return_address();
        }
        match (self.bp(), self.rules.os == OsKind::Linux) {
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
        if self.is_return { Err(Stop::Cut) } else { self.pop_return_address() }
    }

    fn pop_return_address(&mut self) -> Result<(), Stop> {
        if !self.holds_return_address(self.sp()) {
            return Err(Stop::Cut);
        }
        self.return_through(self.sp())
    }

    /// Steps out of a return trampoline, whose rules are missing or wrong. It returns through the
    /// slot that held the traced function's return address.
    pub fn leave_return_trampoline(&mut self) -> Result<(), Stop> {
        let (trampolines, sp) = (&self.rules.places.trampolines, self.sp());
        let code = trampolines.holding(self.linked()).ok_or(Stop::Cut)?;
        let end = code.end.wrapping_add(self.bias);
        self.take(trampoline_exit(self.memory, self.registers.ip, sp, end).ok_or(Stop::Cut)?)?;
        let slot = self.sp();
        match self.real_return(slot) {
            Some(ip) => self.return_to(ip, slot),
            // A kretprobe puts the address back before it forgets it.
            None if *code == trampolines.kretprobe && slot >= sp => {
                return self.pop_return_address();
            }
            None => return Err(Stop::Cut),
        }
        Ok(())
    }

    /// Steps to the probed function.
    pub fn leave_kprobe_slot(&mut self, slot: KprobeSlot) -> Result<(), Stop> {
        let (ip, end) = (self.registers.ip, self.registers.ip.wrapping_add(slot.template_left));
        self.take(trampoline_exit(self.memory, ip, self.sp(), end).ok_or(Stop::Cut)?)?;
        (self.registers.ip, self.is_return) = (slot.original.0, false);
        self.is_resumed = false;
        Ok(())
    }

    /// Sets the stack and frame pointers as the code will leave them.
    fn take(&mut self, exit: Exit) -> Result<(), Stop> {
        if let Some(at) = exit.saved_bp {
            self.registers.general[Registers::BP] = self.word(at)?;
        }
        self.registers.general[Registers::SP] = exit.sp;
        Ok(())
    }

    fn holds_return_address(&self, slot: u64) -> bool {
        self.word(slot).is_ok_and(|address| {
            // New tasks and CPUs get return addresses that no call has pushed.
            let (starts, linked) = (&self.rules.places.starts, address.wrapping_sub(self.bias));
            self.rules.code.contains(&address)
                && (follows_call(self.memory, address)
                    || self.rules.places.trampolines.starts_at(linked)
                    || starts.contains(linked)
                    || starts.contains(linked.wrapping_sub(1)))
        })
    }

    fn return_through(&mut self, slot: u64) -> Result<(), Stop> {
        let mut ip = self.word(slot)?;
        if self.rules.places.trampolines.starts_at(ip.wrapping_sub(self.bias)) {
            ip = self.real_return(slot).ok_or(Stop::Cut)?;
        }
        self.return_to(ip, slot);
        Ok(())
    }

    fn real_return(&mut self, slot: u64) -> Option<u64> {
        let register = |_: &mut V, number| self.stopped.general.get(usize::from(number)).copied();
        self.rules.places.trampolines.real_return(&mut self.visitor, self.bias, slot, register)
    }

    fn return_to(&mut self, ip: u64, slot: u64) {
        (self.registers.ip, self.is_resumed) = (ip, false);
        self.registers.general[Registers::SP] = slot.wrapping_add(8);
        // A new task returns to the very start of a function, with no call before it.
        self.is_return = self.rules.places.fork != Some(ip.wrapping_sub(self.bias));
    }

    fn resume(&mut self, interrupted: Option<Interrupted>, signal: bool) -> Result<(), Stop> {
        let Interrupted { registers, is_user } = interrupted.ok_or(Stop::Cut)?;
        (self.registers, self.stopped) = (registers, registers);
        (self.is_return, self.is_resumed) = (!signal, signal);
        if is_user { Err(Stop::User) } else { Ok(()) }
    }

    fn word(&self, at: u64) -> Result<u64, Stop> {
        self.memory.read_u64(VirtAddr(at)).ok_or(Stop::Cut)
    }
}

fn plus(base: u64, offset: i16) -> u64 {
    base.wrapping_add_signed(offset.into())
}
