//! The Arm models. A register is its op1, CRn, CRm and op2, with op0 3.

mod checks;
mod counting;
mod linux;
mod oracle;
mod quirks;
mod registers;

use tprof_vpmu::arm::{Register, Undefined};

use crate::{Event, Pmu, events, findings, journalled, pmu, spec};

type Operands = (u8, u8, u8, u8);

const PMCR: Operands = (3, 9, 12, 0);
const PMCNTENSET: Operands = (3, 9, 12, 1);
const PMCNTENCLR: Operands = (3, 9, 12, 2);
const PMOVSCLR: Operands = (3, 9, 12, 3);
const PMSWINC: Operands = (3, 9, 12, 4);
const PMSELR: Operands = (3, 9, 12, 5);
const PMCEID0: Operands = (3, 9, 12, 6);
const PMCEID1: Operands = (3, 9, 12, 7);
const PMCCNTR: Operands = (3, 9, 13, 0);
const PMXEVTYPER: Operands = (3, 9, 13, 1);
const PMXEVCNTR: Operands = (3, 9, 13, 2);
const PMUSERENR: Operands = (3, 9, 14, 0);
const PMINTENSET: Operands = (0, 9, 14, 1);
const PMINTENCLR: Operands = (0, 9, 14, 2);
const PMOVSSET: Operands = (3, 9, 14, 3);
const PMCCFILTR: Operands = (3, 14, 15, 7);

const fn pmevcntr(n: u8) -> Operands {
    (3, 14, 8 + n / 8, n % 8)
}

const fn pmevtyper(n: u8) -> Operands {
    (3, 14, 12 + n / 8, n % 8)
}

const E: u64 = 1;
const P: u64 = 1 << 1;
const C: u64 = 1 << 2;
const D: u64 = 1 << 3;
const LC: u64 = 1 << 6;
const CYCLE: u64 = 1 << 31;
const ALL: u64 = 0xffff_ffff;
const NOT_EL1: u64 = 1 << 31;
const NOT_EL0: u64 = 1 << 30;

const INST_RETIRED: u64 = 0x08;
const CPU_CYCLES: u64 = 0x11;
const CHAIN: u64 = 0x1e;

fn register((op1, crn, crm, op2): Operands) -> Register {
    Register::from_a64(3, op1, crn, crm, op2).unwrap()
}

fn try_read(pmu: &mut Pmu, operands: Operands) -> Result<u64, Undefined> {
    pmu.read_register(register(operands), false)
}

fn read(pmu: &mut Pmu, operands: Operands) -> u64 {
    try_read(pmu, operands).unwrap()
}

fn write(pmu: &mut Pmu, writes: &[(Operands, u64)]) {
    for &(operands, value) in writes {
        let register = register(operands);
        assert_eq!(pmu.write_register(register, value, false), Ok(()), "{register} = {value:#x}");
    }
}

fn minus(period: u64) -> u64 {
    (1 << 32) - period
}

/// Starts a counter with its interrupt on, as a careful driver of either version would.
fn sample(pmu: &mut Pmu, counter: u64, event: u64, period: u64) {
    let (bit, count) = (1 << counter, if counter == 31 { PMCCNTR } else { PMXEVCNTR });
    write(pmu, &[(PMSELR, counter), (PMXEVTYPER, event), (count, minus(period))]);
    write(pmu, &[(PMOVSCLR, bit), (PMINTENSET, bit), (PMCNTENSET, bit)]);
    let control = read(pmu, PMCR);
    write(pmu, &[(PMCR, control | E)]);
}

/// Retires instructions until the level is high, and says how many that took.
fn until_interrupt(pmu: &mut Pmu) -> Option<u64> {
    (1..=crate::MAX_INSTRUCTIONS).find(|_| {
        pmu.retire(false, |_| true);
        pmu.interrupt_level()
    })
}

fn checked(text: &str) -> Pmu {
    journalled(&spec(text))
}

fn verdict(mut pmu: Pmu) -> Vec<&'static str> {
    pmu.finish();
    findings(&mut pmu)
}
