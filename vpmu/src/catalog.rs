//! Every register of either vendor, with its name in the manual and what it is for. Whether a model
//! has the register is for that vendor's controls to say.

use std::fmt;
use std::ops::Range;

use serde::{Deserialize, Serialize};

use crate::amd::registers::*;
use crate::counters::FIRST_FIXED_SLOT;
use crate::intel::registers::*;

/// Why an MSR access was not carried out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refusal {
    /// The MSR is outside [`Spec::msrs`](crate::Spec::msrs).
    #[error("not a register of this PMU")]
    NotMine,
    /// Hardware would raise #GP. Nothing has changed.
    #[error("general-protection fault")]
    Fault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Count,
    FixedCount,
    Select,
    FixedControl,
    /// A bit for each counter, and maybe some flags.
    Global,
    Debug,
    Capabilities,
    /// Belongs to hardware that no model has.
    Absent,
}

/// Numbered registers of one kind, and the distance between them.
const BANKS: [(Range<u32>, u32, &str, Role); 8] = [
    (IA32_PMC, 1, "IA32_PMC", Role::Count),
    (IA32_A_PMC, 1, "IA32_A_PMC", Role::Count),
    (IA32_PERFEVTSEL, 1, "IA32_PERFEVTSEL", Role::Select),
    (IA32_FIXED_CTR, 1, "IA32_FIXED_CTR", Role::FixedCount),
    (PERF_LEGACY_CTL, 1, "PERF_LEGACY_CTL", Role::Select),
    (PERF_LEGACY_CTR, 1, "PERF_LEGACY_CTR", Role::Count),
    (PERF_CTL_AND_CTR, 2, "PERF_CTL", Role::Select),
    (PERF_CTL_AND_CTR.start + 1..PERF_CTL_AND_CTR.end, 2, "PERF_CTR", Role::Count),
];

const SINGLES: [(u32, &str, Role); 15] = [
    (IA32_DEBUGCTL, "IA32_DEBUGCTL", Role::Debug),
    (PERF_METRICS, "PERF_METRICS", Role::Absent),
    (IA32_PERF_CAPABILITIES, "IA32_PERF_CAPABILITIES", Role::Capabilities),
    (IA32_FIXED_CTR_CTRL, "IA32_FIXED_CTR_CTRL", Role::FixedControl),
    (IA32_PERF_GLOBAL_STATUS, "IA32_PERF_GLOBAL_STATUS", Role::Global),
    (IA32_PERF_GLOBAL_CTRL, "IA32_PERF_GLOBAL_CTRL", Role::Global),
    (IA32_PERF_GLOBAL_STATUS_RESET, "IA32_PERF_GLOBAL_STATUS_RESET", Role::Global),
    (IA32_PERF_GLOBAL_STATUS_SET, "IA32_PERF_GLOBAL_STATUS_SET", Role::Global),
    (IA32_PERF_GLOBAL_INUSE, "IA32_PERF_GLOBAL_INUSE", Role::Global),
    (IA32_PEBS_ENABLE, "IA32_PEBS_ENABLE", Role::Absent),
    (IA32_DS_AREA, "IA32_DS_AREA", Role::Absent),
    (PERF_CNTR_GLOBAL_STATUS, "PerfCntrGlobalStatus", Role::Global),
    (PERF_CNTR_GLOBAL_CTL, "PerfCntrGlobalCtl", Role::Global),
    (PERF_CNTR_GLOBAL_STATUS_CLR, "PerfCntrGlobalStatusClr", Role::Global),
    (PERF_CNTR_GLOBAL_STATUS_SET, "PerfCntrGlobalStatusSet", Role::Global),
];

/// A register's number, displayed as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) struct Register(pub u32);

impl Register {
    pub fn role(self) -> Option<Role> {
        self.find().map(|(_, role, _)| role)
    }

    pub fn is_status(self) -> bool {
        matches!(self.0, IA32_PERF_GLOBAL_STATUS | PERF_CNTR_GLOBAL_STATUS)
    }

    /// The slot of the one counter that it belongs to.
    pub fn slot(self) -> Option<usize> {
        let (_, role, index) = self.find()?;
        Some(index? as usize + if role == Role::FixedCount { FIRST_FIXED_SLOT } else { 0 })
    }

    /// The slot of the counter whose count it holds.
    pub fn count_slot(self) -> Option<usize> {
        if self.role() == Some(Role::Select) { None } else { self.slot() }
    }

    fn find(self) -> Option<(&'static str, Role, Option<u32>)> {
        let banked = BANKS.iter().find_map(|(range, stride, name, role)| {
            let offset = range.contains(&self.0).then(|| self.0 - range.start)?;
            offset.is_multiple_of(*stride).then_some((*name, *role, Some(offset / stride)))
        });
        banked.or_else(|| {
            let &(_, name, role) = SINGLES.iter().find(|(number, ..)| *number == self.0)?;
            Some((name, role, None))
        })
    }
}

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.find() {
            Some((name, _, Some(index))) => write!(f, "{name}{index}"),
            Some((name, _, None)) => f.write_str(name),
            None => write!(f, "register {:#x}", self.0),
        }
    }
}
