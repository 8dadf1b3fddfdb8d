//! The walk of an arm64 Linux stack. All of its code keeps frame records, modules and BPF too, and
//! the chain leads from an interrupt's stack to the task's.

use arrayvec::ArrayVec;

use super::code::is_in_kprobe_slot;
use super::saved::Interrupted;
use super::{Register, Registers, Thread, entry, follows_call, ftrace, is_caller_in_link_register};
use crate::memory::{VirtAddr, VirtualMemory, words};
use crate::unwind::rules::SpecialCode;
use crate::unwind::{Code, End, Frame, MAX_FRAMES, Rules, Visitor};

/// Walks the kernel stacks of one vCPU.
pub struct KernelWalker {
    places: SpecialCode,
}

/// A frame, and the way to its caller.
#[derive(Clone, Copy)]
enum Cursor {
    /// It was stopped at any instruction. Its other registers are in a `struct pt_regs`, if there
    /// is one yet, and else in the CPU.
    Stopped { registers: Registers, saved_at: Option<u64> },
    /// It made a call, so it has a record.
    Calling { returns_to: u64, record: u64 },
    /// It has called a tracer before making a record.
    Traced { returns_to: u64, caller: u64, callers_record: u64 },
}

impl KernelWalker {
    /// A walker for the kernel that `rules` are of.
    pub fn new(rules: &Rules) -> Self {
        Self { places: rules.places.clone() }
    }

    /// As [x86-64's](crate::unwind::x86_64::KernelWalker::walk).
    pub fn walk(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        thread: &Thread,
        visitor: impl Visitor,
    ) -> End<Thread> {
        let (places, seen) = (&self.places, ArrayVec::new());
        let mut walk = Walk { places, memory, bias, thread, visitor, seen };
        let leaf = Cursor::Stopped { registers: thread.registers, saved_at: None };
        let last = (0..MAX_FRAMES).try_fold(leaf, |cursor, depth| walk.step(cursor, depth == 0));
        last.err().unwrap_or(End::Cut)
    }
}

struct Walk<'a, M, V> {
    places: &'a SpecialCode,
    memory: &'a M,
    bias: u64,
    thread: &'a Thread,
    visitor: V,
    /// Records may fall from one stack to another, but none comes twice.
    seen: ArrayVec<u64, MAX_FRAMES>,
}

impl<M: VirtualMemory, V: Visitor> Walk<'_, M, V> {
    /// Visits the frame at `cursor`, and gives the next.
    fn step(&mut self, cursor: Cursor, is_leaf: bool) -> Result<Cursor, End<Thread>> {
        let (address, is_return) = match cursor {
            Cursor::Stopped { registers, .. } => (registers.ip, false),
            Cursor::Calling { returns_to, .. } | Cursor::Traced { returns_to, .. } => {
                (returns_to, true)
            }
        };
        let (places, linked) = (self.places, address.wrapping_sub(self.bias));
        let is_freed = places.init_text.contains(&linked);
        let is_called = || is_freed || follows_call(self.memory, address) == Some(true);
        if address.cast_signed() >= 0 || is_return && !is_called() {
            return Err(End::Cut);
        }
        let code = self.visitor.visit(Frame { address: VirtAddr(address), is_return });
        let in_entry_code = places.entry_text.contains(&linked);
        match (cursor, code) {
            (Cursor::Traced { caller, callers_record, .. }, _) => {
                self.return_to(caller, callers_record)
            }
            // It makes no record.
            (Cursor::Calling { record, .. }, _) if places.trampolines.graph.contains(&linked) => {
                self.leave_return_trampoline(record)
            }
            (Cursor::Calling { record, .. }, _) => self.follow(record, in_entry_code),
            (Cursor::Stopped { registers, saved_at }, Code::KprobeSlot(slot)) => {
                let registers = Registers { ip: slot.original.0, ..registers };
                Ok(Cursor::Stopped { registers, saved_at })
            }
            // The records would lead past the probed function.
            (Cursor::Stopped { .. }, Code::Unknown) if is_in_kprobe_slot(self.memory, address) => {
                Err(End::Cut)
            }
            (Cursor::Stopped { registers, .. }, _) if in_entry_code => {
                let it = entry::interrupted(self.memory, registers, is_leaf, &mut self.visitor);
                self.resume(it.ok_or(End::Cut)?)
            }
            (Cursor::Stopped { registers, saved_at }, _) => self.leave(registers, saved_at),
        }
    }

    /// Steps out of a function that was stopped at any instruction.
    fn leave(
        &mut self,
        registers: Registers,
        saved_at: Option<u64>,
    ) -> Result<Cursor, End<Thread>> {
        let (memory, trampolines) = (self.memory, &self.places.trampolines);
        let (Registers { ip, fp, lr, .. }, linked) =
            (registers, registers.ip.wrapping_sub(self.bias));
        if trampolines.holding(linked).is_some() {
            // Before Linux 6.10, that of kretprobes makes a record for the call to its handler.
            return self.leave_return_trampoline(fp).or_else(|_| match words(memory, fp) {
                Some([outer, lr]) if trampolines.starts_at(lr.wrapping_sub(self.bias)) => {
                    self.leave_return_trampoline(outer)
                }
                _ => Err(End::Cut),
            });
        }
        let x9 = || match saved_at {
            Some(saved) => memory.read_u64(VirtAddr(saved) + 9 * 8),
            None => self.visitor.register(Register::X(9)),
        };
        if trampolines.ftrace.contains(linked)
            && let Some([returns_to, caller]) = ftrace::unrecorded_callers(memory, registers, x9)
        {
            return Ok(Cursor::Traced { returns_to, caller, callers_record: fp });
        }
        match is_caller_in_link_register(memory, ip, self.thread.strip(lr)) {
            true => self.return_to(lr, fp),
            false => self.follow(fp, false),
        }
    }

    /// Steps by the frame record of a function, or of entry code.
    fn follow(&mut self, record: u64, is_entry: bool) -> Result<Cursor, End<Thread>> {
        if record.cast_signed() >= 0 || !record.is_multiple_of(8) || self.seen.contains(&record) {
            return Err(End::Cut);
        }
        let held @ [fp, lr] = words(self.memory, record).ok_or(End::Cut)?;
        self.seen.push(record);
        match Interrupted::around(self.memory, record, held, is_entry) {
            Some(interrupted) => self.resume(interrupted),
            None if held == [0; 2] => Err(End::Entry),
            None => self.return_to(lr, fp),
        }
    }

    fn return_to(&mut self, lr: u64, record: u64) -> Result<Cursor, End<Thread>> {
        let returns_to = self.thread.strip(lr);
        match self.places.trampolines.starts_at(returns_to.wrapping_sub(self.bias)) {
            true => self.leave_return_trampoline(record),
            false => Ok(Cursor::Calling { returns_to, record }),
        }
    }

    fn leave_return_trampoline(&mut self, record: u64) -> Result<Cursor, End<Thread>> {
        let register = |visitor: &mut V, number| visitor.register(Register::X(number));
        let real =
            self.places.trampolines.real_return(&mut self.visitor, self.bias, record, register);
        Ok(Cursor::Calling { returns_to: self.thread.strip(real.ok_or(End::Cut)?), record })
    }

    fn resume(&self, interrupted: Interrupted) -> Result<Cursor, End<Thread>> {
        match interrupted {
            Interrupted::Kernel { registers, saved_at } => {
                Ok(Cursor::Stopped { registers, saved_at })
            }
            Interrupted::User(registers, aarch32) => {
                Err(End::User(Thread { registers, aarch32, ..*self.thread }))
            }
        }
    }
}
