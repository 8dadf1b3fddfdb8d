//! The order of accesses in Linux 6.12's PMUv3 and ARMv7 drivers.

use super::*;

const NSH: u64 = 1 << 27;
const PERIOD: u64 = 10_000;
const SAMPLES: u64 = 200;

/// The counter that interrupts, its type, and the writes that load it with a period.
struct Sampled {
    counter: u8,
    types: Vec<(Operands, u64)>,
    load: Vec<(Operands, u64)>,
    enables: u64,
}

fn set_enable(pmu: &mut Pmu, enable: u64) {
    let control = read(pmu, PMCR);
    write(pmu, &[(PMUSERENR, 0), (PMCR, control & 0xfe | enable)]);
}

/// Probes, resets, samples and stops. Returns how many interrupts came.
fn record(pmu: &mut Pmu, reset: u64, event: &Sampled) -> u64 {
    let all = CYCLE | ((1 << (read(pmu, PMCR) >> 11 & 31)) - 1);
    write(pmu, &[(PMCNTENCLR, all), (PMINTENCLR, all), (PMOVSCLR, all), (PMCR, reset)]);
    let bit = 1 << event.counter;
    write(pmu, &event.load);
    write(pmu, &[(PMCNTENCLR, event.enables)]);
    write(pmu, &event.types);
    write(pmu, &[(PMINTENSET, bit), (PMCNTENSET, event.enables)]);
    set_enable(pmu, E);

    let mut interrupts = 0;
    for _ in 0..SAMPLES * 4 {
        pmu.advance(|_| PERIOD / 4);
        if pmu.interrupt_level() {
            let flags = read(pmu, PMOVSCLR);
            write(pmu, &[(PMOVSCLR, flags)]);
            interrupts += flags >> event.counter & 1;
            set_enable(pmu, 0);
            write(pmu, &event.load);
            set_enable(pmu, E);
        }
    }
    set_enable(pmu, 0);
    write(pmu, &[(PMCNTENCLR, event.enables), (PMINTENCLR, bit), (PMOVSCLR, bit)]);
    interrupts
}

#[test]
fn perf_record_gets_every_sample_and_trips_no_check() {
    let cycles = Sampled {
        counter: 31,
        types: vec![(PMCCFILTR, NSH | CPU_CYCLES)],
        load: vec![(PMCCNTR, PERIOD.wrapping_neg())],
        enables: CYCLE,
    };
    let single = Sampled {
        counter: 0,
        types: vec![(pmevtyper(0), NSH | INST_RETIRED)],
        load: vec![(pmevcntr(0), minus(PERIOD))],
        enables: 1,
    };
    let chained = Sampled {
        counter: 1,
        types: vec![(pmevtyper(0), NSH | INST_RETIRED), (pmevtyper(1), NSH | CHAIN)],
        load: vec![(pmevcntr(1), ALL), (pmevcntr(0), minus(PERIOD))],
        enables: 3,
    };
    let v7_cycles = Sampled {
        counter: 31,
        types: vec![(PMSELR, 31), (PMXEVTYPER, NSH | 0xff)],
        load: vec![(PMCCNTR, minus(PERIOD))],
        enables: CYCLE,
    };
    for (model, reset, event) in [
        ("armv8,counters=0", P | C | LC, &cycles),
        ("armv8,counters=31", P | C | LC, &single),
        ("armv8", P | C | LC, &chained),
        ("armv7", P | C, &v7_cycles),
    ] {
        for options in ["", ",quirk=junk-at-reset"] {
            let mut pmu = checked(&format!("{model}{options}"));
            assert_eq!(record(&mut pmu, reset, event), SAMPLES, "{model}{options}");
            assert_eq!(verdict(pmu), [""; 0], "{model}{options}");
        }
    }
}
