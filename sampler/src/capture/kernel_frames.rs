//! Puts the frames of Linux's stack in a sample, each with the code that it is in.

use std::ops::Range;

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::Task;
use tprof_introspect::os::linux::{self, Reader, SavedReturn, SavedReturns};
use tprof_introspect::unwind::{self, Frame, Visitor, arm64};

use super::code::Code;
use super::guest::Guest;
use super::sink::FrameSink;

/// The visitor of one walk.
pub(super) struct KernelFrames<'a, M, R, S> {
    pub(super) guest: &'a Guest,
    pub(super) reader: Option<&'a mut Reader>,
    pub(super) memory: &'a M,
    pub(super) bias: u64,
    pub(super) task: Option<Task>,
    /// Gives the registers that few walks need, if they are known for where the walk starts.
    pub(super) registers: R,
    pub(super) sink: &'a mut S,
    /// The addresses of the last frame's code, and its kind.
    pub(super) last: Option<(Range<u64>, unwind::Code)>,
    /// The task's, once they have been needed.
    pub(super) saved_returns: Option<SavedReturns>,
}

impl<M: VirtualMemory, R, S> KernelFrames<'_, M, R, S> {
    /// The identity of `frame`'s code, its kind, and the addresses of which the same holds.
    fn identify(&mut self, frame: Frame) -> (Option<Code>, unwind::Code, Range<u64>) {
        let (memory, bias, address) = (self.memory, self.bias, frame.instruction());
        let text = &self.guest.text;
        if text.contains(&address.0.wrapping_sub(bias)) {
            let range = text.start.wrapping_add(bias)..text.end.wrapping_add(bias);
            return (Some(Code::Image(bias)), unwind::Code::Image, range);
        }
        // This takes two reads, where a module that is not there takes a search of them all.
        let rules = self.guest.os.unwind_rules();
        if let Some(original) = rules.and_then(|it| it.ftrace_original(memory, bias, address)) {
            return (Some(Code::FtraceTrampoline), unwind::Code::Copy(original), 0..0);
        }
        let Some(reader) = &mut self.reader else { return (None, unwind::Code::Unknown, 0..0) };
        match reader.code(memory, bias, address) {
            Some(linux::Code::Module(module)) => {
                let (kind, range) = (unwind::Code::Module(module.orc), module.range.clone());
                (Some(Code::Module(module)), kind, range)
            }
            Some(linux::Code::Bpf(program)) => {
                let range = program.range.clone();
                (Some(Code::Bpf(program)), unwind::Code::Generated, range)
            }
            None => match reader.kprobe_slot(memory, bias, frame.address) {
                Some(slot) => (Some(Code::KprobeSlot), unwind::Code::KprobeSlot(slot), 0..0),
                None => (None, unwind::Code::Unknown, 0..0),
            },
        }
    }
}

impl<M, R, S> Visitor for KernelFrames<'_, M, R, S>
where
    M: VirtualMemory,
    R: FnMut(arm64::Register) -> Option<u64>,
    S: FrameSink,
{
    fn visit(&mut self, frame: Frame) -> unwind::Code {
        if let Some((range, kind)) = &self.last
            && range.contains(&frame.instruction().0)
            && frame.is_return
            && self.sink.push_in_same_code(frame.address)
        {
            return *kind;
        }
        let (code, kind, range) = self.identify(frame);
        self.sink.push(frame, false, code, self.memory);
        self.last = Some((range, kind));
        kind
    }

    fn saved_returns(&mut self) -> &[SavedReturn] {
        // An arm64 kernel has it in a register, which needs none of its data symbols.
        let known = self.task.map(|task| task.address);
        let task = known.or_else(|| self.register(arm64::Register::SpEl0).map(VirtAddr));
        let (Some(reader), Some(task)) = (&self.reader, task) else { return &[] };
        self.saved_returns.get_or_insert_with(|| reader.saved_returns(self.memory, task))
    }

    fn return_hook_at(&self, address: u64) -> Option<SavedReturn> {
        self.reader.as_ref()?.return_hook_at(self.memory, address)
    }

    fn register(&mut self, register: arm64::Register) -> Option<u64> {
        (self.registers)(register)
    }
}
