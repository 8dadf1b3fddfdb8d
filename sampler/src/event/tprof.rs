//! The names that NetBSD's tprof has for a vendor's stable events.
//!
//! They are Intel's architectural events (SDM volume 3B), AMD's retirement events (each family's
//! BKDG or PPR) and Arm's common ones. Model-specific events are left to libpfm4.

use tprof_sys::Counter;

use super::Row;
use super::arm;
use super::cpu::Cpu;

struct Table {
    owner: &'static str,
    applies: fn(Cpu) -> bool,
    rows: &'static [Row],
}

const TABLES: [Table; 5] = [
    Table {
        owner: "Intel",
        applies: |cpu| matches!(cpu, Cpu::Intel { .. }),
        rows: &[
            ("unhalted-reference-cycles", 0x013c, "Cycles of the reference clock"),
            ("CPU_CLK_UNHALTED.REF_P", 0x013c, "Cycles of the reference clock"),
            ("CPU_CLK_UNHALTED.REF", 0x013c, "Cycles of the reference clock"),
            ("llc-reference", 0x4f2e, "References to the last-level cache"),
            ("llc-misses", 0x412e, "Misses in the last-level cache"),
            ("branch-instruction-retired", 0x00c4, "Branches retired"),
            ("branch-misses-retired", 0x00c5, "Mispredicted branches retired"),
        ],
    },
    Table {
        owner: "Intel from Ice Lake on",
        applies: |cpu| cpu == Cpu::Intel { slots: true },
        rows: &[("topdown-slots", 0x01a4, "Issue slots, for top-down analysis")],
    },
    Table {
        owner: "AMD family 10h",
        applies: |cpu| cpu == Cpu::Amd { family: 0x10 },
        rows: &[
            ("l1cache-access", 0x40, "Data cache accesses"),
            ("l1cache-miss", 0x41, "Data cache misses"),
            ("ops-retired", 0xc1, "Micro-operations retired"),
            ("branch-retired", 0xc2, "Branches retired"),
            ("branch-miss-retired", 0xc3, "Mispredicted branches retired"),
            ("branch-taken-retired", 0xc4, "Taken branches retired"),
            ("branch-taken-miss-retired", 0xc5, "Mispredicted taken branches retired"),
            ("branch-far-retired", 0xc6, "Far control transfers retired"),
            ("branch-near-retired", 0xc8, "Near returns retired"),
            ("branch-near-miss-retired", 0xc9, "Mispredicted near returns retired"),
            ("branch-indirect-miss-retired", 0xca, "Mispredicted indirect branches retired"),
        ],
    },
    Table {
        owner: "AMD families 15h, 17h, 19h and 1Ah",
        applies: |cpu| matches!(cpu, Cpu::Amd { family: 0x15 | 0x17 | 0x19 | 0x1a }),
        rows: &[
            ("IcCacheFillL2", 0x82, "Instruction cache refills from L2"),
            ("IcCacheFillSys", 0x83, "Instruction cache refills from the system"),
            ("ExRetCops", 0xc1, "Operations retired"),
            ("ExRetBrn", 0xc2, "Branches retired"),
            ("ExRetBrnMisp", 0xc3, "Mispredicted branches retired"),
            ("ExRetBrnTkn", 0xc4, "Taken branches retired"),
            ("ExRetBrnTknMisp", 0xc5, "Mispredicted taken branches retired"),
            ("ExRetBrnFar", 0xc6, "Far control transfers retired"),
            ("ExRetNearRet", 0xc8, "Near returns retired"),
            ("ExRetNearRetMispred", 0xc9, "Mispredicted near returns retired"),
            ("ExRetBrnIndMisp", 0xca, "Mispredicted indirect branches retired"),
        ],
    },
    Table { owner: "Arm", applies: |cpu| cpu == Cpu::Arm, rows: arm::EVENTS },
];

/// The counter for `name` on `cpu`, or else whose name it is.
pub(super) fn find(name: &str, cpu: Cpu) -> Option<Result<Counter, &'static str>> {
    TABLES.iter().find_map(|table| {
        let &(_, code, _) = table.rows.iter().find(|row| row.0.eq_ignore_ascii_case(name))?;
        Some((table.applies)(cpu).then(|| Counter::raw(code)).ok_or(table.owner))
    })
}

pub(super) fn rows(cpu: Cpu) -> impl Iterator<Item = &'static Row> {
    TABLES.iter().filter(move |table| (table.applies)(cpu)).flat_map(|table| table.rows)
}
