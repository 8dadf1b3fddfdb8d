//! The lines with which Linux begins its reports.

use super::{Kind, split_number};

/// How a line starts, and what else it must hold. The first row that fits applies.
const HEADLINES: &[(&str, &str, Kind)] = &[
    ("BUG: kernel NULL pointer dereference", "", Kind::Oops),
    ("BUG: unable to handle ", "", Kind::Oops),
    ("BUG: ", "stack guard page was hit", Kind::Oops),
    ("Unable to handle kernel ", "", Kind::Oops),
    ("kernel BUG at ", "", Kind::Oops),
    ("watchdog: ", "BUG: soft lockup", Kind::Lockup),
    ("watchdog: ", "Watchdog detected hard LOCKUP", Kind::Lockup),
    ("NMI watchdog: ", "BUG: soft lockup", Kind::Lockup),
    ("NMI watchdog: ", "Watchdog detected hard LOCKUP", Kind::Lockup),
    ("BUG: workqueue lockup", "", Kind::Lockup),
    ("rcu: INFO: ", " stall", Kind::RcuStall),
    ("INFO: rcu_", " stall", Kind::RcuStall),
    ("INFO: task ", " for more than ", Kind::HungTask),
    ("Out of memory", "Kill", Kind::OutOfMemory),
    ("Out of memory and no killable", "", Kind::OutOfMemory),
    ("Memory cgroup out of memory", "Kill", Kind::OutOfMemory),
    ("WARNING: ", "", Kind::Warning),
    ("BUG: ", "", Kind::Warning),
    ("UBSAN: ", "", Kind::Warning),
    ("unchecked MSR access error", "", Kind::Warning),
    ("", ": page allocation failure: order:", Kind::Warning),
    ("", " taints kernel", Kind::Taint),
    ("", " tainting kernel", Kind::Taint),
];

/// The kind of report that `line` begins.
pub(super) fn kind_of(line: &str) -> Option<Kind> {
    if is_about_a_programs_fault(line) {
        return None;
    }
    let fits = |(start, part, _): &&(&str, &str, _)| line.starts_with(start) && line.contains(part);
    HEADLINES.iter().find(fits).map(|it| it.2).or(numbers_an_oops(line).then_some(Kind::Oops))
}

/// Whether `line` is the one that every oops has, such as `Oops: 0002 [#1] SMP`.
pub(super) fn numbers_an_oops(line: &str) -> bool {
    let Some((before, after)) = line.split_once(" [#") else { return false };
    let has_code = before.rsplit_once(": ").is_some_and(|it| u64::from_str_radix(it.1, 16).is_ok());
    has_code && split_number(after).is_some_and(|(_, rest)| rest.starts_with(']'))
}

/// Such a line starts with the program's name, which the program chooses.
fn is_about_a_programs_fault(line: &str) -> bool {
    line.contains("]: segfault at ") || line.contains("]: unhandled exception")
}
