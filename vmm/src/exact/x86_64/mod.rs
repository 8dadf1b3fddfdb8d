//! Interprets or single-steps a vCPU, and reports exactly what it ran.
//!
//! The interpreter takes over wherever KVM holds nothing back: no unfinished exit, no pending event
//! and no interrupt shadow. What it refuses is stepped, and so is each instruction before which an
//! interrupt may come.
//!
//! The same steps take a vCPU that is not being counted over one of our traps.

mod emulate;
mod handlers;
mod interpreter;
mod plan;
mod pv_records;
mod trap_flag;
mod tsc;
mod xsave;

use std::ops::Range;
use std::sync::atomic::Ordering::SeqCst;
use std::thread;

use kvm_bindings::{
    KVM_GUESTDBG_BLOCKIRQ, KVM_GUESTDBG_ENABLE, KVM_GUESTDBG_SINGLESTEP, KVM_GUESTDBG_USE_HW_BP,
    kvm_guest_debug,
};
use tprof_interpreter::x86_64::{Exit, Limits};
use tprof_vpmu::Event;

use self::handlers::Handlers;
use self::interpreter::Interpreter;
use self::plan::{Plan, may_run_next_too};
use self::pv_records::PvRecords;
use self::tsc::CountedTsc;
use super::interrupt_gate::Mode;
use super::{BlockHook, InterruptGate, LastInstruction, STARTUP_POLL, StepOutcome};
use crate::arch::x86_64::cpu::{RFLAGS_IF, RFLAGS_TF};
use crate::arch::x86_64::has_hardware_virtualization;
use crate::arch::x86_64::instruction::{Instruction, Kind};
use crate::arch::x86_64::trap::{DisarmedTrap, Hit};
use crate::control::Shared;
use crate::error::Doing;
use crate::pause::VcpuThread;
use crate::sys::ioctl::Vm;
use crate::{Counts, Cpu, Error, Operation};

/// The most instructions that one entry retires.
pub(crate) const MAX_STEPS: usize = 2;

/// The most instructions that are interpreted before kicks are looked for, and a pause may begin.
const MAX_INTERPRETED: u64 = 1 << 15;
/// Makes DR0 a breakpoint on an instruction.
const DR7_L0: u64 = 1;
const OWN_TRAP_FLAG: &str = "it sets the trap flag itself; stop its debugger";

pub(crate) struct Stepper<'a> {
    vm: &'a Vm,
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
    tsc: CountedTsc,
    counts_operations: bool,
    plan: Option<Plan>,
    handlers: Handlers,
    gate: InterruptGate,
    is_interpreter_on: bool,
    /// It is made when it is first used.
    interpreter: Option<Box<Interpreter<'a>>>,
    /// Whether the registers are all that there is to the vCPU's state.
    is_settled: bool,
}

impl<'a> Stepper<'a> {
    pub(crate) fn new(vm: &'a Vm, shared: &'a Shared, interprets: bool) -> Self {
        Self {
            vm,
            shared,
            is_counting: false,
            control: 0,
            last: None,
            has_started: false,
            disarmed: None,
            pv_records: PvRecords::default(),
            tsc: CountedTsc::default(),
            counts_operations: false,
            plan: None,
            handlers: Handlers::new(),
            gate: InterruptGate::default(),
            is_interpreter_on: interprets,
            interpreter: None,
            is_settled: false,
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
        self.is_settled = wanted;
    }

    /// An overflow's interrupt has been sent to `vector`, and must not be held back.
    pub(crate) fn expect_interrupt(&mut self, vector: u8) {
        self.gate.expect(vector);
    }

    /// Says which events the vCPU's running counters take from its instructions.
    pub(crate) fn follow_counters(&mut self, events: impl Iterator<Item = Event>) {
        let (mut operations, mut ref_cycles) = (false, false);
        for event in events {
            operations |= Operation::EVENTS.contains(&event);
            ref_cycles |= event == Event::RefCycles;
        }
        self.counts_operations = operations;
        self.tsc.want(ref_cycles);
    }

    /// Whether [`Self::interpret`] may be called.
    pub(crate) fn may_interpret(&self, cpu: &mut Cpu) -> bool {
        let runs_alone = self.has_paused_others() || self.shared.pause_gate.vcpus() == 1;
        self.is_counting
            && self.is_interpreter_on
            && (runs_alone || self.pv_records.are_frozen())
            && self.is_settled
            && cpu.bitness() == 64
            && self.check_cpu(cpu).is_ok()
    }

    /// Runs at most `limit` instructions. `None` if the next one is KVM's.
    pub(crate) fn interpret(
        &mut self,
        limit: u64,
        watches: &[Range<u64>; 2],
        thread: &VcpuThread,
        cpu: &mut Cpu,
        hook: Option<BlockHook<'_>>,
    ) -> Result<Option<Counts>, Error> {
        let (pause_gate, is_passing_trap) = (&self.shared.pause_gate, self.has_paused_others());
        let allowance = if is_passing_trap { 1 } else { self.gate.allowance() };
        let instructions = limit.min(allowance).min(MAX_INTERPRETED);
        if instructions == 0 {
            return Ok(None);
        }
        let limits = Limits {
            instructions,
            stops_for_interrupts: self.gate.awaits_unmasking(),
            counts_operations: self.counts_operations,
        };
        let interpreter = self.interpreter.get_or_insert_with(|| {
            Box::new(Interpreter::new(self.vm.ram(), pause_gate.vcpus() == 1))
        });
        if !is_passing_trap {
            pause_gate.enter(thread);
        }
        let outcome = interpreter.run(limits, watches, pause_gate.pauses(), cpu, hook);
        pause_gate.leave(thread);

        let Some(outcome) = outcome? else { return Ok(None) };
        let count = outcome.counts.instructions;
        self.tsc.interpreted(count, cpu);
        if let Some(value) = self.tsc.value() {
            interpreter.replace_tsc(value);
        }
        if count == 0 {
            return Ok((outcome.exit != Exit::Refused).then_some(outcome.counts));
        }
        self.last = None;
        if !outcome.counts.is_user {
            self.handlers.mark_stale();
        }
        self.pv_records.add_delay(count);
        if outcome.is_in_shadow() {
            self.gate.retired(count, LastInstruction::InterruptShadow);
        } else {
            self.gate.retired(count, LastInstruction::Other);
            self.disarmed = None;
        }
        Ok(Some(outcome.counts))
    }

    /// Makes the next entry a step if instructions are being counted, or a trap needs one.
    pub(crate) fn before_entry(&mut self, cpu: &mut Cpu) -> Result<(), Error> {
        self.sync_shadow_tables()?;
        let (wanted, last) = (self.is_counting, self.last.take());
        if !wanted && self.disarmed.is_none() {
            self.hand_over(None, cpu)?;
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
            self.tsc.stop();
        }
        let is_one_instruction = !may_run_next_too(plan.instruction.kind());
        self.hand_over(is_one_instruction.then_some(&plan.instruction), cpu)?;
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

    fn hand_over(&mut self, instruction: Option<&Instruction>, cpu: &Cpu) -> Result<(), Error> {
        self.interpreter.as_mut().map_or(Ok(()), |it| it.hand_over(instruction, cpu))
    }

    /// A KVM that interprets ring 0 runs ring 3 on shadow page tables, and keeps those up to date
    /// by trapping the guest's writes. It does not see ours, and only a vCPU that is not counted
    /// can enter ring 3 there.
    fn sync_shadow_tables(&mut self) -> Result<(), Error> {
        let Shared { traps, pause_gate, .. } = self.shared;
        if !has_hardware_virtualization()
            && (traps.steppers.load(SeqCst) as usize) < pause_gate.vcpus()
            && self.interpreter.as_mut().is_some_and(|it| it.take_has_written())
        {
            let _others = self.disarmed.is_none().then(|| pause_gate.pause());
            self.vm.drop_shadow_tables().doing("renew the guest's page tables")?;
        }
        Ok(())
    }

    /// Says whether the instructions that run next are to be counted.
    pub(crate) fn count(&mut self, on: bool, cpu: &mut Cpu) {
        // KVM does not know of the shadow of an STI that we have run.
        let on = on || self.is_counting && self.gate.is_in_shadow() || self.tsc.value().is_some();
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
        if on {
            let masks_interrupts = cpu.state().regs.rflags & RFLAGS_IF == 0;
            self.gate.set_mode(Mode { is_user: cpu.is_user(), masks_interrupts });
        }
        if self.pv_records.are_frozen() {
            self.tsc.start(cpu);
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
        let was_settled = std::mem::take(&mut self.is_settled);
        let Some(plan) = self.plan.take() else { return Ok(StepOutcome::default()) };
        plan.saved.restore(cpu);
        let outcome =
            plan.outcome(has_stepped || plan.is_done, self.is_counting, &self.handlers, cpu)?;
        let (kind, has_retired) = (plan.instruction.kind(), outcome.steps[0].is_some());
        for step in outcome.steps.iter().flatten() {
            self.tsc.stepped(step, cpu);
        }
        self.last = (has_stepped && plan.instruction.is_basic()).then_some(plan.instruction);
        self.is_settled = match kind {
            Kind::Halt | Kind::LoadSs => false,
            _ if plan.is_done => was_settled,
            _ => has_stepped && kind != Kind::Sti,
        };
        if has_retired && kind == Kind::Halt {
            cpu.halt().doing("halt a vCPU")?;
        }
        if has_stepped && self.is_counting && !plan.names_pv_record {
            self.pv_records.add_delay(1);
            self.pv_records.freeze(cpu);
        }
        // A record that is not frozen by now is one that KVM must first bring up to date.
        self.is_settled &= !has_stepped || self.pv_records.are_frozen();
        // No interrupt may come right after STI, so the next instruction is stepped too.
        let is_in_shadow = kind == Kind::Sti && plan.is_done;
        if (has_retired || cpu.ip() != plan.address) && !is_in_shadow {
            self.disarmed = None;
        }
        if has_stepped && self.control & KVM_GUESTDBG_BLOCKIRQ == 0 && outcome.diversion.is_none() {
            self.gate.found_none();
        }
        if has_retired {
            self.gate.retired(
                1,
                match kind {
                    Kind::Halt => LastInstruction::Halt,
                    Kind::Pause => LastInstruction::Spin,
                    _ if is_in_shadow => LastInstruction::InterruptShadow,
                    _ => LastInstruction::Other,
                },
            );
        }
        if outcome.diversion.is_some() {
            if self.gate.is_open() {
                self.pv_records.report_delay(cpu);
            }
            let ip = cpu.ip();
            self.gate.diverted(|vector| self.handlers.of(vector) == Some(ip));
        }
        Ok(if self.is_counting { outcome } else { StepOutcome::default() })
    }
}

fn refuse(cpu: &mut Cpu, why: impl Into<String>) -> Error {
    Error::Step(cpu.ip(), why.into())
}
