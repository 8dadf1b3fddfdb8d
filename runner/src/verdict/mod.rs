//! Decides the outcome of a run: from how the guest stopped, its output and its kernel's log.

mod console_tail;
mod output_matcher;
mod trouble;

use tprof_introspect::os::OsKind;
use tprof_machine::Stop;

pub(crate) use self::console_tail::ConsoleTail;
pub(crate) use self::output_matcher::OutputMatcher;
pub(crate) use self::trouble::{KernelLogReader, Troubles};
use crate::link::{Ending, Init};
use crate::{Accel, Interruption, Outcome, VcpuBacktrace, status};

/// What the supervisor knows of a run, besides the engine's [`Ending`].
pub(crate) struct Evidence<'a> {
    pub(crate) init: Init,
    pub(crate) accel: Accel,
    pub(crate) os: OsKind,
    pub(crate) interruption: Option<Interruption>,
    pub(crate) console: &'a ConsoleTail,
    pub(crate) console_was_shown: bool,
}

impl Evidence<'_> {
    pub(crate) fn judge(&self, ending: &Ending, mut cpus: Vec<VcpuBacktrace>) -> Outcome {
        cpus.sort_by_key(|it| it.cpu);
        let mut outcome = self.verdict(ending, &cpus);
        if !outcome.is_orderly && (status::CRASH..=status::FAILURE).contains(&outcome.status) {
            if !self.console_was_shown {
                outcome.console = self.console.last_lines();
            }
            outcome.cpus = cpus;
        }
        outcome
    }

    fn verdict(&self, ending: &Ending, cpus: &[VcpuBacktrace]) -> Outcome {
        let crash = |reason: String| Outcome::abrupt(status::CRASH, reason);
        let init = &ending.init;
        let panic = self.console.panic_message(self.os);
        if let Some(text) = &init.failure {
            return Outcome::abrupt(status::FAILURE, format!("the built-in init failed: {text}"));
        }
        let stopped = || self.interruption.map_or(crash("stopped".into()), Outcome::interrupted);
        if init.finished && init.has_ended_command {
            return stopped();
        } else if init.finished {
            return match init.status {
                Some(it) => Outcome::orderly(it, format!("the command exited with status {it}")),
                None => Outcome::orderly(0, "the kernel booted"),
            };
        }
        // Any program may print a panic message, so the kernel's own variable comes first.
        if ending.panicked.unwrap_or(panic.is_some() && ending.stop != Stop::PowerOff) {
            let message = panic.map(|text| format!(": {text}")).unwrap_or_default();
            return crash(format!("the guest's kernel panicked{message}"));
        }
        let stop = match (ending.stop, self.os) {
            (Stop::PowerOff, OsKind::Bare) => {
                self.console.printed_status().map_or(Stop::PowerOff, Stop::Exit)
            }
            (stop, _) => stop,
        };
        let (status, how) = match stop {
            Stop::PowerOff => (0, "powered off".to_owned()),
            Stop::Reset => (0, "rebooted".to_owned()),
            Stop::Exit(status) => (status, format!("exited with status {status}")),
            Stop::Halted => return crash("every vCPU is halted with interrupts off".into()),
            Stop::TripleFault(cpu) => return crash(format!("vCPU {cpu} triple-faulted")),
            Stop::Unrunnable(cpu, Some(exit)) if !exit.has_entered() => {
                return self.kvm_failure(&format!("enter vCPU {cpu}: {exit}"));
            }
            Stop::Unrunnable(cpu, exit) => {
                let why = exit.map(|exit| format!(": {exit}")).unwrap_or_default();
                return self.unrunnable(cpu, &why, cpus);
            }
            _ => return stopped(),
        };
        match self.init {
            Init::Own => Outcome::orderly(status, format!("the guest {how}")),
            _ if init.started => crash(format!("the guest {how} before its command had reported")),
            _ => crash(format!("the guest {how} before init had started")),
        }
    }

    fn unrunnable(&self, cpu: u8, why: &str, cpus: &[VcpuBacktrace]) -> Outcome {
        if !cpus.iter().any(|it| it.cpu == cpu && it.snapshot.has_code()) {
            return Outcome::abrupt(status::CRASH, format!("vCPU {cpu} jumped out of RAM"));
        }
        self.kvm_failure(&format!("run the next instruction of vCPU {cpu}{why}"))
    }

    fn kvm_failure(&self, action: &str) -> Outcome {
        let cure = if self.accel == Accel::Kvm { "; try --accel emulated" } else { "" };
        Outcome::abrupt(status::FAILURE, format!("KVM cannot {action}{cure}"))
    }
}
