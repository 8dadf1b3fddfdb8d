//! Reads a stopped vCPU: its task, its stack, and whose code each frame is in.
//!
//! A module or a mapping may be gone by the time that the sample is drained, so its identity is
//! copied out here. A [`Capturer`] neither allocates nor locks once it has been made.

mod arm64;
mod backtrace;
mod code;
mod guest;
mod kernel_frames;
mod sink;
mod task_list;
#[cfg(test)]
mod tests;
mod vcpu;
mod x86_64;

use std::ops::Range;

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::GuestOs;
use tprof_introspect::os::Task;
use tprof_introspect::os::linux::{NAME_BYTES, Reader, Waiting};
use tprof_introspect::unwind::arm64::Register;
use tprof_introspect::unwind::{End, Frame, MAX_FRAMES, Visitor};
use tprof_introspect::user::mapping::Mappings;
use tprof_introspect::user::{Placed, UserWalker};

pub use self::arm64::{Arm64, Arm64Register};
pub use self::backtrace::{Backtrace, BacktraceFrame};
pub(crate) use self::code::{
    Code, HostFunction, TABLE_BYTES, copy_table, guest_string, module_functions, read_range,
    table_bytes,
};
pub(crate) use self::guest::ObjectId;
pub use self::guest::{Description, Guest};
use self::kernel_frames::KernelFrames;
pub(crate) use self::sink::{FrameSink, RawTask};
pub use self::task_list::{TaskList, WaitingTask};
pub use self::vcpu::{Architecture, GuestMemory, Vcpu};
pub use self::x86_64::{X86_64, X86Register};
use crate::ring::MapFile;

/// A place in some code, with the registers that lead to its callers.
#[derive(Clone, Copy)]
pub(crate) struct Position<R> {
    pub(crate) registers: R,
    pub(crate) is_user: bool,
}

impl<R> Position<R> {
    pub(crate) fn of(cpu: &mut impl Vcpu<Arch: Architecture<Registers = R>>) -> Self {
        Self { registers: cpu.registers(), is_user: cpu.is_user() }
    }
}

/// Where the walk of a kernel stack begins.
struct KernelStart<A: Architecture> {
    paging: A::Paging,
    bias: u64,
    task: Option<Task>,
    leaf: Frame,
    thread: A::Thread,
}

/// The stack walkers and their caches for one vCPU.
pub struct Capturer<'a, A: Architecture> {
    guest: &'a Guest,
    max_frames: usize,
    kernel: Option<A::KernelWalker>,
    reader: Option<Reader>,
    user: UserWalker,
    arch: A,
}

impl<'a, A: Architecture> Capturer<'a, A> {
    /// Without `call_graph`, it captures only innermost frames.
    pub fn new(guest: &'a Guest, call_graph: bool) -> Self {
        Self {
            guest,
            max_frames: if call_graph { MAX_FRAMES } else { 1 },
            kernel: if call_graph { guest.os.unwind_rules().map(A::kernel_walker) } else { None },
            reader: guest.os.reader(),
            user: UserWalker::new::<A::Thread>(),
            arch: A::default(),
        }
    }

    /// Puts the task and the stack of `cpu` in `sink`.
    pub(crate) fn capture(&mut self, cpu: &mut impl Vcpu<Arch = A>, sink: &mut impl FrameSink) {
        self.capture_at(&Position::of(cpu), cpu, sink);
    }

    /// Like [`Self::capture`], for where `cpu` was a moment ago.
    pub(crate) fn capture_at(
        &mut self,
        at: &Position<A::Registers>,
        cpu: &mut impl Vcpu<Arch = A>,
        sink: &mut impl FrameSink,
    ) {
        let max_frames = if A::can_unwind(cpu) { self.max_frames } else { 1 };
        let is_whole = self.walk(max_frames, at, cpu, sink);
        sink.set_cut(!is_whole && self.max_frames > 1);
    }

    /// Like [`Self::capture_at`], without the callers.
    pub(crate) fn capture_leaf(
        &mut self,
        at: &Position<A::Registers>,
        cpu: &mut impl Vcpu<Arch = A>,
        sink: &mut impl FrameSink,
    ) {
        self.walk(1, at, cpu, sink);
    }

    /// The task that `cpu` is running.
    pub(crate) fn task(&mut self, cpu: &mut impl Vcpu<Arch = A>) -> Option<Task> {
        if self.guest.os.is_bare() {
            return None;
        }
        let ram = cpu.guest_memory();
        let (paging, bias) = self.locate_kernel(&ram, cpu);
        self.current_task(&ram.through(paging), bias?, cpu)
    }

    #[inline]
    fn current_task(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        cpu: &mut impl Vcpu<Arch = A>,
    ) -> Option<Task> {
        let GuestOs::FreeBsd(freebsd) = &self.guest.os else {
            return self.arch.current_task(self.reader.as_mut()?, memory, bias, cpu);
        };
        let pcpu = self.arch.find_per_cpu_base(cpu)?;
        freebsd.task(memory, pcpu).or_else(|| {
            let paging = A::with_root(&cpu.paging(), freebsd.root_table(memory)?);
            freebsd.task(&cpu.guest_memory().through(paging), pcpu)
        })
    }

    /// The addresses at which a write changes which task is running, or in Linux the name of `task`.
    pub(crate) fn task_places(&self, task: &Task) -> [Range<u64>; 2] {
        let base = self.arch.per_cpu_base();
        let (pointer, name) = match (&self.guest.os, &self.reader, self.guest.known_bias()) {
            (GuestOs::FreeBsd(_), ..) => (base, None),
            (_, Some(reader), Some(bias)) => {
                (base.and_then(|it| reader.task_pointer(bias, it)), reader.name_address(task))
            }
            _ => (None, None),
        };
        [(pointer, 8), (name, NAME_BYTES as u64)]
            .map(|(start, length)| start.map_or(0..0, |it| it.0..it.0.saturating_add(length)))
    }

    /// Page tables that map the kernel, and how far that has moved.
    #[inline]
    fn locate_kernel<C: Vcpu<Arch = A>>(
        &self,
        ram: &C::Memory,
        cpu: &mut C,
    ) -> (A::Paging, Option<u64>) {
        let paging = cpu.paging();
        let memory = ram.through(paging);
        let bias = A::bias(self.guest, &memory, cpu);
        match A::without_isolation(&paging) {
            Some(whole)
                if self.guest.os.is_linux()
                    && !bias.is_some_and(|bias| self.maps_kernel(&memory, bias)) =>
            {
                (whole, A::bias(self.guest, &ram.through(whole), cpu))
            }
            _ => (paging, bias),
        }
    }

    /// The Linux task whose record is at `address`.
    pub(crate) fn task_at(
        &self,
        address: VirtAddr,
        memory: &impl VirtualMemory,
    ) -> Option<RawTask> {
        self.reader.as_ref()?.task_at(memory, address).map(RawTask::from)
    }

    /// Returns whether the stack was walked to its end, as the functions below do.
    fn walk(
        &mut self,
        max_frames: usize,
        at: &Position<A::Registers>,
        cpu: &mut impl Vcpu<Arch = A>,
        sink: &mut impl FrameSink,
    ) -> bool {
        let is_whole = match self.guest.os {
            GuestOs::Bare => self.walk_bare(max_frames, at, cpu, sink),
            _ => self.walk_os(max_frames, at, cpu, sink),
        };
        // Since `at`, it may have entered or left user code of another width.
        if at.is_user == cpu.is_user()
            && let Some(bits) = cpu.narrow_bits()
        {
            sink.set_narrow_bits(bits);
        }
        is_whole
    }

    /// Uses the kernel's own unwind tables, and takes each address space for a task.
    fn walk_bare(
        &mut self,
        max_frames: usize,
        at: &Position<A::Registers>,
        cpu: &mut impl Vcpu<Arch = A>,
        sink: &mut impl FrameSink,
    ) -> bool {
        let (guest, ram, paging) = (self.guest, cpu.guest_memory(), cpu.paging());
        let root = (A::root(&paging) >> 12).try_into().unwrap_or(u32::MAX);
        sink.set_task(Some(RawTask { pid: root, tid: root, comm: [0; _] }));
        let (memory, mut was_in_image) = (ram.through(paging), false);
        let bias = guest.known_bias().unwrap_or_default();
        let mut visit = |frame: Frame| {
            let in_image = guest.text.contains(&frame.instruction().0.wrapping_sub(bias));
            let is_same = std::mem::replace(&mut was_in_image, in_image) && in_image;
            if !(is_same && frame.is_return && sink.push_in_same_code(frame.address)) {
                sink.push(frame, at.is_user, in_image.then_some(Code::Image(bias)), &memory);
            }
        };
        if max_frames == 1 {
            visit(Frame { address: A::ip(&at.registers), is_return: false });
            return false;
        }
        let thread = A::thread(at.registers, cpu);
        self.user.walk_image(&guest.programs, bias, &memory, &thread, max_frames, visit)
    }

    fn walk_os(
        &mut self,
        max_frames: usize,
        at: &Position<A::Registers>,
        cpu: &mut impl Vcpu<Arch = A>,
        sink: &mut impl FrameSink,
    ) -> bool {
        let (guest, ram, Position { registers, is_user }) = (self.guest, cpu.guest_memory(), *at);
        let leaf = Frame { address: A::ip(&registers), is_return: false };
        let mut memory = ram.through(cpu.paging());
        if !is_user && let Some(code) = A::special_code(guest, leaf.address, &memory, cpu) {
            sink.push(leaf, false, code, &memory);
            return false;
        }
        let (paging, bias) = self.locate_kernel(&ram, cpu);
        memory = ram.through(paging);
        let Some(bias) = bias else {
            sink.push(leaf, is_user, None, &memory);
            return false;
        };
        let task = self.current_task(&memory, bias, cpu);
        sink.set_task(task.map(RawTask::from));

        let thread = A::thread(registers, cpu);
        if is_user {
            return self.walk_user(max_frames, &memory, task, &thread, sink);
        }
        let is_current = cpu.ip() == leaf.address;
        let registers = |it| is_current.then(|| A::walk_register(cpu, it))?;
        let start = KernelStart { paging, bias, task, leaf, thread };
        self.walk_kernel(max_frames, (&ram, &memory), &start, registers, sink)
    }

    /// Tables that map Linux for as long as it runs, once it has started its first process.
    pub(crate) fn lasting_tables(&self, cpu: &mut impl Vcpu<Arch = A>) -> Option<A::Paging> {
        let ram = cpu.guest_memory();
        let (paging, _) = self.locate_kernel(&ram, cpu);
        Some(A::with_root(&paging, self.guest.threads()?.kernel_root(&ram.through(paging))?))
    }

    /// Puts the task and the stack of a `thread` that is switched out in `sink`. `paging` must map
    /// the kernel.
    pub(crate) fn capture_waiting(
        &mut self,
        (ram, paging): (&impl GuestMemory<A::Paging>, A::Paging),
        thread: &Waiting,
        sink: &mut impl FrameSink,
    ) {
        let (guest, memory, task) = (self.guest, ram.through(paging), Some(thread.task));
        let start = || {
            let (ip, thread) = A::switched_out(&memory, guest.threads()?.context(thread), &paging)?;
            let leaf = Frame { address: ip, is_return: false };
            Some(KernelStart { paging, bias: guest.known_bias()?, task, leaf, thread })
        };
        sink.set_task(task.map(RawTask::from));
        let walk = |start| self.walk_kernel(MAX_FRAMES, (ram, &memory), &start, |_| None, sink);
        let is_whole = start().is_some_and(walk);
        sink.set_cut(!is_whole);
    }

    /// Walks a kernel stack, and then the user stack that has led to it. `memory` is `ram` through
    /// the tables of `start`.
    #[inline]
    fn walk_kernel(
        &mut self,
        max_frames: usize,
        (ram, memory): (&impl GuestMemory<A::Paging>, &impl VirtualMemory),
        start: &KernelStart<A>,
        registers: impl FnMut(Register) -> Option<u64>,
        sink: &mut impl FrameSink,
    ) -> bool {
        let &KernelStart { paging, bias, task, leaf, ref thread } = start;
        let (guest, reader, last, saved_returns) = (self.guest, self.reader.as_mut(), None, None);
        let mut frames = KernelFrames {
            guest,
            reader,
            memory,
            bias,
            task,
            registers,
            sink,
            last,
            saved_returns,
        };
        let (Some(walker), 2..) = (&mut self.kernel, max_frames) else {
            frames.visit(leaf);
            return false;
        };
        let thread = match A::walk_kernel(walker, memory, bias, thread, frames) {
            End::User(thread) => thread,
            End::Entry => return true,
            End::Cut => return false,
        };
        if let Some((reader, task)) = self.reader.as_ref().zip(task) {
            if reader.has_left_program(memory, &task) {
                return true;
            }
            if let Some(root) = reader.root_table(memory, &task)
                && root.0 != A::root(&paging)
            {
                let memory = ram.through(A::with_root(&paging, root));
                return self.walk_user(max_frames, &memory, Some(task), &thread, sink);
            }
        }
        self.walk_user(max_frames, memory, task, &thread, sink)
    }

    fn maps_kernel(&self, memory: &impl VirtualMemory, bias: u64) -> bool {
        match &self.reader {
            Some(reader) => reader.holds_kernel(memory, bias),
            None => memory.read_u8(VirtAddr(self.guest.text.start) + bias).is_some(),
        }
    }

    fn walk_user(
        &mut self,
        max_frames: usize,
        memory: &impl VirtualMemory,
        task: Option<Task>,
        thread: &A::Thread,
        sink: &mut impl FrameSink,
    ) -> bool {
        let (guest, reader) = (self.guest, self.reader.as_ref().zip(task));
        let mappings = reader.and_then(|(reader, task)| reader.mappings_of(memory, &task));
        let is_anonymous = |at| {
            let mapped = mappings.as_ref().and_then(|it| it.find(at));
            mapped.is_some_and(|it| it.file.is_none()) && memory.read_u8(at).is_some()
        };
        let (mut last, mut has_map) = (None, None);
        let visit = |frame: Frame, placed: Option<&Placed>| {
            let program = placed.and_then(|it| Some((it.program?, it.bias)));
            let is_same = std::mem::replace(&mut last, program) == program && program.is_some();
            if is_same && frame.is_return && sink.push_in_same_code(frame.address) {
                return;
            }
            let code =
                match placed.map_or_else(|| is_anonymous(frame.address), Placed::is_in_memory) {
                    false => placed.cloned().map(Code::User),
                    true => {
                        let keep = || keep_perf_map(reader?, guest.known_bias()?, memory, sink);
                        Some(Code::Anonymous {
                            has_map: *has_map.get_or_insert_with(keep) == Some(true),
                        })
                    }
                };
            sink.push(frame, true, code, memory);
        };
        self.user.walk(&guest.programs, memory, mappings.as_ref(), thread, max_frames, visit)
    }
}

fn keep_perf_map(
    (reader, task): (&Reader, Task),
    bias: u64,
    memory: &impl VirtualMemory,
    sink: &mut impl FrameSink,
) -> Option<bool> {
    let file = reader.perf_map(memory, bias, task.address)?;
    let read = &|offset, into: &mut [u8]| file.read(memory, offset, into);
    Some(sink.keep_perf_map(&MapFile { pid: task.pid, inode: file.inode, size: file.size, read }))
}
