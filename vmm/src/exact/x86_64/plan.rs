//! The instruction that KVM is to step, and what has become of it.
//!
//! It is decoded before the entry, and after the exit the vCPU's position tells the result: it has
//! retired, it is still to come, or a handler has been entered instead. Anything else is an error,
//! because the count might be wrong.

use tprof_interpreter::x86_64::operation;
use tprof_introspect::memory::VirtAddr;

use super::handlers::Handlers;
use super::trap_flag::{self, Saved};
use super::{pv_records, refuse};
use crate::arch::x86_64::has_hardware_virtualization;
use crate::arch::x86_64::instruction::{Instruction, Kind};
use crate::exact::StepOutcome;
use crate::{Block, Cpu, Error, Flow};

/// The instruction that an entry is to run.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    pub(super) instruction: Instruction,
    pub(super) address: VirtAddr,
    sp: u64,
    rflags: u64,
    is_user: bool,
    /// Whether it reads or writes an MSR of the [`PvRecords`].
    pub(super) names_pv_record: bool,
    pub(super) saved: Saved,
    /// Whether we have run it ourselves.
    pub(super) is_done: bool,
}

impl Plan {
    pub(super) fn at(address: VirtAddr, cpu: &mut Cpu) -> Self {
        let (instruction, regs) = (Instruction::at(cpu, address), cpu.state().regs);
        Self {
            instruction,
            address,
            sp: regs.rsp,
            rflags: regs.rflags,
            is_user: cpu.is_user(),
            names_pv_record: matches!(instruction.kind(), Kind::ReadMsr | Kind::WriteMsr)
                && pv_records::is_named_by(regs.rcx),
            saved: Saved::None,
            is_done: false,
        }
    }

    pub(super) fn next(&self) -> VirtAddr {
        self.address + self.instruction.len()
    }

    /// Whether a breakpoint on the next instruction must end the step. A KVM that interprets ring 0
    /// reports none for some of the rarer ones, such as the fences, ENDBR, SWAPGS and RDRAND.
    pub(super) fn needs_breakpoint(&self) -> bool {
        !has_hardware_virtualization()
            && matches!(self.instruction.kind(), Kind::Plain | Kind::Endbr)
            && !self.instruction.is_basic()
    }

    /// Whether `ip` is further than this instruction alone could have led.
    fn has_overshot(&self, ip: VirtAddr) -> bool {
        ip != self.next() && self.flow(ip) == Flow::Straight
    }

    fn flow(&self, ip: VirtAddr) -> Flow {
        self.instruction.flow(self.rflags, ip != self.next())
    }

    /// The instruction, having retired and left the vCPU at `ip` with this `sp`.
    fn step(&self, ip: VirtAddr, sp: u64) -> Block {
        let (address, next, flow) = (self.address.0, self.next().0, self.flow(ip));
        Block::single(crate::Instruction { address, next, flow }, self.is_user, ip.0, [self.sp, sp])
            .performing(operation(self.instruction.decoded()))
    }

    /// What has become of it, judging by where `cpu` is.
    pub(super) fn outcome(
        &self,
        has_stepped: bool,
        is_counting: bool,
        handlers: &Handlers,
        cpu: &mut Cpu,
    ) -> Result<StepOutcome, Error> {
        let (ip, kind) = (cpu.ip(), self.instruction.kind());
        let is_int = matches!(kind, Kind::Interrupt(_));
        if !has_stepped && ip != self.address {
            handlers.undo_second_delivery(cpu);
        }
        let sp = cpu.state().regs.rsp;
        let has_pushed = sp != self.sp;
        let lost = |cpu: &mut Cpu| refuse(cpu, format!("it has run unseen since {}", self.address));

        if (is_int || !has_stepped) && has_pushed && handlers.contains(ip) {
            let back = trap_flag::clear_in_frame(cpu, [self.address, self.next()]);
            let has_retired = back.ok_or_else(|| lost(cpu))? == self.next();
            let step = has_retired.then(|| self.step(ip, sp));
            let is_diverted = step.is_none_or(|step| step.flow != Flow::Enter);
            let diversion = is_diverted.then(|| handlers.diversion(ip));
            return Ok(StepOutcome { steps: [step, None], diversion });
        }
        // An instruction that exits may be complete by then, and report no step.
        let has_retired = match has_stepped {
            // A step may end amid a repeated instruction, or before a locked one that KVM's
            // emulator has lost a race for.
            true => ip != self.address || self.flow(ip) != Flow::Straight,
            false if ip == self.address => false,
            false if ip == self.next() || !is_counting => true,
            false => return Err(lost(cpu)),
        };
        if !has_retired {
            return Ok(StepOutcome::default());
        }
        let mut steps = [Some(self.step(ip, sp)), None];
        let mut last = *self;
        if self.has_overshot(ip) && is_counting {
            last = Plan::at(self.next(), cpu);
            if !may_run_next_too(kind) || last.has_overshot(ip) {
                return Err(lost(cpu));
            }
            last.sp = self.sp;
            steps = [self.step(self.next(), self.sp), last.step(ip, sp)].map(Some);
        }
        trap_flag::clear_after(last.instruction.kind(), cpu);
        Ok(StepOutcome { steps, diversion: None })
    }
}

/// Whether some host runs the next instruction in the same step. Except for a load of SS, KVM runs
/// these only when [`super::emulate`] has left them to it for an interrupt that then did not come.
pub(super) fn may_run_next_too(kind: Kind) -> bool {
    matches!(kind, Kind::LoadSs | Kind::Pause | Kind::WriteMsr)
}
