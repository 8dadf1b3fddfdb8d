//! Single-steps a vCPU, and reports exactly what it ran.
//!
//! Before each entry the next instruction is decoded, and after the exit the vCPU's position tells
//! the result: it has retired, it is still to come, or a handler has been entered instead.
//! Anything else is an error, because the count might be wrong.
//!
//! The same steps take a vCPU that is not being counted over one of our traps.

mod emulate;
mod handlers;
mod pv_records;
mod trap_flag;

use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use kvm_bindings::{
    KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP, KVM_GUESTDBG_USE_HW_BP,
    kvm_guest_debug,
};
use tprof_introspect::memory::VirtAddr;
use tprof_introspect::unwind::x86_64::Registers;

use self::handlers::Handlers;
use self::pv_records::PvRecords;
use self::trap_flag::Saved;
use super::{InterruptGate, LastInstruction, STARTUP_POLL, StepOutcome};
use crate::arch::x86_64::cpu::RFLAGS_TF;
use crate::arch::x86_64::has_hardware_virtualization;
use crate::arch::x86_64::instruction::{Instruction, Kind};
use crate::arch::x86_64::trap::{DisarmedTrap, Hit};
use crate::control::Shared;
use crate::error::Doing;
use crate::{Cpu, Error, Flow, Step};

/// The most instructions that one entry retires.
pub(crate) const MAX_STEPS: usize = 2;

/// Makes DR0 a breakpoint on an instruction.
const DR7_L0: u64 = 1;
const OWN_TRAP_FLAG: &str = "it sets the trap flag itself; stop its debugger";

/// The instruction that an entry is to run.
#[derive(Clone, Copy)]
struct Plan {
    instruction: Instruction,
    registers: Registers,
    rflags: u64,
    is_user: bool,
    /// Whether it reads or writes an MSR of the [`PvRecords`].
    names_pv_record: bool,
    saved: Saved,
    /// Whether we have run it ourselves.
    is_done: bool,
}

impl Plan {
    fn at(address: VirtAddr, cpu: &mut Cpu) -> Self {
        let (instruction, regs) = (Instruction::at(cpu, address), cpu.state().regs);
        Self {
            instruction,
            registers: Registers { ip: address.0, ..cpu.registers() },
            rflags: regs.rflags,
            is_user: cpu.is_user(),
            names_pv_record: matches!(instruction.kind(), Kind::ReadMsr | Kind::WriteMsr)
                && pv_records::is_named_by(regs.rcx),
            saved: Saved::None,
            is_done: false,
        }
    }

    fn address(&self) -> VirtAddr {
        VirtAddr(self.registers.ip)
    }

    fn next(&self) -> VirtAddr {
        self.address() + self.instruction.len()
    }

    /// Whether a breakpoint on the next instruction must end the step. A KVM that interprets ring 0
    /// reports none for some of the rarer ones, such as the fences, ENDBR, SWAPGS and RDRAND.
    fn needs_breakpoint(&self) -> bool {
        !has_hardware_virtualization()
            && matches!(self.instruction.kind(), Kind::Plain | Kind::Endbr)
            && !self.instruction.is_basic()
    }

    /// Whether `ip` is further than this instruction alone could have led.
    fn has_overshot(&self, ip: VirtAddr) -> bool {
        ip != self.next() && self.step(ip).flow == Flow::Straight
    }

    /// The instruction as a [`Step`] that has retired and led to `ip`.
    fn step(&self, ip: VirtAddr) -> Step {
        let flow = self.instruction.flow(self.rflags, ip != self.next());
        Step { registers: self.registers, next: self.next(), is_user: self.is_user, flow }
    }
}

pub(crate) struct Stepper<'a> {
    shared: &'a Shared,
    /// Whether every instruction is wanted, and not only those under a trap.
    is_counting: bool,
    /// What KVM was last told about stepping.
    control: u32,
    /// The last entry's instruction, if it was a basic one and was simply stepped.
    last: Option<Instruction>,
    has_started: bool,
    disarmed: Option<DisarmedTrap<'a>>,
    pv_records: PvRecords,
    plan: Option<Plan>,
    handlers: Handlers,
    gate: InterruptGate,
}

impl<'a> Stepper<'a> {
    pub(crate) fn new(shared: &'a Shared) -> Self {
        Self {
            shared,
            is_counting: false,
            control: 0,
            last: None,
            has_started: false,
            disarmed: None,
            pv_records: PvRecords::default(),
            plan: None,
            handlers: Handlers::new(),
            gate: InterruptGate::new(LastInstruction::Other),
        }
    }

    /// Whether the other vCPUs are paused for this one. It must then not pause them again.
    pub(crate) fn has_paused_others(&self) -> bool {
        self.disarmed.is_some()
    }

    /// Gets the vCPU past a trap that it has run into.
    pub(crate) fn pass(&mut self, hit: Hit, wanted: bool, cpu: &mut Cpu) {
        // The trap before this one may still be disarmed, and its pause must end first.
        self.disarmed = None;
        self.disarmed = hit.pass(cpu, wanted, &self.shared.traps, &self.shared.pause_gate);
    }

    /// An overflow's interrupt has been sent to `vector`, and must not be held back.
    pub(crate) fn expect_interrupt(&mut self, vector: u8) {
        self.gate.expect(vector);
    }

    /// Makes the next entry a step if that is `wanted`, or needed.
    pub(crate) fn before_entry(&mut self, wanted: bool, cpu: &mut Cpu) -> Result<(), Error> {
        self.count(wanted, cpu);
        let last = self.last.take();
        if !wanted && self.disarmed.is_none() {
            return if self.control == 0 { Ok(()) } else { self.arm(0, cpu) };
        }
        if !self.has_started && !cpu.is_protected() {
            self.has_started = !cpu.is_idle();
            thread::sleep(STARTUP_POLL);
            cpu.set_immediate_exit();
            return Ok(());
        }
        let was_in_registers = last.is_some_and(|it| !it.has_memory_operand());
        if wanted {
            self.check_cpu(cpu)?;
            if self.disarmed.is_none() && !(was_in_registers && self.handlers.are_known()) {
                self.handlers.watch(cpu, self.shared)?;
            }
        }
        let is_open = self.disarmed.is_none() && self.gate.is_open();
        let plan = self.plan(is_open, cpu).map_err(|why| refuse(cpu, why))?;
        if plan.names_pv_record {
            self.pv_records.thaw(cpu);
        }
        self.plan = Some(plan);
        let mut control = KVM_GUESTDBG_ENABLE | KVM_GUESTDBG_SINGLESTEP;
        if !is_open {
            control |= KVM_GUESTDBG_BLOCKIRQ;
        }
        if plan.needs_breakpoint() {
            control |= KVM_GUESTDBG_USE_HW_BP;
        }
        // KVM loses the trap flag when it emulates an instruction, which it may for any that names
        // memory, and when it takes new registers. One that interprets ring 0 needs no flag.
        let keeps_stepping = was_in_registers || last.is_some() && !has_hardware_virtualization();
        match keeps_stepping && control == self.control && !cpu.has_changes() {
            true => Ok(()),
            false => self.arm(control, cpu),
        }
    }

    fn count(&mut self, on: bool, cpu: &mut Cpu) {
        match (std::mem::replace(&mut self.is_counting, on), on) {
            (false, true) => {
                self.shared.traps.steppers.fetch_add(1, SeqCst);
                let is_halted = cpu.is_protected() && cpu.is_idle();
                let last = if is_halted { LastInstruction::Halt } else { LastInstruction::Other };
                self.gate = InterruptGate::new(last);
            }
            (true, false) => {
                self.shared.traps.steppers.fetch_sub(1, SeqCst);
                self.handlers.forget();
                self.pv_records.thaw(cpu);
            }
            _ => {}
        }
    }

    fn check_cpu(&self, cpu: &mut Cpu) -> Result<(), Error> {
        if cpu.is_user() && !has_hardware_virtualization() {
            Err(refuse(cpu, "this KVM steps only ring 0; use --accel emulated"))
        } else if self.control == 0 && cpu.state().regs.rflags & RFLAGS_TF != 0 {
            Err(refuse(cpu, OWN_TRAP_FLAG))
        } else {
            Ok(())
        }
    }

    fn plan(&self, is_open: bool, cpu: &mut Cpu) -> Result<Plan, &'static str> {
        let mut plan = Plan::at(cpu.ip(), cpu);
        let kind = plan.instruction.kind();
        if self.is_counting && trap_flag::is_wanted_by_guest(kind, cpu) {
            return Err(OWN_TRAP_FLAG);
        }
        if let Kind::Interrupt(vector) = kind
            && self.is_counting
            && self.handlers.of(vector).is_none()
            && !cpu.is_user()
        {
            return Err("it raises a vector that is reserved or has no handler");
        }
        let gate = is_open.then_some(&self.gate);
        plan.is_done = emulate::run(&plan.instruction, gate, cpu)?;
        if plan.is_done {
            cpu.set_immediate_exit();
        }
        plan.saved = trap_flag::prepare(kind, cpu);
        Ok(plan)
    }

    /// KVM ties the step to the instruction that it knows of, so it gets the registers first.
    fn arm(&mut self, control: u32, cpu: &mut Cpu) -> Result<(), Error> {
        self.control = control;
        let mut debug = kvm_guest_debug { control, ..Default::default() };
        if let Some(plan) = self.plan.filter(Plan::needs_breakpoint) {
            (debug.arch.debugreg[0], debug.arch.debugreg[7]) = (plan.next().0, DR7_L0);
        }
        cpu.flush().and_then(|()| cpu.fd.set_guest_debug(&debug)).doing("single-step a vCPU")
    }

    /// The result of the last entry. `has_stepped` says that KVM reported a step.
    pub(crate) fn after_exit(
        &mut self,
        has_stepped: bool,
        cpu: &mut Cpu,
    ) -> Result<StepOutcome, Error> {
        let Some(plan) = self.plan.take() else { return Ok(StepOutcome::default()) };
        plan.saved.restore(cpu);
        let outcome = self.classify_exit(&plan, has_stepped || plan.is_done, cpu)?;
        let (kind, has_retired) = (plan.instruction.kind(), outcome.steps[0].is_some());
        self.last = (has_stepped && plan.instruction.is_basic()).then_some(plan.instruction);
        if has_retired && kind == Kind::Halt {
            cpu.halt().doing("halt a vCPU")?;
        }
        if has_stepped && self.is_counting && !plan.names_pv_record {
            self.pv_records.freeze(cpu);
        }
        // No interrupt may come right after STI, so the next instruction is stepped too.
        let is_in_shadow = kind == Kind::Sti && plan.is_done;
        if (has_retired || cpu.ip() != plan.address()) && !is_in_shadow {
            self.disarmed = None;
        }
        if has_retired {
            self.gate.retired(match kind {
                Kind::Halt => LastInstruction::Halt,
                Kind::Pause => LastInstruction::Spin,
                _ if is_in_shadow => LastInstruction::InterruptShadow,
                _ => LastInstruction::Other,
            });
        }
        if outcome.is_diverted {
            if self.gate.is_open() {
                self.pv_records.report_delay(cpu);
            }
            let ip = cpu.ip();
            self.gate.diverted(|vector| self.handlers.of(vector) == Some(ip));
        }
        Ok(if self.is_counting { outcome } else { StepOutcome::default() })
    }

    fn classify_exit(
        &self,
        plan: &Plan,
        has_stepped: bool,
        cpu: &mut Cpu,
    ) -> Result<StepOutcome, Error> {
        let (ip, kind) = (cpu.ip(), plan.instruction.kind());
        let is_int = matches!(kind, Kind::Interrupt(_));
        let has_pushed = cpu.state().regs.rsp != plan.registers.general[Registers::SP];
        let lost =
            |cpu: &mut Cpu| refuse(cpu, format!("it has run unseen since {}", plan.address()));

        if (is_int || !has_stepped) && has_pushed && self.handlers.contains(ip) {
            let back = trap_flag::clear_in_frame(cpu, [plan.address(), plan.next()]);
            let has_retired = back.ok_or_else(|| lost(cpu))? == plan.next();
            let step = has_retired.then(|| plan.step(ip));
            let is_diverted = step.is_none_or(|step| step.flow != Flow::Enter);
            return Ok(StepOutcome { steps: [step, None], is_diverted });
        }
        // An instruction that exits may be complete by then, and report no step.
        let has_retired = match has_stepped {
            true => kind != Kind::Repeated || ip != plan.address(),
            false if ip == plan.address() => false,
            false if ip == plan.next() || !self.is_counting => true,
            false => return Err(lost(cpu)),
        };
        if !has_retired {
            return Ok(StepOutcome::default());
        }
        let mut steps = [Some(plan.step(ip)), None];
        let mut last = *plan;
        if plan.has_overshot(ip) && self.is_counting {
            last = Plan::at(plan.next(), cpu);
            if !may_run_next_too(kind) || last.has_overshot(ip) {
                return Err(lost(cpu));
            }
            steps[1] = Some(last.step(ip));
        }
        trap_flag::clear_after(last.instruction.kind(), cpu);
        Ok(StepOutcome { steps, is_diverted: false })
    }
}

/// Whether some host runs the next instruction in the same step. Except for a load of SS, KVM runs
/// these only when [`emulate`] has left them to it for an interrupt that then did not come.
fn may_run_next_too(kind: Kind) -> bool {
    matches!(kind, Kind::LoadSs | Kind::Pause | Kind::WriteMsr)
}

fn refuse(cpu: &mut Cpu, why: impl Into<String>) -> Error {
    Error::Step(cpu.ip(), why.into())
}
