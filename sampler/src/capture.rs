//! Reads a stopped vCPU: its task, its stack, and whose code each frame is in.
//!
//! A module or a mapping may be gone by the time that the drain thread hears of it, so its identity
//! is copied out here and now. Nothing here allocates or locks.

use tprof_introspect::entry;
use tprof_introspect::linux::{self, Reader, Task};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};
use tprof_introspect::paging::x86_64::AddressSpace;
use tprof_introspect::unwind::{self, End, Frame, KernelWalker, MAX_FRAMES, Registers};
use tprof_introspect::user::UserWalker;
use tprof_machine::{Cpu, Ram};

use crate::Guest;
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
        self.registers.general[Registers::SP]
    }
}

/// The tools for one vCPU.
pub(crate) struct Capturer<'a> {
    guest: &'a Guest,
    most_frames: usize,
    kernel: Option<KernelWalker>,
    reader: Option<Reader>,
    user: UserWalker,
    /// Where Linux last had this CPU's own variables.
    per_cpu_base: Option<VirtAddr>,
}

impl<'a> Capturer<'a> {
    pub(crate) fn new(guest: &'a Guest, call_graph: bool) -> Self {
        let linux = guest.linux.as_ref();
        Self {
            guest,
            most_frames: if call_graph { MAX_FRAMES } else { 1 },
            kernel: linux.filter(|_| call_graph).map(|it| KernelWalker::new(&it.rules)),
            reader: linux.and_then(|it| it.layout.as_ref()).map(Reader::new),
            user: UserWalker::new(),
            per_cpu_base: None,
        }
    }

    /// Fills in the sample that `ring` is drafting.
    pub(crate) fn capture(&mut self, cpu: &mut Cpu, ring: &mut Writer) {
        self.capture_at(&Position::of(cpu), cpu, ring);
    }

    /// Like [`Self::capture`], for where `cpu` was a moment ago.
    pub(crate) fn capture_at(&mut self, at: &Position, cpu: &mut Cpu, ring: &mut Writer) {
        let ram = &cpu.ram();
        let is_whole = match self.guest.linux {
            Some(_) => self.linux(at, cpu, ram, ring),
            None => self.other(at, cpu, ram, ring),
        };
        ring.draft.is_cut = !is_whole && self.most_frames > 1;
    }

    /// Like [`Self::capture_at`], without the callers.
    pub(crate) fn capture_leaf(&mut self, at: &Position, cpu: &mut Cpu, ring: &mut Writer) {
        let most_frames = std::mem::replace(&mut self.most_frames, 1);
        self.capture_at(at, cpu, ring);
        self.most_frames = most_frames;
    }

    /// Like [`Self::capture`], on entry to the function at `start`. Its first instruction lies under
    /// a breakpoint and would mislead a walk, so the walk begins in its caller.
    pub(crate) fn capture_entry(&mut self, start: VirtAddr, cpu: &mut Cpu, ring: &mut Writer) {
        let mut at = Position::of(cpu);
        at.registers.ip = start.0;
        let caller = entry::caller(&cpu.memory(), at.registers).filter(|_| self.most_frames > 1);
        let Some(registers) = caller else { return self.capture_at(&at, cpu, ring) };
        self.capture_leaf(&at, cpu, ring);
        self.capture_at(&Position { registers, ..at }, cpu, ring);
        if let Some(call) = ring.draft.frames_mut().get_mut(1) {
            *call = call.returning_to(call.address() + 1);
        }
    }

    /// The Linux task that `cpu` is running, if the kernel's data is mapped.
    pub(crate) fn task(&mut self, cpu: &mut Cpu) -> Option<RawTask> {
        self.per_cpu_base = cpu.per_cpu_base(self.per_cpu_base);
        let (bias, base) = (self.guest.known_bias()?, self.per_cpu_base?);
        self.reader.as_mut()?.task(&cpu.memory(), bias, base).map(RawTask::from)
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
        let visit = |frame: Frame| {
            let code = guest.text.contains(&frame.instruction().0).then_some(Code::Image(0));
            ring.frame(frame, is_user, code, &memory);
        };
        self.user.walk_image(&guest.programs, &memory, &at.registers, self.most_frames, visit)
    }

    fn linux(&mut self, at: &Position, cpu: &mut Cpu, ram: &Ram, ring: &mut Writer) -> bool {
        let Position { registers, is_user } = *at;
        let leaf = Frame { address: VirtAddr(registers.ip), is_return: false };
        let mut memory = AddressSpace::new(ram, cpu.paging());
        // Linux runs at low addresses only on its way up.
        if !is_user && registers.ip.cast_signed() >= 0 {
            ring.frame(leaf, false, Some(self.early_code(&memory, leaf.address)), &memory);
            return true;
        }
        if let Some(paging) = cpu.paging_without_isolation()
            && !self.holds_kernel(&memory)
        {
            memory = AddressSpace::new(ram, paging);
        }
        let Some(bias) = self.guest.bias(&memory) else {
            ring.frame(leaf, is_user, None, &memory);
            return false;
        };

        self.per_cpu_base = cpu.per_cpu_base(self.per_cpu_base);
        let reader = self.reader.as_mut().zip(self.per_cpu_base);
        let task = reader.and_then(|(reader, base)| reader.task(&memory, bias, base));
        ring.draft.task = task.map(RawTask::from);

        let end = match is_user {
            true => End::User(registers),
            false => self.kernel_stack(&memory, bias, &registers, ring),
        };
        match end {
            End::User(registers) => self.user_stack(&memory, task, &registers, ring),
            End::Entry => true,
            End::Cut => false,
        }
    }

    fn holds_kernel(&self, memory: &impl VirtualMemory) -> bool {
        match (&self.reader, self.guest.bias(memory)) {
            (Some(reader), Some(bias)) => reader.holds_kernel(memory, bias),
            (None, Some(bias)) => memory.read_u8(VirtAddr(self.guest.text.start) + bias).is_some(),
            (_, None) => false,
        }
    }

    fn early_code(&self, memory: &impl VirtualMemory, ip: VirtAddr) -> Code {
        let locator = self.guest.linux.as_ref().and_then(|it| it.locator.as_ref());
        match locator.and_then(|locator| locator.find_around(memory, ip)) {
            Some(bias) => Code::Image(bias),
            None if self.guest.known_bias().is_some() => Code::Trampoline,
            None => Code::Decompressor,
        }
    }

    fn kernel_stack(
        &mut self,
        memory: &impl VirtualMemory,
        bias: u64,
        registers: &Registers,
        ring: &mut Writer,
    ) -> End {
        let (text, reader) = (&self.guest.text, &mut self.reader);
        let mut visit = |frame: Frame| {
            let address = frame.instruction();
            let in_image = text.contains(&address.0.wrapping_sub(bias));
            let loaded = reader.as_mut().filter(|_| !in_image);
            let (code, kind) = match loaded.and_then(|reader| reader.code(memory, bias, address)) {
                Some(linux::Code::Module(module)) => {
                    let orc = module.orc;
                    (Some(Code::Module(module)), unwind::Code::Module(orc))
                }
                Some(linux::Code::Bpf(program)) => {
                    (Some(Code::Bpf(program)), unwind::Code::Generated)
                }
                None if in_image => (Some(Code::Image(bias)), unwind::Code::Image),
                None => (None, unwind::Code::Unknown),
            };
            ring.frame(frame, false, code, memory);
            kind
        };
        match self.kernel.as_mut().filter(|_| self.most_frames > 1) {
            Some(walker) => walker.walk(memory, bias, registers, visit),
            None => {
                visit(Frame { address: VirtAddr(registers.ip), is_return: false });
                End::Cut
            }
        }
    }

    fn user_stack(
        &mut self,
        memory: &impl VirtualMemory,
        task: Option<Task>,
        registers: &Registers,
        ring: &mut Writer,
    ) -> bool {
        let reader = self.reader.as_ref().zip(task.and_then(|task| task.mm));
        let mappings = reader.and_then(|(reader, mm)| reader.mappings(memory, mm));
        let (programs, most) = (&self.guest.programs, self.most_frames);
        self.user.walk(programs, memory, mappings.as_ref(), registers, most, |frame, placed| {
            ring.frame(frame, true, placed.cloned().map(Code::User), memory);
        })
    }
}
