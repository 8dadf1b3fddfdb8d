//! Judges how a run ended.

pub(crate) mod lines;
pub(crate) mod output_matcher;
pub(crate) mod trouble;

use tprof_machine::Stop;

use crate::image::Image;
use crate::link::{Ending, Init};
use crate::supervisor::console::Tail;
use crate::{Accel, Interruption, Whereabouts};

/// The exit statuses that are not the guest's own.
pub mod status {
    /// The guest crashed, hung or failed a test, or its command never reported.
    pub const CRASH: u8 = 123;
    /// The timeout ran out.
    pub const TIMEOUT: u8 = 124;
    /// The arguments were wrong, or we failed.
    pub const FAILURE: u8 = 125;
}

pub(crate) const CLOSED_PIPE: &str = "stopped because the output's pipe was closed";

/// How a run ended. Its strings hold the guest's words: escape them before showing them.
#[derive(Debug)]
#[non_exhaustive]
pub struct Outcome {
    /// The exit status.
    pub status: u8,
    /// The reason, in words.
    pub reason: String,
    /// Whether the guest ended in good order, by itself. If so the reason is not news.
    pub is_orderly: bool,
    /// After a crash or a timeout, the last lines of a console that the user has not seen.
    pub console: Vec<String>,
    /// After a crash or a timeout, each vCPU.
    pub cpus: Vec<Whereabouts>,
}

/// All that bears on the verdict.
pub(crate) struct Evidence<'a> {
    pub(crate) init: Init,
    pub(crate) accel: Accel,
    pub(crate) image: &'a Image,
    pub(crate) interruption: Option<Interruption>,
    pub(crate) console: &'a Tail,
    pub(crate) console_was_shown: bool,
}

impl Outcome {
    pub(crate) fn orderly(status: u8, reason: impl Into<String>) -> Self {
        Self { is_orderly: true, ..Self::abrupt(status, reason) }
    }

    pub(crate) fn abrupt(status: u8, reason: impl Into<String>) -> Self {
        let (console, cpus) = Default::default();
        Self { status, reason: reason.into(), is_orderly: false, console, cpus }
    }

    pub(crate) fn interrupted(why: Interruption) -> Self {
        match why {
            Interruption::Quit => Self::orderly(0, "the user quit"),
            Interruption::ClosedPipe => Self::orderly(0, CLOSED_PIPE),
            Interruption::Signal(n) => Self::abrupt(128 + n, format!("stopped by {}", signal(n))),
            Interruption::Timeout => Self::abrupt(status::TIMEOUT, "the timeout ran out"),
        }
    }
}

fn signal(number: u8) -> String {
    match number {
        1 => "SIGHUP".to_owned(),
        2 => "SIGINT".to_owned(),
        15 => "SIGTERM".to_owned(),
        _ => format!("signal {number}"),
    }
}

impl Evidence<'_> {
    pub(crate) fn judge(&self, ending: &Ending, mut cpus: Vec<Whereabouts>) -> Outcome {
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

    fn verdict(&self, ending: &Ending, cpus: &[Whereabouts]) -> Outcome {
        let crash = |reason: String| Outcome::abrupt(status::CRASH, reason);
        let init = &ending.init;
        let panic = self.console.panic_message().filter(|_| self.image.kernel.is_linux());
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
        // Anything may print the words of a panic, so the kernel's own variable comes first.
        if ending.panicked.unwrap_or(panic.is_some() && ending.stop != Stop::PowerOff) {
            let message = panic.map(|text| format!(": {text}")).unwrap_or_default();
            return crash(format!("the guest's kernel panicked{message}"));
        }
        let (status, how) = match ending.stop {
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

    fn unrunnable(&self, cpu: u8, why: &str, cpus: &[Whereabouts]) -> Outcome {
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
