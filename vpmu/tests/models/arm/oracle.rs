//! Random accesses, against an oracle that counts one event at a time.

use fastrand::Rng;
use tprof_vpmu::{Entry, Quirk};

use super::*;

#[derive(Default)]
struct Oracle {
    control: u64,
    enabled: u64,
    interrupting: u64,
    flags: u64,
    events: [u64; 32],
    counts: [u64; 32],
}

impl Oracle {
    fn runs_on(&self, n: usize, event: u64) -> bool {
        let own = if n == 31 { CPU_CYCLES } else { self.events[n] };
        self.control & E != 0 && self.enabled >> n & 1 == 1 && own == event
    }

    fn tick(&mut self, n: usize) {
        let next = self.counts[n].wrapping_add(1);
        self.counts[n] = if n == 31 { next } else { next & ALL };
        if if n == 31 && self.control & LC != 0 { next == 0 } else { next & ALL == 0 } {
            self.flags |= 1 << n;
            if n.is_multiple_of(2) && self.runs_on(n + 1, CHAIN) {
                self.tick(n + 1);
            }
        }
    }

    fn happen(&mut self, event: u64, mask: u64) {
        for n in 0..32 {
            if mask >> n & 1 == 1 && self.runs_on(n, event) {
                self.tick(n);
            }
        }
    }

    fn level(&self) -> bool {
        self.control & E != 0 && self.flags & self.interrupting != 0
    }

    /// Makes a random write to itself, and returns it.
    fn write(&mut self, rng: &mut Rng, counters: u8) -> (Operands, u64) {
        let mask = rng.u64(..);
        let present = mask & (CYCLE | ((1 << counters) - 1));
        let near = rng.u64(1..40).wrapping_neg();
        let set = |field: &mut u64, value, operands, written| {
            *field = value;
            (operands, written)
        };
        let Self { enabled, interrupting, flags, .. } = *self;
        match (rng.u8(..10), rng.choice(0..counters)) {
            (0, _) => {
                let control = mask & LC | u64::from(rng.u8(..4) != 0);
                set(&mut self.control, control, PMCR, control)
            }
            (1, _) => set(&mut self.enabled, enabled | present, PMCNTENSET, mask),
            (2, _) => set(&mut self.enabled, enabled & !mask, PMCNTENCLR, mask),
            (3, _) => set(&mut self.interrupting, interrupting | present, PMINTENSET, mask),
            (4, _) => set(&mut self.interrupting, interrupting & !mask, PMINTENCLR, mask),
            (5, _) => set(&mut self.flags, flags & !mask, PMOVSCLR, mask),
            (6, _) => {
                self.happen(0, mask);
                (PMSWINC, mask)
            }
            (7, Some(n)) => {
                let event = rng.choice([0, CPU_CYCLES, CPU_CYCLES, CHAIN]).unwrap();
                set(&mut self.events[usize::from(n)], event, pmevtyper(n), event)
            }
            (8, Some(n)) => {
                let count = if n % 2 == 1 && rng.bool() { ALL } else { near };
                set(&mut self.counts[usize::from(n)], count & ALL, pmevcntr(n), count)
            }
            _ => {
                let count = if rng.bool() { near } else { near & ALL };
                set(&mut self.counts[31], count, PMCCNTR, count)
            }
        }
    }
}

#[test]
fn counts_flags_and_level_agree_with_the_oracle() {
    let mut rng = Rng::with_seed(1);
    for counters in [0, 1, 2, 6, 31] {
        let (mut pmu, mut oracle) = (pmu(&format!("armv8,counters={counters}")), Oracle::default());
        for _ in 0..10_000 {
            write(&mut pmu, &[oracle.write(&mut rng, counters)]);
            let due = pmu.running().filter_map(|it| it.until_interrupt).min().unwrap_or(u64::MAX);
            let (amount, was_low) = (rng.u64(..8), !oracle.level());
            (0..amount).for_each(|_| oracle.happen(CPU_CYCLES, ALL));
            pmu.advance(|_| amount);

            assert_eq!(pmu.interrupt_level(), oracle.level());
            assert!(!was_low || oracle.level() == (amount >= due));
            assert_eq!(read(&mut pmu, PMOVSSET), oracle.flags);
            assert_eq!(read(&mut pmu, PMCCNTR), oracle.counts[31]);
            for n in 0..counters {
                assert_eq!(read(&mut pmu, pmevcntr(n)), oracle.counts[usize::from(n)]);
            }
        }
    }
}

#[test]
fn nothing_panics_and_every_entry_can_be_shown() {
    let mut rng = Rng::with_seed(2);
    for _ in 0..100 {
        let (model, counters) = (rng.choice(["armv7", "armv8"]).unwrap(), rng.u8(..32));
        let mut text = format!("{model},counters={counters},clock=exact,skid={}", rng.u8(..3));
        for quirk in Quirk::all() {
            if rng.u8(..4) == 0 && spec(&text).can_have(quirk) {
                text += &format!(",quirk={quirk}");
            }
        }
        let spec = spec(&text);
        let mut pmu = journalled(&spec);
        for _ in 0..1000 {
            let value = [rng.u64(..), rng.u64(..0x40), !rng.u64(..3)][rng.usize(..3)];
            let index = if rng.bool() { rng.u8(..15) } else { rng.u8(..78) };
            let (register, at_el0) = (Register::from_index(index).unwrap(), rng.u8(..8) == 0);
            match rng.u8(..6) {
                0 => pmu.advance(|_| value),
                1 => pmu.retire(at_el0, |_| true),
                2 => drop(pmu.read_register(register, at_el0)),
                _ => drop(pmu.write_register(register, value, at_el0)),
            }
            assert!(pmu.running().all(|it| it.until_interrupt != Some(0)), "{text}");
            while let Some(entry) = pmu.take_entry() {
                let line = match entry {
                    Entry::Activity(activity) => spec.describe(&activity).to_string(),
                    Entry::Finding(finding) => finding.to_string(),
                    other => panic!("{other:?}"),
                };
                assert_eq!(line.lines().count(), 1);
            }
        }
    }
}
