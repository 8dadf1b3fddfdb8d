//! The registers that have fields, with the manual's names for them.

use bitfield_struct::bitfield;

#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct Pmcr {
    /// Enables the counters, and the interrupt.
    pub e: bool,
    /// Writing 1 zeroes the event counters.
    pub p: bool,
    /// Writing 1 zeroes the cycle counter.
    pub c: bool,
    /// The cycle counter counts every 64th cycle, unless `lc` is set.
    pub d: bool,
    x: bool,
    dp: bool,
    /// The cycle counter overflows at 64 bits, not 32.
    pub lc: bool,
    /// The same for the event counters of PMUv3p5.
    pub lp: bool,
    #[bits(3)]
    __: u8,
    /// The number of event counters.
    #[bits(5)]
    pub n: u8,
    #[bits(48)]
    __: u64,
}

impl Pmcr {
    /// N, IDCODE and IMP, which a read-modify-write gives back.
    pub const READ_ONLY: u64 = 0xffff_f800;
}

/// PMEVTYPER, and PMCCFILTR, which has no event.
#[bitfield(u64)]
#[derive(PartialEq, Eq)]
pub struct EventType {
    pub event: u16,
    #[bits(12)]
    __: u16,
    nsu: bool,
    nsk: bool,
    u: bool,
    p: bool,
    __: u32,
}

impl EventType {
    /// U and P exclude EL0 and EL1. In Non-secure state, where a guest is, NSU and NSK invert them.
    pub fn counts(self, at_el0: bool) -> bool {
        if at_el0 { self.u() == self.nsu() } else { self.p() == self.nsk() }
    }
}

/// What EL0 may do.
#[bitfield(u64)]
pub struct Pmuserenr {
    /// Everything.
    pub en: bool,
    /// Write PMSWINC.
    pub sw: bool,
    /// Read the cycle counter.
    pub cr: bool,
    /// Select and read event counters.
    pub er: bool,
    #[bits(60)]
    __: u64,
}

/// The bits that a version of the architecture defines in each of those.
#[derive(Debug)]
pub struct Defined {
    pub control: u64,
    pub filter: u64,
    pub event: u64,
    pub user_enable: u64,
    pub cycles: u64,
    pub count: u64,
}

impl Defined {
    pub const V7: Self = Self {
        control: 0x3f,
        filter: 0xf800_0000,
        event: 0xff,
        user_enable: 0x1,
        cycles: u32::MAX as u64,
        count: u32::MAX as u64,
    };
    pub const V8: Self = Self {
        control: 0x7f,
        filter: 0xfc00_0000,
        event: 0xffff,
        user_enable: 0xf,
        cycles: u64::MAX,
        count: u32::MAX as u64,
    };
    pub const V8P5: Self = Self { control: 0xff, count: u64::MAX, ..Self::V8 };
}
