//! The models through their public API. Addresses and bits are spelled out from the manuals here,
//! not taken from the crate.

mod amd;
mod arm;
mod checks;
mod counting;
mod cpuid;
mod exact;
mod hosts;
mod intel;
mod linux;
mod oracle;
mod passthrough;
mod quirks;
mod syntax;

use std::iter;

use tprof_vpmu::{Entry, Event, Journal, Pmu, Spec};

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

/// A general counter's event select and count, at the addresses that every model has.
fn registers(pmu: &Pmu, counter: u32) -> (u32, u32) {
    match (pmu.masks_on_delivery(), counter) {
        (true, _) => (0x186 + counter, 0xc1 + counter),
        (false, 0..4) => (0xc001_0000 + counter, 0xc001_0004 + counter),
        (false, _) => (0xc001_0200 + 2 * counter, 0xc001_0201 + 2 * counter),
    }
}

/// Starts a counter that interrupts after `period` instructions.
fn sample(pmu: &mut Pmu, counter: u32, period: u64) {
    let (select, count) = registers(pmu, counter);
    write(pmu, &[(count, period.wrapping_neg()), (select, COUNT | INT | 0xc0)]);
}

/// How many instructions a test waits for an interrupt.
const MAX_INSTRUCTIONS: u64 = 10_000;

/// Retires instructions until one interrupts, and says how many that took.
fn until_interrupt(pmu: &mut Pmu) -> Option<u64> {
    (1..=MAX_INSTRUCTIONS).find(|_| {
        pmu.retire(false, |_| true);
        pmu.take_interrupt()
    })
}

fn journalled(spec: &Spec) -> Pmu {
    let mut journal = Journal::default();
    (journal.trace, journal.check) = (true, true);
    let mut pmu = Pmu::new(spec);
    pmu.keep_journal(journal);
    pmu
}

/// The names of the checks that have been tripped since the last call.
fn findings(pmu: &mut Pmu) -> Vec<&'static str> {
    let names = iter::from_fn(|| pmu.take_entry()).filter_map(|entry| match entry {
        Entry::Finding(finding) => Some(finding.check().name()),
        _ => None,
    });
    names.collect()
}
