//! Lets a Linux guest save its work before a run is ended from outside.
//!
//! The built-in init ends the command, copies out and syncs, as if the command had exited. Any
//! other init cannot be asked, but its kernel can: by SysRq keys on the console.

use std::path::PathBuf;

use tprof_introspect::os::OsKind;
use tprof_machine::Stop;
use tprof_share::Share;

use crate::lines::{self, Lines};
use crate::link::{Ending, Init, Order};
use crate::{Options, Outcome, RunHandle, status};

/// Each key, and what the kernel prints when it has done that key's work. The first raises the
/// console's level, so that a quiet kernel prints the other two. Sync only starts the writes, and
/// the remount waits for them.
const KEYS: [(u8, &str); 3] = [
    (b'5', "Changing Loglevel"),
    (b's', "Emergency Sync complete"),
    (b'u', "Emergency Remount complete"),
];
const DISABLED: &str = "This sysrq operation is disabled";

pub(crate) struct Shutdown {
    init: Init,
    /// The images that keep a Linux guest's writes.
    disks: Vec<PathBuf>,
    /// Whether it may have files to copy out, or to write to a share.
    has_files: bool,
    console: Lines,
    /// How many of [`KEYS`] have been answered.
    answered: usize,
}

impl Shutdown {
    pub(crate) fn new(options: &Options, init: Init, os: OsKind) -> Self {
        let is_written = os == OsKind::Linux && init != Init::PowerOff;
        let disks = options.disks.iter().filter(|it| is_written && it.keeps_writes);
        Self {
            init,
            disks: disks.map(|it| it.path.clone()).collect(),
            has_files: !options.payload.copy_out.is_empty()
                || options.shares.iter().any(Share::is_writable),
            console: Lines::default(),
            answered: 0,
        }
    }

    /// The order that starts the shutdown, if the guest may have anything to save.
    pub(crate) fn first_order(&self) -> Option<Order> {
        let order =
            if self.init == Init::Own { Order::SysRq(KEYS[0].0) } else { Order::EndCommand };
        (self.has_files || !self.disks.is_empty()).then_some(order)
    }

    /// Sends each key when the one before it has been answered.
    pub(crate) fn read_console(&mut self, bytes: &[u8], handle: &RunHandle) {
        if self.init != Init::Own || !handle.is_shutting_down() {
            return;
        }
        self.console.read(lines::CONSOLE, bytes, |line| {
            let Some((_, answer)) = KEYS.get(self.answered) else { return };
            let is_refused = line.contains(DISABLED);
            if line.contains(answer) || is_refused && self.answered == 0 {
                self.answered += 1;
                handle.send(&KEYS.get(self.answered).map_or(Order::Stop, |it| Order::SysRq(it.0)));
            } else if is_refused {
                handle.send(&Order::Stop);
            }
        });
    }

    /// For a run that was ended from outside: fails it if a disk may lack writes.
    pub(crate) fn amend(&self, outcome: Outcome, ending: Option<&Ending>) -> Outcome {
        if self.disks.is_empty() || self.has_synced(ending) {
            return outcome;
        }
        let disks: Vec<_> = self.disks.iter().map(|it| it.display().to_string()).collect();
        let hint = match self.init {
            Init::Own => "; have its init power off, or let its kernel obey SysRq",
            _ => "",
        };
        Outcome {
            status: if outcome.status == 0 { status::FAILURE } else { outcome.status },
            reason: format!(
                "{}, but the guest did not sync, so {} may lack its last writes{hint}",
                outcome.reason,
                disks.join(" and ")
            ),
            is_orderly: false,
            ..outcome
        }
    }

    fn has_synced(&self, ending: Option<&Ending>) -> bool {
        let Some(ending) = ending else { return self.answered == KEYS.len() };
        if self.init != Init::Own {
            return ending.init.finished || !ending.init.started;
        }
        let has_shut_down = matches!(ending.stop, Stop::PowerOff | Stop::Reset | Stop::Exit(_));
        self.answered == KEYS.len() || has_shut_down && ending.panicked != Some(true)
    }
}
