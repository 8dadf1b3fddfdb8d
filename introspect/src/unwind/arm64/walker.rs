//! The walk of an arm64 Linux stack. All of its code keeps frame records, modules and BPF too, and
//! the chain leads from an interrupt's stack to the task's.

use arrayvec::ArrayVec;

use super::saved::{Interrupted, words};
use super::{Registers, Thread, follows_call, is_caller_in_link_register};
use crate::memory::{VirtAddr, VirtualMemory};
use crate::unwind::rules::Places;
use crate::unwind::{Code, End, Frame, MAX_FRAMES, Rules};

/// Walks the kernel stacks of one vCPU.
pub struct KernelWalker {
    places: Places,
}

/// A frame, and the way to its caller.
#[derive(Clone, Copy)]
enum Cursor {
    /// It was stopped at any instruction.
    Stopped(Registers),
    /// It made a call, so it has a record.
    Calling { returns_to: u64, record: u64 },
}

impl KernelWalker {
    /// A walker for the kernel that `rules` are of.
    pub fn new(rules: &Rules) -> Self {
        Self { places: rules.places.clone() }
    }

    /// As [`unwind::KernelWalker::walk`](crate::unwind::KernelWalker::walk).
    pub fn walk(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        thread: &Thread,
        mut visit: impl FnMut(Frame) -> Code,
    ) -> End<Thread> {
        let mut cursor = Cursor::Stopped(thread.registers);
        // Records may fall from one stack to another, but none comes twice.
        let mut seen = ArrayVec::<u64, MAX_FRAMES>::new();
        for _ in 0..MAX_FRAMES {
            let (address, is_return) = match cursor {
                Cursor::Stopped(registers) => (registers.ip, false),
                Cursor::Calling { returns_to, .. } => (returns_to, true),
            };
            let is_freed = self.places.init_text.contains(&address.wrapping_sub(bias));
            let is_called = || is_freed || follows_call(memory, address) == Some(true);
            if address.cast_signed() >= 0 || is_return && !is_called() {
                return End::Cut;
            }
            visit(Frame { address: VirtAddr(address), is_return });
            let record = match cursor {
                Cursor::Calling { record, .. } => record,
                // Until all is saved, and once it is being restored, the registers are not its own.
                Cursor::Stopped(it)
                    if self.places.entry_text.contains(&it.ip.wrapping_sub(bias)) =>
                {
                    if Interrupted::start(it.fp) != it.sp {
                        return End::Entry;
                    }
                    it.fp
                }
                Cursor::Stopped(Registers { ip, fp, lr, .. }) => {
                    let lr = thread.strip(lr);
                    if is_caller_in_link_register(memory, ip, lr) {
                        cursor = Cursor::Calling { returns_to: lr, record: fp };
                        continue;
                    }
                    fp
                }
            };
            let is_sound = record.cast_signed() < 0 && record.is_multiple_of(8);
            let held = words(memory, record).filter(|_| is_sound && !seen.contains(&record));
            let Some(held @ [fp, lr]) = held else { return End::Cut };
            seen.push(record);
            cursor = match Interrupted::around(memory, record, held) {
                Some(Interrupted::Kernel(registers)) => Cursor::Stopped(registers),
                Some(Interrupted::User(registers)) => {
                    return End::User(Thread { registers, ..*thread });
                }
                None if held == [0; 2] => return End::Entry,
                None => Cursor::Calling { returns_to: thread.strip(lr), record: fp },
            };
        }
        End::Cut
    }
}
