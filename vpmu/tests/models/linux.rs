//! The order in which Linux's perf drivers touch the PMU, with time passing between any two
//! accesses, so that counters overflow at every point of the handler.

use std::mem;

use fastrand::Rng;

use crate::*;

struct Cpu {
    pmu: Pmu,
    rng: Rng,
    width: u32,
    /// Global status, control and status reset, if the model has them.
    global: Option<[u32; 3]>,
    masked: bool,
    in_nmi: bool,
    nmi_pending: bool,
    /// Whether the counters should be running outside the handler.
    enabled: bool,
    samples: u32,
}

const ACTIVE: [u32; 2] = [0, 1];

impl Cpu {
    fn run(&mut self, instructions: u32) {
        for _ in 0..instructions {
            self.pmu.retire(false, |_| true);
            if self.pmu.take_interrupt() {
                self.pmu.note_delivery(!self.masked);
                self.nmi_pending |= !self.masked;
                self.masked |= self.pmu.masks_on_delivery();
            }
            while !self.in_nmi && mem::take(&mut self.nmi_pending) {
                self.in_nmi = true;
                self.handle();
                self.in_nmi = false;
            }
        }
    }

    fn run_a_little(&mut self) {
        let instructions = self.rng.u32(1..20);
        self.run(instructions);
    }

    fn read(&mut self, msr: u32) -> u64 {
        self.run_a_little();
        self.pmu.read_msr(msr).unwrap()
    }

    fn write(&mut self, msr: u32, value: u64) {
        self.run_a_little();
        self.pmu.write_msr(msr, value).unwrap();
    }

    fn reload(&mut self, counter: u32) {
        let period = self.rng.u64(30..600);
        self.write(registers(&self.pmu, counter).1, (1 << self.width) - period);
    }

    fn probe(&mut self, counters: u32) {
        for counter in 0..counters {
            self.read(registers(&self.pmu, counter).0);
        }
        let (_, count) = registers(&self.pmu, counters - 1);
        let flipped = self.read(count) ^ 0xffff;
        self.write(count, flipped);
        assert_eq!(self.read(count), flipped);
        // Last-branch and off-core registers.
        _ = [0x1c9, 0x1a6].map(|msr| self.pmu.read_msr(msr));
    }

    fn switch(&mut self, on: bool) {
        self.enabled = on;
        match self.global {
            Some([_, control, _]) => self.write(control, if on { 0b11 } else { 0 }),
            None => ACTIVE.into_iter().for_each(|counter| self.select(counter, on)),
        }
    }

    fn select(&mut self, counter: u32, on: bool) {
        let select = USR | OS | INT | 0xc0 | if on { EN } else { 0 };
        self.write(registers(&self.pmu, counter).0, select);
    }

    fn service(&mut self, overflowed: u64) {
        for counter in ACTIVE.into_iter().filter(|counter| overflowed >> counter & 1 == 1) {
            self.samples += 1;
            self.reload(counter);
        }
    }

    fn handle(&mut self) {
        self.run_a_little();
        self.masked = false;
        let Some([status, control, reset]) = self.global else {
            for counter in ACTIVE {
                let top_bit = self.pmu.rdpmc(counter).unwrap() >> (self.width - 1);
                self.service((top_bit ^ 1) << counter);
            }
            return;
        };
        self.write(control, 0);
        let overflowed = self.read(status);
        if self.pmu.masks_on_delivery() {
            self.write(reset, overflowed);
            self.service(overflowed);
        } else {
            self.service(overflowed);
            self.write(reset, !(overflowed & !0b11));
        }
        if self.enabled {
            self.write(control, 0b11);
        }
    }
}

#[test]
fn sampling_as_linux_does_trips_no_check() {
    for (model, counters, width) in MODELS {
        for (seed, skid) in (0..20).zip([0, 0, 9].into_iter().cycle()) {
            let global = match model {
                "amd-zen4" => Some([0xc000_0300, 0xc000_0301, 0xc000_0302]),
                _ if model > "intel-v1" => Some([0x38e, 0x38f, 0x390]),
                _ => None,
            };
            let mut cpu = Cpu {
                pmu: journalled(&spec(&format!("{model},clock=exact,skid={skid}"))),
                rng: Rng::with_seed(seed),
                width,
                global,
                masked: false,
                in_nmi: false,
                nmi_pending: false,
                enabled: false,
                samples: 0,
            };
            cpu.probe(counters);
            for _ in 0..20 {
                cpu.switch(false);
                ACTIVE.into_iter().for_each(|counter| cpu.reload(counter));
                ACTIVE.into_iter().for_each(|counter| cpu.select(counter, true));
                cpu.switch(true);
                cpu.run(2000);
                cpu.switch(false);
                ACTIVE.into_iter().for_each(|counter| cpu.select(counter, false));
            }
            cpu.run(100);
            cpu.pmu.finish();
            assert!(cpu.samples > 100, "{model} took {} samples", cpu.samples);
            assert_eq!(findings(&mut cpu.pmu), [""; 0], "{model}, seed {seed}");
        }
    }
}
