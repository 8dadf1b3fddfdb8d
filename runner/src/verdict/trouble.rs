//! Reports the oopses, warnings and stalls in a Linux guest's log, and amends the outcome.

use tprof_introspect::os::linux::log::{FinalState, KernelLog, Kind, Trouble};

use crate::lines::{self, Lines};
use crate::link::Ending;
use crate::{Outcome, Watcher, status};

/// A command's status when SIGKILL has killed it.
const SIGKILL_STATUS: u8 = 128 + 9;

/// Follows the log of a Linux guest.
pub(crate) struct KernelLogReader {
    log: KernelLog,
    console: Lines,
    /// The guest's RAM, in bytes.
    memory: u64,
    has_told_of_hang: bool,
}

impl KernelLogReader {
    pub(crate) fn new(memory: u64) -> Self {
        Self {
            log: KernelLog::default(),
            console: Lines::default(),
            memory,
            has_told_of_hang: false,
        }
    }

    pub(crate) fn read_records(&mut self, bytes: &[u8]) {
        self.log.read_records(bytes);
    }

    pub(crate) fn read_console(&mut self, bytes: &[u8]) {
        self.console.read(lines::CONSOLE, bytes, |line| self.log.read_console(line));
    }

    /// True once, after the first report of a hung task.
    pub(crate) fn take_hung_task(&mut self) -> bool {
        self.log.has_seen(Kind::HungTask) && !std::mem::replace(&mut self.has_told_of_hang, true)
    }

    pub(crate) fn last_lines(&self) -> Vec<String> {
        self.log.last_lines()
    }

    /// `ending` is missing if the engine was not waited for.
    pub(crate) fn finish(self, ending: Option<&Ending>) -> Troubles {
        let state = ending.map_or_else(FinalState::default, |it| FinalState {
            taint: it.taint,
            has_panicked: it.panicked == Some(true),
            has_all_records: it.init.finished,
        });
        Troubles { list: self.log.troubles(state), memory: self.memory }
    }
}

/// The problems that the guest's kernel reported during a run.
#[derive(Default)]
pub(crate) struct Troubles {
    list: Vec<Trouble>,
    memory: u64,
}

impl Troubles {
    pub(crate) fn report(&self, watcher: &mut dyn Watcher) {
        for trouble in &self.list {
            let what = match trouble.kind {
                Kind::Oops => "oopsed",
                Kind::Lockup => "locked up",
                Kind::RcuStall => "had an RCU stall",
                Kind::HungTask => "found a hung task",
                Kind::OutOfMemory => "ran out of memory",
                Kind::Warning => "warned",
                Kind::Taint => "is tainted",
            };
            let times =
                if trouble.count > 1 { format!(" {} times", trouble.count) } else { String::new() };
            let hint = if trouble.needs_more_memory() { self.memory_hint() } else { String::new() };
            watcher.notice(&format!("the guest's kernel {what}{times}{hint}:"));
            for line in &trouble.lines {
                watcher.notice(&format!("  {line}"));
            }
        }
    }

    /// The outcome of a run that would otherwise have had `outcome`.
    pub(crate) fn amend(&self, outcome: Outcome) -> Outcome {
        if !outcome.is_orderly {
            outcome
        } else if self.list.iter().any(|it| it.kind == Kind::Oops) {
            Outcome::abrupt(status::CRASH, format!("{}, but the kernel had oopsed", outcome.reason))
        } else if outcome.status == SIGKILL_STATUS
            && self.list.iter().any(Trouble::needs_more_memory)
        {
            let reason = format!("the command was killed for lack of memory{}", self.memory_hint());
            Outcome::abrupt(outcome.status, reason)
        } else {
            outcome
        }
    }

    pub(crate) fn records(&self) -> Vec<tprof_profile::Trouble> {
        let record =
            |it: &Trouble| tprof_profile::Trouble::new(it.kind.name(), it.count, it.lines.clone());
        self.list.iter().map(record).collect()
    }

    fn memory_hint(&self) -> String {
        format!("; raise --memory above {}M", self.memory >> 20)
    }
}
