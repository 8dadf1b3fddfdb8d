//! Names for the reasons of exits (Intel SDM volume 3, appendix C; AMD APM volume 2, appendix C).

use std::ops::RangeInclusive;

use crate::capture::Code;

type Codes = &'static [RangeInclusive<u64>];

/// A name, Intel's codes and AMD's.
const EXITS: [(&str, Codes, Codes); 16] = [
    ("exception", &[0..=0], &[0x40..=0x5f, 0x61..=0x61]),
    ("interrupt", &[1..=1], &[0x60..=0x60]),
    ("interrupt window", &[7..=8], &[0x64..=0x64, 0x74..=0x74]),
    ("cpuid", &[10..=10], &[0x72..=0x72]),
    ("hlt", &[12..=12], &[0x78..=0x78, 0xa6..=0xa6]),
    ("invlpg", &[14..=14], &[0x79..=0x79]),
    ("rdpmc", &[15..=15], &[0x6f..=0x6f]),
    ("hypercall", &[18..=18], &[0x81..=0x81]),
    ("control register", &[28..=28], &[0..=0x1f, 0x65..=0x65]),
    ("debug register", &[29..=29], &[0x20..=0x3f]),
    ("port", &[30..=30], &[0x7b..=0x7b]),
    ("msr", &[31..=32], &[0x7c..=0x7c]),
    ("pause", &[40..=40], &[0x77..=0x77]),
    ("apic", &[43..=45, 56..=56], &[0x401..=0x402]),
    ("page fault or mmio", &[48..=49], &[0x400..=0x400]),
    ("timer", &[52..=52], &[]),
];

pub(super) fn code(reason: u64, is_intel: bool) -> Code {
    let has_it = |it: &&(_, Codes, Codes)| {
        if is_intel { it.1 } else { it.2 }.iter().any(|it| it.contains(&reason))
    };
    match EXITS.iter().find(has_it) {
        Some(&(action, ..)) => Code::Exit { action, target: None },
        None => Code::Exit { action: "reason", target: Some(reason) },
    }
}
