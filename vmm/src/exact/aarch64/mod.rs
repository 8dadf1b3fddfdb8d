//! Single-steps a vCPU, and reports exactly what it ran.
//!
//! Software step (Arm ARM, "Software Step exceptions") stops after each instruction, and at the
//! first one of each handler. KVM has no way to hold interrupts back meanwhile, so the guest's own
//! IRQ mask is set for the length of a step, and then cleared in each register that it was copied
//! to.
//!
//! The same steps take a vCPU that is not being counted over one of our breakpoints.

mod instruction;
mod sequence;

use std::marker::PhantomData;
use std::ops::Range;
use std::thread;

use kvm_bindings::{KVM_EXIT_DEBUG, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP, kvm_guest_debug};
use tprof_introspect::memory::{VirtAddr, VirtualMemory};

use self::instruction::{Instruction, LENGTH, MaskUse};
use self::sequence::Sequence;
use super::{BlockHook, Diversion, InterruptGate, LastInstruction, STARTUP_POLL, StepOutcome};
use crate::arch::Registers;
use crate::arch::aarch64::debug::{Hit, with_breakpoints};
use crate::arch::aarch64::register::{Register, pstate};
use crate::control::Shared;
use crate::error::Doing;
use crate::pause::VcpuThread;
use crate::sys::ioctl::Vm;
use crate::{Block, Counts, Cpu, Error, Flow};

/// The most instructions that one entry retires.
pub(crate) const MAX_STEPS: usize = sequence::MAX_INSTRUCTIONS;

/// The table has four vectors for each place that an exception may come from.
const VECTOR_SIZE: u64 = 0x80;
const SYNCHRONOUS: u64 = 0;

/// What an entry is to run.
#[derive(Clone, Copy)]
struct Plan {
    instruction: Instruction,
    registers: Registers,
    is_user: bool,
    /// Whether the IRQ mask is ours.
    has_masked: bool,
    sequence: Option<Sequence>,
}

impl Plan {
    fn address(&self) -> VirtAddr {
        VirtAddr(self.registers.ip)
    }

    fn next(&self) -> VirtAddr {
        self.address() + LENGTH
    }

    /// The instruction at `address`, having retired and left `cpu` as it is.
    fn step(&self, address: VirtAddr, flow: Flow, cpu: &mut Cpu) -> Block {
        let instruction =
            crate::Instruction { address: address.0, next: (address + LENGTH).0, flow };
        let decoded = match address == self.address() {
            true => self.instruction,
            false => Instruction(cpu.memory().read_u32(address).unwrap_or(0)),
        };
        let after = cpu.registers();
        Block::single(instruction, self.is_user, after.ip, [self.registers.sp, after.sp])
            .performing(decoded.operation())
    }
}

#[derive(Default)]
pub(crate) struct Stepper<'a> {
    /// Whether every instruction is wanted, and not only the one at a breakpoint.
    is_counting: bool,
    is_at_breakpoint: bool,
    has_started: bool,
    /// Whether the PMU asks for its interrupt.
    has_overflow: bool,
    plan: Option<Plan>,
    gate: InterruptGate,
    /// What KVM was last told.
    applied: kvm_guest_debug,
    _machine: PhantomData<&'a Shared>,
}

impl<'a> Stepper<'a> {
    pub(crate) fn new(_: &'a Vm, _: &'a Shared, _interprets: bool) -> Self {
        Self::default()
    }

    /// No code is changed, so the others can always run.
    pub(crate) fn has_paused_others(&self) -> bool {
        false
    }

    /// Whether the breakpoints are those around a sequence.
    pub(crate) fn is_in_sequence(&self) -> bool {
        self.plan.is_some_and(|plan| plan.sequence.is_some())
    }

    /// Gets the vCPU past a breakpoint.
    pub(crate) fn pass(&mut self, _: Hit, _wanted: bool, _: &mut Cpu) {
        self.is_at_breakpoint = true;
    }

    /// While the PMU's line is high, interrupts are not held back.
    pub(crate) fn set_overflow(&mut self, level: bool) {
        self.has_overflow = level;
    }

    /// Says whether the instructions that run next are to be counted.
    pub(crate) fn count(&mut self, on: bool, _: &mut Cpu) {
        if !std::mem::replace(&mut self.is_counting, on) {
            self.gate = InterruptGate::default();
        }
    }

    /// Arm has no interpreter.
    pub(crate) fn may_interpret(&self, _: &mut Cpu) -> bool {
        false
    }

    pub(crate) fn interpret(
        &mut self,
        _limit: u64,
        _watches: &[Range<u64>; 2],
        _: &VcpuThread,
        _: &mut Cpu,
        _: Option<BlockHook<'_>>,
    ) -> Result<Option<Counts>, Error> {
        Ok(None)
    }

    /// Makes the next entry a step if instructions are being counted, or a breakpoint needs one.
    pub(crate) fn before_entry(&mut self, cpu: &mut Cpu) -> Result<(), Error> {
        if !self.is_counting && !self.is_at_breakpoint {
            return self.apply(cpu.debug, cpu);
        }
        if !self.has_started && !self.is_at_breakpoint {
            self.has_started = !cpu.is_off();
            if !self.has_started {
                thread::sleep(STARTUP_POLL);
                cpu.fd.set_kvm_immediate_exit(1);
                return Ok(());
            }
            cpu.invalidate_cache();
        }
        if cpu.is_in_aarch32() {
            return Err(Error::Step(cpu.ip(), "only 64-bit Arm code can be stepped".to_owned()));
        }
        let plan = self.plan(cpu);
        self.plan = Some(plan);
        let mut debug = match plan.sequence {
            Some(Sequence { end, escape, .. }) => {
                let ways_out = [end, fault_vector(cpu), escape.map_or(end, |(_, to)| to)];
                return self.apply(with_breakpoints(cpu.debug, &ways_out), cpu);
            }
            None if self.is_at_breakpoint => with_breakpoints(cpu.debug, &[]),
            None => cpu.debug,
        };
        debug.control |= KVM_GUESTDBG_SINGLESTEP;
        self.apply(debug, cpu)
    }

    fn plan(&self, cpu: &mut Cpu) -> Plan {
        let (registers, ip, is_user) = (cpu.registers(), cpu.ip(), cpu.is_user());
        // A sequence would run over a breakpoint on its start without stopping.
        let may_run_on = self.is_at_breakpoint || !cpu.has_breakpoint_at(ip);
        let memory = cpu.memory();
        let instruction = Instruction(memory.read_u32(ip).unwrap_or(0));
        let sequence = if may_run_on { Sequence::at(instruction, ip, &memory) } else { None };

        let is_open = (self.gate.is_open() || self.has_overflow) && !self.is_at_breakpoint;
        let state = cpu.get(Register::PSTATE);
        let has_masked = state & pstate::IRQ_MASK == 0 && (!is_open || sequence.is_some());
        if has_masked {
            cpu.set(Register::PSTATE, state | pstate::IRQ_MASK);
        }
        Plan { instruction, registers, is_user, has_masked, sequence }
    }

    fn apply(&mut self, mut debug: kvm_guest_debug, cpu: &Cpu) -> Result<(), Error> {
        debug.control |= if debug.control == 0 { 0 } else { KVM_GUESTDBG_ENABLE };
        if debug.control == self.applied.control && (debug.control == 0 || debug == self.applied) {
            return Ok(());
        }
        self.applied = debug;
        cpu.fd.set_guest_debug(&debug).doing("single-step a vCPU")
    }

    /// The result of the last entry. `has_stepped` says that KVM reported a step.
    pub(crate) fn after_exit(
        &mut self,
        has_stepped: bool,
        cpu: &mut Cpu,
    ) -> Result<StepOutcome, Error> {
        let Some(plan) = self.plan.take() else { return Ok(StepOutcome::default()) };
        if !has_stepped && cpu.ip() != plan.address() {
            // This step's exception may still be pending, and KVM drops it only when debugging
            // ends.
            self.apply(kvm_guest_debug::default(), cpu)?;
        }
        let mut outcome = StepOutcome::default();
        let exception = exception(&plan, cpu);
        match (plan.sequence, exception) {
            (Some(sequence), _) => retire_sequence(&plan, sequence, exception, &mut outcome, cpu),
            (None, Some((_, back))) if back == plan.address() => {}
            (None, Some(_)) => outcome.steps[0] = Some(plan.step(plan.address(), Flow::Enter, cpu)),
            (None, None) => outcome.steps[0] = retire(&plan, has_stepped, cpu)?,
        }
        let has_retired = outcome.steps[0].is_some();
        unmask(&plan, has_retired, exception.is_some(), cpu);

        self.is_at_breakpoint &= !has_retired && exception.is_none();
        if has_retired {
            let spins = plan.instruction.spins();
            self.gate
                .retired(1, if spins { LastInstruction::Spin } else { LastInstruction::Other });
        }
        // A kernel waits with interrupts masked, and takes the one that woke it a little later.
        if has_retired && plan.instruction.is_wfi() {
            self.gate.expect(0);
        }
        if let Some((kind, _)) = exception {
            let why = if kind == SYNCHRONOUS { Diversion::Fault } else { Diversion::Interrupt };
            outcome.diversion = (!has_retired || plan.sequence.is_some()).then_some(why);
            if kind != SYNCHRONOUS {
                self.gate.diverted(|_| true);
            }
        }
        Ok(if self.is_counting { outcome } else { StepOutcome::default() })
    }
}

/// Where a fault would lead now.
fn fault_vector(cpu: &mut Cpu) -> VirtAddr {
    let origin = if cpu.is_user() { 2 } else { cpu.get(Register::PSTATE) & pstate::SP_ELX };
    cpu.vectors() + origin * 4 * VECTOR_SIZE
}

/// If the vCPU has taken an exception: its kind, and where it will return to.
fn exception(plan: &Plan, cpu: &mut Cpu) -> Option<(u64, VirtAddr)> {
    let ip = cpu.ip();
    if !ip.0.is_multiple_of(VECTOR_SIZE) || ip == plan.next() || ip == plan.address() {
        return None;
    }
    let vector = Some(ip.0.wrapping_sub(cpu.vectors().0) / VECTOR_SIZE).filter(|&it| it < 16)?;
    let (back, end) =
        (VirtAddr(cpu.get(Register::ELR_EL1)), plan.sequence.map_or(plan.next(), |it| it.end));
    (plan.address()..=end).contains(&back).then_some((vector % 4, back))
}

/// The planned instruction, if it has retired with no exception.
fn retire(plan: &Plan, has_stepped: bool, cpu: &mut Cpu) -> Result<Option<Block>, Error> {
    let ip = cpu.ip();
    if !has_stepped && ip == plan.address() {
        return Ok(None);
    }
    match plan.instruction.flow(ip != plan.next()) {
        Flow::Straight if ip != plan.next() => {
            Err(Error::Step(ip, format!("it has run unseen since {}", plan.address())))
        }
        flow => Ok(Some(plan.step(plan.address(), flow, cpu))),
    }
}

fn retire_sequence(
    plan: &Plan,
    Sequence { start, end, escape }: Sequence,
    exception: Option<(u64, VirtAddr)>,
    outcome: &mut StepOutcome,
    cpu: &mut Cpu,
) {
    let ip = cpu.ip();
    let is_woken_by_us =
        plan.instruction.is_wfi() && cpu.fd.get_kvm_run().exit_reason != KVM_EXIT_DEBUG;
    let escaped = escape.filter(|&(_, to)| to == ip && to != end).map(|(branch, _)| branch);
    let past_last = match (exception, escaped) {
        (Some((_, back)), _) => back,
        (_, Some(branch)) => branch + LENGTH,
        _ if ip == end && !is_woken_by_us => end,
        // A kick has interrupted the sequence. Such code must be safe to restart.
        _ => return cpu.set(Register::PC, start.0),
    };
    let addresses = (start.0..past_last.0).step_by(4).map(VirtAddr);
    for (slot, address) in outcome.steps.iter_mut().zip(addresses) {
        let is_branch = escape.is_some_and(|(branch, _)| branch == address);
        let flow = if is_branch { Flow::conditional(escaped.is_some()) } else { Flow::Straight };
        *slot = Some(plan.step(address, flow, cpu));
    }
}

/// Clears the IRQ mask that we set, in each register that holds it now.
fn unmask(plan: &Plan, has_retired: bool, has_exception: bool, cpu: &mut Cpu) {
    let ours = if plan.has_masked { pstate::IRQ_MASK } else { 0 };
    let mut clear = |register, bits: u64| {
        if bits != 0 {
            let value = cpu.get(register);
            cpu.set(register, value & !bits);
        }
    };
    match plan.instruction.mask_use() {
        _ if has_exception => clear(Register::SPSR_EL1, ours | pstate::SOFTWARE_STEP),
        MaskUse::Writes if has_retired => {}
        MaskUse::Reads(target @ ..=30) if has_retired => {
            clear(Register::x(target), ours);
            clear(Register::PSTATE, ours);
        }
        _ => clear(Register::PSTATE, ours),
    }
}
