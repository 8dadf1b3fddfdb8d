//! Random register accesses and advances, against an oracle that is too simple to lose anything.
//!
//! The oracle keeps each count as a 128-bit total that never wraps: an overflow is a change in the
//! bits above the width. It follows the writes that the model accepts; which ones those should be
//! is tested with each vendor.

use fastrand::Rng;

use crate::*;

const FROZEN: u64 = 1 << 59;

struct Counter {
    /// Its bit in the global registers; 32 and up are fixed counters.
    bit: u32,
    total: u128,
    /// In the layout of an event select, for fixed counters too.
    control: u64,
}

struct Oracle {
    /// 0 for AMD.
    version: u32,
    width: u32,
    counters: Vec<Counter>,
    enabled: u64,
    status: u64,
    freeze: bool,
    merge: bool,
    interrupt: bool,
}

impl Oracle {
    fn new(model: &str, general: u32, width: u32) -> Self {
        let version = model.strip_prefix("intel-v").map_or(0, |rest| rest[..1].parse().unwrap());
        let fixed = [0, 0, 3, 3, 3, 4][version as usize];
        let bits = (0..general).chain(32..32 + fixed);
        Self {
            version,
            width,
            counters: bits.map(|bit| Counter { bit, total: 0, control: 0 }).collect(),
            enabled: (1 << general) - 1,
            status: 0,
            freeze: false,
            merge: !matches!(model, "amd-10h" | "amd-15h"),
            interrupt: false,
        }
    }

    fn counter(&mut self, bit: u32) -> &mut Counter {
        self.counters.iter_mut().find(|counter| counter.bit == bit).expect("no such counter")
    }

    fn write(&mut self, msr: u32, value: u64) {
        let sign_extended = if value >> 31 & 1 == 1 { value | !0 << 32 } else { value % (1 << 32) };
        match msr {
            0xc1..=0xc8 => self.counter(msr - 0xc1).total = sign_extended.into(),
            0x4c1..=0x4c8 => self.counter(msr - 0x4c1).total = value.into(),
            0x309..=0x30c => self.counter(msr - 0x309 + 32).total = value.into(),
            0x186..=0x18d => self.counter(msr - 0x186).control = value,
            0x38d => {
                for counter in self.counters.iter_mut().filter(|counter| counter.bit >= 32) {
                    let bit = |n: u32| value >> (4 * (counter.bit - 32) + n) & 1;
                    counter.control = EN + bit(0) * OS + bit(1) * USR + bit(3) * INT;
                }
            }
            0x1d9 => self.freeze = value >> 12 & 1 == 1,
            0x38f | 0xc000_0301 => self.enabled = value,
            0x390 | 0xc000_0302 => self.status &= !value,
            0x391 => self.status |= value,
            0xc000_0303 => self.status |= value % (1 << self.counters.len()),
            0xc000_0300 => {}
            0xc001_0000..=0xc001_0003 => self.counter(msr % 4).control = value,
            0xc001_0004..=0xc001_0007 => self.counter(msr % 4).total = value.into(),
            0xc001_0200..=0xc001_020b => match (msr % 2, self.counter(msr % 16 / 2)) {
                (0, counter) => counter.control = value,
                (_, counter) => counter.total = value.into(),
            },
            _ => panic!("{msr:#x} is not writable"),
        }
    }

    fn runs(&self, &Counter { bit, control, .. }: &Counter) -> bool {
        let guest_only = control >> 40 & 3 == 1;
        let merged = self.merge && control & 0xf_0000_00ff == 0xf_0000_00ff;
        (control & EN != 0 && control & (USR | OS) != 0 && !guest_only && !merged)
            && (self.enabled >> bit & 1 == 1 && self.status & FROZEN == 0)
    }

    fn value(&self, counter: &Counter) -> u64 {
        u64::try_from(counter.total % (1 << self.width)).unwrap()
    }

    /// Advances both by the same amounts, and returns how many counters overflowed.
    fn advance(&mut self, pmu: &mut Pmu, rng: &mut Rng) -> usize {
        let running: Vec<_> =
            (0..self.counters.len()).filter(|&n| self.runs(&self.counters[n])).collect();
        let mut asked = Vec::new();
        pmu.advance(|running| {
            let amount = match (rng.u8(..4), running.until_interrupt) {
                (0, Some(due)) => due - rng.u64(..2),
                (1, _) => rng.u64(..) >> rng.u8(..64),
                _ => rng.u64(..500),
            };
            asked.push((*running, amount));
            amount
        });
        assert_eq!(asked.len(), running.len());

        let mut overflows = 0;
        for (n, (seen, amount)) in running.into_iter().zip(asked) {
            let Counter { bit, total, control } = self.counters[n];
            let due = (1 << self.width) - self.value(&self.counters[n]);
            assert_eq!(seen.until_interrupt, (control & INT != 0).then_some(due));
            assert_eq!((seen.user, seen.kernel), (control & USR != 0, control & OS != 0));

            self.counters[n].total += u128::from(amount);
            if self.counters[n].total >> self.width != total >> self.width {
                overflows += 1;
                self.status |= 1 << bit;
                self.interrupt |= control & INT != 0;
                match (self.freeze && control & INT != 0, self.version) {
                    (true, 4..) => self.status |= FROZEN,
                    (true, _) => self.enabled = 0,
                    (false, _) => {}
                }
            }
        }
        overflows
    }

    fn compare(&self, pmu: &mut Pmu) {
        for counter in &self.counters {
            let ecx = (counter.bit / 32) << 30 | (counter.bit % 32);
            assert_eq!(pmu.read_counter(ecx), Some(self.value(counter)), "counter {ecx:#x}");
        }
        if let Ok(status) = pmu.read_msr(0x38e).or(pmu.read_msr(0xc000_0300)) {
            let lbr_frozen = 1 << 58;
            assert_eq!(status & !lbr_frozen, self.status & !lbr_frozen);
        }
    }
}

/// Mostly values that some register accepts, since noise alone would only fault.
fn value(rng: &mut Rng, width: u32) -> u64 {
    let masks = [!0, 0xffff_ffff, 0xbbb, 0x5843, 0x7_0000_0003, 1, FROZEN | 3];
    match rng.u8(..4) {
        0 => (1 << width) - rng.u64(1..1000),
        1 => COUNT | (rng.u64(..) & (INT | 0xffff)),
        _ => rng.u64(..) & rng.choice(masks).unwrap(),
    }
}

#[test]
fn no_sequence_panics_or_loses_a_count_or_an_overflow() {
    let extremes = [
        ("intel-v2,counters=8,width=32", 8, 32),
        ("intel-v5,counters=1,width=63", 1, 63),
        ("amd-17h,counters=4", 4, 48),
        ("amd-zen4,counters=1", 1, 48),
    ];
    for (model, general, width) in MODELS.into_iter().chain(extremes) {
        println!("{model}");
        let mut rng = Rng::with_seed(0x7072_6f66);
        let msrs: Vec<_> = (spec(model).msrs().into_iter())
            .flat_map(|range| range.start - 1..=range.end)
            .collect();
        let mut overflows = 0;
        for _ in 0..100 {
            let (mut pmu, mut oracle) = (pmu(model), Oracle::new(model, general, width));
            for _ in 0..1000 {
                let msr = *rng.choice(&msrs).unwrap();
                match rng.u8(..8) {
                    0 | 1 => overflows += oracle.advance(&mut pmu, &mut rng),
                    2 => assert_eq!(pmu.take_interrupt(), std::mem::take(&mut oracle.interrupt)),
                    // A read must change nothing, whatever it returns.
                    3 => _ = (pmu.read_msr(msr), pmu.read_counter(rng.u32(..) & 0xc000_000f)),
                    _ => {
                        let value = value(&mut rng, width);
                        if pmu.write_msr(msr, value).is_ok() {
                            oracle.write(msr, value);
                        }
                    }
                }
                oracle.compare(&mut pmu);
            }
        }
        assert!(overflows > 100, "{model} overflowed only {overflows} times");
    }
}

#[test]
fn no_sequence_panics_or_repeats_a_finding_whatever_the_quirks() {
    let mut rng = Rng::with_seed(0x7175_6972);
    let mut seen = std::collections::HashSet::new();
    for (model, _, width) in MODELS.into_iter().cycle().take(300) {
        let mut text = format!("{model},clock=exact,skid={},seed={}", rng.u8(..3), rng.u64(..));
        for quirk in tprof_vpmu::Quirk::all() {
            if rng.u8(..5) == 0 && spec(&text).can_have(quirk) {
                text += &format!(",quirk={quirk}");
            }
        }
        let spec = spec(&text);
        let msrs: Vec<_> = spec.msrs().into_iter().chain(spec.foreign_msrs()).flatten().collect();
        let mut pmu = journalled(&spec);
        pmu.limit_events(|event| event != Event::Instructions);
        let mut found = Vec::new();
        for step in (0..1000).rev() {
            let msr = *rng.choice(&msrs).unwrap();
            match rng.u8(..10) {
                _ if step == 0 => pmu.finish(),
                0 => pmu.advance(|_| rng.u64(..) >> rng.u8(..64)),
                1 => pmu.retire(rng.bool(), |_| true),
                2 if pmu.take_interrupt() => pmu.note_delivery(rng.bool()),
                3 => _ = (pmu.read_msr(msr), pmu.rdpmc(rng.u32(..) & 0xc000_000f)),
                4 => _ = pmu.write_msr(msr, COUNT | INT | 0xc0),
                _ => _ = pmu.write_msr(msr, value(&mut rng, width)),
            }
            while let Some(entry) = pmu.take_entry() {
                match entry {
                    Entry::Activity(it) => assert!(!spec.describe(&it).to_string().contains('\n')),
                    Entry::Finding(it) if !found.contains(&it.check()) => found.push(it.check()),
                    _ => panic!("{text}: {entry:?} again"),
                }
            }
        }
        seen.extend(found);
    }
    // That one takes the same reload after three interrupts, which chance does not give.
    let by_chance = tprof_vpmu::Check::all().filter(|&it| it != tprof_vpmu::Check::EarlyReload);
    assert_eq!(seen, by_chance.collect());
}
