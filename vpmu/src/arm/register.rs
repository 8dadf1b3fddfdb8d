//! The system registers, by encoding and by name. Whether a model has one is the bank's to say.

use std::fmt;

use super::MAX_COUNTERS;

/// One of the PMU's system registers, in either execution state. It is displayed as its name.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Register(u8);

/// What a register is for. The cycle counter is counter 31.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Role {
    Control,
    Set(Bits),
    Clear(Bits),
    Increment,
    Select,
    /// Half of the list of common events.
    Events(u8),
    UserEnable,
    /// PMMIR, which describes the pipeline and the bus. Zeros say nothing of either.
    Machine,
    Count(usize),
    Type(usize),
    SelectedCount,
    SelectedType,
}

/// A set of counters that has a register to add to it and one to take from it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Bits {
    Enabled,
    Overflowed,
    Interrupting,
}

/// The registers with CRn 9, by CRm and op2, which are the same in both execution states.
const SINGLES: [((u8, u8), &str, Role); 15] = [
    ((12, 0), "PMCR", Role::Control),
    ((12, 1), "PMCNTENSET", Role::Set(Bits::Enabled)),
    ((12, 2), "PMCNTENCLR", Role::Clear(Bits::Enabled)),
    ((12, 3), "PMOVSCLR", Role::Clear(Bits::Overflowed)),
    ((12, 4), "PMSWINC", Role::Increment),
    ((12, 5), "PMSELR", Role::Select),
    ((12, 6), "PMCEID0", Role::Events(0)),
    ((12, 7), "PMCEID1", Role::Events(1)),
    ((13, 0), "PMCCNTR", Role::Count(super::CYCLE_SLOT)),
    ((13, 1), "PMXEVTYPER", Role::SelectedType),
    ((13, 2), "PMXEVCNTR", Role::SelectedCount),
    ((14, 0), "PMUSERENR", Role::UserEnable),
    ((14, 1), "PMINTENSET", Role::Set(Bits::Interrupting)),
    ((14, 2), "PMINTENCLR", Role::Clear(Bits::Interrupting)),
    ((14, 3), "PMOVSSET", Role::Set(Bits::Overflowed)),
];

/// Indices run through the singles, the event counts, the event types, PMCCFILTR and PMMIR.
#[expect(clippy::cast_possible_truncation, reason = "there are 15")]
const FIRST_COUNT: u8 = SINGLES.len() as u8;
const FIRST_TYPE: u8 = FIRST_COUNT + MAX_COUNTERS;
const PMCCFILTR: u8 = FIRST_TYPE + MAX_COUNTERS;
const PMMIR: u8 = PMCCFILTR + 1;

impl Register {
    /// The register that an MRS or MSR with these operands names.
    pub fn from_a64(op0: u8, op1: u8, crn: u8, crm: u8, op2: u8) -> Option<Self> {
        let register = Self::from_a32(0, crn, crm, op2)?;
        (op0 == 3 && op1 == if register.is_el1() { 0 } else { 3 }).then_some(register)
    }

    /// The register that an MRC or MCR to coprocessor 15 with these operands names.
    pub fn from_a32(opc1: u8, crn: u8, crm: u8, opc2: u8) -> Option<Self> {
        let number = || (crm & 3) << 3 | opc2;
        match (opc1, crn, crm, opc2) {
            (0, 9, 14, 6) => Some(PMMIR),
            (0, 9, ..) => (0..).zip(SINGLES).find(|(_, it)| it.0 == (crm, opc2)).map(|it| it.0),
            (0, 14, 8..12, 0..8) if number() < MAX_COUNTERS => Some(FIRST_COUNT + number()),
            (0, 14, 12..16, 0..8) => Some(FIRST_TYPE + number()),
            _ => None,
        }
        .map(Self)
    }

    /// A number below 126 that stands for the register, in an [`Activity`](crate::Activity) too.
    pub fn index(self) -> u8 {
        self.0
    }

    /// The register with this [`index`](Self::index).
    pub fn from_index(index: u8) -> Option<Self> {
        (index <= PMMIR).then_some(Self(index))
    }

    /// Its AArch64 name, such as `PMEVCNTR3_EL0`.
    pub fn name(self) -> String {
        self.to_string()
    }

    /// Its AArch32 name.
    pub(super) fn a32_name(self) -> String {
        match self.role() {
            Role::Clear(Bits::Overflowed) => "PMOVSR".to_owned(),
            _ => self.stem(),
        }
    }

    pub(super) fn role(self) -> Role {
        match self.0 {
            ..FIRST_COUNT => SINGLES[usize::from(self.0)].2,
            FIRST_COUNT..FIRST_TYPE => Role::Count((self.0 - FIRST_COUNT).into()),
            FIRST_TYPE..PMMIR => Role::Type((self.0 - FIRST_TYPE).into()),
            PMMIR.. => Role::Machine,
        }
    }

    /// Whether it reaches a counter without PMSELR, which came with PMUv3.
    pub(super) fn is_direct(self) -> bool {
        self.0 >= FIRST_COUNT
    }

    /// Whether EL0 can never reach it.
    pub(super) fn is_el1(self) -> bool {
        use Role::{Clear, Machine, Set};
        matches!(self.role(), Set(Bits::Interrupting) | Clear(Bits::Interrupting) | Machine)
    }

    fn stem(self) -> String {
        match self.0 {
            ..FIRST_COUNT => SINGLES[usize::from(self.0)].1.to_owned(),
            FIRST_COUNT..FIRST_TYPE => format!("PMEVCNTR{}", self.0 - FIRST_COUNT),
            FIRST_TYPE..PMCCFILTR => format!("PMEVTYPER{}", self.0 - FIRST_TYPE),
            PMCCFILTR => "PMCCFILTR".to_owned(),
            PMMIR.. => "PMMIR".to_owned(),
        }
    }
}

impl fmt::Display for Register {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}_EL{}", self.stem(), u8::from(self.is_el1()))
    }
}
