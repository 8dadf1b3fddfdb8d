//! The kernel's taint flags, as `Documentation/admin-guide/tainted-kernels.rst` numbers them.

use super::scanner::Report;
use super::{FinalState, Kind, MAX_LINES, Trouble};

const FLAGS: [&str; 20] = [
    "P (proprietary module)",
    "F (module loaded by force)",
    "S (system out of specification)",
    "R (module unloaded by force)",
    "M (machine check)",
    "B (bad page)",
    "U (asked for by a program)",
    "D (oops)",
    "A (ACPI table overridden)",
    "W (warning)",
    "C (staging driver)",
    "I (firmware workaround)",
    "O (out-of-tree module)",
    "E (unsigned module)",
    "L (soft lockup)",
    "K (live patch)",
    "X (the distribution's own flag)",
    "T (randomized structures)",
    "N (in-kernel test)",
    "J (fwctl debug operation)",
];
const DIED: u64 = 1 << 7;
const WARNED: u64 = 1 << 9;
const SOFT_LOCKUP: u64 = 1 << 14;

const UNLOGGED_OOPS: &str = "the kernel is tainted by an oops, whose report did not reach us";

/// Whether the kernel would have set a flag with `report`, and has not.
pub(super) fn contradicts(report: &Report, state: FinalState) -> bool {
    let Trouble { kind, lines, .. } = &report.trouble;
    let flags = match kind {
        Kind::Oops => DIED,
        Kind::Lockup if lines[0].contains("soft lockup") => SOFT_LOCKUP,
        // `WARN_TAINT()` sets a flag of its choice. The checkers, which name no CPU, set none.
        Kind::Warning if lines[0].starts_with("WARNING: ") && lines[0].contains("CPU") => u64::MAX,
        Kind::Taint => u64::MAX,
        _ => return false,
    };
    !state.has_panicked && state.taint.is_some_and(|it| it & flags == 0)
}

/// Adds what `taint` tells beyond `troubles`, and makes one trouble of all that is about taint.
pub(super) fn add(troubles: &mut Vec<Trouble>, taint: Option<u64>) {
    let has = |kind| troubles.iter().any(|it| it.kind == kind);
    let mut flags = taint.unwrap_or(0);
    for (kind, flag) in [(Kind::Warning, WARNED), (Kind::Lockup, SOFT_LOCKUP)] {
        if has(kind) {
            flags &= !flag;
        }
    }
    if flags & DIED != 0 && !has(Kind::Oops) {
        troubles.push(Trouble { kind: Kind::Oops, count: 1, lines: vec![UNLOGGED_OOPS.into()] });
    }
    flags &= !DIED;

    let name = |bit: usize| FLAGS.get(bit).map_or_else(|| format!("bit {bit}"), |&it| it.into());
    let names: Vec<_> = (0..64).filter(|bit| flags >> bit & 1 != 0).map(name).collect();
    let summary = (flags != 0).then(|| format!("Tainted: {}", names.join(", ")));
    let causes = troubles.extract_if(.., |it| it.kind == Kind::Taint).flat_map(|it| it.lines);
    let mut lines: Vec<_> = summary.into_iter().chain(causes).collect();
    lines.truncate(MAX_LINES);
    if !lines.is_empty() {
        troubles.push(Trouble { kind: Kind::Taint, count: 1, lines });
    }
}
