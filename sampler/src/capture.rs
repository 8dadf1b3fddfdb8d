//! Reads a stopped vCPU: its task, its stack, and whose code each frame is in.
//!
//! A module or a mapping may be gone by the time that the drain thread hears of it, so its identity
//! is copied out here and now. Nothing here allocates or locks.

use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::os::GuestOs;
use tprof_introspect::os::linux::{Reader, Task};
use tprof_introspect::unwind::{End, Frame, MAX_FRAMES, Visitor};
use tprof_introspect::user::UserWalker;
use tprof_machine::{Cpu, Ram};

use crate::Guest;
use crate::arch::{self, AddressSpace, Current, KernelWalker, Registers, Thread};
use crate::kernel_frames::KernelFrames;
use crate::ring::{Code, RawTask, Writer};

/// A place in some code, with what it takes to find its callers.
#[derive(Clone, Copy)]
pub(crate) struct Position {
    pub(crate) registers: Registers,
    pub(crate) is_user: bool,
}

impl Position {
    pub(crate) fn of(cpu: &mut Cpu) -> Self {
        Self { registers: cpu.registers(), is_user: cpu.is_user() }
    }

    pub(crate) fn sp(&self) -> u64 {
        arch::sp(&self.registers)
    }
}

/// The tools for one vCPU.
pub(crate) struct Capturer<'a> {
    guest: &'a Guest,
    most_frames: usize,
    kernel: Option<KernelWalker>,
    reader: Option<Reader>,
    user: UserWalker,
    current: Current,
}

impl<'a> Capturer<'a> {
    pub(crate) fn new(guest: &'a Guest, call_graph: bool) -> Self {
        Self {
            guest,
            most_frames: if call_graph { MAX_FRAMES } else { 1 },
            kernel: if call_graph { guest.os.unwind_rules().map(KernelWalker::new) } else { None },
            reader: guest.os.reader(),
            user: UserWalker::new(),
            current: Current::default(),
        }
    }

    /// Fills in the sample that `ring` is drafting.
    pub(crate) fn capture(&mut self, cpu: &mut Cpu, ring: &mut Writer) {
        self.capture_at(&Position::of(cpu), cpu, ring);
    }

    /// Like [`Self::capture`], for where `cpu` was a moment ago.
    pub(crate) fn capture_at(&mut self, at: &Position, cpu: &mut Cpu, ring: &mut Writer) {
        let most = if arch::is_flat(cpu) { 1 } else { self.most_frames };
        let is_whole = self.capture_up_to(most, at, cpu, ring);
        ring.draft.is_cut = !is_whole && self.most_frames > 1;
    }

    /// Like [`Self::capture_at`], without the callers.
    pub(crate) fn capture_leaf(&mut self, at: &Position, cpu: &mut Cpu, ring: &mut Writer) {
        self.capture_up_to(1, at, cpu, ring);
    }

    /// Gives whether the stack was walked to its end.
    fn capture_up_to(
        &mut self,
        frames: usize,
        at: &Position,
        cpu: &mut Cpu,
        ring: &mut Writer,
    ) -> bool {
        let (ram, usual) = (&cpu.ram(), std::mem::replace(&mut self.most_frames, frames));
        let is_whole = match self.guest.os {
            GuestOs::Linux(_) => self.linux(at, cpu, ram, ring),
            GuestOs::Bare => self.other(at, cpu, ram, ring),
        };
        // Since `at`, it may have entered or left user code of another width.
        if at.is_user == cpu.is_user() {
            ring.draft.set_x86_bits(arch::x86_bits(cpu));
        }
        self.most_frames = usual;
        is_whole
    }

    /// Like [`Self::capture`], on entry to the function at `start`. Where its first instruction lies
    /// under a breakpoint and would mislead a walk, the walk begins in its caller.
    pub(crate) fn capture_entry(&mut self, start: VirtAddr, cpu: &mut Cpu, ring: &mut Writer) {
        let mut at = Position::of(cpu);
        at.registers.ip = start.0;
        let caller = arch::caller(at.registers, cpu).filter(|_| self.most_frames > 1);
        let Some(registers) = caller else { return self.capture_at(&at, cpu, ring) };
        self.capture_leaf(&at, cpu, ring);
        self.capture_at(&Position { registers, ..at }, cpu, ring);
        if let Some(call) = ring.draft.frames_mut().get_mut(1) {
            *call = call.returning_to(call.address() + 1);
        }
    }

    /// The Linux task that `cpu` is running, if the kernel's data is mapped.
    pub(crate) fn task(&mut self, cpu: &mut Cpu) -> Option<RawTask> {
        let (bias, ram) = (self.guest.known_bias()?, cpu.ram());
        let memory = AddressSpace::new(&ram, cpu.paging());
        self.current.task(self.reader.as_mut()?, &memory, bias, cpu).map(RawTask::from)
    }

    /// The Linux task whose record is at `address`.
    pub(crate) fn task_at(&self, address: VirtAddr, cpu: &mut Cpu) -> Option<RawTask> {
        self.reader.as_ref()?.task_at(&cpu.memory(), address).map(RawTask::from)
    }

    /// Any kernel but Linux: its own unwind tables, and address spaces in place of tasks.
    fn other(&mut self, at: &Position, cpu: &mut Cpu, ram: &Ram, ring: &mut Writer) -> bool {
        let (memory, is_user) = (AddressSpace::new(ram, cpu.paging()), at.is_user);
        let root = (cpu.paging().root().0 >> 12).try_into().unwrap_or(u32::MAX);
        ring.draft.task = Some(RawTask { pid: root, tid: root, comm: [0; 16] });
        let guest = self.guest;
        let mut was_in_image = false;
        let mut visit = |frame: Frame| {
            let in_image = guest.text.contains(&frame.instruction().0);
            let is_same = std::mem::replace(&mut was_in_image, in_image) && in_image;
            if !(is_same && add_in_same_code(frame, ring)) {
                ring.frame(frame, is_user, in_image.then_some(Code::Image(0)), &memory);
            }
        };
        if self.most_frames == 1 {
            visit(Frame { address: VirtAddr(at.registers.ip), is_return: false });
            return false;
        }
        let thread = arch::thread(at.registers, cpu);
        self.user.walk_image(&guest.programs, &memory, &thread, self.most_frames, visit)
    }

    fn linux(&mut self, at: &Position, cpu: &mut Cpu, ram: &Ram, ring: &mut Writer) -> bool {
        let Position { registers, is_user } = *at;
        let leaf = Frame { address: VirtAddr(registers.ip), is_return: false };
        if !is_user && let Some(code) = arch::special_code(self.guest, leaf.address, cpu) {
            ring.frame(leaf, false, code, &cpu.memory());
            return false;
        }
        let (memory, bias) = self.kernel_view(cpu, ram);
        let Some(bias) = bias else {
            ring.frame(leaf, is_user, None, &memory);
            return false;
        };
        let task = self.reader.as_mut().and_then(|it| self.current.task(it, &memory, bias, cpu));
        ring.draft.task = task.map(RawTask::from);

        let thread = arch::thread(registers, cpu);
        let end = if is_user {
            End::User(thread)
        } else {
            let mut frames = KernelFrames {
                guest: self.guest,
                reader: self.reader.as_mut(),
                memory: &memory,
                bias,
                task,
                cpu: (cpu.ip() == leaf.address).then_some(cpu),
                ring,
                last: None,
                saved_returns: None,
            };
            match &mut self.kernel {
                Some(walker) if self.most_frames > 1 => walker.walk(&memory, bias, &thread, frames),
                _ => {
                    frames.visit(leaf);
                    End::Cut
                }
            }
        };
        match end {
            End::User(thread) => self.user_stack(&memory, task, &thread, ring),
            End::Entry => true,
            End::Cut => false,
        }
    }

    /// Memory as Linux would see it, and how far Linux has moved.
    fn kernel_view<'r>(&self, cpu: &mut Cpu, ram: &'r Ram) -> (AddressSpace<'r, Ram>, Option<u64>) {
        let memory = AddressSpace::new(ram, cpu.paging());
        let bias = arch::bias(self.guest, &memory, cpu);
        let holds_kernel = |bias| match &self.reader {
            Some(reader) => reader.holds_kernel(&memory, bias),
            None => memory.read_u8(VirtAddr(self.guest.text.start) + bias).is_some(),
        };
        match arch::paging_without_isolation(cpu).filter(|_| !bias.is_some_and(holds_kernel)) {
            Some(paging) => {
                let memory = AddressSpace::new(ram, paging);
                let bias = arch::bias(self.guest, &memory, cpu);
                (memory, bias)
            }
            None => (memory, bias),
        }
    }

    fn user_stack(
        &mut self,
        memory: &impl VirtualMemory,
        task: Option<Task>,
        thread: &Thread,
        ring: &mut Writer,
    ) -> bool {
        let reader = self.reader.as_ref().zip(task.and_then(|task| task.mm));
        let mappings = reader.and_then(|(reader, mm)| reader.mappings(memory, mm));
        let (programs, most) = (&self.guest.programs, self.most_frames);
        let mut last = None;
        self.user.walk(programs, memory, mappings.as_ref(), thread, most, |frame, placed| {
            let program = placed.and_then(|it| Some((it.program?, it.bias)));
            let is_same = std::mem::replace(&mut last, program) == program && program.is_some();
            if !(is_same && add_in_same_code(frame, ring)) {
                ring.frame(frame, true, placed.cloned().map(Code::User), memory);
            }
        })
    }
}

/// Adds a caller that is in the last frame's code, without copying and hashing that code's identity
/// again. False if `frame` is not a return.
pub(crate) fn add_in_same_code(frame: Frame, ring: &mut Writer) -> bool {
    let last = ring.draft.frames().last().copied().filter(|_| frame.is_return);
    last.map(|last| ring.draft.push(last.returning_to(frame.address))).is_some()
}
