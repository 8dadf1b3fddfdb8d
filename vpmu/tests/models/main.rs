//! The models through their public API. Addresses and bits are spelled out from the manuals here,
//! not taken from the crate.

mod amd;
mod counting;
mod cpuid;
mod hosts;
mod intel;
mod oracle;
mod passthrough;
mod syntax;

use tprof_vpmu::{Event, Pmu, Spec};

const USR: u64 = 1 << 16;
const OS: u64 = 1 << 17;
const INT: u64 = 1 << 20;
const EN: u64 = 1 << 22;
const COUNT: u64 = EN | USR | OS;

/// Each model with its general counters and their width.
const MODELS: [(&str, u32, u32); 10] = [
    ("intel-v1", 2, 40),
    ("intel-v2", 2, 40),
    ("intel-v3", 4, 48),
    ("intel-v4", 4, 48),
    ("intel-v5", 8, 48),
    ("amd-10h", 4, 48),
    ("amd-15h", 6, 48),
    ("amd-17h", 6, 48),
    ("amd-19h", 6, 48),
    ("amd-zen4", 6, 48),
];

fn spec(text: &str) -> Spec {
    text.parse().unwrap()
}

fn pmu(text: &str) -> Pmu {
    Pmu::new(&spec(text))
}

fn write(pmu: &mut Pmu, writes: &[(u32, u64)]) {
    for &(msr, value) in writes {
        assert_eq!(pmu.write_msr(msr, value), Ok(()), "writing {value:#x} to {msr:#x}");
    }
}

fn events(pmu: &Pmu) -> Vec<Event> {
    pmu.running().map(|running| running.event).collect()
}
