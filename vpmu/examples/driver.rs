//! Testing a PMU driver with no virtual machine.
//!
//! The driver reaches hardware through one trait. In a kernel that is RDMSR, WRMSR and the local
//! APIC; here it is a model, with a loop that plays the CPU.

use std::error::Error;
use std::iter;

use tprof_vpmu::{Entry, Event, Finding, Journal, Pmu, Spec};

const IA32_PMC0: u32 = 0xc1;
const IA32_PERFEVTSEL0: u32 = 0x186;
const IA32_PERF_GLOBAL_STATUS: u32 = 0x38e;
const IA32_PERF_GLOBAL_CTRL: u32 = 0x38f;
const IA32_PERF_GLOBAL_STATUS_RESET: u32 = 0x390;
const ENABLE: u64 = 1 << 22;
/// Instructions retired, in every ring, with the interrupt on.
const SAMPLE_INSTRUCTIONS: u64 = ENABLE | 0x13_00c0;
const PERIOD: u64 = 1000;

trait Hardware {
    fn read(&mut self, msr: u32) -> u64;
    fn write(&mut self, msr: u32, value: u64);
    fn unmask_lvtpc(&mut self);
}

/// The code under test: it samples instructions on one counter.
struct Driver {
    counter: u32,
    samples: u64,
}

impl Driver {
    fn free_counter(hardware: &mut impl Hardware, counters: u32) -> Option<u32> {
        (0..counters).find(|n| hardware.read(IA32_PERFEVTSEL0 + n) & ENABLE == 0)
    }

    fn start(hardware: &mut impl Hardware, counter: u32) -> Self {
        let driver = Self { counter, samples: 0 };
        driver.rearm(hardware);
        hardware.unmask_lvtpc();
        hardware.write(IA32_PERFEVTSEL0 + counter, SAMPLE_INSTRUCTIONS);
        let enabled = hardware.read(IA32_PERF_GLOBAL_CTRL);
        hardware.write(IA32_PERF_GLOBAL_CTRL, enabled | 1 << counter);
        driver
    }

    fn interrupt(&mut self, hardware: &mut impl Hardware) {
        hardware.unmask_lvtpc();
        if hardware.read(IA32_PERF_GLOBAL_STATUS) & 1 << self.counter != 0 {
            self.samples += 1;
            self.rearm(hardware);
        }
    }

    fn rearm(&self, hardware: &mut impl Hardware) {
        hardware.write(IA32_PMC0 + self.counter, PERIOD.wrapping_neg());
        hardware.write(IA32_PERF_GLOBAL_STATUS_RESET, 1 << self.counter);
    }
}

/// A PMU, and the one bit of the local APIC that matters to it.
struct TestCpu {
    pmu: Pmu,
    masked: bool,
}

impl Hardware for TestCpu {
    fn read(&mut self, msr: u32) -> u64 {
        self.pmu.read_msr(msr).expect("RDMSR faulted")
    }

    fn write(&mut self, msr: u32, value: u64) {
        self.pmu.write_msr(msr, value).expect("WRMSR faulted");
    }

    fn unmask_lvtpc(&mut self) {
        self.masked = false;
    }
}

impl TestCpu {
    fn new(spec: &Spec) -> Self {
        let mut journal = Journal::default();
        journal.check = true;
        let mut pmu = Pmu::new(spec);
        pmu.keep_journal(journal);
        Self { pmu, masked: true }
    }

    fn run(&mut self, driver: &mut Driver, instructions: u64) {
        for _ in 0..instructions {
            self.pmu.retire(false, |event| matches!(event, Event::Instructions | Event::Cycles));
            if self.pmu.take_interrupt() {
                self.pmu.note_delivery(!self.masked);
                if !self.masked {
                    self.masked = self.pmu.masks_on_delivery();
                    driver.interrupt(self);
                }
            }
        }
    }

    fn findings(mut self) -> Vec<Finding> {
        self.pmu.finish();
        let findings = iter::from_fn(|| self.pmu.take_entry()).filter_map(|entry| match entry {
            Entry::Finding(finding) => Some(finding),
            _ => None,
        });
        findings.collect()
    }
}

/// The samples and findings of ten periods. A careless driver takes counter 0 without looking.
fn profile(spec: &str, careful: bool) -> Result<(u64, Vec<Finding>), Box<dyn Error>> {
    let spec: Spec = spec.parse()?;
    let mut cpu = TestCpu::new(&spec);
    let counters = spec.inventory().general.into();
    let counter = if careful { Driver::free_counter(&mut cpu, counters) } else { Some(0) };
    let mut driver = Driver::start(&mut cpu, counter.ok_or("every counter is in use")?);
    cpu.run(&mut driver, 10 * PERIOD);
    Ok((driver.samples, cpu.findings()))
}

fn main() -> Result<(), Box<dyn Error>> {
    for (name, careful) in [("careful", true), ("careless", false)] {
        let (samples, findings) = profile("intel,quirk=firmware-counter", careful)?;
        println!("the {name} driver took {samples} samples");
        for finding in findings {
            println!("  {}: {finding}\n  {}", finding.check(), finding.check().rule());
        }
    }
    Ok(())
}

#[test]
fn the_driver_takes_a_sample_each_period_on_awkward_hardware() {
    for quirk in ["junk-at-reset", "firmware-counter", "foreign-overflow", "narrow-counters"] {
        for seed in 0..10 {
            let spec = format!("intel,quirk={quirk},seed={seed}");
            assert_eq!(profile(&spec, true).unwrap(), (10, vec![]), "{spec}");
        }
    }
}

#[test]
fn taking_the_firmwares_counter_is_found() {
    let (_, findings) = profile("intel,quirk=firmware-counter", false).unwrap();
    let checks: Vec<_> = findings.iter().map(|finding| finding.check().name()).collect();
    assert_eq!(checks, ["foreign-counter-disabled"]);
}
