//! A vCPU's state, kept for a report. It may be read on a machine of another architecture.

use std::fmt;

use serde::{Deserialize, Serialize};
use tprof_introspect::memory::VirtAddr;

/// Where a vCPU was. It displays as its registers and code bytes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// Its next instruction.
    pub ip: VirtAddr,
    /// Whether it ran unprivileged code.
    pub is_user: bool,
    /// Whether it was halted or not started.
    pub is_idle: bool,
    pub(crate) is_reset: bool,
    pub(crate) registers: Vec<(String, u64)>,
    pub(crate) code: Vec<u8>,
}

impl Snapshot {
    pub(crate) fn register(&self, name: &str) -> Option<u64> {
        self.registers.iter().find(|it| it.0 == name).map(|it| it.1)
    }

    /// Whether there is RAM at its instruction pointer.
    pub fn has_code(&self) -> bool {
        !self.code.is_empty()
    }

    /// Whether it was never started, or was reset: on AMD, KVM resets a vCPU that triple-faults.
    pub fn is_reset(&self) -> bool {
        self.is_reset
    }
}

impl fmt::Display for Snapshot {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for row in self.registers.chunks(4) {
            row.iter().try_for_each(|(name, it)| write!(f, " {name:>5} {it:016x}"))?;
            writeln!(f)?;
        }
        write!(f, "  code")?;
        self.code.iter().try_for_each(|byte| write!(f, " {byte:02x}"))
    }
}
